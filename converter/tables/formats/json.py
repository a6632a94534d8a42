"""Points in JSON: rows, records by feature name, or rows with a list of column names.

simdjson copies a numeric matrix into an array without creating a Python object for each number.
Any other table is converted row by row, which also identifies an invalid row.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import orjson
from simdjson import Array, Object, Parser

from converter.errors import PointsError
from converter.model.info import ModelInfo
from converter.tables.batch import Batch, CellBatch, Matrix
from converter.tables.formats.json_rows import (
    CONTAINER_TYPES,
    LIST_TYPES,
    OBJECT_TYPES,
    Record,
    convert_columns,
    convert_records,
    convert_rows,
    describe_value,
    format_scalar,
)
from converter.tables.formats.sources import Source, open_source
from converter.tables.limits import DEFAULT_LIMITS, MAX_LINE_BYTES, LimitError, Limits
from converter.tables.messages import format_count, format_names
from converter.tables.reply import Reply, ReplyWriter
from converter.tables.schema.columns import Shape, select_columns

# The key that holds the rows: ours, TensorFlow Serving's and KServe's, pandas', and MLflow's two.
_ROW_KEYS = ("points", "instances", "data", "dataframe_split", "dataframe_records")
_TABLE_KEYS = (*_ROW_KEYS, "columns", "index")
# TensorFlow Serving's and KServe's clients send these beside "instances". They have no effect.
_INSTANCES_COMPANION_KEYS = ("signature_name", "parameters")
_PROXY_TYPES = Array, Object  # simdjson's views, whose elements are not Python objects yet.
_MAX_MEMBERS = 32


class JsonBody:
    """A parsed JSON request, whose points are read after its `fields` have named the model.

    Parameters
    ----------
    raw : bytes or bytearray
    rows : sequence of str
        The keys of the members that hold the table. The other members become `fields`.

    Raises
    ------
    PointsError
        If `raw` is not valid JSON of that form.
    """

    def __init__(self, raw: bytes | bytearray, rows: Sequence[str] = _TABLE_KEYS) -> None:
        self._raw = raw
        document = _parse_json(raw)
        self._is_bare_list = isinstance(document, LIST_TYPES)
        if self._is_bare_list:
            document = {"points": document}
        if not isinstance(document, OBJECT_TYPES) or len(document) > _MAX_MEMBERS:
            raise PointsError('the JSON is not an object like {"points": [[1, 2, 3]]}')
        self._document: Any = document
        self._keys = keys = list(document)
        _check_unique_keys(keys)
        lacks_rows = rows and set(keys).isdisjoint(rows)
        if lacks_rows and any(isinstance(document[key], CONTAINER_TYPES) for key in keys):
            raise PointsError(
                f"the JSON has no {rows[0]!r}, only {format_names(keys)}; put the rows there, "
                "as a list of lists or of records"
            )
        if "instances" in keys and "instances" in rows:
            rows = (*rows, *_INSTANCES_COMPANION_KEYS)
        self.fields = {key: _convert_field(key, document[key]) for key in keys if key not in rows}

    @property
    def row_count(self) -> int:
        """The number of rows in the table."""
        return len(self._find_table()[0])

    def read_points(
        self, shape: Shape | ModelInfo, limits: Limits = DEFAULT_LIMITS, key: str | None = None
    ) -> Batch:
        """Convert the table to a model's points. A single row needs no list around it.

        Parameters
        ----------
        shape : Shape or ModelInfo
        limits : Limits
        key : str or None
            The member that holds the rows. By default, any of the supported forms.

        Returns
        -------
        Batch

        Raises
        ------
        PointsError
            If a row is invalid, or the table exceeds `limits`.
        """
        rows, names, index = self._find_table(key)
        feature_count = shape.n_features or 0
        if not len(rows):
            return Batch(np.empty((0, feature_count)))
        first_row: Any = rows[0]
        limits.check_size(len(rows), max(feature_count, len(first_row)))
        passthrough = {} if index is None else {"index": list(map(format_scalar, index))}
        if names is None and not isinstance(first_row, OBJECT_TYPES):
            points = None if shape.text_features else self._try_read_matrix(rows, feature_count)
            if points is None:
                points = convert_rows(rows, Shape.from_model(shape))
            return Batch(points, passthrough)
        shape = Shape.from_model(shape)
        if (
            names
            and len(names) == feature_count
            and not shape.text_features
            and (points := self._try_read_matrix(rows, feature_count)) is not None
        ):
            selection = select_columns(shape, names)
            points = np.take(points, selection.features, axis=1)
            return Batch(points, passthrough, selection.feature_names)
        records = self._iterate_records(rows, names)
        batch = convert_records(records, len(rows), shape, limits, is_ordered=bool(names))
        return replace(batch, passthrough={**passthrough, **batch.passthrough})

    def read_cells(self, limits: Limits) -> CellBatch:
        """Convert every column of the table, for fitting.

        Parameters
        ----------
        limits : Limits

        Returns
        -------
        CellBatch

        Raises
        ------
        PointsError
            If the table is empty, has an invalid row, or exceeds `limits`.
        """
        rows, names, index = self._find_table()
        if not len(rows):
            raise PointsError("the JSON holds no rows; add some")
        first_row: Any = rows[0]
        limits.check_size(len(rows), len(first_row))
        if isinstance(first_row, OBJECT_TYPES):
            by_name: dict[str, list[Any]] = {}
            for row, (keys, values) in enumerate(self._iterate_records(rows, None)):
                for name, value in zip(keys, values, strict=True):
                    if name not in by_name:
                        limits.check_size(len(rows), len(by_name) + 1)
                        by_name[name] = [None] * len(rows)
                    by_name[name][row] = value
            names, columns = list(by_name), list(by_name.values())
        elif index is None and (matrix := self._try_read_matrix(rows, len(first_row))) is not None:
            columns = matrix.T  # type: ignore[assignment]
            if names is None:
                return CellBatch(columns, None)
        else:
            records = self._iterate_records(rows, names or [""] * len(first_row))
            columns = list(map(list, zip(*(values for _, values in records), strict=True)))
        if names and index is not None:
            names, columns = ["", *names], [list(index), *columns]
        return convert_columns(columns, names)

    def _find_table(self, key: str | None = None) -> tuple[Any, list[str] | None, Any]:
        """Return the rows, and the column names and the index of pandas' split form."""
        row_keys = [key] if key else [key for key in self._keys if key in _ROW_KEYS] or ["points"]
        if len(row_keys) > 1:
            raise PointsError(f"the JSON has rows under {format_names(row_keys)}; keep one")
        parent, (key,) = self._document, row_keys
        if key == "dataframe_split" and isinstance(parent[key], OBJECT_TYPES):
            parent, key = parent[key], "data"
        rows = parent.get(key)
        if not isinstance(rows, CONTAINER_TYPES):
            raise PointsError(
                f"{key!r} is {describe_value(rows)}; give a list of rows, like [[1, 2, 3]]"
            )
        if isinstance(rows, OBJECT_TYPES) or (
            len(rows) and not isinstance(rows[0], CONTAINER_TYPES)
        ):
            rows = [rows]
        if len(self._keys) == len(self.fields) + 1 and key != "data":
            return rows, None, None
        index = _convert_field("index", parent.get("index"))
        if index is not None and not (isinstance(index, list) and len(index) == len(rows)):
            expected = format_count(len(rows), "value")
            raise PointsError(f"'index' is not a list of {expected}; correct it")
        names = _convert_field("columns", parent.get("columns"))
        if names is not None and not isinstance(names, list):
            raise PointsError(f"'columns' is {describe_value(names)}; give a list of names")
        if not names or names == list(range(len(names))):  # pandas numbers unnamed columns.
            return rows, None, index
        return rows, list(map(str, names)), index

    def _try_read_matrix(self, rows: Any, column_count: int) -> Matrix | None:
        """The fast path. Return None unless every row is a list of `column_count` numbers."""
        if not isinstance(rows, Array):
            return None
        try:
            if not column_count or set(map(len, rows)) != {column_count}:  # type: ignore[arg-type]
                return None
            numbers = rows.as_buffer(of_type="d")
        except TypeError:
            return None
        # The buffer flattens lists of any depth, so there must be no list but the rows.
        list_count = len(rows) + 1
        if self._raw.count(b"[") != list_count and rows.mini.count(b"[") != list_count:
            return None
        return np.frombuffer(numbers).reshape(-1, column_count)

    def _iterate_records(self, rows: Any, names: list[str] | None) -> Iterator[Record]:
        """Yield each row's keys and values. With `names`, the rows are lists and not objects."""
        # A row's length bounds its number of values, unless some value is a list or an object.
        flat_container_count = len(rows) + isinstance(rows, Array) + (not self._is_bare_list)
        may_hide_large_value = (
            len(self._raw) > MAX_LINE_BYTES
            and self._raw.count(b"[") + self._raw.count(b"{") > flat_container_count
        )
        for row, record in enumerate(rows):
            if not isinstance(record, OBJECT_TYPES if names is None else LIST_TYPES):
                expected = "a record, like the first" if names is None else "a list of values"
                raise PointsError(f"is {describe_value(record)}; each row must be {expected}", row)
            value_count = len(record)
            if isinstance(record, _PROXY_TYPES):
                may_be_large = may_hide_large_value or value_count > DEFAULT_LIMITS.columns
                if may_be_large and len(record.mini) > MAX_LINE_BYTES:
                    raise LimitError(f"is larger than the limit of {MAX_LINE_BYTES:,} bytes", row)
                record = record.as_dict() if isinstance(record, Object) else record.as_list()
            if isinstance(record, dict):
                if len(record) != value_count:
                    raise PointsError("has the same key twice; keep one", row)
                yield list(record), list(record.values())
            elif names and value_count == len(names):
                yield names, record
            else:
                actual = format_count(value_count, "value")
                expected = format_count(len(names or ()), "column")
                raise PointsError(f"has {actual}; the table has {expected}", row)


