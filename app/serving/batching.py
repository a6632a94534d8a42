"""Dynamic batching: the requests that are queued for one model run as one batch.

No request is delayed to fill a batch. Each size class has its own queue, so small requests never
wait for large ones. A short batch runs on the event loop, because a thread handoff would take
longer, unless so many requests are in flight that the loop has other work to overlap with it.
"""

import asyncio
import math
from bisect import bisect_left
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np

from app.metrics import ModelMetrics
from app.request_records import RequestRecord, current_request
from converter.embedder import Embedded, Embedder
from converter.errors import PointsError
from converter.model.arrays import Floats
from converter.tables.batch import locate_row_errors

Outcome = Embedded | Exception
_MAX_BATCH_ROWS = 8192  # Larger batches do not reduce the time per row.
_SIZE_CLASS_ROWS = (64, 2048)  # The most rows per request in the first and the second queue.
_MAX_INLINE_SECONDS = 0.002  # The longest expected run that may block the event loop.
# From this many requests and this much work, the overlap outweighs the cost of a thread handoff.
_BUSY_REQUEST_COUNT, _BUSY_SECONDS = 16, 0.0003


class Executors(NamedTuple):
    """The thread pools for batches of small requests, and for all other model work."""

    small: Executor
    bulk: Executor


class Batcher:
    """A loaded model with its request queues.

    Parameters
    ----------
    metrics
        The version's Prometheus series.
    embedder
        Runs the model.
    executors
        The thread pools to run it in.
    guard
        Entered around each run. It raises if the model's files changed.
    """

    def __init__(
        self,
        metrics: ModelMetrics,
        embedder: Embedder,
        executors: Executors,
        guard: AbstractContextManager[None],
    ) -> None:
        self.embedder = embedder
        self.metrics = metrics
        self._executors = executors
        self._guard = guard
        # By `predict` and `n_neighbors`, so that no request pays for another's outputs.
        self._queues: dict[tuple[bool, int], list[_RequestQueue]] = {}
        self._annotation_bytes: int | None = None

    async def embed_points(
        self, points: Floats, predict: bool = False, n_neighbors: int = 0
    ) -> Embedded:
        """Embed one request's points, batched with concurrent requests.

        Parameters
        ----------
        points
            A float64 matrix with one row per point.
        predict
            Whether to run the pipeline's predictor too.
        n_neighbors
            The number of nearest training rows to find too, which the model must support.

        Raises
        ------
        PointsError
            For the first row that is invalid or cannot be embedded.
        """
        if len(points) > _MAX_BATCH_ROWS or points.shape[1] != self.embedder.info.n_features:
            points = await self.run_with_embedder(lambda embedder: embedder.validate_points(points))
        queues = self._queues.get((predict, n_neighbors)) or self._add_queues(predict, n_neighbors)
        queue = queues[bisect_left(_SIZE_CLASS_ROWS, len(points))]
        if len(points) <= _MAX_BATCH_ROWS:
            return await queue.enqueue_request(points)
        return await self._embed_in_slices(queue.enqueue_request, points)

    async def embed_unbatched(
        self, embed: Callable[[Embedder, Floats], Embedded], points: Floats
    ) -> Embedded:
        """Return `embed(embedder, points)`, for a request that cannot join a batch."""

        async def embed_slice(rows: Floats) -> Embedded:
            result = await self.run_with_embedder(lambda embedder: embed(embedder, rows))
            self.metrics.observe_batch_rows(len(result))
            _count_points(self.metrics, result)
            return result

        if points.shape[0] <= _MAX_BATCH_ROWS:
            return await embed_slice(points)
        return await self._embed_in_slices(embed_slice, points)

    async def load_annotation_bytes(self) -> int:
        """Load the training ids and labels in a thread, once. Return their size for one row."""
        if self._annotation_bytes is None:
            columns = await self.run_with_embedder(
                lambda embedder: (embedder.training_ids, embedder.training_labels)
            )
            self._annotation_bytes = sum(item.itemsize for item in columns if item is not None)
        return self._annotation_bytes

    async def run_with_embedder[T](self, function: Callable[[Embedder], T]) -> T:
        """Return `function(embedder)`, run in the bulk thread pool without batching."""
        record, queued_time = current_request.get(), perf_counter()

        def run_guarded() -> T:
            start_time = perf_counter()
            try:
                with self._guard:
                    return function(self.embedder)
            finally:
                record.add_run(queued_time, start_time, perf_counter())

        return await asyncio.get_running_loop().run_in_executor(self._executors.bulk, run_guarded)

    def _add_queues(self, predict: bool, n_neighbors: int) -> "list[_RequestQueue]":
        runner = _BatchRunner(self.metrics, self.embedder, self._guard, predict, n_neighbors)
        small, bulk = self._executors
        queues = [_RequestQueue(runner, executor) for executor in (small, bulk, bulk)]
        return self._queues.setdefault((predict, n_neighbors), queues)

    async def _embed_in_slices(
        self, embed_slice: Callable[[Floats], Awaitable[Embedded]], points: Floats
    ) -> Embedded:
        """Other requests, and a cancellation, can take effect between the slices."""
        parts = []
        for start in range(0, points.shape[0], _MAX_BATCH_ROWS):
            with locate_row_errors(start):
                parts.append(await embed_slice(points[start : start + _MAX_BATCH_ROWS]))
        return await self.run_with_embedder(lambda _: Embedded.concatenate_rows(parts))


