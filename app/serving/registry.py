"""One worker's cache of loaded models, with LRU eviction, kept consistent with the store."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, cast

from app import metrics
from app.errors import (
    InvalidRequestError,
    NotFoundError,
    ServiceError,
    UnavailableError,
    to_service_error,
)
from app.jobs.cache import Artifact, ArtifactCache
from app.jobs.importing import FailedFile
from app.jobs.sandbox import Task
from app.serving.batching import Batcher, Executors
from app.settings import Settings
from app.storage.file_leases import FileGuard
from app.storage.store import Store, Version
from converter.embedder import Embedder
from converter.errors import DeviceError
from converter.runtime import cuda
from converter.runtime.sessions import choose_device

_WRITER_POLL_SECONDS = 0.2  # How long a writer of a loaded file is blocked before it is noticed.
_POLLS_PER_DELETION_CHECK = 10
_GPU_MODEL_OVERHEAD_BYTES = 2**27  # What an idle model uses in addition to its weights.
_GPU_RUN_RESERVE_BYTES = 3 * 2**30  # The working memory of one large run.
_log = logging.getLogger(__name__)


@dataclass
class _LoadedModel:
    batcher: Batcher
    guards: list[FileGuard]  # The graph's first, then those of the artifacts.
    artifacts: dict[str, tuple[Path, Any]] = field(default_factory=dict)


class ModelRegistry:
    """Resolves model names to versions, and loads versions within the memory limits.

    Attributes
    ----------
    import_finished : asyncio.Event
        Set once the models directory has been imported.
    failed_files : list of FailedFile
        The files that the latest scan of that directory could not publish.
    device : tuple of str
        The execution provider for new models, and the reason for it.
    """

    def __init__(
        self, settings: Settings, store: Store, cache: ArtifactCache, executors: Executors
    ) -> None:
        self.store = store
        self.device = choose_device(settings.device)
        self.import_finished = asyncio.Event()
        self.failed_files: list[FailedFile] = []
        self._settings = settings
        self._cache = cache
        self._executors = executors
        # Least recently used first.
        self._loaded: OrderedDict[Version, _LoadedModel] = OrderedDict()
        self._loads_in_flight: dict[object, asyncio.Future[Any]] = {}
        self._resolved: dict[tuple[str | None, int | None], Version] = {}

    def require_ready(self) -> None:
        """Check that the worker should receive traffic. The message is public, so names no file.

        Raises
        ------
        UnavailableError
            If the import is in progress, or if files failed and the store has no model.
        """
        if not self.import_finished.is_set():
            raise UnavailableError(
                "the files in the models directory are being converted; try again shortly"
            )
        if self.failed_files and not self.store.list_model_names():
            raise UnavailableError(
                "no file in the models directory could be served, and the store is empty; "
                "GET /models lists the causes under 'failed'"
            )

    async def resolve_version(self, name: str | None, number: int | None = None) -> Version:
        """Look up a version in the store. During the import, an unknown name waits for it.

        Parameters
        ----------
        name
            The model's name; None for the only active model.
        number
            The version number; None for the active version.

        Raises
        ------
        NotFoundError
            If there is no such model or version.
        InvalidRequestError
            If `name` is None and several models are active.
        UnavailableError
            If the model's file failed to import.
        """
        if version := self._resolved.get((name, number)):
            return version
        if not self.import_finished.is_set() and not (
            name and self.store.list_version_numbers(name)
        ):
            await self.import_finished.wait()
        # Cached for one iteration of the event loop, whose requests all arrived before this read.
        if not self._resolved:
            asyncio.get_running_loop().call_soon(self._resolved.clear)
        if self.failed_files:
            self._raise_if_import_failed(name)
        version = self.store.find_version(self._get_only_name() if name is None else name, number)
        if (loaded := self._loaded.get(version)) and any(map(FileGuard.has_changed, loaded.guards)):
            self._unload_model(version, "as its files were overwritten")
        self._resolved[name, number] = version
        return version

    async def load_model(self, version: Version) -> Batcher:
        """Return the batcher of `version`, and load it first if necessary.

        Raises
        ------
        ServiceError
            If the version has been deleted, or is damaged.
        DeviceError
            If the configured device cannot run it.
        """
        if (loaded := self._loaded.get(version)) is None:
            loaded = await self._run_single_flight(version, partial(self._load_graph, version))
        else:
            self._loaded.move_to_end(version)
        return loaded.batcher

    async def resolve_and_load(
        self, name: str | None, number: int | None
    ) -> tuple[Version, Batcher]:
        """Call `resolve_version` and `load_model`, and retry after a concurrent delete."""
        while True:
            version = await self.resolve_version(name, number)
            try:
                return version, await self.load_model(version)
            except ServiceError:
                if version.number in self.store.list_version_numbers(version.name):
                    raise

    async def load_uploaded_model(self, version: Version) -> None:
        """Load a new version, which its conversion verified only on the CPU.

        Raises
        ------
        DeviceError
            If the configured device cannot run it. The version is then deleted.
        """
        try:
            await self.load_model(version)
        except DeviceError:
            with suppress(ServiceError):
                await asyncio.to_thread(self.store.delete_versions, version.name, version.number)
            raise

    def get_loaded_embedder(self, version: Version) -> Embedder | None:
        """Return the embedder of `version` if it is loaded, without changing the LRU order."""
        loaded = self._loaded.get(version)
        return loaded.batcher.embedder if loaded else None

    async def load_artifact[T](
        self, version: Version, filename: str, task: Task, read_file: Callable[[Path], T]
    ) -> T:
        """Read a cached file, and keep the result in memory for as long as the model is loaded.

        Parameters
        ----------
        version, filename, task
            As for `ArtifactCache.ensure_artifact`.
        read_file
            Maps the artifact's path to the result. It runs in a thread.
        """

        async def load_uncached() -> T:
            await self.load_model(version)
            artifact = await self._cache.ensure_artifact(version, filename, task)
            content = await _read_artifact(version, artifact, read_file)
            if loaded := self._loaded.get(version):
                loaded.artifacts[filename] = artifact.path, content
                loaded.guards.append(artifact.guard)
                self._evict_models(keep=version)
            return content

        if (loaded := self._loaded.get(version)) and filename in loaded.artifacts:
            path, content = loaded.artifacts[filename]
            if path.exists():  # The operator may have cleared the cache.
                self._loaded.move_to_end(version)
                return cast(T, content)
        return await self._run_single_flight((version, filename), load_uncached)

    async def preload_models(self) -> None:
        """Load the active version of each model, and stop at the first eviction."""
        for name in self.store.list_model_names(active_only=True):
            previously_loaded = set(self._loaded)
            try:
                await self.load_model(await self.resolve_version(name))
            except Exception as error:
                _log.error("model %r does not load: %s", name, to_service_error(error).detail)
            if not previously_loaded <= self._loaded.keys():
                return

    async def watch_files(self) -> None:
        """Until cancelled, unload the versions whose files are being written or were deleted."""
        for poll_count in count(1):
            await asyncio.sleep(_WRITER_POLL_SECONDS)
            for version in list(self._loaded):
                if any(map(FileGuard.poll_for_writers, self._loaded[version].guards)):
                    self._unload_model(version, "as another process writes to its files")
            if poll_count % _POLLS_PER_DELETION_CHECK == 0:
                try:
                    self.unload_deleted_versions()
                except OSError as error:
                    _log.error("the store cannot be read: %s", error)

    def unload_deleted_versions(self) -> None:
        """Unload the versions that are no longer in the store."""
        for version in list(self._loaded):
            if not version.directory.exists():
                self._unload_model(version, "as it was deleted")

    def _raise_if_import_failed(self, name: str | None) -> None:
        """Raise the cause if the store lacks model `name` (None: any) because its file failed."""
        for failure in self.failed_files:
            if failure.name is None:  # The location cannot be listed, so it may hold any name.
                if not self.store.list_model_names():
                    raise UnavailableError(f"no model is served from --models: {failure.error}")
            elif name in (None, failure.name) and not (
                self.store.list_version_numbers(name) if name else self.store.list_model_names()
            ):
                raise UnavailableError(
                    f"model {failure.name!r} is not served, because the file {failure.file!r} "
                    f"failed to import: {failure.error}"
                )

    def _get_only_name(self) -> str:
        """Return the only active model's name. Staged models do not count, so break no caller."""
        if not (names := self.store.list_model_names(active_only=True)):
            raise NotFoundError("there is no active model yet; upload one to POST /models")
        if len(names) > 1:
            raise InvalidRequestError(f"there are {len(names)} models; name one with 'model'")
        return names[0]

    async def _run_single_flight[T](self, key: object, load: Callable[[], Awaitable[T]]) -> T:
        """Share one call of `load` among concurrent callers. Cancelling them does not stop it."""
        if key not in self._loads_in_flight:
            self._loads_in_flight[key] = asyncio.ensure_future(load())
            self._loads_in_flight[key].add_done_callback(lambda _: self._loads_in_flight.pop(key))
        result: T = await asyncio.shield(self._loads_in_flight[key])
        return result

    async def _load_graph(self, version: Version) -> _LoadedModel:
        graph, settings = await self._cache.ensure_graph(version), self._settings
        while self._loaded and self._exceeds_gpu_memory(graph.guard):
            self._unload_model(next(iter(self._loaded)), "to make room on the GPU")
        open_embedder = partial(Embedder, device=settings.device, threads=settings.threads)
        embedder = await _read_artifact(version, graph, open_embedder)
        model_metrics = metrics.ModelMetrics(version.name, version.number)
        batcher = Batcher(model_metrics, embedder, self._executors, graph.guard)
        self._loaded[version] = loaded = _LoadedModel(batcher, [graph.guard])
        model_metrics.count_load()
        _log.info("loaded %s on %s: %s", version, embedder.provider, embedder.device_reason)
        if version.number == self.store.list_versions(version.name).active:
            for other in list(self._loaded):  # Older versions are reloaded on demand.
                if other.name == version.name and other.number < version.number:
                    self._unload_model(other, "as a newer one is active")
        self._evict_models(keep=version)
        return loaded

    def _exceeds_limits(self) -> bool:
        size = sum(guard.size_bytes for loaded in self._loaded.values() for guard in loaded.guards)
        return (
            len(self._loaded) > self._settings.max_loaded
            or size > self._settings.max_loaded_memory
            or self._exceeds_gpu_memory()
        )

    def _exceeds_gpu_memory(self, *new_graphs: FileGuard) -> bool:
        """Check this worker's share of the GPU, which holds all weights and cannot page them."""
        if self.device[0] != cuda.CUDA:
            return False
        worker_bytes = cuda.get_device_memory() // self._settings.workers
        graphs = [*new_graphs, *(loaded.guards[0] for loaded in self._loaded.values())]
        size = sum(graph.size_bytes + _GPU_MODEL_OVERHEAD_BYTES for graph in graphs)
        return size > max(worker_bytes - _GPU_RUN_RESERVE_BYTES, worker_bytes // 2)

    def _evict_models(self, keep: Version) -> None:
        """Unload the least recently used versions, except `keep`, until the limits hold."""
        for version in list(self._loaded):
            if version != keep and self._exceeds_limits():
                self._unload_model(version, "to make room")
        metrics.LOADED_MODELS.set(len(self._loaded))

    def _unload_model(self, version: Version, reason: str) -> None:
        """Drop the registry's reference. Requests in flight keep the model alive."""
        del self._loaded[version]
        _log.info("unloaded %s %s", version, reason)
        metrics.LOADED_MODELS.set(len(self._loaded))


async def _read_artifact[T](
    version: Version, artifact: Artifact, read_file: Callable[[Path], T]
) -> T:
    """Call `read_file` in a thread. If `version` is deleted meanwhile, report that as the cause."""
    try:
        return await asyncio.to_thread(read_file, artifact.path)
    except Exception as error:
        if not version.source.exists():
            raise version.make_unreadable_error() from error
        raise
