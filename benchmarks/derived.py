"""The inverse and compact models: python -m benchmarks.derived [inverse] [landmarks] [mlp]

Training the mlp for the swiss roll takes minutes.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import make_swiss_roll

from benchmarks.common import DEVICE, MNIST, SWISS_10000, cycle_batches, print_table, time_calls
from converter import Embedder, FastIsomap, ModelError, compact, convert

BATCH_SIZE = 4096
# For each method, the cases and the tolerances to compact them to.
TOLERANCES = {
    "landmarks": [(SWISS_10000, [0.005]), (MNIST, [0.05, 0.3])],
    "mlp": [(SWISS_10000, [0.05]), (MNIST, [0.05, 3])],
}


def measure_inverse(name, model, points):
    embedder = Embedder(model, device=DEVICE)
    embeddings = embedder.transform(points)
    error = np.median(np.linalg.norm(embedder.inverse_transform(embeddings) - points, axis=1))
    calls = [
        cycle_batches(embedder.inverse_transform, embeddings, size) for size in (BATCH_SIZE, 1)
    ]
    batch_seconds, point_seconds = time_calls(*calls)
    std_norm = np.linalg.norm(points.std(axis=0))
    return name, BATCH_SIZE / batch_seconds, point_seconds * 1e6, error, std_norm


def benchmark_inverse():
    clean_model = FastIsomap(n_neighbors=10).fit(make_swiss_roll(4000, random_state=0)[0])
    inputs = [("clean roll, 4,000", clean_model, make_swiss_roll(BATCH_SIZE, random_state=1)[0])]
    inputs += [
        (case.name, case.model_path, case.make_queries(BATCH_SIZE)) for case in (SWISS_10000, MNIST)
    ]
    header = ["Model", "Points a second", "One point, µs", "Median round-trip error"]
    header += ["Norm of the features' std"]
    print_table("Inverse", header, (measure_inverse(*arguments) for arguments in inputs))


def convert_and_load(model):
    """Return an `Embedder` of `model`, and the size of its ONNX file in megabytes."""
    with tempfile.TemporaryDirectory() as directory:
        convert(model, path := Path(directory, "model.onnx"))
        return Embedder(path, device=DEVICE), path.stat().st_size / 1e6


def measure_compaction(case, method, tolerances):
    """Yield one table row for each of `tolerances`."""
    isomap, points = case.load_estimator(), case.make_queries(BATCH_SIZE)
    expected, (exact, exact_mb) = isomap.transform(points), convert_and_load(isomap)
    for tolerance in tolerances:
        start = time.perf_counter()
        try:
            model = compact(isomap, method, tolerance)
        except ModelError as error:
            yield [case.name, tolerance, time.perf_counter() - start, error, *[""] * 7]
            continue
        compact_seconds = time.perf_counter() - start
        approximate, approximate_mb = convert_and_load(model)
        errors = abs(approximate.transform(points) - expected) / isomap.embedding_.std(axis=0)
        transformers = approximate, isomap, exact
        seconds, *baselines = time_calls(
            *(
                cycle_batches(transformer.transform, points, BATCH_SIZE)
                for transformer in transformers
            )
        )
        yield [
            *(case.name, tolerance, compact_seconds, approximate.info.n_landmarks or "met"),
            *(approximate.info.approximation.p99_error, np.quantile(errors.max(axis=1), 0.99)),
            *(approximate_mb, exact_mb / approximate_mb, seconds / BATCH_SIZE * 1e6),
            *(baseline / seconds for baseline in baselines),
        ]


def benchmark_compaction(method):
    header = ["Model", "Tolerance", "Seconds", "Result", "Stated p99", "p99 on new points", "MB"]
    header += ["x smaller", "µs a point", "x scikit-learn", "x exact"]
    rows = (
        row
        for case, tolerances in TOLERANCES[method]
        for row in measure_compaction(case, method, tolerances)
    )
    print_table(f"Compacting by {method}, {BATCH_SIZE:,} points a call", header, rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["inverse", *TOLERANCES]:
        if part == "inverse":
            benchmark_inverse()
        else:
            benchmark_compaction(part)
