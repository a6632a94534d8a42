"""Reading of bytes and arrays from model files that may be huge, corrupt or malicious.

A file is memory-mapped, and an array starts as a view of it. A size that the file declares is
therefore never allocated, only compared with the bytes present, and unused parts are never read.
"""

import errno
import io
import json
import math
import mmap
import os
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from converter.errors import ModelError

MAX_UNPACKED_BYTES = 32 * 2**30
MAX_JSON_BYTES = 64 * 2**20
ZIP_HEADER = struct.Struct("<26xHH")  # Ends in the lengths of the name and of the extra field.
_MAX_COPIED_BYTES = 16 * 2**20  # A larger array stays a view of its file.
_CHUNK_BYTES = 2**20
_MAX_NPY_HEADER_BYTES = 2**14
_NPY_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def make_corruption_error(cause: str) -> ModelError:
    """Return the error for a corrupt model. `cause` may quote the file, and is escaped."""
    cause = ascii(cause[:200])[1:-1]
    return ModelError(f"the model is truncated or damaged ({cause}); save or copy it again")


@contextmanager
def convert_read_errors() -> Iterator[None]:
    """Raise a `ModelError` in place of any exception from parsing untrusted content.

    A full disk is not the model's fault, so its `OSError` propagates.
    """
    try:
        with np.errstate(all="ignore"):  # Every result is checked for NaN and infinity.
            yield
    except ModelError:
        raise
    except MemoryError as error:
        raise ModelError("the model does not fit in memory; fit it on fewer points") from error
    except RecursionError as error:
        raise ModelError("the file is nested too deeply; save the Isomap alone") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise ModelError(f"the model cannot be read: {error}") from error
        raise make_corruption_error(f"{type(error).__name__}: {error}") from error


def check_unpacked_size(size: int, max_bytes: int) -> None:
    """Raise a `ModelError` if the uncompressed `size` exceeds `max_bytes`."""
    if size > max_bytes:
        raise ModelError(
            f"the model unpacks to more than the limit of {max_bytes:,} bytes; "
            "fit it on fewer points, or raise the limit"
        )


class _ReadOnlyMap(mmap.mmap):
    """A memory map that zipfile and the decompressors accept as a file."""

    def seekable(self) -> Literal[True]:  # mmap has this method from Python 3.13 on.
        return True

    def seek(self, position: int, whence: int = 0) -> int:  # type: ignore[override]
        """Clamp `position`, as a file allows seeking past its ends and a map does not."""
        origin = (0, self.tell(), len(self))[whence]
        super().seek(min(max(origin + position, 0), len(self)))
        return self.tell()


def map_file(file: IO[bytes]) -> Any:
    """Return a read-only memory map of `file`, or a `BytesIO` if it is empty."""
    if not os.fstat(file.fileno()).st_size:
        return io.BytesIO()
    return _ReadOnlyMap(file.fileno(), 0, access=mmap.ACCESS_READ)


def release_mapped_pages(array: NDArray[Any]) -> None:
    """If `array` is a view of a mapped model file, release that file's resident pages."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, _ReadOnlyMap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


def unpack_to_mapped_file(stream: IO[bytes], max_bytes: int, used_bytes: int = 0) -> Any:
    """Copy a decompressor's output to a temporary file, which lasts as long as any view of it.

    Parameters
    ----------
    stream : binary file
    max_bytes : int
        The limit for the whole model.
    used_bytes : int
        How much of `max_bytes` its other parts take.

    Returns
    -------
    mmap or BytesIO

    Raises
    ------
    ModelError
        As soon as the limit is exceeded.
    """
    with tempfile.TemporaryFile() as file:
        while chunk := stream.read(_CHUNK_BYTES):
            check_unpacked_size(used_bytes + file.tell() + len(chunk), max_bytes)
            file.write(chunk)
        file.flush()
        return map_file(file)


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return a `.npy` file's shape, Fortran order and dtype, or raise ValueError or KeyError."""
    return _NPY_HEADER_READERS[np.lib.format.read_magic(file)](file)


