"""Embed on a Dask cluster. Workers read and embed the shards, and return only the replies.

The model is the result of a task. So Dask copies it to the workers that need it, rebuilds it if
all of them die, and releases it when the client disconnects for any reason.
"""

import logging
import pickle
from collections import deque
from collections.abc import Generator
from typing import Any

import numpy as np

from converter.bulk.shards import BulkTask, Shard
from converter.embedder import Embedder
from converter.errors import IsomapError
from converter.system.execution import make_slices
from converter.tables import Reply

try:
    from distributed import Client, KilledWorker
except ImportError as error:
    raise IsomapError("scheduler requires Dask; install isomap-service's `dask` extra") from error

_SHARDS_PER_THREAD = 2  # Keeps every thread busy, while bounding the replies held in memory.
_CHUNK_BYTES = 2**23  # Dask copies each message in transit, and warns about one over 10 MB.
_POLL_TIMEOUT_SECONDS = 3  # After this long without a result, the workers' status is checked.
_logger = logging.getLogger(__name__)


def embed_on_cluster(
    embedder: Embedder, shards: list[Shard], task: BulkTask, scheduler: str
) -> Generator[Reply, None, None]:
    """Embed shards on a Dask cluster, which recomputes the results of a lost worker.

    Parameters
    ----------
    embedder : Embedder
        The model.
    shards : list of Shard
        The input. Workers must see its files at the same paths.
    task : BulkTask
        The outputs to compute.
    scheduler : str
        The scheduler's address.

    Yields
    ------
    Reply
        In input order.

    Raises
    ------
    IsomapError
        If the scheduler is unreachable, or workers die repeatedly on one task.
    """
    try:
        client: Any = Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise IsomapError(f"cannot connect to scheduler={scheduler!r}: {error}") from error
    with client:
        model_future, futures = _submit_embedder(client, embedder), deque[Any]()
        for index, shard in enumerate(shards):
            futures.append(
                client.submit(_embed_shard, model_future, shard, task, priority=-index, pure=False)
            )
            while len(futures) > _SHARDS_PER_THREAD * sum(client.nthreads().values()):
                yield from _wait_for_replies(client, futures.popleft())
        while futures:
            yield from _wait_for_replies(client, futures.popleft())


def _submit_embedder(client: Any, embedder: Embedder) -> Any:
    """Send the pickle of `embedder` with its out-of-band buffers in chunks; return its future."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(embedder, protocol=5, buffer_callback=buffers.append)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    chunk_futures = [
        [
            client.submit(np.asarray, array[chunk], pure=False)
            for chunk in make_slices(len(array), _CHUNK_BYTES)
        ]
        for array in arrays
    ]
    return client.submit(_unpickle_embedder, pickled, chunk_futures, pure=False)


def _unpickle_embedder(pickled: bytes, buffer_chunks: list[list[Any]]) -> Any:
    return pickle.loads(pickled, buffers=map(b"".join, buffer_chunks))


def _embed_shard(embedder: Embedder, shard: Shard, task: BulkTask) -> list[Reply]:
    return [task.embed_batch(embedder, shard, batch) for batch in task.read_shard(embedder, shard)]


def _wait_for_replies(client: Any, future: Any) -> list[Reply]:
    """Wait without a timeout, because workers may restart, and log each time that none runs."""
    was_stalled = False
    while not _poll_future(future):
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        is_stalled = not any(worker["status"] == "running" for worker in workers)
        if is_stalled and not was_stalled:
            cause = "every worker is paused, for lack of memory" if workers else "it has no workers"
            _logger.warning("Waiting for the cluster at %s: %s", client.scheduler.address, cause)
        was_stalled = is_stalled
    try:
        return list(future.result())
    except KilledWorker as error:
        raise IsomapError(
            "several workers died on the same task; give each a memory limit of four times the "
            "model's size, and see their logs"
        ) from error


def _poll_future(future: Any) -> bool:
    """Return whether `future` finishes within the poll timeout."""
    try:
        future.exception(_POLL_TIMEOUT_SECONDS)  # Unlike `result`, it does not time the download.
    except TimeoutError:
        return False
    return True
