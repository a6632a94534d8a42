"""Parsing of numbers from text cells, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converter.errors import PointsError
from converter.tables.batch import Matrix
from converter.tables.messages import describe_non_number
from converter.tables.schema.missing import MISSING_PATTERN, MISSING_TOKENS

# For a column's name or index, the error about its first cell that is not a number.
ErrorsByColumn = dict[str | int, PointsError]

NUMBER_PATTERN = r"(?i)^[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_THOUSANDS_PATTERN = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_REPLACEMENTS = {
    r"(?i)^true$": "1",
    r"(?i)^false$": "0",
    "^\N{MINUS SIGN}": "-",
    MISSING_PATTERN: "nan",
}
_NUMERIC_CELL = re.compile(
    "|".join(
        pattern.removeprefix("(?i)")
        for pattern in (NUMBER_PATTERN, MISSING_PATTERN, "^(true|false)$")
    ),
    re.IGNORECASE,
)


def is_numeric_cell(cell: str) -> bool:
    """Return whether the stripped `cell` is a number, a boolean or a non-empty missing token."""
    return bool(cell and _NUMERIC_CELL.match(cell.replace("\N{MINUS SIGN}", "-")))


def parse_number(cell: str) -> float:
    """Return the number in `cell`, or NaN. A comma is read as the decimal mark."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


class NumberParser:
    """Parses the batches of one table, and requires one decimal mark in all of them.

    Parameters
    ----------
    column_names : sequence of str or int
        For error messages.
    comma_is_decimal : bool
        Whether "1,234" is known to be a fraction. Otherwise other cells must show that it is.
    errors : dict or None
        If given, each column's first invalid cell is recorded in it, and invalid cells read as 0.
    """

    def __init__(
        self,
        column_names: Sequence[str | int],
        comma_is_decimal: bool,
        errors: ErrorsByColumn | None = None,
    ) -> None:
        self._column_names = column_names
        self._comma_is_decimal = comma_is_decimal
        self._errors = errors
        self._decimal_mark: str | None = None
        self._has_missing_values = False

    def parse_columns(self, columns: Sequence[pa.Array]) -> Matrix:
        """Parse one batch.

        Parameters
        ----------
        columns : sequence of Arrow string arrays

        Returns
        -------
        ndarray of shape (n_rows, len(columns))
            NaN for a missing value.

        Raises
        ------
        PointsError
            For the first cell that is not a number, unless `errors` was given.
        """
        # One Arrow call for each column would take most of a wide table's time.
        cells = pa.concat_arrays(columns)
        try:
            numbers = self._cast_plain_cells(cells)
        except pa.ArrowInvalid:
            numbers = self._normalize_cells(cells).cast(pa.float64())
        by_column = numbers.to_numpy(zero_copy_only=False).reshape(len(columns), -1)
        return np.array(by_column.T, order="C")

    def _cast_plain_cells(self, raw_cells: pa.Array) -> pa.Array:
        """The fast path. Raise `ArrowInvalid` unless every cell is a bare number or token."""
        cells, mark = raw_cells, self._decimal_mark
        if mark != ".":
            content = bytes(cells.buffers()[2] or b"")
            if b"." in content:
                if mark:
                    raise pa.ArrowInvalid("a decimal point among decimal commas")
                mark = "."
            elif b"," in content and (mark or self._comma_is_decimal):
                mark, cells = ",", pc.replace_substring(cells, ",", ".")
        if self._has_missing_values:
            is_missing = pc.is_in(cells, pa.array(MISSING_TOKENS))
            cells = pc.if_else(is_missing, pa.scalar(None, pa.string()), cells)
        try:
            numbers = cells.cast(pa.float64())
        except pa.ArrowInvalid:
            if self._has_missing_values:
                raise
            self._has_missing_values = True
            return self._cast_plain_cells(raw_cells)
        self._decimal_mark = mark
        return numbers

    def _normalize_cells(self, cells: pa.Array) -> pa.Array:
        """Rewrite `cells` as strings that Arrow casts to float64."""
        cells = pc.utf8_trim_whitespace(cells)
        is_other = pc.invert(pc.match_substring_regex(cells, NUMBER_PATTERN))
        if is_other.true_count:
            others = cells.filter(is_other)
            for pattern, replacement in _REPLACEMENTS.items():
                others = pc.replace_substring_regex(
                    others, pattern, replacement, max_replacements=1
                )
            cells = pc.replace_with_mask(cells, is_other.fill_null(False), others)
            is_invalid = pc.invert(pc.match_substring_regex(cells, NUMBER_PATTERN))
            remedy = "correct the value, or leave the column out"
            cells = self._reject_cells(cells, is_invalid, remedy)
        has_comma, has_point = pc.match_substring(cells, ","), pc.match_substring(cells, ".")
        if not self._decimal_mark and has_comma.true_count > has_point.true_count:
            is_grouped = pc.match_substring_regex(cells, _THOUSANDS_PATTERN)
            if not self._comma_is_decimal and is_grouped.true_count == has_comma.true_count:
                remedy = "its comma may mark thousands or decimals, so use a decimal point"
                return self._reject_cells(cells, has_comma, remedy)
            self._decimal_mark = ","
        elif not self._decimal_mark and has_point.true_count:
            self._decimal_mark = "."
        mark = self._decimal_mark
        remedy = f"other values have {mark!r} as their decimal mark, so write it like them"
        cells = self._reject_cells(cells, has_point if mark == "," else has_comma, remedy)
        return pc.replace_substring(cells, ",", ".") if has_comma.true_count else cells

    def _reject_cells(self, cells: pa.Array, is_invalid: pa.Array, remedy: str) -> pa.Array:
        """Raise for the first invalid cell, or record each column's first and replace all by 0."""
        if not is_invalid.true_count:
            return cells
        mask = is_invalid.fill_null(False).to_numpy(zero_copy_only=False)
        mask = mask.reshape(len(self._column_names), -1)
        columns = np.flatnonzero(mask.any(axis=1)).tolist()
        for row, column in sorted(zip(mask[columns].argmax(axis=1), columns, strict=True)):
            name, cell = self._column_names[column], cells[column * mask.shape[1] + row].as_py()
            error = PointsError(describe_non_number(repr(cell[:40]), name, remedy), int(row))
            if self._errors is None:
                raise error
            self._errors.setdefault(name, error)
        return pc.if_else(is_invalid, "0", cells)
