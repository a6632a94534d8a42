"""Protects memory-mapped model files from being overwritten in place.

A write would change a model's answers, and a truncation would kill the worker with SIGBUS. A check
before each run is not enough, because the write may happen during the run. There are two defences:

- A read lease (Linux, see fcntl(2)) makes the kernel block any process that opens the file for
  writing. The worker detects this, finishes the runs in flight, and closes the file.
- Without a lease, as on most network file systems, the file's size and timestamps are compared
  before and after each run, and a result that may be wrong is discarded.
"""

import fcntl
import os
import signal
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from app.errors import UnavailableError


class FileGuard:
    """Keeps files open, under a lease where possible, until it is garbage-collected.

    As a context manager, it raises `UnavailableError` if a file changed before or during the block.

    Parameters
    ----------
    paths
        The files that will be memory-mapped.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = [_GuardedFile(path) for path in paths]
        self.size_bytes = sum(file.size_bytes for file in self._files)
        self._is_leased = all(file.is_leased for file in self._files)

    def has_changed(self) -> bool:
        """Return whether a file was modified. This makes no system call while the leases hold."""
        return not self._is_leased and any(map(_GuardedFile.has_changed, self._files))

    def poll_for_writers(self) -> bool:
        """Check for blocked writers, and unlink their files so that no worker maps them again.

        Returns
        -------
        bool
            True if a writer is blocked or another host changed a file. The caller must then drop
            this guard and its mappings.
        """
        contended = [file for file in self._files if file.has_blocked_writer()]
        for file in contended:
            file.unlink_if_unreplaced()
        if contended or any(map(_GuardedFile.has_changed, self._files)):
            self._is_leased = False  # By default the kernel breaks a lease after 45 seconds.
            return True
        return False

    def __enter__(self) -> None:
        if self.has_changed():
            raise UnavailableError(
                "the model's files were overwritten while in use; send the request again"
            )

    def __exit__(self, *_: object) -> None:
        self.__enter__()


class _GuardedFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.is_leased = _try_acquire_lease(self._descriptor)
        self._stat = os.fstat(self._descriptor)
        self.size_bytes = self._stat.st_size

    def has_changed(self) -> bool:
        try:
            current, previous = os.fstat(self._descriptor), self._stat
        except OSError:  # Another host removed the file from a network file system.
            return True
        if current.st_size != previous.st_size or current.st_mtime_ns != previous.st_mtime_ns:
            return True
        # Restoring a backup resets the mtime, but cannot reset the ctime.
        if current.st_ctime_ns != previous.st_ctime_ns:
            if _get_inode_metadata(current) == _get_inode_metadata(previous):
                return True
            self._stat = current  # An unlink, chmod or chown does not change the content.
        return False

    def has_blocked_writer(self) -> bool:
        if sys.platform == "linux" and self.is_leased:
            return fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK
        return False

    def unlink_if_unreplaced(self) -> None:
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), self._stat):
                self._path.unlink()


def _try_acquire_lease(descriptor: int) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            # The lease is polled. SIGURG is ignored, whereas the default SIGIO would be fatal.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            return True
    return False


def _get_inode_metadata(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_nlink, stat.st_mode, stat.st_uid, stat.st_gid
