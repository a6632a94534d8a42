"""Table reading compared with pandas, and the overhead of `scale` and `impute` in a fit.

python -m benchmarks.tables
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import BenchmarkCase, print_table, time_calls
from converter import FastIsomap, fit_table
from converter.tables import Shape, format_of_path, read_dataset, read_points

TABLE_SHAPES = [(100, 8), (20_000, 8), (500, 300)]
# Each case, and its number of landmarks.
FIT_CASES = [
    (BenchmarkCase("swiss", 500), None),
    (BenchmarkCase((64, 3), 3_000), None),
    (BenchmarkCase((64, 3), 10_000), 100),
    (BenchmarkCase("mnist", 2_000), None),
]


def write_aligned_text(frame, path):
    path.write_text(frame.to_string(index=False, float_format="{:.5f}".format))


def write_list_column(frame, path):
    frame[["id"]].assign(vector=list(frame.iloc[:, 1:].to_numpy())).to_parquet(path)


def read_list_column(path):
    return np.stack(pd.read_parquet(path).vector)


write_csv = partial(pd.DataFrame.to_csv, index=False)
# A file name, the writer of a DataFrame, and the pandas reader.
FORMATS = [
    ("plain.csv", write_csv, pd.read_csv),
    ("packed.csv.gz", write_csv, pd.read_csv),
    ("aligned.dat", write_aligned_text, partial(pd.read_csv, sep=r"\s+")),
    (
        "records.jsonl",
        partial(pd.DataFrame.to_json, orient="records", lines=True),
        partial(pd.read_json, lines=True),
    ),
    (
        "split.json",
        partial(pd.DataFrame.to_json, orient="split", index=False),
        partial(pd.read_json, orient="split"),
    ),
    ("sheet.xlsx", partial(pd.DataFrame.to_excel, index=False), pd.read_excel),
    ("columns.parquet", pd.DataFrame.to_parquet, pd.read_parquet),
    ("lists.parquet", write_list_column, read_list_column),
]


def measure_reading(directory, name, write_frame, read_frame, row_count, feature_count):
    points = np.random.default_rng(0).normal(size=(row_count, feature_count)).round(5)
    frame = pd.DataFrame(points).add_prefix("x")
    shape = Shape(feature_count, tuple(frame))
    frame.insert(0, "id", [f"row{row}" for row in range(row_count)])
    write_frame(frame, path := directory / name)
    calls = partial(read_points, path, format_of_path(path), shape), partial(read_dataset, path)
    assert all(np.allclose(call().points, points) for call in calls)
    pandas_seconds, *durations = time_calls(partial(read_frame, path), *calls, budget=0.1)
    cells = [f"{seconds * 1e3:.3g} ({pandas_seconds / seconds:.1f}x)" for seconds in durations]
    return [name, f"{row_count:,} by {feature_count}", pandas_seconds * 1e3, *cells]


def measure_preprocessing(directory, case, landmarks):
    """The baseline fits already imputed and scaled points, so both fits build the same graph."""
    frame = pd.DataFrame(case.make_training_points()).add_prefix("x")
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.001)
    frame.to_parquet(raw_path := directory / "raw.parquet")
    isomap = FastIsomap(n_neighbors=10, n_landmarks=landmarks)
    ratios = []
    for scale, impute in ("standard", "mean"), ("robust", "median"):
        fit_with_preprocessing = partial(fit_table, raw_path, isomap, scale=scale, impute=impute)
        pd.DataFrame(fit_with_preprocessing().model.points, columns=frame.columns).to_parquet(
            preprocessed_path := directory / "preprocessed.parquet"
        )
        baseline, seconds = time_calls(
            partial(fit_table, preprocessed_path, isomap), fit_with_preprocessing, budget=0.5
        )
        ratios.append(seconds / baseline)
    return [case.name, landmarks or "none", baseline, *ratios]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            "Milliseconds to read a table, and the speed-up over pandas",
            ["File", "Rows by features", "pandas", "To embed", "To fit"],
            (
                measure_reading(Path(directory), *format, *shape)
                for format in FORMATS
                for shape in TABLE_SHAPES
            ),
        )
        print_table(
            "A fit with scale and impute, as a ratio to one without",
            ["Data", "Landmarks", "Seconds without", "standard, mean", "robust, median"],
            (measure_preprocessing(Path(directory), *fit_case) for fit_case in FIT_CASES),
        )
