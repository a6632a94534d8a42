"""The operator's model files: a local directory, or a prefix in an S3 or GCS bucket.

They are only read. A model is one file, or a subdirectory that MLflow saved.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from threading import Thread
from typing import IO, Any, NamedTuple

from app.errors import ConflictError, UnavailableError
from app.storage.store import strip_suffixes

_MLFLOW_MARKER = "MLmodel"
_MLFLOW_MODEL_FILENAMES = ("model.pkl", "model.skops")  # Fixed by `mlflow.sklearn.save_model`.
_CHUNK_BYTES = 2**24  # Each read from S3 is one request. This also bounds a download's memory.
_GCS_RETRY_SECONDS = 10  # The client's default is 15 minutes.
_LISTING_TIMEOUT_SECONDS = 30.0  # The clients wait minutes for a server that does not respond.
_log = logging.getLogger(__name__)


class RepositoryError(UnavailableError):
    """The repository, or a file in it, cannot be read."""


class ModelFile(NamedTuple):
    """One model in the repository, as it was listed."""

    path: str  # Relative to the repository.
    model_name: str  # Not validated.
    fingerprint: str  # The file's size and mtime.
    error: str | None = None  # Why the MLflow directory at `path` has no usable file.


class ModelRepository(ABC):
    """Lists and copies model files. Its `str` is its location."""

    def __init__(self, location: Path | str, listing_timeout: float) -> None:
        self._location = location
        self._listing_timeout = listing_timeout
        self._ignored_directories: set[str] = set()

    def __str__(self) -> str:
        return str(self._location)

    async def list_files(self) -> list[ModelFile]:
        """Return the model files, sorted by path, or raise `RepositoryError`."""
        files = []
        for name, fingerprint in (await self._list_with_timeout("")).items():
            if name.startswith(".") or PurePosixPath(name).suffix == ".md":
                continue
            if fingerprint:
                files.append(ModelFile(name, strip_suffixes(name), fingerprint))
            elif file := _find_mlflow_model(name, await self._list_with_timeout(name)):
                files.append(file)
            elif name not in self._ignored_directories:
                # Not a failure: a new volume with only lost+found must become ready.
                self._ignored_directories.add(name)
                _log.warning("the directory %r is ignored: it has no readable MLmodel file", name)
        return sorted(files)

    async def copy_file(self, file: ModelFile, output_directory: Path) -> Path:
        """Stream `file` into `output_directory`, and return the path of the copy.

        Raises
        ------
        RepositoryError
            If the file cannot be read.
        ConflictError
            If it has changed since it was listed, so that the copy may mix two contents.
        OSError
            If the copy cannot be written.
        """
        directory, _, filename = file.path.rpartition("/")
        await _run_in_daemon_thread(partial(self._download_file, file, output_directory / filename))
        # Not a HEAD request, whose timestamp may be less precise than a listing's.
        if (await self._list_with_timeout(directory)).get(filename) != file.fingerprint:
            raise ConflictError("the file changed while it was copied")
        return output_directory / filename

    @abstractmethod
    def _list_directory(self, directory: str) -> dict[str, str | None]:
        """Map each entry of `directory` to its fingerprint, or to None if it is a directory."""

    @abstractmethod
    def _open_file(self, path: str) -> IO[bytes]:
        """Open the file at the relative `path`, without decompressing it."""

    async def _list_with_timeout(self, directory: str) -> dict[str, str | None]:
        timeout = self._listing_timeout
        with _translate_read_errors():
            try:
                listing = _run_in_daemon_thread(partial(self._list_directory, directory))
                return await asyncio.wait_for(listing, timeout)
            except TimeoutError:
                raise OSError(f"a listing exceeded the timeout of {timeout:g} s") from None
            except (FileNotFoundError, PermissionError):
                if directory:  # It was removed, or belongs to another user.
                    return {}
                raise

    def _download_file(self, file: ModelFile, output_path: Path) -> None:
        with _translate_read_errors():
            stream = self._open_file(file.path)
        with stream, output_path.open("wb") as output:
            while chunk := _read_chunk(stream):
                output.write(chunk)


class _LocalRepository(ModelRepository):
    """Does not use `pyarrow.fs`, which loads the cloud SDKs and requires UTF-8 file names."""

    def _list_directory(self, directory: str) -> dict[str, str | None]:
        fingerprints: dict[str, str | None] = {}
        with suppress(FileNotFoundError):  # A service that only takes uploads needs no directory.
            for path in Path(self._location, directory).iterdir():
                with suppress(OSError):  # It was just removed, or links to a forbidden path.
                    if path.is_dir():
                        fingerprints[path.name] = None
                    elif path.is_file():
                        stat = path.stat()
                        fingerprints[path.name] = f"{stat.st_size}-{stat.st_mtime_ns}"
        return fingerprints

    def _open_file(self, path: str) -> IO[bytes]:
        return Path(self._location, path).open("rb")


class _BucketRepository(ModelRepository):
    @cached_property
    def _filesystem(self) -> Any:
        """The client, rooted at the prefix. Creating it may need a request, and so may fail."""
        from pyarrow import fs

        uri = str(self)
        if uri.startswith("gs:") and "retry_limit_seconds=" not in uri:
            uri += f"{'&' if '?' in uri else '?'}retry_limit_seconds={_GCS_RETRY_SECONDS}"
        filesystem, prefix = fs.FileSystem.from_uri(uri.replace(" ", "%20"))
        return fs.SubTreeFileSystem(prefix, filesystem)

    def _list_directory(self, directory: str) -> dict[str, str | None]:
        from pyarrow import fs

        # Arrow's non-recursive listing of GCS omits the directories that have no marker object.
        selector = fs.FileSelector(directory, recursive=str(self).startswith("gs:"))
        fingerprints = {}
        for info in self._filesystem.get_file_info(selector):
            name, _, descendant = info.path.removeprefix(f"{directory}/").partition("/")
            is_file = info.is_file and not descendant
            fingerprints[name] = f"{info.size}-{info.mtime_ns}" if is_file else None
        return fingerprints

    def _open_file(self, path: str) -> IO[bytes]:
        stream: IO[bytes] = self._filesystem.open_input_stream(path, compression=None)
        return stream


def open_repository(
    location: Path | str, listing_timeout: float = _LISTING_TIMEOUT_SECONDS
) -> ModelRepository:
    """Return the repository at `location`, without accessing it yet.

    Parameters
    ----------
    location
        A local directory, or the URI of a bucket.
    listing_timeout
        The seconds allowed for listing one directory.
    """
    repository_type = _LocalRepository if isinstance(location, Path) else _BucketRepository
    return repository_type(location, listing_timeout)


def _find_mlflow_model(directory: str, fingerprints: dict[str, str | None]) -> ModelFile | None:
    """Return the model file among the entries of `directory`; None if MLflow did not save it."""
    if _MLFLOW_MARKER not in fingerprints:
        return None
    files = [
        ModelFile(f"{directory}/{name}", directory, fingerprint)
        for name in _MLFLOW_MODEL_FILENAMES
        if (fingerprint := fingerprints.get(name))
    ]
    if len(files) == 1:
        return files[0]
    error = (
        "the MLflow model has both model.pkl and model.skops; delete the outdated one"
        if files
        else "the MLflow model has no model.pkl or model.skops; save it with mlflow.sklearn"
    )
    return ModelFile(directory, directory, "", error)


async def _run_in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a blocked call holds no thread of the pool that exit joins."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def complete_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=complete_future, daemon=True).start()
    return await asyncio.wrap_future(future)


def _read_chunk(stream: IO[bytes]) -> bytes:
    with _translate_read_errors():
        return stream.read(_CHUNK_BYTES)


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    """Raise `RepositoryError`, because the service attributes an `OSError` to the store."""
    try:
        yield
    except (OSError, ValueError, NotImplementedError) as error:  # The bases of Arrow's errors.
        cause = getattr(error, "strerror", None) or str(error)
        cause = cause.partition(" error_info={")[0]  # GCS appends its retry loop's state.
        if isinstance(error, FileNotFoundError) and not error.errno:  # Arrow gives only the path.
            cause = f"there is no object under {cause}"
        raise RepositoryError(f"it cannot be read: {cause}") from error
