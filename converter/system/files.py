"""Atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the `with` block succeeds.

    Parameters
    ----------
    path : Path
        The destination. It is unchanged if the block raises.

    Yields
    ------
    BinaryIO
        The temporary file, in the same directory as `path`.

    Raises
    ------
    OSError
        If the file cannot be written. The error names `path`, not the temporary file.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
