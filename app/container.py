"""The dependency container: it constructs and connects the components of one worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from app.jobs.cache import ArtifactCache
from app.jobs.importing import Importer
from app.jobs.publishing import Publisher
from app.jobs.queue import JobQueue
from app.jobs.sandbox import Sandbox
from app.limits import ConcurrencyLimiter, KeyedSemaphores
from app.serving.batching import Executors
from app.serving.registry import ModelRegistry
from app.settings import Settings
from app.storage.repository import open_repository
from app.storage.store import Store

_MAX_CONCURRENT_UPLOADS = 16
# Over all models. These requests may need far more memory than the size of their bodies.
_MAX_CONCURRENT_EXPANSIONS = 4
_CODEC_THREAD_COUNT = 3  # Parsing and serializing mostly hold the GIL, so more would not help.
# More than the number of busy models, so that the kernel schedules them and none waits for a
# thread. Each run is parallelized over the cores separately.
_MODEL_THREAD_COUNT = 16
_BUCKET_RETRY_SECONDS = 5.0  # After a failed read at startup, if there is no poll interval.
_log = logging.getLogger(__name__)


class Service:
    """The components that the routes of one worker share.

    Parameters
    ----------
    settings
        The server's configuration. Its store must have been initialized.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.store)
        self.sandbox = Sandbox(settings, self.store)
        repository = open_repository(settings.models)
        self.cache = ArtifactCache(settings, self.store, self.sandbox, repository)
        self.publisher = Publisher(self.store, self.sandbox, self.cache)
        self.importer = Importer(self.store, self.sandbox, self.publisher, repository)
        self.jobs = JobQueue(self.store, self.sandbox, self.publisher)
        self.upload_limiter = ConcurrencyLimiter(_MAX_CONCURRENT_UPLOADS, "uploads at once")
        self.expansion_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_EXPANSIONS)
        self.bulk_semaphores = KeyedSemaphores()
        self._codec_executor = ThreadPoolExecutor(_CODEC_THREAD_COUNT, "codec")
        executors = Executors(
            small=ThreadPoolExecutor(_MODEL_THREAD_COUNT, "small"),
            bulk=ThreadPoolExecutor(_MODEL_THREAD_COUNT, "bulk"),
        )
        self.models = ModelRegistry(settings, self.store, self.cache, executors)

    async def run_in_thread[T, *Arguments](
        self, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Return `function(*arguments)`, run in the thread pool for parsing and serializing."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._codec_executor, function, *arguments)

    async def run_in_thread_if[T, *Arguments](
        self, is_bulk: bool, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        """Run `function` in the thread pool if `is_bulk`, otherwise on the event loop."""
        return await self.run_in_thread(function, *arguments) if is_bulk else function(*arguments)

    @asynccontextmanager
    async def run_background_tasks(self) -> AsyncIterator[None]:
        """Import, preload and watch the models in the background, and abort the jobs on exit.

        Entering does not wait for the import, so health checks are answered immediately.
        """
        background_task = asyncio.create_task(self._import_and_watch_models())
        try:
            yield
        finally:
            background_task.cancel()
            await asyncio.gather(background_task, self.jobs.abort_jobs(), return_exceptions=True)

    async def import_models(self) -> None:
        """Publish the files in `settings.models`, and the demo models if `settings.demo` is set."""
        self.models.failed_files = await self.importer.import_files()
        if self.settings.demo:
            await self.importer.publish_demos()
        self.models.import_finished.set()

    async def _import_and_watch_models(self) -> None:
        await self.import_models()
        names = self.store.list_model_names()
        _log.info("started, with models: %s", ", ".join(names) or "none")
        if not names:
            self.sandbox.start_fork_server()  # The first useful request must be an upload.
        await self.models.preload_models()
        await asyncio.gather(self.models.watch_files(), self._poll_repository())

    async def _poll_repository(self) -> None:
        """Scan at the poll interval. Without one, retry a bucket until it has been read once."""
        interval, is_bucket = self.settings.poll_interval, isinstance(self.settings.models, str)
        while interval or (is_bucket and self.importer.has_read_errors):
            await asyncio.sleep(interval or _BUCKET_RETRY_SECONDS)
            self.models.failed_files = await self.importer.import_files(is_startup=not interval)
