"""Count the usable cores, run tasks in threads, and limit native thread pools."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any

from converter.system import cgroups


@cache
def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quotas allow."""
    from joblib import cpu_count  # It reads the quota of the root cgroup only.

    return math.ceil(min(int(cpu_count()), cgroups.read_cpu_quota()))


def resolve_thread_count(n_jobs: int) -> int:
    """Convert scikit-learn's `n_jobs` to a thread count.

    Parameters
    ----------
    n_jobs : int
        A thread count, or -1 for all usable cores, -2 for all but one, and so on.

    Returns
    -------
    int
        At least 1.
    """
    from joblib import effective_n_jobs

    if n_jobs < 0:
        n_jobs = max(1, count_usable_cores() + 1 + n_jobs)
    return int(effective_n_jobs(n_jobs))


@cache
def _get_executor(name: str = "isomap", threads: int | None = os.cpu_count()) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, name)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def run_in_threads[T](function: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call `function` on every item, in the calling thread and a shared thread pool.

    The caller never waits for a pool thread that is busy with another caller's items.

    Parameters
    ----------
    function : callable
        Takes one item. It must release the GIL to run in parallel.
    items : iterable
        The arguments, which are started in order.
    threads : int
        The maximum number of threads, including the caller's.

    Raises
    ------
    BaseException
        The exception of the failed item with the lowest index.
    """
    pending = enumerate(list(items))
    failures: dict[int, BaseException] = {}

    def process_pending() -> None:
        for index, item in pending:
            try:
                function(item)
            except BaseException as error:
                failures[index] = error
            if failures:
                return

    futures = [_get_executor().submit(process_pending) for _ in range(threads - 1)]
    process_pending()
    wait([future for future in futures if not future.cancel()])
    if failures:
        raise failures[min(failures)]


_blas_lock, _blas_limit, _blas_caller_count = Lock(), ExitStack(), 0


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Restrict BLAS and scikit-learn's OpenMP loops to the calling thread.

    The BLAS limit is process-wide, so it is restored when the last caller exits. threadpoolctl
    requires that one thread sets and restores a limit, so a dedicated thread does both.
    """
    global _blas_caller_count
    blas, openmp = _get_native_thread_pools()
    executor = _get_executor("isomap-blas", 1)
    with _blas_lock:
        if not _blas_caller_count:
            executor.submit(lambda: _blas_limit.enter_context(blas.limit(limits=1))).result()
        _blas_caller_count += 1
    try:
        with openmp.limit(limits=1):
            yield
    finally:
        with _blas_lock:
            _blas_caller_count -= 1
            if not _blas_caller_count:
                executor.submit(_blas_limit.close).result()


@contextmanager
def limit_to_usable_cores() -> Iterator[None]:
    """Restrict scikit-learn's OpenMP loops to at most `count_usable_cores()` threads."""
    _, openmp = _get_native_thread_pools()
    thread_counts = [count_usable_cores(), *(pool["num_threads"] for pool in openmp.info())]
    with openmp.limit(limits=min(thread_counts)):
        yield


@cache
def _get_native_thread_pools() -> tuple[Any, Any]:
    """Return the threadpoolctl controllers for BLAS and for OpenMP."""
    import sklearn.neighbors  # noqa: F401  (A controller finds only libraries that are loaded.)
    from threadpoolctl import ThreadpoolController

    controller = ThreadpoolController()
    return controller.select(user_api="blas"), controller.select(user_api="openmp")
