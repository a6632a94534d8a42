"""Fitting compared with scikit-learn, a million points with landmarks, and diagnostics.

    python -m benchmarks.fitting                       all parts: several minutes, 3 GB
    python -m benchmarks.fitting exact --cases mnist   one part

Each fit runs in a separate process, so that its peak memory can be measured.
"""

import argparse
import json
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree, procrustes
from sklearn import datasets
from sklearn.manifold import Isomap
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks import common
from benchmarks.common import (
    ISOMAP_COMMAND,
    BenchmarkCase,
    compute_relative_error,
    measure_process,
    print_table,
    time_calls,
)
from converter import Embedder, FastIsomap
from converter.reading import read_model

CASES = {
    "swiss-1000": common.SWISS_1000,
    "digits": common.DIGITS,
    "curved": BenchmarkCase((50, 4), 3_000, 4, k=25),
    "mnist": common.MNIST,
    "swiss-10000": common.SWISS_10000,
}
# The time includes loading the Numba kernels, but not the imports or loading the data.
_FIT_SCRIPT = """
import json, sys, time
import numpy as np
from sklearn.manifold import Isomap
from converter import FastIsomap, archive
directory, class_name, params = sys.argv[1:]
points = np.load(f"{directory}/points.npy")
start = time.perf_counter()
isomap = globals()[class_name](n_jobs=-1, **json.loads(params)).fit(points)
seconds = time.perf_counter() - start
np.savez(f"{directory}/{class_name}", seconds=seconds, embedding=isomap.embedding_)
if class_name == "FastIsomap":
    archive.save(isomap.model_, f"{directory}/model.isomap")
"""


def measure_fit(directory, class_name, **params):
    """Fit `class_name` on `directory/points.npy`. Return the seconds, peak MB and embedding."""
    _, peak_mb = measure_process(
        sys.executable, "-c", _FIT_SCRIPT, directory, class_name, json.dumps(params)
    )
    with np.load(directory / f"{class_name}.npz") as result:
        return float(result["seconds"]), peak_mb, result["embedding"]


def benchmark_exact_fit(directory, options):
    def measure_case(case):
        np.save(directory / "points.npy", case.make_training_points())
        params = {"n_neighbors": case.k, "n_components": case.n_components}
        sklearn_seconds, sklearn_mb, expected = measure_fit(directory, "Isomap", **params)
        if case.dataset == "digits":  # It has tied neighbors, so the reference needs one thread.
            with threadpool_limits(1):
                expected = Isomap(**params).fit_transform(case.make_training_points())
        fast_seconds, fast_mb, actual = measure_fit(directory, "FastIsomap", **params)
        signs = np.sign((actual * expected).sum(axis=0))  # A component's sign is arbitrary.
        error = compute_relative_error(actual * signs, expected, expected)
        assert error <= 1e-4, error
        times, peaks = (sklearn_seconds, fast_seconds), (sklearn_mb, fast_mb)
        return (
            case.name,
            *times,
            sklearn_seconds / fast_seconds,
            *peaks,
            fast_mb / sklearn_mb,
            error,
        )

    header = "model", "scikit-learn s", "ours s", "speed-up", "scikit-learn MB", "ours MB"
    rows = (measure_case(CASES[name]) for name in options.cases)
    print_table("Exact fit", (*header, "memory ratio", "error"), rows)


def benchmark_cross_validation(directory, options):
    def measure_dataset(name, *steps):
        points, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        isomaps = [cls(n_neighbors=10, n_components=5) for cls in (Isomap, FastIsomap)]
        pipelines = [make_pipeline(*steps, isomap, KNeighborsClassifier()) for isomap in isomaps]
        calls = [partial(cross_val_score, pipeline, points, labels) for pipeline in pipelines]
        sklearn_seconds, fast_seconds = time_calls(*calls)
        assert abs(calls[0]().mean() - calls[1]().mean()) < 0.01
        return name, sklearn_seconds, fast_seconds, sklearn_seconds / fast_seconds

    warnings.simplefilter("ignore")
    rows = measure_dataset("wine", StandardScaler()), measure_dataset("digits")
    header = "data", "scikit-learn s", "ours s", "speed-up"
    print_table("cross_val_score with kNN, after a first call", header, rows)