def _parse_json(raw: bytes | bytearray) -> Any:
    with suppress(ValueError, RuntimeError):
        return Parser().parse(raw)
    # simdjson neither locates a syntax error nor accepts the NaN and Infinity that Python writes.
    if len(raw) > MAX_LINE_BYTES:
        raise PointsError("the JSON is not valid; look for NaN, Infinity or a missing end")
    try:
        document = json.loads(raw, object_pairs_hook=_build_object)
        json.dumps(document, ensure_ascii=False).encode()  # Rejects an unpaired surrogate.
    except PointsError:
        raise
    except RecursionError:
        raise PointsError("the JSON is nested too deeply; send a list of rows") from None
    except ValueError as error:
        raise PointsError(f"the JSON is not valid: {error}") from None
    return document


def _build_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_unique_keys([key for key, _ in members])
    return dict(members)


def _check_unique_keys(keys: list[str]) -> None:
    if len(set(keys)) < len(keys):
        raise PointsError(f"{Counter(keys).most_common(1)[0][0]!r:.40} is given twice; keep one")


def _convert_field(key: str, value: Any) -> Any:
    """Return a scalar, a flat list or a flat object as Python objects, and refuse the rest."""
    if not isinstance(value, CONTAINER_TYPES):
        return value
    if isinstance(value, _PROXY_TYPES):
        if len(value.mini) > MAX_LINE_BYTES:
            raise LimitError(f"{key!r:.40} is larger than the limit of {MAX_LINE_BYTES:,} bytes")
        value = value.as_list() if isinstance(value, Array) else value.as_dict()
    if {list, dict} & set(map(type, value.values() if isinstance(value, dict) else value)):
        raise PointsError(f"{key!r:.40} is nested too deeply; rows go under 'points'")
    return value


def read_batches(source: Source, shape: Shape, limits: Limits) -> Iterator[Batch]:
    """Yield all points of `source` as one batch."""
    yield _read_body(source).read_points(shape, limits)


def read_cells(source: Source, shape: Shape, limits: Limits) -> Iterator[CellBatch]:
    """Yield all cells of `source` as one batch."""
    yield _read_body(source).read_cells(limits)


def _read_body(source: Source) -> JsonBody:
    with open_source(source) as file:
        return JsonBody(file.read())


@contextmanager
def open_writer(file: BinaryIO) -> Iterator[ReplyWriter]:
    """Yield a function that collects replies. On exit, write their results as one document."""
    replies: list[Reply] = []
    yield lambda reply: replies.append(replace(reply, source=None))
    results = [reply.collect_arrays() for reply in replies]
    merged: dict[str, Any] = {
        name: np.concatenate([arrays[name] for arrays in results]) for name in results[0]
    }
    if masks := [reply.is_missing for reply in replies if reply.is_missing is not None]:
        merged["is_missing"] = np.concatenate(masks)
    document = replace(replies[0], **merged).build_json_document()
    file.write(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY))
