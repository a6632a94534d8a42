"""A table's bytes, which are a request's body or a file."""

import gzip
import io
import tempfile
import weakref
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from converter.errors import PointsError
from converter.tables.limits import Limits

Source = bytes | bytearray | Path
BLOCK_BYTES = 2**20


class _TemporaryPath(type(Path())):  # type: ignore[misc]
    """Unlike a plain path, it can be the target of `weakref.finalize`."""


def open_source(source: Source) -> BinaryIO:
    """Return a seekable binary file with the content of `source`."""
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def create_derived_source(original: Source, blocks: Iterable[bytes]) -> Source:
    """Store converted content in the same medium as its original.

    Parameters
    ----------
    original : bytes or Path
    blocks : iterable of bytes
        The new content.

    Returns
    -------
    bytes or Path
        For a file, a temporary file that is deleted when the path is garbage-collected.
    """
    if not isinstance(original, Path):
        (buffer := io.BytesIO()).writelines(blocks)  # `join` would first list the blocks.
        return buffer.getvalue()
    with tempfile.NamedTemporaryFile(prefix="isomap-", delete=False) as file:
        path: Path = _TemporaryPath(file.name)
        weakref.finalize(path, Path(file.name).unlink, missing_ok=True)
        file.writelines(blocks)
    return path


def decompress_gzip(source: Source, limits: Limits) -> Source:
    """Decompress gzipped text.

    Parameters
    ----------
    source : bytes or Path
    limits : Limits

    Returns
    -------
    bytes or Path

    Raises
    ------
    PointsError
        If the stream is corrupt, or as soon as it exceeds `limits`.
    """
    try:
        with open_source(source) as compressed, gzip.open(compressed) as file:
            blocks = iter(partial(file.read, BLOCK_BYTES), b"")
            return create_derived_source(source, limits.check_text_blocks(blocks))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise PointsError(
            f"the data cannot be read as gzip ({error!s:.100}); check that it is complete"
        ) from None
