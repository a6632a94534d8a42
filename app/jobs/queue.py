"""The queue of long-running jobs. A job's state is a file, so any worker can read or cancel it.

The worker that accepted a job holds the lock of its workspace. An unfinished job whose lock is
free has lost its worker, and is reported as failed.
"""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from app import metrics
from app.errors import NotFoundError, to_service_error
from app.jobs.publishing import PendingVersion, Publisher
from app.jobs.sandbox import Sandbox, Task
from app.limits import ConcurrencyLimiter
from app.storage import disk
from app.storage.store import PublishTarget, Store
from converter.comparison.schema import Changes

_JOB_ID_PATTERN = re.compile(r"[0-9a-f]{24}")
_MAX_UNFINISHED_JOBS = 16
_RETENTION_SECONDS = 7 * 24 * 3600
_POLL_INTERVAL_SECONDS = 0.1
_CANCEL_TIMEOUT_SECONDS = 5
_MTIME_TOLERANCE_SECONDS = 2  # How far a file's mtime may lag behind the clock.
_SHUTDOWN_MESSAGE = "the service stopped before the job ended; submit it again"
_log = logging.getLogger(__name__)


class Job(BaseModel):
    """The state of a fit, a refit, a sweep or a compaction."""

    id: str
    kind: str
    created: datetime | None = None
    state: Literal["queued", "running", "done", "failed", "cancelled"] = "queued"
    progress: float = Field(default=0, ge=0, le=1)
    stage: str | None = Field(default=None, description="The job's current step.")
    error: str | None = Field(default=None, description="Why it failed.")
    result: dict[str, Any] | None = None
    model: str | None = Field(default=None, description="The name that it publishes a model under.")
    version: int | None = Field(default=None, description="The version that it published.")
    changes: Changes | None = Field(
        default=None, description="The differences from the previously active version."
    )

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")