def benchmark_landmark_fit(directory, options):
    points, angle = datasets.make_swiss_roll(options.points, random_state=0)
    unrolled = np.column_stack([(angle * np.hypot(1, angle) + np.arcsinh(angle)) / 2, points[:, 1]])
    np.save(directory / "points.npy", points)
    seconds, peak_mb, embedding = measure_fit(
        directory, "FastIsomap", n_neighbors=10, n_landmarks=options.landmarks
    )
    title = f"Swiss roll of {options.points:,}, {options.landmarks} landmarks"
    disparity = procrustes(unrolled, embedding)[2]
    print_table(
        title, ("fit s", "peak MB", "Procrustes disparity"), [(seconds, peak_mb, disparity)]
    )
    model = directory / "model.isomap"
    commands = [("diagnose", model), ("convert", model, "-o", directory / "model.onnx")]
    rows = (
        (f"isomap {arguments[0]}", *measure_process(ISOMAP_COMMAND, *arguments))
        for arguments in commands
    )
    print_table("That model through the command", ("command", "s", "peak MB"), rows)
    benchmark_embedding(read_model(model), directory / "model.onnx")


def benchmark_embedding(model, onnx_path):
    """Time bulk embedding, and check it against the true nearest neighbours from a KD-tree."""
    embedder, queries = Embedder(onnx_path), common.make_noisy_roll(100_000, seed=1)
    [seconds] = time_calls(lambda: embedder.transform(queries))
    probes = np.vstack([queries[:5_000], np.random.default_rng(0).normal(0, 20, (200, 3))])
    distances, indices = KDTree(model.points).query(probes, model.neighbourhood.k)
    geodesics = (distances[:, :, None] + model.geodesics[indices]).min(axis=1)
    result = embedder.embed(probes)
    expected = geodesics**2 @ model.weights + model.bias
    error = compute_relative_error(result.embeddings, expected, model.embedding)
    assert error <= 1e-4, error
    rounding = np.finfo(np.float32).eps * abs(model.points).max()  # of float32 coordinates
    np.testing.assert_allclose(result.distances, distances[:, 0], rtol=1e-6, atol=rounding)
    print_table(
        "Embedding with that model", ("points/s", "error"), [(len(queries) / seconds, error)]
    )


def benchmark_commands(directory, options):
    def measure_commands():
        data_path, model_path = directory / "points.npy", directory / "model.isomap"
        commands = (
            ("fit", data_path, "-o", model_path),
            ("diagnose", model_path),
            ("sweep", data_path),
        )
        for count in options.sizes:
            np.save(data_path, common.make_noisy_roll(count))
            for arguments in commands:
                yield count, f"isomap {arguments[0]}", *measure_process(ISOMAP_COMMAND, *arguments)

    print_table(
        "Swiss rolls through the command", ("points", "command", "s", "peak MB"), measure_commands()
    )


def main():
    parts = {
        "exact": benchmark_exact_fit,
        "cv": benchmark_cross_validation,
        "landmark": benchmark_landmark_fit,
        "commands": benchmark_commands,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=list(CASES), help="for the part exact"
    )
    parser.add_argument("--points", type=int, default=1_000_000, help="for the part landmark")
    parser.add_argument("--landmarks", type=int, default=200, help="for the part landmark")
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[1_000, 25_000], help="for the part commands"
    )
    options = parser.parse_args()
    # Fill Numba's cache first: compilation happens once per installation, so it is not timed.
    FastIsomap(n_neighbors=10).fit(common.make_noisy_roll(2_500))
    for name in [options.part] if options.part else parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory), options)


if __name__ == "__main__":
    main()
