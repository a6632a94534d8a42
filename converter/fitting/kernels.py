"""The inner loops of large fits, compiled by Numba. They release the GIL.

Importing this module is slow, as is the first call before Numba's cache exists, so only large
fits import it. Indices are unsigned, which removes Numba's check for negative indices.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
CsrGraph = tuple[Array, Array, Array]  # indptr, indices and edge lengths
Heap = tuple[Array, Array, Array]  # vertices, their keys, and each vertex's slot in the heap

_TILE_ROWS = 64  # A tile of 64 x 64 float64 values fits the L1 cache.


def _compile_kernel[Function: Callable[..., object]](function: Function) -> Function:
    # No value is NaN. Unreached vertices have infinite distance, so "ninf" must not be set.
    options: dict[str, Any] = {"nogil": True, "fastmath": {"nnan", "nsz", "reassoc", "contract"}}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the package nor the home directory is writable.
        return cast(Function, numba.njit(**options)(function))


@_compile_kernel
def run_dijkstra(graph: CsrGraph, source: int, distances: Array, order: Array, heap: Heap) -> None:
    """Run Dijkstra's algorithm with a binary heap.

    Parameters
    ----------
    graph : CsrGraph
        The graph, with M vertices.
    source : int
        The start vertex.
    distances : ndarray of shape (M,)
        Infinite on entry. Receives the distances from `source`.
    order : ndarray of shape (M,)
        Receives the reached vertices, by ascending distance.
    heap : Heap
        Scratch arrays of length M.
    """
    indptr, indices, lengths = graph
    vertices, keys, slots = heap
    distances[source], keys[0], vertices[0] = 0.0, 0.0, source
    heap_size, settled_count = 1, 0
    while heap_size:
        vertex, distance = vertices[0], keys[0]
        heap_size -= 1
        # Pop the root: sift the last entry down from it.
        last, key, hole, child = vertices[heap_size], keys[heap_size], 0, 1
        while child < heap_size:
            child += keys[child + 1] < keys[child]
            if keys[child] >= key:
                break
            keys[hole], vertices[hole], slots[vertices[child]] = keys[child], vertices[child], hole
            hole, child = child, 2 * child + 1
        keys[hole], vertices[hole], slots[last] = key, last, hole
        order[settled_count] = vertex
        settled_count += 1
        for edge in range(indptr[vertex], indptr[vertex + 1]):
            target, key = indices[edge], distance + lengths[edge]
            if key >= distances[target]:
                continue
            if distances[target] == np.inf:
                slots[target] = heap_size
                heap_size += 1
            # Decrease the key: sift the target up.
            distances[target], slot = key, np.int64(slots[target])
            while slot and keys[(slot - 1) >> 1] > key:
                parent = (slot - 1) >> 1
                keys[slot], vertices[slot] = keys[parent], vertices[parent]
                slots[vertices[parent]] = slot
                slot = parent
            keys[slot], vertices[slot], slots[target] = key, target, slot


@_compile_kernel
def relax_edges(
    graph: CsrGraph, order: Array, distances: Array, is_stale: Array, minima: Array
) -> None:
    """Run Bellman-Ford sweeps for S sources at once, until no vertex in `order` changes.

    Parameters
    ----------
    graph : CsrGraph
        The graph, with M vertices.
    order : ndarray of int
        The vertices to update, in the order of each sweep.
    distances : ndarray of shape (M, S)
        Upper bounds, lowered in place. One column per source lets the inner loops vectorize.
    is_stale : ndarray of shape (M,)
        Whether a vertex has a neighbor that changed since its last update. Updated in place.
    minima : ndarray of shape (S,)
        Scratch array.
    """
    indptr, indices, lengths = graph
    source_count = len(minima)
    has_changed = True
    while has_changed:
        has_changed = False
        for vertex in order:
            if not is_stale[vertex]:
                continue
            is_stale[vertex] = False
            row = distances[vertex]
            for source in range(source_count):
                minima[source] = row[source]
            for edge in range(indptr[vertex], indptr[vertex + 1]):
                neighbor_row, length = distances[indices[edge]], lengths[edge]
                for source in range(source_count):
                    minima[source] = min(minima[source], neighbor_row[source] + length)
            improved_count = 0
            for source in range(source_count):
                improved_count += minima[source] < row[source]
                row[source] = minima[source]
            if improved_count:
                has_changed = True
                for edge in range(indptr[vertex], indptr[vertex + 1]):
                    is_stale[indices[edge]] = True


@_compile_kernel
def store_transposed(block: Array, matrix: Array, rows: Array) -> None:
    """Set `matrix[rows] = block.T`, in cache-sized tiles."""
    for start in range(0, len(block), _TILE_ROWS):
        tile = block[start : start + _TILE_ROWS]
        for source in range(len(rows)):
            row = matrix[rows[source], start:]
            for vertex in range(len(tile)):
                row[vertex] = tile[vertex, source]


@_compile_kernel
def multiply_squared(matrix: Array, vector: Array, out: Array) -> None:
    """Set `out[:] = matrix**2 @ vector` in float64, without storing the squares."""
    for row in range(len(matrix)):
        total = 0.0
        for column in range(len(vector)):
            value = np.float64(matrix[row, column])
            total += value * value * vector[column]
        out[row] = total
