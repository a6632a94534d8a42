"""Sparse matrices as `scipy.sparse.save_npz` writes them: a zip of `.npy` arrays.

SciPy's compiled routines trust a matrix's indices, and `load_npz` does not check them. So the
arrays are read and validated here, and only then given to SciPy.
"""

import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csc_array, csr_array

from converter.errors import PointsError
from converter.system.containers import read_npy_header
from converter.system.execution import make_slices
from converter.tables.batch import Batch, CellBatch, choose_batch_size
from converter.tables.formats.npy import HEADER_ERRORS, check_numeric_categories
from converter.tables.formats.sources import Source, open_source
from converter.tables.limits import LimitError, Limits
from converter.tables.schema.columns import Shape, check_row_width

_MAX_MEMBERS = 64  # SciPy writes at most 6, and zipfile creates an object for each.
_MEMBER_SIGNATURE = b"PK\x01\x02"
_MAX_DIMENSION = 2**31 - 1
_MAX_DENSE_BYTES = 2**31  # A fit from a table holds its rows in a dense matrix.
_READ_ERRORS = (
    *HEADER_ERRORS,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    OverflowError,
)


def read_batches(source: Source, shape: Shape, limits: Limits) -> Iterator[Batch]:
    """Yield the rows of `source` as float64 CSR arrays."""
    check_numeric_categories(shape, ".npz")
    matrix = _read_matrix(source, shape, limits)
    row_count = matrix.shape[0]
    batch_size = choose_batch_size(matrix.nnz // max(row_count, 1))
    for rows in make_slices(max(row_count, 1), batch_size):
        points: Any = matrix[rows] if row_count > batch_size else matrix
        yield Batch(points, start_row=rows.start, estimated_row_count=row_count)


def read_cells(source: Source, shape: Shape, limits: Limits) -> Iterator[CellBatch]:
    """Yield the matrix in `source`, dense and transposed, for fitting."""
    matrix = _read_matrix(source, shape, limits)
    limits.check_size(*matrix.shape)
    if (dense_bytes := 8 * math.prod(matrix.shape)) > _MAX_DENSE_BYTES:
        raise LimitError(
            f"the matrix of shape {matrix.shape} takes {dense_bytes:,} bytes as a dense table, and "
            f"the limit is {_MAX_DENSE_BYTES:,}; pass it to FastIsomap.fit in Python"
        )
    yield CellBatch(matrix.toarray().T, None, 0, matrix.shape[0])


def _read_matrix(source: Source, shape: Shape, limits: Limits) -> csr_array:
    if isinstance(source, bytes | bytearray) and source.count(_MEMBER_SIGNATURE) > _MAX_MEMBERS:
        raise _make_format_error(f"it has over {_MAX_MEMBERS} members")
    with open_source(source) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _MatrixReader(archive, limits).read_matrix(shape.n_features)
        except PointsError:
            raise
        except _READ_ERRORS as error:
            raise _make_format_error(ascii(str(error)[:100])[1:-1]) from None


def _make_format_error(cause: str) -> PointsError:
    return PointsError(
        f"the data is not a valid sparse matrix ({cause}); save one with scipy.sparse.save_npz, "
        "or a dense array as .npy"
    )


class _MatrixReader:
    """Reads the members of one file, which share the limit on the unpacked size."""

    def __init__(self, archive: zipfile.ZipFile, limits: Limits) -> None:
        self._archive, self._limits, self._unpacked_bytes = archive, limits, 0

    def read_matrix(self, feature_count: int | None) -> csr_array:
        layout = self._read_array("format", "SU").astype(str).item()
        if layout not in ("csr", "csc", "coo"):
            raise PointsError(f"the matrix has format {layout!r:.20}; save matrix.tocsr()")
        dimensions = self._read_array("shape", "iu")
        if dimensions.shape not in ((1,), (2,)) or not _is_in_range(dimensions, _MAX_DIMENSION):
            raise PointsError(
                f"the matrix has shape {dimensions.ravel()[:4].tolist()}; "
                "save one row for each point"
            )
        row_count, column_count = [1, *dimensions.tolist()][-2:]  # A vector is one point.
        if feature_count is not None:
            check_row_width(column_count, feature_count, 0)
        self._limits.check_size(row_count, columns=1)  # An empty row takes an entry of indptr.
        with np.errstate(all="ignore"):  # Embedder names the row that holds NaN or infinity.
            data = self._read_array("data", "biuf").astype(np.float64)
        if data.ndim != 1:
            raise _make_format_error(f"data has shape {data.shape}")
        shape = row_count, column_count
        if layout == "coo":
            return coo_array((data, self._read_coordinates(len(data), shape)), shape).tocsr()
        major_count, minor_count = shape if layout == "csr" else shape[::-1]
        indices = self._read_indices("indices", len(data), minor_count)
        indptr = self._read_indices("indptr", major_count + 1, len(data) + 1)
        if indptr[0] or (np.diff(indptr) < 0).any():
            raise _make_format_error("indptr must start at 0 and never decrease")
        if layout == "csc":
            return csc_array((data, indices, indptr), shape).tocsr()
        return csr_array((data, indices, indptr), shape)

    def _read_coordinates(self, value_count: int, shape: tuple[int, int]) -> tuple[Any, Any]:
        if "coords.npy" not in self._archive.namelist():
            rows = self._read_indices("row", value_count, shape[0])
            return rows, self._read_indices("col", value_count, shape[1])
        # SciPy writes `coords` for a vector, and plans to for a matrix.
        *row_axis, columns = self._read_array("coords", "iu")[:3]
        if len(row_axis) > 1:
            raise _make_format_error("coords has more than 2 axes")
        row_indices = row_axis[0] if row_axis else np.zeros(value_count, np.int64)
        return (
            _validate_indices("coords", row_indices, value_count, shape[0]),
            _validate_indices("coords", columns, value_count, shape[1]),
        )

    def _read_indices(self, name: str, count: int, stop: int) -> NDArray[Any]:
        return _validate_indices(name, self._read_array(name, "iu"), count, stop)

    def _read_array(self, name: str, allowed_kinds: str) -> NDArray[Any]:
        if f"{name}.npy" not in self._archive.namelist():
            raise _make_format_error(f"it has no array {name!r}")
        member = self._archive.getinfo(f"{name}.npy")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # For the other methods, zipfile does not bound the output of one read.
            raise _make_format_error("its compression is not deflate")
        self._limits.check_size(unpacked_bytes=self._unpacked_bytes + member.file_size)
        with self._archive.open(member) as file:
            shape, is_fortran_order, dtype = read_npy_header(file)
            if dtype.kind not in allowed_kinds:
                raise _make_format_error(f"{name} has dtype {dtype!s:.40}")
            count = math.prod(shape)
            if count * dtype.itemsize != member.file_size - file.tell():
                raise _make_format_error(f"the size of {name} does not match its header")
            self._unpacked_bytes += count * max(dtype.itemsize, 8)
            self._limits.check_size(unpacked_bytes=self._unpacked_bytes)
            values = np.frombuffer(file.read(count * dtype.itemsize), dtype)
        return values.reshape(shape, order="F" if is_fortran_order else "C")


def _is_in_range(values: NDArray[Any], stop: int) -> bool:
    return not values.size or 0 <= int(values.min()) <= int(values.max()) < stop


def _validate_indices(name: str, indices: NDArray[Any], count: int, stop: int) -> NDArray[Any]:
    """Return a native, writable copy of `indices`, which must be `count` values below `stop`."""
    if indices.shape != (count,):
        raise _make_format_error(f"{name} has shape {indices.shape}; expected {(count,)}")
    if not _is_in_range(indices, stop):
        raise _make_format_error(f"{name} has a value outside range({stop})")
    # scikit-learn's search rejects 64-bit indices.
    return indices.astype(np.int32 if stop <= _MAX_DIMENSION else np.int64)
