"""Durable writes, and file locks that the kernel releases when their process exits."""

import asyncio
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from converter.system.files import write_atomically

_LOCK_RETRY_SECONDS = 0.02


def fsync_paths(*paths: Path) -> None:
    """Flush the content of files, or the entries of directories, to disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_durably(path: Path, content: bytes) -> None:
    """Atomically replace `path` with `content`, in mode 0600, and flush it to disk."""
    with write_atomically(path) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(content)
    fsync_paths(path.parent)


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, which is created if needed. Waiting blocks the thread."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@asynccontextmanager
async def lock_file_async(path: Path) -> AsyncIterator[None]:
    """Like `lock_file`, but poll for the lock, so that waiting is cancellable."""
    with path.open("ab") as file:
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        yield


def is_locked(path: Path) -> bool:
    """Return whether any process holds an exclusive lock on `path`; False if it does not exist."""
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
