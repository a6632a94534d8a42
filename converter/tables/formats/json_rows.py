"""Conversion of JSON values to points or cells, one row at a time."""

import json
import math
from array import array
from collections.abc import Iterable, Sequence
from types import NoneType
from typing import Any

import numpy as np
from simdjson import Array, Object

from converter.errors import PointsError
from converter.model.info import TextFeature
from converter.tables.batch import Batch, CellBatch, Matrix
from converter.tables.limits import Limits
from converter.tables.messages import describe_non_number, format_count, format_names
from converter.tables.schema.categories import encode_categories, mark_encoded
from converter.tables.schema.columns import ColumnSelection, Shape, check_row_width, select_columns

LIST_TYPES, OBJECT_TYPES = (Array, list), (Object, dict)
CONTAINER_TYPES = LIST_TYPES + OBJECT_TYPES
_NUMERIC_TYPES = {int, float, bool, NoneType}

Record = tuple[list[str], list[Any]]  # A row's keys and its values.


def convert_rows(rows: Any, shape: Shape) -> Matrix:
    """Convert lists of feature values to points.

    Parameters
    ----------
    rows : list or simdjson.Array
    shape : Shape

    Returns
    -------
    ndarray of shape (n_rows, n_features)

    Raises
    ------
    PointsError
        For a row of the wrong type or width, or an invalid value.
    """
    builder = _MatrixBuilder(shape)
    for row, values in enumerate(rows):
        if not isinstance(values, LIST_TYPES):
            raise PointsError(
                f"is {describe_value(values)}; each row must be a list of numbers", row
            )
        check_row_width(len(values), shape.n_features, row)
        builder.add_row(list(values))
    return builder.build_matrix()


def convert_records(
    records: Iterable[Record], row_count: int, shape: Shape, limits: Limits, is_ordered: bool
) -> Batch:
    """Convert records, whose keys may differ from row to row, to points and passthrough text.

    Parameters
    ----------
    records : iterable of (keys, values)
    row_count : int
    shape : Shape
    limits : Limits
    is_ordered : bool
        Whether the order of the keys is significant, as that of a JSON object's is not.

    Returns
    -------
    Batch

    Raises
    ------
    PointsError
        For a record that lacks a feature or has an invalid value, or too many distinct keys.
    """
    builder = _MatrixBuilder(shape)
    passthrough: dict[str, list[str | None]] = {}
    previous_keys, selection = None, ColumnSelection([], {}, None)
    for row, (keys, values) in enumerate(records):
        if keys != previous_keys:
            previous_keys, selection = keys, _select_keys(shape, keys, values, row, is_ordered)
            new_names = [name for name in selection.passthrough if name not in passthrough]
            column_count = (shape.n_features or 0) + len(passthrough) + len(new_names)
            limits.check_size(row_count, column_count)
            passthrough |= {name: [None] * row_count for name in new_names}
        point = [values[index] for index in selection.features]
        if selection.feature_names is None:  # One list holds all features.
            point = point[0] if isinstance(point[0], list) else point
            check_row_width(len(point), shape.n_features, row)
        builder.add_row(point, selection.feature_names)
        for name, index in selection.passthrough.items():
            passthrough[name][row] = format_scalar(values[index])
    feature_names = selection.feature_names and (shape.feature_names or selection.feature_names)
    return Batch(builder.build_matrix(), passthrough, feature_names)


def _select_keys(
    shape: Shape, keys: list[str], values: list[Any], row: int, is_ordered: bool
) -> ColumnSelection:
    list_lengths = {i: len(value) for i, value in enumerate(values) if _is_numeric_list(value)}
    text_columns = [i for i, value in enumerate(values) if type(value) not in _NUMERIC_TYPES]
    excluded_keys = []
    if not (is_ordered or shape.feature_names):  # Then only a list can be the point.
        if not list_lengths:
            raise PointsError(
                "the points are records, and the model has no feature names; "
                f"send each point as a list of {format_count(shape.n_features or 0, 'number')}"
            )
        excluded_keys = keys
    try:
        return select_columns(shape, keys, set(text_columns), set(excluded_keys), list_lengths)
    except PointsError as error:
        raise PointsError(f"does not match the model: {error}", row) from None


def _is_numeric_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _NUMERIC_TYPES.issuperset(map(type, value))


class _MatrixBuilder:
    """Collects points one row at a time, with NaN for null."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._values, self._row_count = array("d"), 0
        self._text_columns: list[tuple[TextFeature, list[Any]]] = [
            (feature, []) for feature in shape.text_features
        ]

    def add_row(self, values: list[Any], feature_names: list[str] | None = None) -> None:
        row = self._row_count
        self._row_count += 1
        for feature, cells in self._text_columns:
            if not isinstance(values[feature.position], CONTAINER_TYPES):
                cells.append(values[feature.position])
                values[feature.position] = None
        if not (types := set(map(type, values))) <= _NUMERIC_TYPES:
            index = next(i for i, value in enumerate(values) if type(value) not in _NUMERIC_TYPES)
            column = feature_names[index] if feature_names else index
            cell_text = describe_value(values[index])
            raise PointsError(describe_non_number(cell_text, column, "send a JSON number"), row)
        if NoneType in types:
            values = [math.nan if value is None else value for value in values]
        try:
            self._values.fromlist(values)
        except OverflowError:
            raise PointsError("has a number too large for 64 bits; check its source", row) from None

    def build_matrix(self) -> Matrix:
        points = np.frombuffer(self._values).reshape(self._row_count, -1)
        for feature, cells in self._text_columns:
            points[:, feature.position] = encode_categories(
                cells, feature, self._shape.feature_names
            )
        return mark_encoded(points, self._shape.text_features)


def convert_columns(columns: Sequence[Any], names: list[str] | None) -> CellBatch:
    """Convert columns of JSON values to Arrow arrays.

    Parameters
    ----------
    columns : sequence of list or ndarray
    names : list of str or None

    Returns
    -------
    CellBatch
        Numbers and numeric lists keep their types, and a column of mixed types becomes text.

    Raises
    ------
    PointsError
        If every column is nested.
    """
    import pyarrow as pa

    arrays, flat_names, nested_names = [], [], []
    for index, column in enumerate(columns):
        types = {float} if isinstance(column, np.ndarray) else set(map(type, column)) - {NoneType}
        name = names[index] if names else str(index)
        try:
            if types == {list}:
                typed = pa.array(column, pa.list_(pa.float64()))
            else:
                typed = pa.array(column) if len(types) < 2 or types == {int, float} else None
        except (pa.ArrowException, OverflowError):
            typed = None
        if typed is None or dict in types:
            if names and types and types <= {list, dict}:
                nested_names.append(name)
                continue
            texts = [
                describe_value(cell) if isinstance(cell, list | dict) else format_scalar(cell)
                for cell in column
            ]
            typed = pa.array(texts, pa.string())
        arrays.append(typed)
        flat_names.append(name)
    if not arrays:
        raise PointsError(f"the data has no flat column, only {format_names(nested_names)}")
    return CellBatch(arrays, flat_names if names else None, nested_names=nested_names)


def format_scalar(value: Any) -> str | None:
    """Return a JSON `value` as passthrough text, or None for null, a list or an object."""
    if value is None or isinstance(value, list | dict):
        return None
    return value if isinstance(value, str) else json.dumps(value)


def describe_value(value: Any) -> str:
    """Return a short description of a JSON `value`, for an error message."""
    if isinstance(value, CONTAINER_TYPES):
        return "a list" if isinstance(value, LIST_TYPES) else "an object"
    return "missing" if value is None else json.dumps(value)[:40]
