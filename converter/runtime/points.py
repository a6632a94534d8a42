"""Conversion and validation of the points that a Python program passes to `Embedder`.

`PointValidator` holds the rules for a float64 matrix. `InputPoints` converts any other container
to such a matrix, a slice at a time, and then applies them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converter.errors import PointsError
from converter.model.arrays import Floats
from converter.model.finite import FLOAT64, all_finite, require_finite
from converter.model.info import UNREACHABLE, DiscreteFeature, ModelInfo
from converter.model.metric import get_metric_traits
from converter.tables import (
    Matrix,
    Shape,
    encode_categories,
    format_names,
    mark_encoded,
    select_columns,
)
from converter.tables.batch import locate_error
from converter.tables.schema.categories import EncodedPoints
from converter.tables.schema.columns import check_row_width
from converter.tables.schema.names import match_columns

_NON_FINITE_REMEDY = "send a finite number"
_LIST_TYPES = list, tuple
_UNCONVERTED_TYPES = *_LIST_TYPES, EncodedPoints


class PointValidator:
    """Checks float64 matrices against one model.

    Parameters
    ----------
    info : ModelInfo
    """

    def __init__(self, info: ModelInfo) -> None:
        self._feature_count, self._feature_names = info.n_features, info.feature_names
        self._discrete_features = info.discrete_features
        self._matrix_type = EncodedPoints if info.text_features else np.ndarray
        self._allows_missing: Any = info.allows_missing
        if info.required_features:
            self._allows_missing = np.ones(info.n_features, bool)
            self._allows_missing[list(info.required_features)] = False

    def try_validate(self, X: Any, max_rows: int) -> bool:
        """Validate `X` if it is a small matrix that needs no conversion: the single-row fast path.

        Parameters
        ----------
        X : object
        max_rows : int

        Returns
        -------
        bool
            True if `X` is valid as it is. False if it must go through `InputPoints`.

        Raises
        ------
        PointsError
            As `validate_matrix` does.
        """
        if type(X) is not self._matrix_type or X.ndim != 2 or X.dtype != FLOAT64:
            return False
        if not 0 < len(X) <= max_rows:
            return False
        self.validate_matrix(X)
        return True

    def validate_matrix(self, matrix: Floats) -> None:
        """Check the width and the values of a matrix.

        Parameters
        ----------
        matrix : float64 ndarray of shape (n_rows, n_columns)

        Raises
        ------
        PointsError
            For the wrong width, infinity, a missing value that the model does not impute, or a
            number that its encoder rejects.
        """
        check_row_width(matrix.shape[1], self._feature_count, 0)
        if not all_finite(matrix):
            names = self._feature_names
            require_finite(matrix, self._allows_missing, names, remedy=_NON_FINITE_REMEDY)
        for feature in self._discrete_features:
            self._check_discrete_values(matrix[:, feature.position], feature)

    def _check_discrete_values(self, column: Floats, feature: DiscreteFeature) -> None:
        if (is_unknown := ~np.isin(column, feature.values) & ~np.isnan(column)).any():
            row, names = int(is_unknown.argmax()), self._feature_names
            name = names[feature.position] if names else feature.position
            choices = format_names([f"{value:.15g}" for value in feature.values])
            raise PointsError(
                f"has {column[row]:.15g} in column {name!r:.42}, which the model was not fitted "
                f"on; use one of {choices}",
                row,
            )


class InputPoints:
    """A caller's points, of which `row_count` can be read as validated float64 matrices.

    Parameters
    ----------
    X : array, list of rows, list of dicts, DataFrame, pyarrow table or sparse matrix
        Named columns are selected by the rules for a file's header.
    info : ModelInfo

    Raises
    ------
    PointsError
        If `X` is not two-dimensional, or lacks a feature.
    """

    def __init__(self, X: Any, info: ModelInfo) -> None:
        self._info, self._validator = info, PointValidator(info)
        self._column_indices: list[int] | None = None
        if hasattr(X, "tocsr"):
            X = X.tocsr()
        elif hasattr(X, "schema") and hasattr(X, "column_names"):  # A pyarrow table.
            X = X.select(_select_features(X.column_names, info))
            X = X if info.text_features else np.asarray(X)
        elif hasattr(X, "columns"):
            if any(isinstance(name, str) for name in X.columns):
                self._column_indices = _select_features(list(X.columns), info)
        elif not isinstance(X, _UNCONVERTED_TYPES):
            X = np.asarray(X)
        shape = (len(X), None) if isinstance(X, _LIST_TYPES) else X.shape
        if len(shape) != 2:
            raise PointsError(f"the points have shape {shape}; pass rows, as in [[1, 2, 3]]")
        self._rows, self.row_count = X, int(shape[0])

    def read_rows(self, start: int, stop: int) -> Floats:
        """Convert and validate a slice.

        Parameters
        ----------
        start, stop : int
            Row indices.

        Returns
        -------
        float64 ndarray of shape (n_rows, n_features)
            With codes for text features.

        Raises
        ------
        PointsError
            Names the first invalid row.
        """
        info = self._info
        if start >= min(stop, self.row_count):
            return np.empty((0, info.n_features))
        try:  # A context manager would add a microsecond to a single row.
            rows = self._slice_rows(start, stop)
            if info.text_features and not isinstance(rows, EncodedPoints):
                rows = self._encode_text_features(rows)
            matrix = _convert_to_floats(rows)
            if matrix is None or matrix.ndim != 2:
                raise self._find_malformed_row(rows)
            self._validator.validate_matrix(matrix)
        except PointsError as error:
            raise locate_error(error, start, None) from None
        return mark_encoded(matrix, info.text_features)

    def read_sparse_rows(self, start: int, stop: int) -> Any:
        """Like `read_rows`, but return a float64 CSR array. `X` must be sparse."""
        from scipy.sparse import csr_array

        rows = self._rows[start:stop]
        if not rows.shape[0] or rows.dtype.kind == "c":
            return self.read_rows(start, stop)
        check_row_width(rows.shape[1], self._info.n_features, start)
        rows = csr_array(rows, dtype=np.float64)
        rows.sum_duplicates()  # The slice is a copy.
        names = self._info.feature_names
        require_finite(rows, False, names, remedy=_NON_FINITE_REMEDY, first_row=start)
        return rows

    def _slice_rows(self, start: int, stop: int) -> Any:
        """Return dense rows that have only the features, in the model's order."""
        rows = self._rows[start:stop]
        if self._column_indices is not None:
            return getattr(rows, "iloc", rows)[:, self._column_indices]
        if isinstance(rows, _LIST_TYPES) and isinstance(self._rows[0], dict):
            return self._convert_records(rows)
        return self._densify_rows(rows) if hasattr(rows, "toarray") else rows

    def _convert_records(self, records: Sequence[Any]) -> list[list[Any]]:
        if not (feature_names := self._info.feature_names):
            raise PointsError(
                "the points are records, and the model has no feature names; "
                f"send each point as a list of {self._info.n_features} values"
            )
        rows, previous_keys, indices = [], None, []
        for row, record in enumerate(records):
            if not isinstance(record, dict):
                problem = f"is {record!r:.80}; each row must be a record, like the first"
                raise PointsError(problem, row)
            if (keys := list(record)) != previous_keys:
                try:
                    previous_keys, indices = keys, match_columns(keys, feature_names)
                except PointsError as error:
                    raise PointsError(f"does not match the model: {error}", row) from None
            rows.append([record[keys[index]] for index in indices])
        return rows

    def _densify_rows(self, rows: Any) -> Any:
        if not get_metric_traits(self._info.metric).precomputed:
            return rows.toarray()
        # In a sparse distance matrix, an absent entry is not a neighbor. scikit-learn breaks ties
        # by stored order, which adding a few units in the last place preserves.
        entries, distances = rows.tocoo(), np.full(rows.shape, UNREACHABLE)
        order = np.lexsort([entries.data, entries.row])
        row_indices, values = entries.row[order], entries.data[order].astype(np.float64)
        ranks = np.arange(len(row_indices)) - row_indices.searchsorted(row_indices)
        distances[row_indices, entries.col[order]] = values + ranks * np.spacing(values)
        return distances

    def _encode_text_features(self, rows: Any) -> NDArray[np.object_]:
        info = self._info
        cells = _convert_to_objects(rows) if hasattr(rows, "columns") else np.array(rows, object)
        if cells.shape[1:] != (info.n_features,):
            for row, values in enumerate(cells):
                check_row_width(np.array(values, object).size, info.n_features, row)
            raise self._find_malformed_row(cells)
        for feature in info.text_features:
            column = cells[:, feature.position]
            column[:] = encode_categories(column, feature, info.feature_names)
        return cells

    def _find_malformed_row(self, rows: Any) -> PointsError:
        """Return or raise the error for the first row that is not `n_features` real numbers."""
        for row, cells in enumerate(rows.to_numpy() if hasattr(rows, "columns") else rows):
            values = _convert_to_floats(cells)
            if values is None or values.ndim != 1:
                return PointsError(f"is not a list of real numbers: {cells!r:.80}", row)
            check_row_width(len(values), self._info.n_features, row)
        return PointsError("the points are not rows of real numbers")


def _select_features(column_names: Sequence[object], info: ModelInfo) -> list[int]:
    return select_columns(Shape.from_model(info), list(map(str, column_names))).features


def _convert_to_objects(frame: Any) -> NDArray[np.object_]:
    """Return a frame's cells, each in its column's type, with None for every missing value."""
    if hasattr(frame, "isna"):
        cells = np.array(frame.astype(object).to_numpy())
        cells[frame.isna().to_numpy()] = None
        return cells
    if hasattr(frame, "column_names"):
        return np.array([column.to_pylist() for column in frame.columns], object).T
    return np.array(frame.to_numpy(), object)


def _convert_to_floats(rows: Any) -> Matrix | None:
    """Return `rows` as a C-contiguous float64 array, or None if they are not real numbers."""
    try:
        array = np.asarray(rows)
        return array.astype(np.float64, "C", copy=False) if array.dtype.kind in "biufO" else None
    except (TypeError, ValueError, OverflowError):
        return _convert_to_floats(_convert_to_objects(rows)) if hasattr(rows, "columns") else None
