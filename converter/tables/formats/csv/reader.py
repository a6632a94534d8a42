"""Parsing of a whole CSV file. Every cell stays a string, so an id such as 007 is preserved."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from converter.errors import PointsError
from converter.tables.batch import CellBatch, locate_row_errors, make_line_finder
from converter.tables.formats.arrow_reading import convert_read_errors, open_native_file
from converter.tables.formats.csv.layout import (
    CsvLayout,
    check_syntax,
    detect_layout,
    find_empty_row_line,
    read_line_numbers,
)
from converter.tables.formats.sources import Source
from converter.tables.limits import Limits
from converter.tables.schema.columns import Shape, check_row_width
from converter.tables.schema.missing import is_missing
from converter.tables.schema.numbers import is_numeric_cell


def read_cells(
    source: Source, shape: Shape, limits: Limits, separator: str | None = None
) -> Iterator[CellBatch]:
    """Read the table in a CSV file, without its titles and blank rows.

    Parameters
    ----------
    source : bytes or Path
    shape : Shape
    limits : Limits
    separator : str or None
        None detects it.

    Yields
    ------
    CellBatch
        Of string columns.

    Raises
    ------
    PointsError
        If the file is malformed or ambiguous, or exceeds `limits`.
    """
    layout = detect_layout(source, shape, limits, separator)
    line_number_reader = partial(read_line_numbers, layout)
    column_count = _count_used_columns(layout, shape)
    names = layout.header[:column_count] if layout.header else None
    if not names and column_count < (shape.n_features or 0):
        with locate_row_errors(0, lambda row: layout.sample[row].first_line):
            check_row_width(column_count, shape.n_features, 0)
    has_extra_columns = column_count > (shape.n_features or column_count)
    selects_by_position = has_extra_columns and not (names and shape.feature_names)
    text_columns = _find_text_columns(layout, column_count) if selects_by_position else ()
    # pandas keeps the space after a comma, so a model's categories may begin with it.
    is_padded = not shape.text_features and all(
        cell[:1] == " " for row in layout.sample for cell in row.raw_cells[1:column_count]
    )
    estimated_row_count = None
    if isinstance(layout.source, Path):
        estimated_row_count = layout.source.stat().st_size // layout.estimated_row_bytes
    start_row, parsed_row_count, is_syntax_checked = 0, 0, False
    for raw_batch in _parse_batches(layout, limits):
        parsed_row_count += len(raw_batch)
        limits.check_size(parsed_row_count, layout.column_count)
        batch = _drop_blank_rows(raw_batch)
        if shape.allows_missing and len(batch) < len(raw_batch):
            raise PointsError(
                f"line {find_empty_row_line(layout)} has only empty cells, so it may be a "
                "blank row or a point with every value missing; delete it, or write NaN in it"
            )
        columns = batch.columns
        if not is_syntax_checked and any(map(_has_line_break, columns)):
            check_syntax(layout)  # pyarrow lets a stray quote absorb later rows.
            is_syntax_checked = True
        if column_count < layout.column_count:
            with locate_row_errors(start_row, make_line_finder(line_number_reader)):
                _check_empty_columns(columns[column_count:])
        columns = columns[:column_count]
        yield CellBatch(
            [pc.utf8_ltrim(column, " ") for column in columns] if is_padded else columns,
            names,
            start_row,
            estimated_row_count,
            text_columns,
            read_line_numbers=line_number_reader,
            comma_is_decimal=layout.separator == ";",
            is_delimited=True,
        )
        start_row += len(batch)


def _has_line_break(column: pa.Array) -> bool:
    content = bytes(column.buffers()[2] or b"")
    return b"\n" in content or b"\r" in content


def _count_used_columns(layout: CsvLayout, shape: Shape) -> int:
    """Return the column count without the empty columns that trailing separators create."""
    rows = [layout.header or [], *(row.cells for row in layout.sample)]
    width = layout.column_count
    while width > (shape.n_features or 1) and not any(any(row[width - 1 : width]) for row in rows):
        width -= 1
    return width


def _find_text_columns(layout: CsvLayout, column_count: int) -> set[int]:
    """Return the columns in which most of the sample's non-missing cells are not numbers."""
    rows = [row.cells[:column_count] for row in layout.sample if row.width == layout.column_count]
    text_columns = set()
    for index, column in enumerate(zip(*rows, strict=True)):
        text_count = sum(map(bool, column)) - sum(map(is_numeric_cell, column))
        if text_count and 2 * text_count > len(column) - sum(map(is_missing, column)):
            text_columns.add(index)
    return text_columns


def _parse_batches(layout: CsvLayout, limits: Limits) -> Iterator[pa.RecordBatch]:
    names = [str(index) for index in range(layout.column_count)]
    # pyarrow's threads may keep the handler alive, so it must not reference the layout's source.
    blank_row_counter, separator = count(), layout.separator

    def skip_blank_row(row: csv.InvalidRow) -> str:
        is_blank = not row.text.replace(separator, "").replace('""', "").strip()
        return "skip" if is_blank and next(blank_row_counter) != limits.rows else "error"

    # A wide table needs several hundred rows in a block to amortize the work on each column.
    row_bytes = layout.estimated_row_bytes
    block_size = max(2**20, min(2**22, 512 * row_bytes), 16 * row_bytes)
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    options = (
        csv.ReadOptions(use_threads=False, block_size=block_size, column_names=names),
        csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_blank_row
        ),
        csv.ConvertOptions(column_types=schema),
    )
    with open_native_file(layout.source) as file, convert_read_errors("CSV"):
        file.seek(layout.skipped_bytes)
        try:
            batches = iter(csv.open_csv(file, *options) if file.tell() < file.size() else ())
            yield next(batches, None) or pa.RecordBatch.from_pylist([], schema)
            yield from batches
        except pa.ArrowInvalid:
            limits.check_size(next(blank_row_counter))
            check_syntax(layout)
            raise


def _drop_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    is_blank = None
    for column in batch.itercolumns():
        is_empty = _find_empty_cells(column)
        is_blank = is_empty if is_blank is None else pc.and_(is_blank, is_empty)
        if not is_blank.true_count:
            return batch
    return batch.filter(pc.invert(is_blank))


def _check_empty_columns(columns: list[pa.Array]) -> None:
    for column in columns:
        is_empty = _find_empty_cells(column)
        if is_empty.false_count:
            row = int(np.argmin(is_empty.to_numpy(zero_copy_only=False)))
            cell = column[row].as_py()[:40]
            raise PointsError(
                f"has {cell!r} after the last column; look for a stray separator", row
            )


def _find_empty_cells(column: pa.Array) -> pa.Array:
    """Return a mask of the cells that hold only whitespace."""
    return pc.invert(pc.binary_length(pc.utf8_trim_whitespace(column)).cast(pa.bool_()))
