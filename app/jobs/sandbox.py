"""Runs code that reads or fits a model in a child process, with limits on memory and time.

Children are forked from a fork server that has already imported the converter. The fork server
starts with the first child, so a server that only embeds never needs it.
"""

import asyncio
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from app import logs
from app.errors import InvalidRequestError, TooLargeError
from app.jobs.child import run_in_child
from app.limits import ConcurrencyLimiter
from app.settings import Settings
from app.storage.store import Store
from converter.system.execution import ProgressCallback

Task = Callable[[Any, Path], Any]  # Takes a path or a model, and a path for its output.

_PRELOADED_MODULES = ["app.cli", "app.jobs.preload"]
_MAX_RUNNING_TASKS = 2  # One long conversion must not block all others.
_MAX_PENDING_TASKS = 64
_POLL_INTERVAL_SECONDS = 0.05


class Sandbox:
    """Runs picklable functions, each in a new child process.

    Parameters
    ----------
    settings
        Provides the timeouts and `max_child_memory`.
    store
        Provides each child's directory for temporary files.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._running_semaphore = asyncio.Semaphore(_MAX_RUNNING_TASKS)
        self._pending_limiter = ConcurrencyLimiter(_MAX_PENDING_TASKS, "waiting conversions")
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED_MODULES)
        # One thread, because multiprocessing's list of children is not thread-safe.
        self._executor = ThreadPoolExecutor(1, "children")

    def start_fork_server(self) -> None:
        """Start the fork server in the background, if it is not running, to hide its imports."""
        self._executor.submit(forkserver.ensure_running)

    async def run_task[T](self, function: Callable[[], T]) -> T:
        """Return `function()`, run under `convert_timeout`. Cancellation kills the child.

        Raises
        ------
        OverloadedError
            If too many tasks are pending.
        InvalidRequestError
            If the child times out or crashes.
        TooLargeError
            If it exceeds `max_child_memory`.
        """
        timeout = self._settings.convert_timeout
        with self._pending_limiter:
            async with self._running_semaphore:
                return await self._run_child(function, timeout, "--convert-timeout")

    async def run_job[T](self, function: Callable[[], T], on_progress: ProgressCallback) -> T:
        """Like `run_task`, but under `job_timeout`, and without a concurrency limit.

        `on_progress` receives what the child passes to `report_progress`.
        """
        timeout = self._settings.job_timeout
        return await self._run_child(function, timeout, "--job-timeout", on_progress)

    async def _run_child[T](
        self,
        function: Callable[[], T],
        timeout_seconds: float,
        timeout_option: str,
        on_progress: ProgressCallback | None = None,
    ) -> T:
        loop = asyncio.get_running_loop()
        async with self._store.open_workspace() as workspace:
            parent_end, child_end = self._context.Pipe()
            child = self._context.Process(
                target=run_in_child, args=(function, child_end, workspace, logs.request_id.get())
            )
            try:
                started = loop.run_in_executor(self._executor, _start_child, child, child_end)
                await asyncio.shield(started)
                async with asyncio.timeout(timeout_seconds):
                    result: T = await self._wait_for_result(child, parent_end, on_progress)
                    return result
            except TimeoutError:
                raise InvalidRequestError(
                    f"the task exceeded the timeout of {timeout_seconds:g} s; "
                    f"use a smaller model, or raise {timeout_option}"
                ) from None
            finally:
                await loop.run_in_executor(self._executor, _kill_child, child, parent_end)

    async def _wait_for_result(
        self, child: BaseProcess, pipe: Connection, on_progress: ProgressCallback | None
    ) -> Any:
        """Read the child's messages, and check its memory between them."""
        memory_limit = self._settings.max_child_memory
        while _measure_private_bytes(child.pid) <= memory_limit:
            if not await _poll_readable(pipe):
                continue
            try:
                kind, payload = pipe.recv()
            except (EOFError, OSError):
                raise InvalidRequestError(
                    "the task's process crashed or was killed, most likely for lack of memory; "
                    "use a smaller model, or give the service more memory"
                ) from None
            if kind == "returned":
                return payload
            if kind == "raised":
                raise payload
            if on_progress:
                on_progress(*payload)
        raise TooLargeError(
            f"the task needs more memory than the limit of {memory_limit:,} bytes; "
            "use a smaller model, or raise --max-child-memory"
        )


def _start_child(child: BaseProcess, child_end: Connection) -> None:
    with child_end:
        child.start()


def _kill_child(child: BaseProcess, parent_end: Connection) -> None:
    parent_end.close()
    if child.pid is not None:
        child.kill()
        child.join()
        child.close()


async def _poll_readable(pipe: Connection) -> bool:
    """Return whether `pipe` becomes readable within one poll interval."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), readable.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_INTERVAL_SECONDS):
                await readable.wait()
    finally:
        loop.remove_reader(pipe.fileno())
        # uvloop makes the descriptor non-blocking, and `recv` would fail on a partial message.
        os.set_blocking(pipe.fileno(), True)
    return readable.is_set()


def _measure_private_bytes(pid: int | None) -> int:
    """Return resident memory without mapped files. An rlimit would count reserved memory too."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))
