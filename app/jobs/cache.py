"""Artifacts: files derived from a version's source, such as its ONNX graph.

Each is built on first use, in a cache entry: a directory with a list of its files' checksums. An
entry needs no fsync, because one that a crash left incomplete fails the check and is rebuilt.
"""

import asyncio
import hashlib
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import xxhash

from app.errors import ConflictError, ServiceError
from app.jobs.sandbox import Sandbox, Task
from app.settings import Settings
from app.storage import disk
from app.storage.file_leases import FileGuard
from app.storage.repository import ModelRepository, RepositoryError
from app.storage.store import Store, Version
from app.tasks import conversion
from converter.errors import IsomapError
from converter.model.info import GRAPH_REVISION, ModelInfo

GRAPH_FILENAME = "model.onnx"
_CHECKSUMS_FILENAME = "checksums.json"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifact:
    """A cached file whose checksum has been verified."""

    path: Path
    guard: FileGuard  # Covers the whole entry, and was taken before the checksums were computed.


def get_entry_path(version_directory: Path, filename: str) -> Path:
    """Return the directory of the cache entry for the artifact `filename`."""
    return version_directory / "cache" / f"{filename}.r{GRAPH_REVISION}"


def build_entry[T](
    task: Callable[[Any, Path], T], read_input: Callable[[], object], output_path: Path
) -> T:
    """Create a cache entry, with its checksums. This runs in a child process.

    Parameters
    ----------
    task
        Called as `task(read_input(), output_path)`. Its result is returned.
    read_input
        Returns a model or a path.
    output_path
        The artifact to write. Its parent directory is the entry, and must not exist.
    """
    output_path.parent.mkdir(parents=True)
    result = task(read_input(), output_path)
    (output_path.parent / _CHECKSUMS_FILENAME).write_bytes(_compute_checksums(output_path.parent))
    return result


def read_cached_info(version: Version) -> ModelInfo | None:
    """Return the cached graph's description, if any. An older release's record may lack fields."""
    with suppress(OSError, ValueError):
        path = get_entry_path(version.directory, GRAPH_FILENAME) / conversion.INFO_FILENAME
        return ModelInfo.model_validate_json(path.read_bytes())
    return None


async def has_checksum(path: Path, sha256: str) -> bool:
    """Return whether the file at `path` exists and has the digest `sha256`."""
    with suppress(FileNotFoundError):
        return await asyncio.to_thread(disk.compute_sha256, path) == sha256
    return False


class ArtifactCache:
    """Builds artifacts in the sandbox, and rebuilds those that are missing or corrupt."""

    def __init__(
        self, settings: Settings, store: Store, sandbox: Sandbox, repository: ModelRepository
    ) -> None:
        self._repository = repository
        self._store = store
        self._sandbox = sandbox
        self.read_source = partial(conversion.read_source, max_unpacked_bytes=settings.max_unpacked)

    async def ensure_artifact(
        self, version: Version, filename: str, task: Task, input_path: Path | None = None
    ) -> Artifact:
        """Return an artifact, and build it first unless an intact one is cached.

        Parameters
        ----------
        version
            The version that the artifact is derived from.
        filename
            The artifact's file name, which is also its cache key.
        task
            Builds it in a child process, as `task(model, output_path)`.
        input_path
            If given, `task` receives this path instead of the model.

        Raises
        ------
        NotFoundError
            If the version has been deleted.
        UnavailableError
            If its source is corrupt and cannot be repaired.
        """
        entry = get_entry_path(version.directory, filename)
        try:
            if not (guard := await asyncio.to_thread(_guard_if_intact, entry)):
                entry.parent.mkdir(exist_ok=True)
                async with disk.lock_file_async(entry.with_suffix(".lock")):
                    guard = await asyncio.to_thread(_guard_if_intact, entry)
                    guard = guard or await self._rebuild_entry(version, filename, task, input_path)
        except (ServiceError, IsomapError, FileNotFoundError) as error:
            if not version.source.exists():
                raise version.make_unreadable_error() from error
            raise
        return Artifact(entry / filename, guard)

    async def ensure_file(
        self, version: Version, filename: str, task: Task, input_path: Path | None = None
    ) -> Path:
        """Like `ensure_artifact`, but return only the path, for a file that is not mapped."""
        return (await self.ensure_artifact(version, filename, task, input_path)).path

    async def ensure_graph(self, version: Version) -> Artifact:
        """Return the ONNX graph of `version`, as `ensure_artifact` does."""
        return await self.ensure_artifact(version, GRAPH_FILENAME, conversion.convert_model)

    async def ensure_model_file(self, version: Version) -> Path:
        """Return a model file that reproduces `version`: its source, or an aligned archive."""
        if version.read_record().alignment:
            return await self.ensure_file(version, "aligned.isomap", conversion.save_model)
        await self._verify_source(version)
        return version.source

    async def _verify_source(self, version: Version) -> None:
        """Check the source's checksum, and repair it from the repository if possible."""
        sha256 = version.read_record().sha256
        if await has_checksum(version.source, sha256):
            return None
        with suppress(RepositoryError, ConflictError):
            for original in await self._repository.list_files():
                if original.model_name == version.name and not original.error:
                    async with self._store.open_workspace() as workspace:
                        copy = await self._repository.copy_file(original, workspace)
                        if await has_checksum(copy, sha256):
                            return await asyncio.to_thread(self._store.repair_source, version, copy)
        raise version.make_unreadable_error()

    async def _rebuild_entry(
        self, version: Version, filename: str, task: Task, input_path: Path | None
    ) -> FileGuard:
        self._sandbox.start_fork_server()
        if (entry := get_entry_path(version.directory, filename)).exists():
            _log.warning("%s of %s is damaged, and is being rebuilt", filename, version)
        read_input: Callable[[], object]
        if input_path:
            read_input = partial(Path, input_path)
        else:
            await self._verify_source(version)
            alignment = version.read_record().alignment
            read_input = partial(self.read_source, version.source, alignment, is_stored=True)
        async with self._store.open_workspace() as workspace:
            output_path = workspace / "new" / filename
            await self._sandbox.run_task(partial(build_entry, task, read_input, output_path))
            for revision in range(GRAPH_REVISION + 1):
                outdated = entry.with_suffix(f".r{revision}")
                await asyncio.to_thread(shutil.rmtree, outdated, ignore_errors=True)
            return _guard_entry(output_path.parent.rename(entry))


def _guard_entry(entry: Path) -> FileGuard:
    """Guard the files of `entry` that may be memory-mapped, which excludes JSON."""
    return FileGuard(path for path in entry.iterdir() if path.suffix != ".json")


def _guard_if_intact(entry: Path) -> FileGuard | None:
    with suppress(FileNotFoundError, IsADirectoryError):
        guard = _guard_entry(entry)
        if (entry / _CHECKSUMS_FILENAME).read_bytes() == _compute_checksums(entry):
            return guard
    return None


def _compute_checksums(entry: Path) -> bytes:
    """Return a JSON object of the XXH3 digest of each file in `entry`."""
    checksums = {}
    for path in sorted(entry.iterdir()):
        if path.name != _CHECKSUMS_FILENAME:
            with path.open("rb") as file:
                checksums[path.name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return orjson.dumps(checksums)