class JobQueue:
    """Runs this worker's jobs one at a time, and reads or cancels the jobs of all workers."""

    def __init__(self, store: Store, sandbox: Sandbox, publisher: Publisher) -> None:
        self._store = store
        self._sandbox = sandbox
        self._publisher = publisher
        self._directory = store.root / "jobs"
        self._run_lock = asyncio.Lock()
        self._limiter = ConcurrencyLimiter(_MAX_UNFINISHED_JOBS, "unfinished jobs")
        self._supervisors: set[asyncio.Task[None]] = set()
        self._is_shutting_down = False

    async def submit_job(
        self,
        kind: str,
        task: Task,
        source: Path,
        *,
        publish_as: PublishTarget | None = None,
        **other_inputs: Path,
    ) -> Job:
        """Queue a job, and return its initial state.

        Parameters
        ----------
        kind
            The job's type, such as "fit".
        task
            Called in a child process as `task(source, output_path)`. It returns the job's `result`.
        source
            The input file, on the store's file system. The caller may delete it afterwards.
        publish_as
            If given, the file that `task` writes is published as a model.
        **other_inputs
            More files like `source`, which `task` receives as keyword arguments.

        Raises
        ------
        OverloadedError
            If too many jobs are unfinished.
        NotFoundError
            If `source` has been deleted.
        """
        async with AsyncExitStack() as resources:
            resources.enter_context(self._limiter)
            workspace = await resources.enter_async_context(self._store.open_workspace())
            links = {key: _link_input(path, workspace / key) for key, path in other_inputs.items()}
            task = partial(task, _link_input(source, workspace / "input"), **links)
            job = Job(id=workspace.name, kind=kind, created=datetime.now(UTC))
            job.model = publish_as.name if publish_as else None
            await self._save_job(job)
            await asyncio.to_thread(self._delete_expired_jobs)
            run_job = partial(self._run_job, job, task, workspace, publish_as)
            supervisor = asyncio.create_task(self._supervise_job(job, run_job, resources.pop_all()))
        self._supervisors.add(supervisor)
        supervisor.add_done_callback(self._supervisors.discard)
        return job.model_copy()

    def get_job(self, job_id: str) -> Job:
        """Return a job's current state, or raise `NotFoundError`."""
        if _JOB_ID_PATTERN.fullmatch(job_id):
            # Check the lock first: a job saves its final state before it releases the lock.
            has_worker = self._store.is_workspace_locked(job_id)
            with suppress(FileNotFoundError, IsADirectoryError, ValidationError):
                job = Job.model_validate_json((self._directory / job_id).read_bytes())
                if not has_worker and not job.has_ended:
                    job.state, job.stage, job.error = "failed", None, _SHUTDOWN_MESSAGE
                return job
        raise NotFoundError(f"there is no job {job_id!r:.60}; jobs are kept for a week")

    def list_jobs(self, limit: int) -> list[Job]:
        """Return the `limit` most recently created jobs, newest first."""
        jobs: list[Job] = []
        for mtime, path in sorted(self._iterate_job_files(), reverse=True):
            # A job is created before its file's mtime, so no older file can hold a newer job.
            if (
                len(jobs) == limit
                and _get_created_time(jobs[-1]) > mtime + _MTIME_TOLERANCE_SECONDS
            ):
                break
            with suppress(NotFoundError):
                jobs.append(job := self.get_job(path.name))
                job.created = job.created or datetime.fromtimestamp(mtime, UTC)
                jobs = sorted(jobs, key=_get_created_time, reverse=True)[:limit]
        return jobs

    async def cancel_job(self, job_id: str) -> Job:
        """Cancel a job unless it has ended, and return its state once it stops or a timeout passes.

        Raises
        ------
        NotFoundError
            If there is no such job.
        """
        if not self.get_job(job_id).has_ended:
            self._get_cancel_marker(job_id).touch()
        deadline = time.monotonic() + _CANCEL_TIMEOUT_SECONDS
        while not (job := self.get_job(job_id)).has_ended and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS / 4)
        return job

    async def abort_jobs(self) -> None:
        """Stop this worker's unfinished jobs, and mark them as failed. Call it at shutdown."""
        self._is_shutting_down = True
        await asyncio.gather(*self._supervisors)

    async def _supervise_job(
        self,
        job: Job,
        run_job: Callable[[], Coroutine[Any, Any, PendingVersion | None]],
        resources: AsyncExitStack,
    ) -> None:
        """Run a job, commit its model, save its final state, and then release `resources`."""
        async with resources:
            execution = asyncio.create_task(run_job())
            try:
                await self._monitor_job(job, execution)
                if execution.cancelled() and self._is_shutting_down:
                    job.state, job.error = "failed", _SHUTDOWN_MESSAGE
                elif execution.cancelled():
                    job.state = "cancelled"
                else:
                    # The commit is not cancellable, so a cancelled job has published nothing.
                    if pending := execution.result():
                        version, _ = await self._publisher.commit_version(pending)
                        job.version, job.changes = version.number, pending.record.changes
                    job.state, job.progress = "done", 1
            except Exception as error:
                job.state, job.error = "failed", to_service_error(error).detail
            job.stage = None
            _log.info("job %s (%s) ended as %s", job.id, job.kind, job.state)
            metrics.FINISHED_JOBS.labels(job.kind, job.state).inc()
            with suppress(OSError):  # If the disk is full, `get_job` reports the job as failed.
                await self._save_job(job)

    async def _monitor_job(self, job: Job, execution: asyncio.Task[Any]) -> None:
        """Save progress and forward cancellation requests until `execution` is done."""
        saved = job.model_copy()
        while not execution.done():
            if not execution.cancelling() and (
                self._is_shutting_down or self._get_cancel_marker(job.id).exists()
            ):
                execution.cancel()
            await asyncio.wait([execution], timeout=_POLL_INTERVAL_SECONDS)
            if job != saved and not execution.done():
                with suppress(OSError):
                    await self._save_job(saved := job.model_copy())

    async def _run_job(
        self, job: Job, task: Callable[[Path], Any], workspace: Path, target: PublishTarget | None
    ) -> PendingVersion | None:
        def update_progress(fraction: float, stage: str) -> None:
            job.progress, job.stage = min(max(job.progress, fraction), 0.99), stage

        output_path = workspace / "model.isomap"
        async with self._run_lock:
            job.state = "running"
            job.result = await self._sandbox.run_job(partial(task, output_path), update_progress)
            if target is None:
                return None
            job.stage = "converting"
            sha256 = await asyncio.to_thread(disk.compute_sha256, output_path)
            return await self._publisher.prepare_version(target, output_path, sha256)

    async def _save_job(self, job: Job) -> None:
        path = self._store.ensure_directory("jobs") / job.id
        await asyncio.to_thread(disk.write_durably, path, job.model_dump_json().encode())

    def _get_cancel_marker(self, job_id: str) -> Path:
        return self._directory / f"{job_id}.cancel"

    def _iterate_job_files(self) -> Iterator[tuple[float, Path]]:
        """Yield the mtime and the path of each state file and cancel marker."""
        for path in self._directory.glob("*"):
            with suppress(FileNotFoundError):
                yield path.stat().st_mtime, path

    def _delete_expired_jobs(self) -> None:
        for mtime, path in self._iterate_job_files():
            if mtime < time.time() - _RETENTION_SECONDS:
                with suppress(OSError):
                    path.unlink()


def _link_input(path: Path, directory: Path) -> Path:
    """Create `directory` with a hard link to `path`, and return the link."""
    directory.mkdir()
    try:
        (link := directory / path.name).hardlink_to(path)
    except FileNotFoundError:
        raise NotFoundError("the model has been deleted; GET /models lists others") from None
    return link


def _get_created_time(job: Job) -> float:
    return job.created.timestamp() if job.created else 0
