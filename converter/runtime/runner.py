"""Split a batch into runs of one session, so that every core is used and memory stays bounded."""

from collections.abc import Callable
from threading import Lock

import numpy as np

from converter.model.arrays import Floats, Indices
from converter.model.info import ModelInfo
from converter.runtime.passes import OutputRequest, Outputs, Passes
from converter.system.cores import count_usable_cores, run_in_threads

RowReader = Callable[[int, int], Floats]  # Returns the validated rows from a start to a stop.

_MAX_RUN_ROWS = 8192
_MAX_RUN_VALUES = 2_000_000
_MIN_THREAD_PATHS = 4_000_000  # About 0.3 ms of work, which repays the handover to a thread.
_MIN_THREAD_SPARSE_ROWS = 32  # Fewer take less time than SciPy needs to slice them.
_MAX_CACHED_ENTRIES = 4_000_000  # A larger geodesic matrix is read from main memory.


class Runner:
    """Runs `passes` on up to `threads` threads, or on every usable core if that is None."""

    def __init__(self, passes: Passes, info: ModelInfo, threads: int | None) -> None:
        self._passes, self._threads = passes, threads
        column_count = 100 if info.is_learned else info.n_landmarks or info.n_samples
        # With a radius, a row may have any share of the training points as neighbors.
        neighbor_count = 1 if info.is_learned else info.n_neighbors or info.n_samples // 8
        row_values = max(info.n_features, neighbor_count)
        self._max_rows = min(_MAX_RUN_ROWS, -(-_MAX_RUN_VALUES // row_values))
        self._max_sparse_rows = -(-_MAX_RUN_VALUES // info.n_samples)  # They score every sample.
        row_paths = column_count * (info.n_neighbors or 10) + 500 * info.n_features + 15_000
        if info.tied_share or info.prediction:  # Work outside the kernels is far slower.
            row_paths *= 4
        self._min_thread_rows = min(-(-_MIN_THREAD_PATHS // row_paths), self._max_rows)
        # Up to so many rows make one run on the calling thread.
        self.max_inline_rows = self._max_rows if threads == 1 else self._min_thread_rows
        is_large = not info.is_learned and info.n_samples * column_count > _MAX_CACHED_ENTRIES
        self._splits_by_region = is_large and 8 * info.n_features < column_count

    def run_dense(self, row_count: int, read_rows: RowReader, request: OutputRequest) -> Outputs:
        """Return the requested outputs for `row_count` rows."""
        if row_count <= self.max_inline_rows:
            return self._passes(read_rows(0, row_count), request)
        thread_count = self._count_threads(row_count // self._min_thread_rows)
        results = _OutputArrays(row_count)

        def run_slice(rows: slice) -> None:
            results.store_rows(rows, self._passes(read_rows(rows.start, rows.stop), request))

        def run_by_regions(start: int, points: Floats) -> None:
            """A run reads the geodesics near its own points, so each core gets its own region."""
            order = points[:, np.ptp(points[:64] / 2, axis=0).argmax()].argsort()
            run_in_threads(
                lambda rows: results.store_rows(start + rows, self._passes(points[rows], request)),
                [order[rows] for rows in _split_rows(len(order), thread_count, self._max_rows)],
                thread_count,
            )

        if thread_count == 1 or not self._splits_by_region:
            run_in_threads(
                run_slice, _split_rows(row_count, thread_count, self._max_rows), thread_count
            )
        else:
            for start in range(0, row_count, step := thread_count * self._max_rows):
                run_by_regions(start, read_rows(start, min(start + step, row_count)))
        return results.arrays

    def run_sparse(self, row_count: int, read_rows: RowReader, request: OutputRequest) -> Outputs:
        """Like `run_dense`, for rows that stay sparse."""
        if row_count <= _MIN_THREAD_SPARSE_ROWS:
            return self._passes(read_rows(0, row_count), request)
        thread_count = self._count_threads(row_count // _MIN_THREAD_SPARSE_ROWS)
        results = _OutputArrays(row_count)
        run_in_threads(
            lambda rows: results.store_rows(
                rows, self._passes(read_rows(rows.start, rows.stop), request)
            ),
            _split_rows(row_count, thread_count, self._max_sparse_rows),
            thread_count,
        )
        return results.arrays

    def _count_threads(self, max_useful: int) -> int:
        return max(1, min(self._threads or count_usable_cores(), max_useful))


class _OutputArrays:
    """The outputs of a whole batch, which are allocated when the first run reveals their types."""

    def __init__(self, row_count: int) -> None:
        self.arrays: Outputs = []
        self._row_count, self._lock = row_count, Lock()

    def store_rows(self, rows: slice | Indices, parts: Outputs) -> None:
        with self._lock:
            if not self.arrays:
                self.arrays = [np.empty((self._row_count, *p.shape[1:]), p.dtype) for p in parts]
        for array, part in zip(self.arrays, parts, strict=True):
            array[rows] = part


def _split_rows(row_count: int, thread_count: int, max_rows: int) -> list[slice]:
    """Return slices of equal size, the same number for each thread."""
    count = min(row_count, thread_count * -(-row_count // (thread_count * max_rows)))
    return [slice(row_count * run // count, row_count * (run + 1) // count) for run in range(count)]
