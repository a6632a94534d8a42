"""Classification and conversion of Arrow column types."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.types import is_boolean, is_decimal, is_floating, is_integer

from converter.tables.batch import Column

# pyarrow's `take` does not support views, so a dictionary of them is cast first.
PLAIN_TYPE_BY_VIEW_TYPE = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def is_flat_type(data_type: pa.DataType) -> bool:
    """Return whether each cell of `data_type` is a scalar."""
    if isinstance(data_type, pa.BaseExtensionType):
        return is_flat_type(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return is_flat_type(data_type.value_type)
    return not pa.types.is_nested(data_type) and not pa.types.is_run_end_encoded(data_type)


def is_numeric_type(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a float, an integer, a boolean or a decimal."""
    return bool(
        is_floating(data_type)
        or is_integer(data_type)
        or is_boolean(data_type)
        or is_decimal(data_type)
    )


def is_numeric_list(data_type: pa.DataType) -> bool:
    """Return whether each cell of `data_type` is a list of numbers."""
    data_type = getattr(data_type, "storage_type", data_type)
    list_types = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    return type(data_type) in list_types and is_numeric_type(data_type.value_type)


def get_fixed_width(data_type: pa.DataType) -> int:
    """Return the number of values that a cell of `data_type` allocates, even if it is null."""
    return int(getattr(getattr(data_type, "storage_type", data_type), "list_size", 1))


def find_modal_length(lists: pa.Array) -> int | None:
    """Return the most frequent length among `lists`, or None if all are null."""
    modes = pc.mode(pc.list_value_length(lists))
    return int(modes[0]["mode"].as_py()) if len(modes) else None


def unwrap_column(column: pa.Array) -> pa.Array:
    """Return `column` without dictionary encoding, and a list column without its extension type.

    Dictionaries may differ between batches, and an Arrow file can hold only one for a column.
    """
    if not pa.types.is_dictionary(column.type):
        return getattr(column, "storage", column) if is_numeric_list(column.type) else column
    values = column.dictionary
    return values.cast(PLAIN_TYPE_BY_VIEW_TYPE.get(values.type, values.type)).take(column.indices)


def convert_to_arrow(column: Column) -> pa.Array:
    """Return a list of strings, a NumPy vector or a chunked array as one Arrow array."""
    if isinstance(column, pa.ChunkedArray):
        return column.combine_chunks()
    if isinstance(column, np.ndarray) and column.dtype.kind in "OU":
        return pa.array(column.tolist(), pa.string())
    if isinstance(column, np.ndarray):
        return pa.array(column.astype(column.dtype.newbyteorder("="), copy=False))
    return pa.array(column, pa.string()) if isinstance(column, list) else column


def cast_to_text(column: Column) -> pa.Array:
    """Return any flat `column` as strings. Bytes that are not UTF-8 become hexadecimal."""
    if isinstance(column, pa.StringArray):
        return column
    column = unwrap_column(convert_to_arrow(column))
    column = getattr(column, "storage", column)
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        values = column.cast(pa.binary()).to_pylist()
        return pa.array([None if value is None else value.hex() for value in values], pa.string())
