"""Parquet, read a few pages at a time however large its row groups are."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO

import pyarrow.parquet as pq

from converter.tables.batch import Batch, CellBatch, choose_batch_size
from converter.tables.formats.arrow_reading import (
    convert_read_errors,
    convert_to_cells,
    open_native_file,
)
from converter.tables.formats.arrow_writing import open_arrow_writer
from converter.tables.formats.parquet_size import check_page_sizes
from converter.tables.formats.sources import Source
from converter.tables.limits import Limits
from converter.tables.points import convert_to_batches
from converter.tables.reply import ReplyWriter
from converter.tables.schema.arrow_types import get_fixed_width, is_flat_type, is_numeric_list
from converter.tables.schema.columns import Shape


def read_batches(
    source: Source,
    shape: Shape,
    limits: Limits,
    row_groups: Sequence[int] | None = None,
    start_row: int = 0,
) -> Iterator[Batch]:
    """Read a model's points from a whole file, or from some of its row groups.

    Parameters
    ----------
    source : bytes or Path
    shape : Shape
    limits : Limits
    row_groups : sequence of int or None
        None reads all.
    start_row : int
        The index in the file of the first row of `row_groups`.

    Returns
    -------
    iterator of Batch

    Raises
    ------
    PointsError
        If the file is corrupt, lacks a feature, or exceeds `limits`.
    """
    return convert_to_batches(read_cells(source, shape, limits, row_groups, start_row), shape)


def read_cells(
    source: Source,
    shape: Shape,
    limits: Limits,
    row_groups: Sequence[int] | None = None,
    start_row: int = 0,
) -> Iterator[CellBatch]:
    """Yield the cells of `source`. The parameters are those of `read_batches`."""
    with open_native_file(source) as file, convert_read_errors("Parquet"):
        table = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        metadata, schema = table.metadata, table.schema_arrow
        limits.check_size(metadata.num_rows, metadata.num_columns)
        # A model that finds its features by name needs no column of lists.
        matches_by_name = (
            shape.n_features and shape.feature_names and {*shape.feature_names} <= {*schema.names}
        )
        fields = [
            field
            for field in schema
            if is_flat_type(field.type) or (not matches_by_name and is_numeric_list(field.type))
        ]
        list_widths = [get_fixed_width(f.type) for f in fields if is_numeric_list(f.type)]
        limits.check_size(metadata.num_rows, sum(list_widths))
        row_width = _estimate_values_per_row(metadata) if list_widths else len(fields)
        batch_size = choose_batch_size(row_width)
        if limits.unpacked_bytes is not None:
            max_row_bytes = check_page_sizes(file, metadata, limits, reads_lists=bool(list_widths))
            batch_size = min(batch_size, max(limits.unpacked_bytes // max(max_row_bytes, 1), 1))
        names = None if len(fields) == len(schema) else [field.name for field in fields]
        batches = table.iter_batches(batch_size, row_groups, names, use_threads=False)
        yield from convert_to_cells(schema, batches, lambda: metadata.num_rows, limits, start_row)


def read_row_group_sizes(source: Source) -> list[int]:
    """Return the row count of each row group, or raise a `PointsError` if `source` is corrupt."""
    with open_native_file(source) as file, convert_read_errors("Parquet"):
        metadata = pq.read_metadata(file)
    return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]


def open_writer(file: BinaryIO) -> AbstractContextManager[ReplyWriter]:
    """Return a context that writes replies to `file` as Parquet."""
    # Coordinates seldom repeat, so dictionary encoding would cost time and save nothing.
    return open_arrow_writer(lambda schema: pq.ParquetWriter(file, schema, use_dictionary=False))


def _estimate_values_per_row(metadata: pq.FileMetaData) -> int:
    if not metadata.num_row_groups:
        return 1
    group = metadata.row_group(0)
    value_count = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(value_count // max(group.num_rows, 1))
