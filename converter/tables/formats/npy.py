"""NumPy's .npy. Only the header and plain numbers are read, so no pickle is ever loaded."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from converter.errors import PointsError
from converter.system.containers import read_npy_header
from converter.tables.batch import Batch, CellBatch, choose_batch_size, locate_row_errors
from converter.tables.formats.sources import Source, open_source
from converter.tables.limits import Limits
from converter.tables.reply import Reply, ReplyWriter
from converter.tables.schema.categories import encode_categories, has_numeric_category, mark_encoded
from converter.tables.schema.columns import Shape, check_row_width

# NumPy parses the header as a Python literal, and propagates the parser's errors.
HEADER_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    SyntaxError,
    TokenError,
    RecursionError,
    MemoryError,
)


def check_numeric_categories(shape: Shape, suffix: str) -> None:
    """Raise a `PointsError` unless each text feature has numeric categories, like "1"."""
    if not all(map(has_numeric_category, shape.text_features)):
        raise PointsError(f"the model takes text, which {suffix} does not hold; send CSV or JSON")


def read_batches(source: Source, shape: Shape, limits: Limits) -> Iterator[Batch]:
    """Yield the rows of `source` as points."""
    check_numeric_categories(shape, ".npy")
    for cells in read_cells(source, shape, limits):
        check_row_width(len(cells.columns), shape.n_features, 0)
        with np.errstate(all="ignore"):  # Embedder names the row that holds NaN or infinity.
            points = np.asarray(np.transpose(cells.columns), np.float64, "C")
        for feature in shape.text_features:
            column = cells.columns[feature.position]
            with locate_row_errors(cells.start_row):
                codes = encode_categories(column, feature, shape.feature_names)
            points[:, feature.position] = codes
        yield Batch(
            mark_encoded(points, shape.text_features),
            start_row=cells.start_row,
            estimated_row_count=cells.estimated_row_count,
        )


def read_cells(source: Source, shape: Shape, limits: Limits) -> Iterator[CellBatch]:
    """Yield the matrix in `source`, transposed and in its stored dtype, a few rows at a time."""
    with open_source(source) as file:
        row_count, column_count, is_fortran_order, dtype = _read_header(file)
        limits.check_size(row_count, column_count)
        data_offset = file.tell()
        actual_bytes = file.seek(0, io.SEEK_END) - data_offset
        expected_bytes = row_count * column_count * dtype.itemsize
        if actual_bytes != expected_bytes:
            raise PointsError(
                f"the .npy file holds {actual_bytes:,} bytes of numbers where its header declares "
                f"{expected_bytes:,}; save one whole array again"
            )

        def read_values(first_index: int, count: int) -> NDArray[Any]:
            values = np.empty(count, dtype)
            file.seek(data_offset + first_index * dtype.itemsize)
            file.readinto(values.view(np.uint8))  # type: ignore[attr-defined]
            return values

        batch_size = choose_batch_size(column_count)
        for start in range(0, max(row_count, 1), batch_size):
            count = min(batch_size, row_count - start)
            if is_fortran_order:
                columns = [read_values(i * row_count + start, count) for i in range(column_count)]
                rows = np.column_stack(columns)
            else:
                values = read_values(start * column_count, count * column_count)
                rows = values.reshape(count, column_count)
            yield CellBatch(rows.T, None, start, row_count)


def _read_header(file: BinaryIO) -> tuple[int, int, bool, np.dtype[Any]]:
    """Return the row count, the column count, whether the order is Fortran's, and the dtype."""
    try:
        shape, is_fortran_order, dtype = read_npy_header(file)
    except HEADER_ERRORS as error:
        raise PointsError(
            f"the data is not a .npy file ({error!s:.100}); save it with numpy.save"
        ) from None
    if dtype.kind not in "biuf":
        raise PointsError(
            f"the .npy file holds {dtype!s:.80}, not plain numbers; save array.astype(float)"
        )
    if len(shape) not in (1, 2) or min(shape) < 0 or not shape[-1]:
        raise PointsError(
            f"the .npy file has shape {shape!s:.80}; save one row for each point, "
            "as in array.reshape(len(array), -1)"
        )
    return math.prod(shape[:-1]), shape[-1], is_fortran_order, dtype


@contextmanager
def open_writer(file: BinaryIO) -> Iterator[ReplyWriter]:
    """Yield a function that appends a reply's results to one array in `file`."""
    header: dict[str, Any] = {}

    def write_reply(reply: Reply) -> None:
        array = _convert_to_array(reply)
        if not header:
            header.update(npy.header_data_from_array_1_0(array[:0]), fortran_order=False)
            npy.write_array_header_1_0(file, header)
        header["shape"] = header["shape"][0] + len(array), *array.shape[1:]
        file.write(array.astype(npy.descr_to_dtype(header["descr"]), copy=False).tobytes())

    yield write_reply
    file.seek(0)  # NumPy pads the header so that the row count can grow in place.
    npy.write_array_header_1_0(file, header)


def _convert_to_array(reply: Reply) -> NDArray[Any]:
    """Return a single result unchanged, and several as a matrix or as records.

    Text and neighbors need records. Those with neighbors have the fields of a JSON reply.
    """
    if reply.is_missing is not None and reply.is_missing.any():
        reply = _fill_missing_rows(reply, reply.is_missing)
    labels = reply.predictions
    if labels is not None and labels.dtype.kind in "OU":
        # A later batch may hold the longest class.
        max_length = max(len(str(label)) for label in reply.classes or ("", *labels))
        reply = replace(reply, predictions=labels.astype(f"U{max_length}"))
    arrays = list(reply.collect_arrays().values())
    if reply.neighbor_indices is not None:
        named_arrays = list(zip(reply.list_json_names(), arrays, strict=True))
        records = np.empty(len(reply), [(name, a.dtype, a.shape[1:]) for name, a in named_arrays])
        for name, array in named_arrays:
            records[name] = array
        return records
    if len(arrays) == 1:
        return arrays[0]
    if any(array.dtype.kind == "U" for array in arrays):
        columns = reply.build_result_columns()
        fields = [(name, column.dtype) for name, column in columns.items()]
        return np.rec.fromarrays(list(columns.values()), fields)
    return np.column_stack(arrays)


def _fill_missing_rows(reply: Reply, is_missing: NDArray[np.bool_]) -> Reply:
    filled: dict[str, Any] = {}
    for name, array in reply.collect_arrays().items():
        if array.dtype.kind != "f":
            raise PointsError(
                f"a point has no embedding, and .npy has no missing value for {name} of dtype "
                f"{array.dtype}; ask for another format"
            )
        filled[name] = np.where(is_missing, np.nan, array.T).T
    return replace(reply, **filled)
