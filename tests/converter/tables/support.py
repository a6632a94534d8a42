"""Writers and readers for every table format, and random frames for the parity tests."""

import gzip
import io
import json
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from converter.tables import FORMATS

# The dense formats. test_npz.py covers the sparse one.
FORMAT_BY_NAME = {format.name: format for format in FORMATS if format.name != "npz"}
ARROW_FORMATS = ["arrow", "arrow-file", "parquet"]


def serialize_table(table, format_name):
    """Return `table` as pandas, NumPy or pyarrow writes it, compressed if the format allows."""
    file = io.BytesIO()
    if format_name.endswith(".gz"):
        file.write(gzip.compress(serialize_table(table, format_name.removesuffix(".gz")), 1))
    elif format_name == "xlsx":
        table.to_excel(file)
    elif format_name == "jsonl":
        file.write("".join(f"{json.dumps(row)}\n" for row in table.to_dict("records")).encode())
    elif format_name == "json":
        file.write(json.dumps(table.to_dict("records")).encode())
    elif format_name in ("csv", "tsv"):
        table.to_csv(file, sep="," if format_name == "csv" else "\t")
    elif format_name == "npy":
        np.save(file, table)
    elif format_name == "parquet":
        pq.write_table(pa.table(table), file, compression="zstd")
    else:
        open_writer = pa.ipc.new_stream if format_name == "arrow" else pa.ipc.new_file
        table, options = pa.table(table), pa.ipc.IpcWriteOptions(compression="zstd")
        with open_writer(file, table.schema, options=options) as writer:
            writer.write(table)
    return file.getvalue()


def deserialize_table(content, format_name):
    """Return the DataFrame that pandas reads from `content`."""
    if format_name.endswith(".gz"):
        return deserialize_table(gzip.decompress(content), format_name.removesuffix(".gz"))
    file = io.BytesIO(content)
    if format_name == "jsonl":
        return pd.read_json(file, lines=True, precise_float=True)
    if format_name in ("csv", "tsv"):
        return pd.read_csv(file, sep="," if format_name == "csv" else "\t")
    if format_name == "parquet":
        return pd.read_parquet(file)
    open_reader = pa.ipc.open_stream if format_name == "arrow" else pa.ipc.open_file
    return open_reader(file).read_pandas()


def make_frame(row_count):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 3)), columns=[*"xyz"])


CATEGORIES = {
    "children": ["1", "2", "3+"],
    "smoker": ["False", "True", "unsure"],
    "dose": ["0.1", "2.5", "high"],
    "city": ["New York", "Zoë", "a,b", "two\nlines"],
}
# For each column, the ways in which it arrives: a dtype, and each cell with its training value.
_SPELLINGS = {
    "children": [
        ("int64", {1: "1", 2: "2", 7: "7"}),
        ("float64", {1.0: "1", 2.0: "2", None: np.nan}),
        ("Int64", {1: "1", 2: "2", None: np.nan}),
        ("category", {"1": "1", " 2": "2", "3+": "3+", None: np.nan}),
    ],
    "smoker": [
        ("bool", {True: "True", False: "False"}),
        ("boolean", {True: "True", False: "False", None: np.nan}),
        ("object", {"TRUE": "True", "unsure": "unsure", "None": np.nan}),
    ],
    "dose": [
        ("float32", {0.1: "0.1", 2.5: "2.5", None: np.nan}),
        ("object", {"0.1": "0.1", "high ": "high", "NA": np.nan}),
    ],
    "city": [
        (
            "string",
            {city: city for city in [*CATEGORIES["city"], "Oslo"]}
            | {" New York ": "New York", "None": np.nan, None: np.nan},
        )
    ],
    "is_member": [("bool", {True: 1.0, False: 0.0})],
    "weight": [("float64", {0.25: 0.25, -1.375: -1.375, 2.0: 2.0, None: np.nan})],
}


@cache
def fit_category_pipeline():
    """Return a pipeline in which each category, a missing value and an unknown one all differ."""
    rng = np.random.default_rng(0)
    training = pd.DataFrame(
        {
            name: rng.choice(np.array([*each, np.nan], object), 120)
            for name, each in CATEGORIES.items()
        }
    ).assign(is_member=rng.random(120) < 0.5, weight=rng.normal(size=120))
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), list(CATEGORIES)),
        (SimpleImputer(), ["is_member", "weight"]),
    )
    return make_pipeline(columns, Isomap(n_neighbors=12)).fit(training)


@st.composite
def draw_frames(draw):
    """Draw a frame as a user holds it, and the same rows as scikit-learn needs them."""
    row_count = draw(st.integers(1, 6))
    given, canonical = {}, {}
    for name, spellings in _SPELLINGS.items():
        dtype, training_values = draw(st.sampled_from(spellings))
        cell = st.sampled_from(list(training_values))
        cells = draw(st.lists(cell, min_size=row_count, max_size=row_count))
        given[name] = pd.Series(cells, dtype=dtype)
        canonical_dtype = object if name in CATEGORIES else float
        canonical[name] = pd.Series([training_values[c] for c in cells], dtype=canonical_dtype)
    return pd.DataFrame(given), pd.DataFrame(canonical)


def convert_to_rows(frame):
    """Return lists of Python values, with None for a missing one."""
    return np.where(frame.isna(), None, frame.astype(object)).tolist()
