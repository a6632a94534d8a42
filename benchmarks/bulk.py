"""`isomap embed` on each format, compared with `Embedder`: python -m benchmarks.bulk [ROWS]

The command's time includes its startup. Its peak memory should not depend on the number of rows.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, feather, parquet

from benchmarks.common import (
    ISOMAP_COMMAND,
    BenchmarkCase,
    compute_relative_error,
    measure_process,
    print_table,
)
from converter import Embedder, convert
from converter.tables import Shape, format_of_path, read_points

CASE = BenchmarkCase("swiss", 2_000)
CHECKED_ROW_COUNT = 2_000
WRITERS = {
    "parquet": parquet.write_table,
    "arrow": feather.write_feather,
    "csv": csv.write_csv,
    "npy": lambda table, path: np.save(path, np.column_stack(table.columns[1:])),
}


def measure_embed_command(model_path, points, suffix, directory, estimator):
    """Return the seconds, peak megabytes and relative error of embedding a file of `points`."""
    input_path, output_path = directory / f"points.{suffix}", directory / f"embedded.{suffix}"
    table = pa.table([np.arange(len(points)), *points.T], names=["id", "x", "y", "z"])
    WRITERS[suffix](table, input_path)
    seconds, peak_mb = measure_process(
        ISOMAP_COMMAND, "embed", model_path, input_path, "-o", output_path
    )
    actual = read_points(output_path, format_of_path(output_path), Shape(CASE.n_components)).points
    sample = slice(None, None, max(len(points) // CHECKED_ROW_COUNT, 1))
    expected = estimator.transform(points[sample])
    error = compute_relative_error(actual[sample], expected, estimator.embedding_)
    assert len(actual) == len(points)
    assert error <= 1e-4
    input_path.unlink()
    output_path.unlink()
    return seconds, peak_mb, error


def measure_formats(max_row_count, directory):
    """Measure Parquet at `max_row_count`, each format at a fifth of that, and a single row."""
    onnx_path, points = directory / "roll.onnx", CASE.make_queries(max_row_count)
    estimator = CASE.load_estimator()
    convert(CASE.model_path, onnx_path)
    embedder = Embedder(onnx_path)
    base_row_count = max_row_count // 5
    embedder.transform(points[:10_000])
    start = time.perf_counter()
    embedder.transform(points[:base_row_count])
    seconds = time.perf_counter() - start
    embedder_rate = base_row_count / seconds
    yield "Embedder, in memory", base_row_count, seconds, embedder_rate, "100%", "", ""
    runs = [("parquet", onnx_path, max_row_count)]
    runs += [(suffix, onnx_path, base_row_count) for suffix in WRITERS]
    runs += [("parquet", onnx_path, 1), ("parquet", CASE.model_path, 1)]
    for suffix, model_path, row_count in runs:
        seconds, peak_mb, error = measure_embed_command(
            model_path, points[:row_count], suffix, directory, estimator
        )
        name, rate = f"{suffix}, {model_path.suffix} model", row_count / seconds
        yield name, row_count, seconds, rate, f"{rate / embedder_rate:.0%}", peak_mb, error


def main(max_row_count=10_000_000):
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            f"isomap embed, {CASE.name}",
            ["input", "rows", "seconds", "rows/s", "of Embedder's rate", "peak MB", "error"],
            measure_formats(max_row_count, Path(directory)),
        )
    help_seconds = statistics.median(measure_process(ISOMAP_COMMAND, "--help")[0] for _ in range(5))
    print(f"\n`isomap --help` takes {help_seconds:.2f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
