"""`Embedder` beside scikit-learn and the textbook graph.

Usage: python -m benchmarks.engine [MODEL_NAME_PART | one-thread | neighbors | memory | start]...
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import onnxruntime

from benchmarks import common
from benchmarks.common import (
    BenchmarkCase,
    compute_relative_error,
    cycle_batches,
    measure_process,
    print_table,
    time_calls,
)
from benchmarks.textbook import create_textbook_function
from converter import Embedder, convert
from converter.kernels.machine_code import DISABLING_VARIABLE

STANDARD_CASES = [
    common.SWISS_1000,
    common.SWISS_5000,
    common.SWISS_10000,
    common.DIGITS,
    common.MNIST,
]
OTHER_CASES = [
    BenchmarkCase((2, 2), 500, 2, k=5),
    BenchmarkCase((20, 4), 3_000, 4, k=50),
    BenchmarkCase((200, 3), 8_000, 3, k=15),
    BenchmarkCase((2_000, 5), 2_000, 5, k=8),
]
BATCH_SIZES = (1, 64, 4096)
ONE_THREAD_CASES = [
    BenchmarkCase("swiss", 1_300, k=8),
    BenchmarkCase("swiss", 7_000, k=12),
    BenchmarkCase("digits", 1_400, 8, k=7),
    BenchmarkCase("mnist", 3_300, 16),
]
SMALL_BATCH_SIZES = (1, 8, 64, 512)
MAX_TEXTBOOK_BYTES = 6e9  # A batch that needs more is split, as the graph would run out of memory.
_EMBED_SCRIPT = """
import sys, numpy, converter
converter.Embedder(sys.argv[1]).transform(numpy.load(sys.argv[2]))
"""


def measure_case(case, path):
    """Return the error, and by batch size the microseconds per point of each side.

    The sides are `Embedder`, scikit-learn and the textbook graph. For the largest batch, the
    exported file in plain onnxruntime follows.
    """
    isomap, points = case.load_estimator(), case.make_queries(max(BATCH_SIZES))
    convert(isomap, path, external_data=True)
    embed_points = Embedder(path, device=common.DEVICE).transform
    run_textbook, plain = create_textbook_function(isomap), onnxruntime.InferenceSession(path)

    def run_textbook_in_parts(batch):
        size = len(batch) * case.n_samples * (2 * case.k + 3) * 4
        parts = (
            [batch]
            if size < MAX_TEXTBOOK_BYTES
            else np.array_split(batch, size // MAX_TEXTBOOK_BYTES + 1)
        )
        return [run_textbook(part) for part in parts]

    error = compute_relative_error(
        embed_points(points), isomap.transform(points), isomap.embedding_
    )
    assert error <= 1e-4, error
    microseconds = {}
    for size in BATCH_SIZES:
        sides = [embed_points, isomap.transform, run_textbook_in_parts]
        if size == max(BATCH_SIZES):
            sides.append(lambda batch: plain.run(None, {"points": batch}))
        calls = [cycle_batches(side, points, size) for side in sides]
        microseconds[size] = [seconds / size * 1e6 for seconds in time_calls(*calls, budget=0.45)]
    return error, microseconds


def report_speed(cases):
    with tempfile.TemporaryDirectory() as directory:
        results = {case.name: measure_case(case, Path(directory, "model.onnx")) for case in cases}
    for size in BATCH_SIZES:
        rows = []
        for name, (error, microseconds) in results.items():
            ours, sklearn, textbook, *plain = microseconds[size]
            ratios = [sklearn / ours, textbook / ours, textbook / plain[0] if plain else ""]
            rows.append([name, ours, sklearn, textbook, *ratios, f"{error:.0e}"])
        means = [geometric_mean(row[column] for row in rows) for column in (4, 5)]
        header = ["Model", "Ours", "scikit-learn", "Textbook", "x scikit-learn", "x textbook"]
        print_table(
            f"{size:,} points a call, microseconds per point",
            [*header, "File alone x textbook", "Error"],
            [*rows, ["Geometric mean", "", "", "", *means, "", ""]],
        )


def report_one_thread():
    rows = []
    for case in ONE_THREAD_CASES:
        isomap, points = case.load_estimator(), case.make_queries(max(BATCH_SIZES))
        embedder = Embedder(isomap, device=common.DEVICE, threads=1)
        sides = embedder.transform, create_textbook_function(isomap, thread_count=1)
        rows.append([case.name])
        for size in SMALL_BATCH_SIZES:
            # Many short rounds, as a shared machine's speed can change from second to second.
            calls = [cycle_batches(side, points, size) for side in sides]
            rounds = [time_calls(*calls, budget=0.03, rounds=1) for _ in range(9)]
            rows[-1].append(median(textbook / ours for ours, textbook in rounds))
    mean = geometric_mean(ratio for row in rows for ratio in row[1:])
    print_table(
        f"x textbook, both on one thread; the geometric mean is {mean:.2f}",
        ["Model", *(f"{size} a call" for size in SMALL_BATCH_SIZES)],
        rows,
    )


def report_neighbors():
    rows = []
    for case in STANDARD_CASES:
        embedder = Embedder(case.model_path, device=common.DEVICE)
        points = case.make_queries(max(BATCH_SIZES))
        calls = [partial(method, points) for method in (embedder.kneighbors, embedder.transform)]
        searching, embedding = time_calls(*calls, budget=0.6, rounds=5)
        rows.append([case.name, searching / embedding])
    print_table("10 neighbors of 4,096 points", ["Model", "Time over that of transform"], rows)


def measure_embedding_process(model_path, points):
    np.save(points_path := model_path.with_name("points.npy"), points)
    return measure_process(sys.executable, "-c", _EMBED_SCRIPT, model_path, points_path)


def report_memory(case=common.SWISS_10000):
    with tempfile.TemporaryDirectory() as directory:
        convert(case.model_path, path := Path(directory, "model.onnx"))
        rows = []
        for size in (4_096, 1_000_000):
            _, peak = measure_embedding_process(path, case.make_queries(size))
            rows.append([size, peak, peak - case.n_samples**2 * 4 / 1e6])
    print_table(f"Peak memory, {case.name}", ["Points", "MB", "MB beyond the geodesics"], rows)


def report_start(case=common.SWISS_1000):
    with tempfile.TemporaryDirectory() as directory:
        convert(case.model_path, path := Path(directory, "model.onnx"), external_data=True)
        rows = []
        for name, value in ("Disabled", "1"), ("Cached", "0"):
            os.environ[DISABLING_VARIABLE] = value
            runs = [measure_embedding_process(path, case.make_queries(1)) for _ in range(5)]
            rows.append([name, *map(median, zip(*runs, strict=True))])
    print_table("A process that embeds one point", ["Kernels", "Seconds", "MB"], rows)


if __name__ == "__main__":
    words = sys.argv[1:]
    if cases := [
        c for c in STANDARD_CASES + OTHER_CASES if any(w in c.name for w in words or [""])
    ]:
        report_speed(cases)
    for word, report in (
        ("one-thread", report_one_thread),
        ("neighbors", report_neighbors),
        ("memory", report_memory),
        ("start", report_start),
    ):
        if not words or word in words:
            report()
