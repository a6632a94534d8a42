"""Inference of what a column holds, from the majority of its cells."""

import math
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converter.tables.batch import Column
from converter.tables.schema.arrow_types import (
    cast_to_text,
    find_modal_length,
    is_numeric_list,
    is_numeric_type,
)
from converter.tables.schema.missing import MISSING_PATTERN, MISSING_TOKENS
from converter.tables.schema.numbers import NUMBER_PATTERN
from converter.tables.schema.roles import ColumnKind

_SAMPLE_SIZE = 256  # Enough cells to find a column's majority.
_MIN_COUNTER_ROWS = 20  # Fewer measurements may be 1, 2, 3, ... by chance.
_DATE_PATTERN = r"^(\d{1,4}[-/.]\d{1,2}[-/.](\d{1,2}|\d{4})\b|\d{1,2}:\d\d|\d{4}-\d\d-\d\dT)"
_GROUPED_DIGITS = r"(\d{1,3}([.,'\x{2019} \x{a0}\x{202f}]\d{3})+|\d+)([.,]\d+)?(e[-+]?\d+)?"
# Includes currency, percentages and grouping. As text, such a column would be dropped silently.
_FORMATTED_NUMBER_PATTERN = (
    rf"{NUMBER_PATTERN}|^[-+(\x{{2212}}]?[$€£]? ?-?{_GROUPED_DIGITS}\s?[%€)]?$|^(true|false)$"
)


def infer_kind(column: Column) -> ColumnKind:
    """Classify a column by its type or, if it holds strings, by a sample of its cells.

    Parameters
    ----------
    column : Arrow array or ndarray

    Returns
    -------
    ColumnKind
        "lists" for numeric lists of mostly one length, and "nested" for other lists.
    """
    if isinstance(column, np.ndarray):
        return "numbers"
    if column.null_count == len(column) > 0:
        return "empty"
    if is_numeric_type(column.type):
        return "numbers"
    if is_numeric_list(column.type):
        length = find_modal_length(column)
        modal_count = pc.sum(pc.equal(pc.list_value_length(column), length)).as_py() or 0
        return (
            "lists" if length and 2 * modal_count >= len(column) - column.null_count else "nested"
        )
    if pa.types.is_temporal(column.type):
        return "dates"
    with suppress(pa.ArrowException, IndexError, TypeError):  # The fast path, for a wide table.
        if math.isfinite(column[:_SAMPLE_SIZE].cast(pa.float64())[0].as_py()):
            return "numbers"
    cells = cast_to_text(column).drop_null()
    cells = cells.filter(pc.invert(pc.is_in(cells, pa.array(MISSING_TOKENS))))
    if not len(cells):
        return "empty" if len(column) else "numbers"
    cells = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE_SIZE + 1))
    cells = pc.utf8_trim_whitespace(cells)
    number_count, date_count, missing_count = (
        pc.match_substring_regex(cells, pattern).true_count
        for pattern in (_FORMATTED_NUMBER_PATTERN, _DATE_PATTERN, MISSING_PATTERN)
    )
    if not (value_count := len(cells) - missing_count):
        return "empty"
    if 2 * number_count >= value_count:
        return "numbers"
    return "dates" if 2 * date_count >= value_count else "text"


def format_cells(column: Column) -> list[str]:
    """Return the cells of `column` as stripped strings, with "" for null."""
    if is_numeric_list(getattr(column, "type", None)):
        lengths = pc.list_value_length(column).to_pylist()
        return ["" if length is None else f"[{length} numbers]" for length in lengths]
    return [(text or "").strip() for text in cast_to_text(column).to_pylist()]


def is_row_counter(column: Column) -> bool:
    """Return whether `column` is 0, 1, 2, ... or 1, 2, 3, ... from its first row to its last."""
    row_count = len(column)
    if row_count < _MIN_COUNTER_ROWS or is_numeric_list(getattr(column, "type", None)):
        return False
    last_cell = str(column[-1]).strip().removesuffix(".0")
    start = {str(row_count - 1): 0, str(row_count): 1}.get(last_cell)
    if start is None:
        return False
    return format_cells(column) == list(map(str, range(start, start + row_count)))


def count_missing(column: Column) -> int:
    """Return the number of cells of `column` that are null, NaN or a missing-value token."""
    if isinstance(column, np.ndarray):
        return int(np.isnan(column).sum())
    if pa.types.is_string(column.type):
        is_missing = pc.is_in(column, pa.array([None, *MISSING_TOKENS]))
    else:
        is_missing = pc.is_null(column, nan_is_null=True)
    return int(pc.sum(is_missing, min_count=0).as_py())
