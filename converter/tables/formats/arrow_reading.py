"""Conversion of Arrow record batches to cell batches, for the formats that pyarrow reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converter.errors import PointsError
from converter.tables.batch import CellBatch, choose_batch_size
from converter.tables.formats.pandas_index import read_pandas_index
from converter.tables.formats.sources import Source
from converter.tables.limits import MAX_LINE_BYTES, LimitError, Limits
from converter.tables.messages import format_names
from converter.tables.schema.arrow_types import (
    PLAIN_TYPE_BY_VIEW_TYPE,
    get_fixed_width,
    is_flat_type,
    is_numeric_list,
    is_numeric_type,
    unwrap_column,
)


def open_native_file(source: Source) -> pa.NativeFile:
    """Open `source` for pyarrow. A memory map's pages would count as the process's memory."""
    return pa.OSFile(str(source)) if isinstance(source, Path) else pa.BufferReader(source)


@contextmanager
def convert_read_errors(format_name: str) -> Iterator[None]:
    """Raise a `PointsError` that names `format_name` in place of an error about corrupt data."""
    try:
        yield
    except PointsError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise PointsError(
            f"the data cannot be read as {format_name} ({str(error)[:200]!r}); "
            "check its format, and that it is complete"
        ) from None


def convert_to_cells(
    schema: pa.Schema,
    record_batches: Iterable[pa.RecordBatch],
    count_rows: Callable[[], int],
    limits: Limits,
    start_row: int = 0,
) -> Iterator[CellBatch]:
    """Validate record batches, and keep their flat columns and their lists of numbers.

    Parameters
    ----------
    schema : pyarrow.Schema
        Of the whole file.
    record_batches : iterable of pyarrow.RecordBatch
        They may omit any nested column.
    count_rows : callable
        Returns the file's row count. Called only for a named pandas `RangeIndex`.
    limits : Limits
    start_row : int
        The index in the file of the first row.

    Yields
    ------
    CellBatch
        At least one.

    Raises
    ------
    PointsError
        If every column is nested, or the data exceeds `limits`.
    """
    limits.check_size(columns=sum(map(get_fixed_width, schema.types)))
    all_names = set(schema.names)
    pandas_index, range_columns = read_pandas_index(schema, count_rows)
    expanded_bytes = 0
    for batch in _resize_batches(schema, record_batches, limits):
        types, names = batch.schema.types, batch.schema.names
        non_numeric = {i for i, data_type in enumerate(types) if not is_numeric_type(data_type)}
        dropped = {
            i for i in non_numeric if not (is_flat_type(types[i]) or is_numeric_list(types[i]))
        }
        kept = [index for index in range(len(types)) if index not in dropped]
        columns = (batch.select(kept) if dropped else batch).columns
        names = [*(names[index] for index in kept), *range_columns]
        text_columns = {position for position, index in enumerate(kept) if index in non_numeric}
        if limits.unpacked_bytes is not None:
            expanded_bytes += sum(_compute_expanded_size(columns[index]) for index in text_columns)
            limits.check_size(unpacked_bytes=expanded_bytes)
        for index in text_columns:
            _check_cell_sizes(columns[index], names[index], start_row)
            columns[index] = unwrap_column(columns[index])
        rows = slice(start_row, start_row + len(batch))
        columns += [pa.array(values[rows], pa.int64()) for values in range_columns.values()]
        if not names:
            raise PointsError(f"the data has only nested columns: {format_names(schema.names)}")
        yield CellBatch(
            columns,
            names,
            start_row,
            text_columns=text_columns,
            nested_names=sorted(all_names.difference(names)),
            pandas_index=pandas_index,
        )
        start_row += len(batch)


def _resize_batches(
    schema: pa.Schema, record_batches: Iterable[pa.RecordBatch], limits: Limits
) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in at least one batch, each of about `choose_batch_size` rows."""
    pending: list[pa.RecordBatch] = []
    row_count = yielded_count = byte_count = batch_size = 0
    for batch in record_batches:
        batch.validate(full=True)  # pyarrow's readers trust the offsets and indices in the file.
        row_count += len(batch)
        byte_count += batch.get_total_buffer_size()
        limits.check_size(row_count, batch.num_columns, byte_count)
        if not len(batch):
            continue
        if not batch_size:
            batch_size = choose_batch_size(max(batch.num_columns, byte_count // (8 * row_count)))
        pending.append(batch)
        if row_count - yielded_count >= batch_size:
            merged = pending[0] if len(pending) == 1 else pa.concat_batches(pending)
            for start in range(0, len(merged), batch_size):
                yield merged.slice(start, batch_size)
            pending, yielded_count = [], row_count
    if row_count > yielded_count:
        yield pa.concat_batches(pending)
    elif not row_count:
        yield pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)


def _check_cell_sizes(column: pa.Array, name: str, start_row: int) -> None:
    """Refuse a string that is longer than a CSV line may be, before parsing makes copies of it."""
    if column.get_total_buffer_size() > MAX_LINE_BYTES:
        is_too_long = pc.greater(_compute_cell_sizes(column), MAX_LINE_BYTES)
        if is_too_long.true_count:
            raise LimitError(
                f"has a value in column {name!r:.42} that is longer than the limit of "
                f"{MAX_LINE_BYTES:,} bytes; shorten it, or leave the column out",
                start_row + pc.index(is_too_long, True).as_py(),
            )


def _compute_expanded_size(column: pa.Array) -> int:
    """Return the bytes that `column` takes once it is unwrapped."""
    if is_numeric_list(column.type):
        return 8 * len(unwrap_column(column).flatten())
    arrays = [column, column.dictionary] if pa.types.is_dictionary(column.type) else [column]
    return int(max(pc.sum(_compute_cell_sizes(array), min_count=0).as_py() for array in arrays))


def _compute_cell_sizes(column: pa.Array) -> pa.Array:
    """Return each cell's bytes, counting a shared value wherever it is used. Null if not text."""
    column = getattr(column, "storage", column)
    if pa.types.is_dictionary(column.type):
        return _compute_cell_sizes(column.dictionary).take(column.indices)
    if column.type in PLAIN_TYPE_BY_VIEW_TYPE and len(column):
        views = np.frombuffer(column.buffers()[1], np.uint32, 4 * len(column), 16 * column.offset)
        return pa.array(views[::4])  # A view is 16 bytes, and begins with its length.
    try:
        return pc.binary_length(column)
    except pa.ArrowNotImplementedError:
        return pa.nulls(len(column), pa.int32())
