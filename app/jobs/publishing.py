"""Turns a model file into a stored version: convert, verify, compare, then commit."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from app.errors import ServiceError
from app.jobs.cache import GRAPH_FILENAME, ArtifactCache, build_entry, get_entry_path, has_checksum
from app.jobs.sandbox import Sandbox
from app.storage import disk
from app.storage.store import PublishTarget, Store, Version, strip_suffixes
from app.storage.versions import SOURCE_FILENAME, VersionRecord
from app.tasks import conversion
from converter.errors import IsomapError

_log = logging.getLogger(__name__)


class PendingVersion(NamedTuple):
    """A converted version in a workspace, which has not been committed to the store."""

    target: PublishTarget
    directory: Path
    record: VersionRecord


class Publisher:
    """Publishes model files. Each file must be in a workspace, and may be moved."""

    def __init__(self, store: Store, sandbox: Sandbox, cache: ArtifactCache) -> None:
        self._store = store
        self._sandbox = sandbox
        self._cache = cache

    async def publish_files(self, target: PublishTarget, paths: list[Path]) -> tuple[Version, bool]:
        """Like `publish_file`, for the steps of one pipeline, which are stored as one zip file."""
        if len(paths) == 1:
            return await self.publish_file(target, paths[0])
        archive_path = paths[0].parent.with_name("pipeline.zip")
        await self._sandbox.run_task(partial(conversion.join_pipeline_files, paths, archive_path))
        return await self.publish_file(target, archive_path)

    async def publish_file(
        self, target: PublishTarget, path: Path, sha256: str | None = None
    ) -> tuple[Version, bool]:
        """Convert a model file and store it, unless an identical version can be reused.

        Parameters
        ----------
        target
            The model's name, and the conditions for publishing.
        path
            The model file.
        sha256
            Its checksum, if that is already known.

        Returns
        -------
        version : Version
        is_new : bool

        Raises
        ------
        IsomapError
            If the file cannot be read, converted or verified.
        ServiceError
            As `Sandbox.run_task` and `Store.publish_version` do.
        """
        sha256 = sha256 or await asyncio.to_thread(disk.compute_sha256, path)
        await self.repair_sources(target.name, path, sha256)
        if duplicate := await asyncio.to_thread(self._store.reuse_version, target, sha256):
            return duplicate, False
        return await self.commit_version(await self.prepare_version(target, path, sha256))

    async def prepare_version(
        self, target: PublishTarget, path: Path, sha256: str
    ) -> PendingVersion:
        """Convert the file at `path`, and compare it with the active version, if there is one."""
        if not (active_number := self._store.list_versions(target.name).active):
            return await self._convert_file(target, path, sha256, conversion.convert_model)
        active_graph = None
        with suppress(ServiceError, IsomapError):
            active_version = self._store.get_version(target.name, active_number)
            active_graph = await self._cache.ensure_graph(active_version)
        task = partial(
            conversion.convert_refit,
            active_graph=active_graph.path if active_graph else None,
            active_number=active_number,
            align=target.align,
        )
        return await self._convert_file(target, path, sha256, task)

    async def commit_version(self, pending: PendingVersion) -> tuple[Version, bool]:
        """Call `Store.publish_version` in a thread, and return the version and if it is new."""
        version, is_new = await _run_to_completion(partial(self._store.publish_version, *pending))
        if is_new:
            _log.info("%s %s", "published" if pending.target.activate else "staged", version)
        return version, is_new

    async def repair_sources(self, name: str, path: Path, sha256: str) -> None:
        """Repair from `path` each corrupt source of model `name` that should have `sha256`."""
        for version in await asyncio.to_thread(self._store.find_versions_by_checksum, name, sha256):
            if not await has_checksum(version.source, sha256):
                await asyncio.to_thread(self._store.repair_source, version, path)

    async def restore_version(self, version: Version, path: Path, sha256: str) -> None:
        """Recreate `version`, whose record or directory is missing, from its original at `path`."""
        target = PublishTarget(version.name)
        pending = await self._convert_file(
            target, path, sha256, conversion.convert_model, is_stored=True
        )
        await _run_to_completion(
            partial(self._store.restore_version, version, pending.directory, pending.record)
        )

    async def _convert_file(
        self,
        target: PublishTarget,
        path: Path,
        sha256: str,
        task: Callable[[Any, Path], conversion.ConversionResult],
        is_stored: bool = False,
    ) -> PendingVersion:
        directory = path.with_name(".staged")
        graph_path = get_entry_path(directory, GRAPH_FILENAME) / GRAPH_FILENAME
        read_model = partial(self._cache.read_source, path, None, is_stored=is_stored)
        # Flushing a large file takes as long as converting it, so the two run concurrently.
        flushed = asyncio.create_task(asyncio.to_thread(disk.fsync_paths, path))
        try:
            result = await self._sandbox.run_task(
                partial(build_entry, task, read_model, graph_path)
            )
        finally:
            await flushed
        path.rename(directory / SOURCE_FILENAME)
        suffix = path.name.removeprefix(strip_suffixes(path.name))
        record = VersionRecord(
            sha256=sha256, created=datetime.now(UTC), suffix=suffix, **result._asdict()
        )
        return PendingVersion(target, directory, record)


async def _run_to_completion[T](function: Callable[[], T]) -> T:
    """Run `function` in a thread. Cancellation waits for it, so its workspace outlives it."""
    future = asyncio.ensure_future(asyncio.to_thread(function))
    try:
        return await asyncio.shield(future)
    finally:
        await asyncio.wait([future])