def view_as_array(
    data: bytes | memoryview, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool
) -> NDArray[Any]:
    """Interpret bytes as an array, without copying them.

    Parameters
    ----------
    data : bytes or memoryview
    dtype : numpy.dtype
        Real numbers, Unicode strings, or records of real numbers.
    shape : tuple of int
    fortran : bool
        Whether the data is in column-major order.

    Returns
    -------
    ndarray

    Raises
    ------
    ModelError
        For any other dtype, or if the array does not fill `data` exactly.
    """
    field_dtypes = [dtype[name].base for name in dtype.names] if dtype.names else [dtype]
    allowed_kinds = "biuf" if dtype.names else "biufU"
    if not dtype.itemsize or any(field.kind not in allowed_kinds for field in field_dtypes):
        type_name = "dates, times or bytes" if dtype.kind == "V" else dtype.name
        raise ModelError(f"the model holds an array of {type_name}; fit it on real numbers or text")
    if compute_array_bytes(dtype, shape) != len(data):
        raise make_corruption_error(f"an array of shape {shape} has {len(data)} bytes")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def compute_array_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    """Return the size of an array, or raise a `ModelError` if the untrusted `shape` is invalid."""
    if len(shape) > 32 or not all(type(length) is int and length >= 0 for length in shape):
        raise make_corruption_error("an array has no valid shape")
    return math.prod(shape) * dtype.itemsize


def detach_array(array: NDArray[Any]) -> NDArray[Any]:
    """Convert a view of a file to native byte order, and copy it unless it is large.

    Parameters
    ----------
    array : ndarray

    Returns
    -------
    ndarray

    Raises
    ------
    ModelError
        If a string holds an invalid code point.
    """
    native = array.astype(array.dtype.newbyteorder("="), copy=array.nbytes <= _MAX_COPIED_BYTES)
    if native.dtype.kind == "U" and native.ravel().view(np.uint32).max(initial=0) > 0x10FFFF:
        raise make_corruption_error("an array of text is not Unicode")
    return native


class ZipReader:
    """Reads a zip of JSON and `.npy` members, such as an `.isomap`, `.skops` or `.npz` file.

    Parameters
    ----------
    content : mmap or BytesIO
    max_bytes : int
        The limit on the uncompressed size of the whole model.
    used_bytes : int
        How much of `max_bytes` its other parts take.

    Raises
    ------
    ModelError
        If the members' total `unpacked_bytes` exceeds the limit.
    """

    def __init__(self, content: Any, max_bytes: int, used_bytes: int = 0) -> None:
        self._content = content.getbuffer() if isinstance(content, io.BytesIO) else content
        self._zip = zipfile.ZipFile(content)
        self.unpacked_bytes = sum(member.file_size for member in self._zip.infolist())
        check_unpacked_size(used_bytes + self.unpacked_bytes, max_bytes)
        self.member_names = self._zip.namelist()

    def open_member(self, name: str) -> IO[bytes]:
        """Return a stream of member `name`, or raise a `ModelError` for bzip2 and LZMA."""
        if self._zip.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # For the other methods, zipfile does not bound the output of one read.
            raise ModelError("the zip uses bzip2 or LZMA; save it with ZIP_DEFLATED or ZIP_STORED")
        return self._zip.open(name)

    def read_member(self, name: str) -> memoryview:
        """Return the checksummed bytes of member `name`, without a copy if it is uncompressed."""
        member = self._zip.getinfo(name)
        if member.compress_type != zipfile.ZIP_STORED:
            with self.open_member(name) as stream:
                return memoryview(unpack_to_mapped_file(stream, member.file_size))
        lengths = ZIP_HEADER.unpack_from(self._content, member.header_offset)
        start = member.header_offset + ZIP_HEADER.size + sum(lengths)
        data = memoryview(self._content)[start : start + member.file_size]
        if zlib.crc32(data) != member.CRC:
            raise make_corruption_error(f"{name!r} fails its checksum")
        return data

    def read_json(self, name: str) -> Any:
        """Parse member `name`, or raise a `ModelError` if it exceeds `MAX_JSON_BYTES`."""
        if self._zip.getinfo(name).file_size > MAX_JSON_BYTES:
            raise ModelError(f"{name} is over {MAX_JSON_BYTES:,} bytes; save the Isomap alone")
        return json.loads(bytes(self.read_member(name)))

    def read_array(self, name: str) -> NDArray[Any]:
        """Return the array in the `.npy` member `name`, as `detach_array` gives it."""
        data = self.read_member(name)
        header = io.BytesIO(data[:_MAX_NPY_HEADER_BYTES])
        shape, fortran, dtype = read_npy_header(header)
        return detach_array(view_as_array(data[header.tell() :], dtype, shape, fortran))