class _BatchRunner(NamedTuple):
    """Runs several requests as one batch. An invalid row fails only its own request."""

    metrics: ModelMetrics
    embedder: Embedder
    guard: AbstractContextManager[None]
    predict: bool
    n_neighbors: int

    def run_batch(self, requests: list[Floats], fast_path_only: bool) -> list[Outcome] | None:
        """Return each request's outcome; None if `fast_path_only` and a row needs a retry."""
        points = np.concatenate(requests) if len(requests) > 1 else requests[0]
        errors: list[PointsError | None] = [None] * len(requests)
        if _catch_points_error(self.embedder.validate_points, points):
            errors = [
                _catch_points_error(self.embedder.validate_points, request) for request in requests
            ]
            if all(errors):
                return [error for error in errors if error]
            requests = [
                request[:0] if error else request
                for request, error in zip(requests, errors, strict=True)
            ]
            points = np.concatenate(requests)
        run_model = (
            self.embedder.embed_if_quick if fast_path_only else self.embedder.embed_validated
        )
        with self.guard:
            batch_result = run_model(points, predict=self.predict, n_neighbors=self.n_neighbors)
        if batch_result is None:
            return None
        self.metrics.observe_batch_rows(len(points))
        bounds = pairwise(accumulate(map(len, requests), initial=0))
        results = [batch_result[start:stop] for start, stop in bounds]
        valid_results = [batch_result]
        if _catch_points_error(self.embedder.validate_embeddings, batch_result):
            errors = [
                error or _catch_points_error(self.embedder.validate_embeddings, result)
                for result, error in zip(results, errors, strict=True)
            ]
            valid_results = [
                result for result, error in zip(results, errors, strict=True) if not error
            ]
        for result in valid_results:
            _count_points(self.metrics, result)
        return [error or result for result, error in zip(results, errors, strict=True)]


def _count_points(metrics: ModelMetrics, result: Embedded) -> None:
    novelty = result.novelty
    metrics.count_points(len(result), 0 if novelty is None else int(np.count_nonzero(novelty > 1)))


def _catch_points_error[T](validate: Callable[[T], object], rows: T) -> PointsError | None:
    try:
        validate(rows)
    except PointsError as error:
        return error
    return None


class _PendingRequest(NamedTuple):
    points: Floats
    future: asyncio.Future[Embedded]
    record: RequestRecord
    queued_time: float


class _RequestQueue:
    """Runs one batch at a time, made of the requests that arrived during the previous one."""

    def __init__(self, runner: _BatchRunner, executor: Executor) -> None:
        self._runner, self._executor = runner, executor
        self._loop = asyncio.get_running_loop()
        self._pending: deque[_PendingRequest] = deque()
        self._is_scheduled = False
        self._start_handle: asyncio.Handle | None = None
        self._min_seconds_per_row = math.inf

    def enqueue_request(self, points: Floats) -> asyncio.Future[Embedded]:
        future = self._loop.create_future()
        request = _PendingRequest(points, future, current_request.get(), perf_counter())
        self._pending.append(request)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._start_handle = self._loop.call_soon(self._start_batch)
        elif self._start_handle and self._is_busy():
            self._start_handle.cancel()
            self._start_batch()
        return request.future

    def _is_busy(self) -> bool:
        count = len(self._pending)
        return count >= _BUSY_REQUEST_COUNT and count * self._min_seconds_per_row > _BUSY_SECONDS

    def _start_batch(self) -> None:
        self._start_handle, is_busy = None, self._is_busy()
        batch, row_count = [], 0
        while self._pending and row_count + len(self._pending[0].points) <= _MAX_BATCH_ROWS:
            batch.append(self._pending.popleft())
            row_count += len(batch[-1].points)
        is_short = row_count * self._min_seconds_per_row < _MAX_INLINE_SECONDS
        is_inline = is_short and not is_busy
        if is_inline and (outcomes := self._run_timed(batch, row_count, fast_path_only=True)):
            self._finish_batch(batch, outcomes)
            return

        def run_in_thread() -> list[Outcome]:
            # The fast path is single-threaded, which leaves a core for the event loop.
            fast = is_short and is_busy and self._run_timed(batch, row_count, fast_path_only=True)
            return fast or self._run_timed(batch, row_count, fast_path_only=False) or []

        future = self._loop.run_in_executor(self._executor, run_in_thread)
        future.add_done_callback(lambda done: self._finish_batch(batch, done.result()))

    def _run_timed(
        self, batch: list[_PendingRequest], row_count: int, fast_path_only: bool
    ) -> list[Outcome] | None:
        """Run `batch`, and update the estimate of the time per row."""
        start_time = perf_counter()
        try:
            outcomes = self._runner.run_batch([request.points for request in batch], fast_path_only)
        except Exception as error:
            return [error] * len(batch)
        if outcomes and batch[0].record.stages is not None:  # Tracing is on.
            end_time = perf_counter()
            for request in batch:
                request.record.add_run(request.queued_time, start_time, end_time)
        if row_count and outcomes and set(map(type, outcomes)) == {Embedded}:
            seconds_per_row = (perf_counter() - start_time) / row_count
            self._min_seconds_per_row = min(self._min_seconds_per_row, seconds_per_row)
        return outcomes

    def _finish_batch(self, batch: list[_PendingRequest], outcomes: list[Outcome]) -> None:
        self._is_scheduled = bool(self._pending)
        if self._is_scheduled:
            self._loop.call_soon(self._start_batch)
        for (_, future, _, _), outcome in zip(batch, outcomes, strict=True):
            if future.done():  # Cancelled, because the client disconnected.
                continue
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
