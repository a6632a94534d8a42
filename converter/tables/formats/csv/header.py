"""Detection of the header among a CSV file's first rows.

A row is the header only if it cannot be a point. If it can be either, the file is refused, and the
caller can specify which it is.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

import numpy as np

from converter.errors import PointsError
from converter.tables.schema.categories import is_category
from converter.tables.schema.columns import Shape
from converter.tables.schema.missing import is_missing
from converter.tables.schema.names import is_id_name, is_index_name, is_label_name, normalize_name
from converter.tables.schema.numbers import is_numeric_cell, parse_number

_MIN_ROWS_FOR_RANGE = 8  # Fewer rows do not show a column's range.
_SUSPECT_MAGNITUDE_RATIO = 20  # With fewer rows, a first row this much larger may be a header.
# A point's values are almost never evenly spaced, or monotonic, across this many columns.
_MIN_EVEN_RUN, _MIN_MONOTONIC_RUN = 6, 12
_MIN_PANDAS_COLUMNS = 8  # Nor are this many of them 0, 1, 2, ...
_SUSPECT_ODDS = 10_000  # Integers that are evenly spaced against these odds may be a header.


@dataclass
class CsvRow:
    """A non-blank row.

    Parameters
    ----------
    first_line, last_line : int
        1-based. They differ if a quoted cell has a line break.
    raw_cells : list of str
    """

    first_line: int
    last_line: int
    raw_cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells."""
        return len(self.raw_cells)

    @cached_property
    def cells(self) -> list[str]:
        """The cells without surrounding whitespace."""
        return [cell.strip() for cell in self.raw_cells]

    @cached_property
    def filled_count(self) -> int:
        """The number of non-empty cells."""
        return sum(map(bool, self.cells))

    @cached_property
    def numeric_cells(self) -> list[str]:
        """The numbers and missing-value tokens. "Na" is sodium, a column name."""
        return [cell for cell in self.cells if is_numeric_cell(cell) and cell != "Na"]


def find_header(rows: list[CsvRow], shape: Shape) -> CsvRow | None:
    """Find the row that names the columns.

    Parameters
    ----------
    rows : list of CsvRow
        The file's first rows.
    shape : Shape
        Its `header` overrides the detection.

    Returns
    -------
    CsvRow or None

    Raises
    ------
    PointsError
        If the first row of numbers can be a header or a point.
    """
    if shape.header is False:
        return None
    if header := _find_row_with_feature_names(rows, shape):
        return header
    text_rows = list(
        takewhile(lambda row: not (row.numeric_cells or _count_categories(row, shape)), rows)
    )
    data_rows = rows[len(text_rows) :]
    if shape.allows_only_text and not rows[0].cells[0]:  # pandas' unnamed index.
        return rows[0]
    if header := _find_text_header(text_rows, data_rows):
        return header
    if not data_rows:
        return rows[0] if shape.header or shape.allows_only_text else None
    first, *later_rows = data_rows
    is_header = shape.header or _is_numeric_header(first, later_rows)
    if not shape.header and (category_count := _count_categories(first, shape)):
        if 2 * category_count > first.filled_count - len(first.numeric_cells):
            return None
        if not (is_header or first.numeric_cells):
            is_header = None
    if is_header is None:
        raise PointsError(
            f"line {first.first_line} is {', '.join(first.cells[:20])[:40]}, which may be a header "
            "or a point; set header to true or false (--header or --no-header)"
        )
    return first if is_header else None


def _count_categories(row: CsvRow, shape: Shape) -> int:
    """Count the non-numeric cells that are categories. They identify a point that is all text."""
    if not shape.text_features:
        return 0
    categories = {
        cell
        for cell in set(row.cells) - {"", *row.numeric_cells}
        if any(is_category(cell, feature) for feature in shape.text_features)
    }
    return sum(cell in categories for cell in row.cells)


def _find_row_with_feature_names(rows: list[CsvRow], shape: Shape) -> CsvRow | None:
    """Return the row, above all points, that contains every name in `shape.feature_names`."""
    names = set(map(normalize_name, shape.feature_names or ()))
    names_are_indices = shape.n_features is None and all(map(str.isdigit, names))
    for row in rows if names and not names_are_indices else ():
        if names <= set(map(normalize_name, row.cells)):
            return row
        if len(row.numeric_cells) > 1:
            break
    return None


