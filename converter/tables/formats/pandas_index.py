"""The index that pandas saves in an Arrow schema's metadata, from a request to its reply."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from converter.tables.batch import PandasIndex


def read_pandas_index(
    schema: pa.Schema, count_rows: Callable[[], int]
) -> tuple[PandasIndex, dict[str, range]]:
    """Read the index from a schema's metadata.

    A range whose length is not the row count is left over from a larger table. pandas ignores it.

    Parameters
    ----------
    schema : pyarrow.Schema
    count_rows : callable
        Returns the table's row count.

    Returns
    -------
    index : range, dict or None
    range_columns : dict of str to range
        The column to add for a named `RangeIndex`, of which pandas stores only the bounds.
    """
    match schema.pandas_metadata:
        case {
            "index_columns": [
                {"name": name, "start": int(start), "stop": int(stop), "step": int(step)}
            ]
        }:
            values = range(start, stop, step)
            if not isinstance(name, str) or name in schema.names:
                return values, {}
            if len(values) == count_rows():
                return {name: name}, {name: values}
        case {"index_columns": [*fields], "columns": [*columns]}:
            levels: dict[str, str | None] = {f: f for f in fields if isinstance(f, str)}
            for column in columns:
                match column:
                    case {"field_name": str(key), "name": str() | None as name} if key in levels:
                        levels[key] = name
            return levels, {}
    return None, {}


def build_pandas_metadata(
    index: PandasIndex, output_names: Mapping[str, str]
) -> dict[str, str] | None:
    """Build the schema metadata from which pandas restores an index.

    Parameters
    ----------
    index : range, mapping or None
        From `read_pandas_index`.
    output_names : mapping of str to str
        The name in the reply of each passthrough column.

    Returns
    -------
    dict or None
        None if `index` is.
    """
    if index is None:
        return None
    metadata: dict[str, Any] = {"columns": [], "column_indexes": []}
    if isinstance(index, range):
        bounds = {"start": index.start, "stop": index.stop, "step": index.step}
        metadata["index_columns"] = [{"kind": "range", "name": None, **bounds}]
    else:
        levels = {output_names[key]: name for key, name in index.items() if key in output_names}
        # "object" leaves the choice of dtype to the column's Arrow type.
        types = {"pandas_type": "object", "numpy_type": "object", "metadata": None}
        metadata["index_columns"] = list(levels)
        metadata["columns"] = [
            {"name": name, "field_name": key, **types} for key, name in levels.items()
        ]
    return {"pandas": json.dumps(metadata)}
