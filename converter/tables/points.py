"""Conversion of Arrow columns to a model's points, for every format that pyarrow holds."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from converter.errors import PointsError
from converter.model.info import TextFeature
from converter.tables.batch import Batch, CellBatch, Matrix, locate_row_errors
from converter.tables.messages import format_count
from converter.tables.schema.arrow_types import (
    cast_to_text,
    find_modal_length,
    is_numeric_list,
    is_numeric_type,
)
from converter.tables.schema.categories import encode_categories, mark_encoded
from converter.tables.schema.columns import ColumnSelection, Shape, select_columns
from converter.tables.schema.kinds import is_row_counter
from converter.tables.schema.numbers import ErrorsByColumn, NumberParser

_TOTAL_LABEL = re.compile(r"(?i)\b(total\w*|sum(s|a|me|ma)?)\b")
_TOTAL_TOLERANCE = 1e-3  # Relative. A total may be that of the values before they were rounded.


def convert_to_batches(cell_batches: Iterator[CellBatch], shape: Shape) -> Iterator[Batch]:
    """Select a model's features among a table's columns, and convert them to points.

    Parameters
    ----------
    cell_batches : iterator of CellBatch
        At least one.
    shape : Shape

    Yields
    ------
    Batch
        One for each of `cell_batches`.

    Raises
    ------
    PointsError
        If a feature is missing, a cell is invalid, or a text file ends in a row of totals.
    """
    first = next(cell_batches)
    line_finder, feature_count = first.line_finder, shape.n_features or 0
    with locate_row_errors(0, line_finder):
        selection = _select_columns(first, shape)
    reader = PointReader(first, selection.features, feature_count, shape.text_features)
    totals = TotalsDetector(feature_count, shape.text_features)
    label_indices = [*selection.passthrough.values()]
    label_indices += [selection.features[feature.position] for feature in shape.text_features]
    # The reply keeps an index level even if it is a feature.
    features = zip(selection.feature_names or (), selection.features, strict=False)
    index_features = {name: index for name, index in features if name in first.index_names}
    passthrough_indices = selection.passthrough | index_features
    for cells in chain([first], cell_batches):
        with locate_row_errors(cells.start_row, line_finder):
            points = reader.read_points(cells.columns)
        yield Batch(
            points,
            {name: cells.columns[index] for name, index in passthrough_indices.items()},
            selection.feature_names,
            cells.start_row,
            line_finder,
            cells.estimated_row_count,
            cells.pandas_index,
        )
        if line_finder:
            totals.add_rows(points, [cells.columns[index] for index in label_indices])
    with locate_row_errors(0, line_finder):
        totals.check_last_row()


def _select_columns(cells: CellBatch, shape: Shape) -> ColumnSelection:
    columns, names = cells.columns, cells.column_names
    list_lengths = {
        index: find_modal_length(columns[index])
        for index in cells.text_columns
        if is_numeric_list(columns[index].type)
    }
    counters = []
    if len(columns) > (shape.n_features or 0) and not (names and shape.feature_names):
        counters = [index for index, column in enumerate(columns) if is_row_counter(column)]
    return select_columns(
        shape, names or len(columns), cells.text_columns, cells.index_names, list_lengths, counters
    )


class TotalsDetector:
    """Detects a last row that is labelled as a total, and holds the sums of the rows above it.

    Parameters
    ----------
    feature_count : int
    text_features : sequence of TextFeature
        Their codes are not compared.
    """

    def __init__(self, feature_count: int, text_features: Sequence[TextFeature] = ()) -> None:
        self._is_numeric = np.ones(feature_count, bool)
        self._is_numeric[[feature.position for feature in text_features]] = False
        self._sums = self._last_point = np.zeros(feature_count)
        self._label_columns: Sequence[pa.Array] = ()
        self._row_count = 0

    def add_rows(self, points: Matrix, label_columns: Sequence[pa.Array]) -> None:
        """Add consecutive `points`, and their columns in which the word "total" may occur."""
        if not len(points):
            return
        with np.errstate(all="ignore"):
            sums = np.einsum("ij->j", points)  # Several times faster than nansum.
            self._sums = self._sums + (np.nansum(points, axis=0) if np.isnan(sums).any() else sums)
        self._last_point, self._label_columns = points[-1].copy(), label_columns
        self._row_count += len(points)

    def check_last_row(self) -> None:
        """Raise a `PointsError` if the last row that was added is a row of totals."""
        labels = (str(column[-1].as_py()) for column in self._label_columns)
        if self._row_count <= 2 or not any(map(_TOTAL_LABEL.search, labels)):
            return
        # A row of totals may leave a column empty, or hold its mean. A zero is no evidence.
        is_evidence = self._is_numeric & (np.nan_to_num(self._last_point) != 0)
        is_sum = np.isclose(self._sums / 2, self._last_point, rtol=_TOTAL_TOLERANCE)[is_evidence]
        if 2 * is_sum.sum() > len(is_sum):
            raise PointsError("holds the columns' totals; delete it", self._row_count - 1)


class PointReader:
    """Converts the feature columns of one table's batches to matrices.

    Parameters
    ----------
    first : CellBatch
        The table's first batch, which gives the columns' names and types.
    feature_indices : sequence of int
        The feature columns, or the one column of lists that holds all features.
    feature_count : int
    text_features : sequence of TextFeature
    errors : dict or None
        If given, a cell that is not a number is recorded in it and read as 0.
    """

    def __init__(
        self,
        first: CellBatch,
        feature_indices: Sequence[int],
        feature_count: int,
        text_features: Sequence[TextFeature] = (),
        errors: ErrorsByColumn | None = None,
    ) -> None:
        self._feature_indices, self._feature_count = feature_indices, feature_count
        self._text_features = text_features
        header = first.column_names
        self._names = [header[index] for index in feature_indices] if header else None
        self._numeric_positions: list[int] = []
        self._string_positions: list[int] = []  # Numbers that must be parsed.
        text_positions = {feature.position for feature in text_features}
        for position, index in enumerate(feature_indices):
            if position not in text_positions:
                is_numeric = is_numeric_type(first.columns[index].type)
                (self._numeric_positions if is_numeric else self._string_positions).append(position)
        labels = [(self._names or feature_indices)[position] for position in self._string_positions]
        self._parser = NumberParser(labels, first.comma_is_decimal, errors)

    def read_points(self, columns: Sequence[pa.Array]) -> Matrix:
        """Convert one batch.

        Parameters
        ----------
        columns : sequence of Arrow arrays
            All columns of the batch.

        Returns
        -------
        ndarray of shape (n_rows, feature_count)

        Raises
        ------
        PointsError
            For an invalid number, category or list length.
        """
        columns = [columns[index] for index in self._feature_indices]
        if is_numeric_list(columns[0].type):
            return self._flatten_lists(columns[0])
        if len(self._numeric_positions) == self._feature_count:
            return _stack_columns(columns)
        if len(self._string_positions) == self._feature_count:
            return self._parser.parse_columns(list(map(cast_to_text, columns)))
        points = np.empty((len(columns[0]), self._feature_count))
        if positions := self._numeric_positions:
            points[:, positions] = _stack_columns([columns[position] for position in positions])
        if positions := self._string_positions:
            texts = [cast_to_text(columns[position]) for position in positions]
            points[:, positions] = self._parser.parse_columns(texts)
        for feature in self._text_features:
            points[:, feature.position] = self._encode_column(columns[feature.position], feature)
        return mark_encoded(points, self._text_features)

    def _flatten_lists(self, lists: pa.Array) -> Matrix:
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if (invalid_rows := np.flatnonzero(lengths != self._feature_count)).size:
            row, column = int(invalid_rows[0]), (self._names or self._feature_indices)[0]
            raise PointsError(
                f"has {format_count(lengths[row], 'value')} in column {column!r:.42}, and a point "
                f"has {self._feature_count}; correct the list, or remove the row",
                row,
            )
        return _stack_columns([lists.flatten()]).reshape(-1, self._feature_count)

    def _encode_column(self, column: pa.Array, feature: TextFeature) -> Matrix:
        """Return the category codes, looking up each distinct cell once."""
        encoded = cast_to_text(column).dictionary_encode("encode")
        cells, indices = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        if pa.types.is_floating(column.type):
            cells = [None if cell == "nan" else cell for cell in cells]
        try:
            codes: Matrix = encode_categories(cells, feature, self._names)[indices]
        except PointsError as error:
            raise PointsError(error.problem, int(np.argmax(indices == error.row))) from None
        return codes


def _stack_columns(columns: list[pa.Array]) -> Matrix:
    """Return numeric `columns` as a C-contiguous float64 matrix, with NaN for null."""
    doubles = [
        column if column.type == pa.float64() else column.cast(pa.float64(), safe=False)
        for column in columns
    ]
    if not len(doubles[0]):
        return np.empty((0, len(doubles)))
    table = pa.record_batch(doubles, names=[""] * len(doubles))
    return np.array(table.to_tensor(null_to_nan=True), copy=None)