def _find_text_header(text_rows: list[CsvRow], data_rows: list[CsvRow]) -> CsvRow | None:
    """Return the one of `text_rows` with the most non-empty cells, unless it is a title."""
    # A comment is a header only if it fits the table, as in a file from numpy.savetxt.
    candidates = [
        row
        for row in text_rows
        if not data_rows
        or not row.cells[0].startswith("# ")
        or row.filled_count == data_rows[0].filled_count
    ]
    header = max(candidates, key=lambda row: row.filled_count, default=None)
    if header and header.filled_count == 1:  # A title, unless it names the only data column.
        width = data_rows[0].width if data_rows else 0
        return header if width == 1 or (width == 2 and not header.cells[0]) else None
    return header


def _is_numeric_header(first: CsvRow, later_rows: list[CsvRow]) -> bool | None:
    """Return whether `first`, which has numbers, names the columns, or None if it is ambiguous."""
    later_rows = [row for row in later_rows if row.width == first.width]
    # Text above a number, as in `age,height,2020`.
    name_count = sum(
        is_numeric_cell(lower) and not (is_numeric_cell(upper) or is_missing(upper))
        for upper, lower in zip(
            first.cells, later_rows[0].cells if later_rows else (), strict=False
        )
    )
    parsed = enumerate(map(parse_number, first.cells))
    numbers = {index: number for index, number in parsed if not math.isnan(number)}
    if name_count > len(numbers):
        return True
    values = list(numbers.values())
    if len(values) < 2 or not (
        _is_monotonic(values) or (later_rows and _has_integer_ids(first, later_rows[0]))
    ):
        return False
    corner = first.cells[0]
    is_corner_named = is_index_name(corner) or is_id_name(corner) or is_label_name(corner)
    if first.numeric_cells == list(map(str, range(len(values)))):  # pandas' default names.
        return len(values) >= _MIN_PANDAS_COLUMNS or is_corner_named or name_count > 0 or None
    if corner and is_corner_named and name_count:
        return True
    if not later_rows:
        return False
    table = np.array([[parse_number(row.cells[index]) for index in numbers] for row in later_rows])
    with np.errstate(all="ignore"):
        return _is_axis(np.array(values), table)


def _is_monotonic(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))


def _has_integer_ids(first: CsvRow, second: CsvRow) -> bool:
    """Return whether `first` has distinct integers, such as gene ids, and `second` no integer."""
    ids = first.numeric_cells
    return (
        all(map(str.isdigit, ids))
        and len(set(ids)) == len(ids)
        and not any(map(str.isdigit, second.numeric_cells))
    )


def _is_axis(values: np.ndarray, table: np.ndarray) -> bool | None:
    """Return whether `values`, such as wavelengths, are unlike the rows of `table`, or None."""
    low, high = np.fmin.reduce(table), np.fmax.reduce(table)
    is_even = _is_evenly_spaced(values) and not any(map(_is_evenly_spaced, table))
    is_monotonic = _is_monotonic(values.tolist())
    is_long_run = (
        is_monotonic
        and len(values) >= _MIN_MONOTONIC_RUN
        and not any(map(_is_monotonic, table.tolist()))
    )
    if len(table) >= _MIN_ROWS_FOR_RANGE:
        is_out_of_range = np.mean((values < 2 * low - high) | (values > 2 * high - low)) > 0.5
        is_only_integer_row = not (values % 1).any() and np.mean(table % 1 > 0) > 0.5
        if is_out_of_range and is_monotonic and (is_even or is_only_integer_row or is_long_run):
            return True
        is_suspect = is_out_of_range or (is_even and is_only_integer_row)
    else:
        largest = np.fmax.reduce(abs(table), axis=None)
        is_suspect = abs(values).min() > _SUSPECT_MAGNITUDE_RATIO * largest > 0
    is_improbable = is_even and (
        len(values) >= _MIN_EVEN_RUN or _estimate_odds(values, table) > _SUSPECT_ODDS
    )
    return None if is_suspect or is_long_run or is_improbable else False


def _estimate_odds(values: np.ndarray, table: np.ndarray) -> float:
    """Return the odds against a row of `table` being evenly spaced integers, as `values` are."""
    if (values % 1).any():
        return 1
    order = 1 if values[1] - values[0] == 1 else 2  # A step of 1 is a further coincidence.
    spread = np.median(np.nan_to_num(abs(np.diff(table, order)), posinf=0), axis=0)
    return float(np.prod(1 + spread))


def _is_evenly_spaced(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(len(steps) > 1 and np.ptp(steps) < 1e-6 * abs(steps[0]))
