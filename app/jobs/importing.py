"""Publishes the files of the model repository, and the demo models."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from app.errors import (
    ConflictError,
    InternalError,
    InvalidRequestError,
    TooLargeError,
    to_service_error,
)
from app.jobs.publishing import Publisher
from app.jobs.sandbox import Sandbox
from app.storage import disk
from app.storage.repository import ModelFile, ModelRepository, RepositoryError
from app.storage.store import PublishTarget, Store, Version
from app.tasks.demo import DEMO_MODELS

# S3's timestamps have a resolution of 1 s, so an object may change within it undetectably.
_MIN_UNCHANGED_SECONDS = 1.0
# Errors that would recur on the same content, which is therefore not fetched again.
_PERMANENT_ERRORS = (InvalidRequestError, TooLargeError, InternalError)
_log = logging.getLogger(__name__)


class FailedFile(BaseModel):
    """A file in `--models` that could not be served, or that location if it cannot be listed."""

    file: str = Field(description="Its path within the location, or the location itself.")
    name: str | None = Field(description="The model name that it would have; null for a location.")
    error: str = Field(description="Why it is not served.")


class _ImportRecord(NamedTuple):
    """The last import under a name. It keeps a restart from undoing a later upload or delete."""

    fingerprint: str  # The file's size and mtime.
    sha256: str
    version_number: int


class Importer:
    """Publishes new and changed model files, and repairs stored versions from unchanged ones.

    Each worker has its own. A file lock and the import records make only one publish each file.

    Attributes
    ----------
    has_read_errors : bool
        Whether the last scan could not list the repository or read a file.
    """

    def __init__(
        self, store: Store, sandbox: Sandbox, publisher: Publisher, repository: ModelRepository
    ) -> None:
        self.has_read_errors = False
        self._store = store
        self._sandbox = sandbox
        self._publisher = publisher
        self._repository = repository
        self._first_listed: dict[ModelFile, float] = {}  # Monotonic times.
        self._rejected_files: set[ModelFile] = set()
        self._failures: dict[str, FailedFile] = {}  # By path; the repository's own path is "".

    async def import_files(self, *, is_startup: bool = True) -> list[FailedFile]:
        """Scan the repository once.

        Parameters
        ----------
        is_startup
            If False, a file is imported only if an earlier scan listed it with the same
            fingerprint. Until then it may be incomplete.

        Returns
        -------
        list of FailedFile
            The files that are not served. Each is logged when it first fails.
        """
        try:
            files = await self._repository.list_files()
        except Exception as error:
            self._record_failure("", None, error)
            return list(self._failures.values())
        now, paths = time.monotonic(), {file.path for file in files}
        self.has_read_errors = False
        self._first_listed = {file: self._first_listed.get(file, now) for file in files}
        self._rejected_files &= set(files)
        self._failures = {path: self._failures[path] for path in self._failures if path in paths}
        files_by_name: dict[str, ModelFile] = {}
        for file in files:
            if file in self._rejected_files:
                continue
            try:
                if (first := files_by_name.setdefault(file.model_name, file)) != file:
                    raise ConflictError(
                        f"{first.path} has the name {file.model_name!r} too; rename one"
                    )
                if is_startup or now - self._first_listed[file] >= _MIN_UNCHANGED_SECONDS:
                    await self._import_file(file)
                    self._failures.pop(file.path, None)
                    if is_startup and not self._store.list_version_numbers(file.model_name):
                        _log.warning(
                            "%s was deleted through the API; touch it to serve it again", file.path
                        )
            except Exception as error:
                if self._record_failure(file.path, file.model_name, error):
                    self._rejected_files.add(files_by_name.pop(file.model_name))
        return list(self._failures.values())

    async def publish_demos(self) -> None:
        """Fit and publish each demo model whose name is not in use. Failures are only logged."""
        for name, fit_demo in DEMO_MODELS.items():
            if self._store.list_version_numbers(name):  # The store may be read-only.
                continue
            try:
                async with self._lock_imports(), self._store.open_workspace() as workspace:
                    if not self._store.list_version_numbers(name):
                        path = workspace / "demo.isomap"
                        await self._sandbox.run_task(partial(fit_demo, path))
                        target = PublishTarget(name, must_be_first=True)
                        await self._publisher.publish_file(target, path)
            except Exception as error:
                _log.error("the demo %s is not served: %s", name, to_service_error(error).detail)

    def _lock_imports(self) -> AbstractAsyncContextManager[None]:
        return disk.lock_file_async(self._store.ensure_directory("imported") / ".lock")

    def _record_failure(self, path: str, name: str | None, error: Exception) -> bool:
        """Store and log why `path` is not served, and return whether that is permanent."""
        cause = to_service_error(error)
        self.has_read_errors |= isinstance(cause, RepositoryError)
        failure = FailedFile(
            file=_escape_surrogates(path or str(self._repository)),
            name=name and _escape_surrogates(name),
            error=cause.detail,
        )
        if failure != self._failures.get(path):
            _log.error("%s is not served: %s", failure.file, failure.error)
        self._failures[path] = failure
        return isinstance(cause, _PERMANENT_ERRORS)

    async def _import_file(self, file: ModelFile) -> None:
        """Publish `file`, or repair its version. If neither is needed, nothing is written."""
        if file.error:
            raise InvalidRequestError(file.error)
        target = PublishTarget(file.model_name)
        record_path = self._store.ensure_directory("imported") / target.name
        if await asyncio.to_thread(self._is_up_to_date, file, record_path):
            return
        async with self._lock_imports(), self._store.open_workspace() as workspace:
            if self._is_up_to_date(file, record_path):  # Another worker has imported it.
                return
            previous = self._read_import_record(record_path)
            version = self._store.get_version(target.name, previous.version_number)
            (copy_directory := workspace / "copy").mkdir()
            copy = await self._repository.copy_file(file, copy_directory)
            sha256 = await asyncio.to_thread(disk.compute_sha256, copy)
            if sha256 == previous.sha256 and self._is_missing(version):
                await self._publisher.restore_version(version, copy, sha256)
            elif sha256 == previous.sha256 and self._store.list_version_numbers(target.name):
                await self._publisher.repair_sources(target.name, copy, sha256)
            else:
                version, _ = await self._publisher.publish_file(target, copy, sha256)
            content = f"{file.fingerprint} {sha256} {version.number}".encode()
            await asyncio.to_thread(disk.write_durably, record_path, content)

    def _is_up_to_date(self, file: ModelFile, record_path: Path) -> bool:
        previous = self._read_import_record(record_path)
        version = self._store.get_version(file.model_name, previous.version_number)
        is_unchanged = file.fingerprint == previous.fingerprint
        return is_unchanged and not self._may_be_damaged(version, previous, record_path)

    def _read_import_record(self, record_path: Path) -> _ImportRecord:
        """Return the record at `record_path`; an empty one if it is missing or corrupt."""
        with suppress(FileNotFoundError, ValueError):
            fingerprint, sha256, *number = record_path.read_text().split()
            if number:
                return _ImportRecord(fingerprint, sha256, int(number[0]))
            # Store format 1 did not record the version number.
            if matches := self._store.find_versions_by_checksum(record_path.name, sha256):
                return _ImportRecord(fingerprint, sha256, matches[-1].number)
            has_history = self._store.list_versions(record_path.name).highest_assigned > 0
            return _ImportRecord(fingerprint, sha256, 0 if has_history else 1)
        return _ImportRecord("", "", 0)

    def _is_missing(self, version: Version) -> bool:
        """Return whether `version` lost its record or directory without being deleted.

        Deleting a version leaves a marker or a version with at least the same number.
        """
        listing = self._store.list_versions(version.name)
        if version.number in listing.numbers:
            return not version.try_read_record()
        return version.number > listing.highest_assigned

    def _may_be_damaged(self, version: Version, previous: _ImportRecord, record_path: Path) -> bool:
        """Check metadata only. The cache detects corruption that leaves the mtime unchanged."""
        if self._is_missing(version):
            return True
        if not (record := version.try_read_record()) or record.sha256 != previous.sha256:
            return False
        source = version.source
        return not source.exists() or source.stat().st_mtime_ns > record_path.stat().st_mtime_ns


def _escape_surrogates(filename: str) -> str:
    """A file name need not be valid UTF-8, which JSON requires."""
    return filename.encode(errors="backslashreplace").decode()
