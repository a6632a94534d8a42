"""Shortest paths in an undirected graph. Small problems use SciPy, and large ones Numba kernels.

For all pairs, nearby sources are processed in groups. Their shortest-path trees are similar, so
one run of Dijkstra's algorithm gives a vertex order in which a few Bellman-Ford sweeps converge
for the whole group. The result is exact for any graph; only the number of sweeps varies.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra, reverse_cuthill_mckee

from converter.model.arrays import Floats, Indices
from converter.system.execution import ExecutionContext

if TYPE_CHECKING:
    from converter.fitting.kernels import CsrGraph

SOURCES_PER_GROUP = 64
# A cost is the number of sources times the number of edges.
_KERNEL_LOAD_COST = 40e6  # SciPy does this much in the time that loading the kernels takes.
_KERNEL_SETUP_COST = 1e6  # Below this, SciPy is faster even if the kernels are loaded.
_PIVOT_COUNT = 12  # Sources are grouped by their distances to this many random vertices.
_cumulative_cost = 0


def compute_all_pairs(graph: csr_array, dtype: DTypeLike, context: ExecutionContext) -> Floats:
    """Compute the shortest-path distance between every two vertices.

    Parameters
    ----------
    graph : csr_array of shape (M, M)
        The symmetric edge lengths of a connected graph.
    dtype : dtype
        The dtype of the result. Sums are always computed in float64.
    context : ExecutionContext
        Sets the thread count and receives the progress.

    Returns
    -------
    ndarray of shape (M, M)
    """
    if _should_load_kernels(graph.shape[0] * graph.nnz):
        return compute_all_pairs_compiled(graph, dtype, context)
    return dijkstra(graph).astype(dtype, copy=False)


def compute_all_pairs_compiled(
    graph: csr_array, dtype: DTypeLike, context: ExecutionContext
) -> Floats:
    """Compute `compute_all_pairs` with the Numba kernels, whatever the size of `graph`."""
    from converter.fitting import kernels

    vertex_count = graph.shape[0]
    csr_graph, distances = _to_kernel_graph(graph), np.empty(graph.shape, dtype)

    def fill_rows(sources: Indices) -> None:
        _, order = _search_from_source(csr_graph, sources[len(sources) // 2])
        block = np.full((vertex_count, len(sources)), np.inf)
        block[sources, np.arange(len(sources))] = 0
        is_stale, minima = np.ones(vertex_count, bool), np.empty(len(sources))
        # The paths differ most near the sources, so converge there before sweeping all vertices.
        for prefix_length in (4 * SOURCES_PER_GROUP, 16 * SOURCES_PER_GROUP, vertex_count):
            kernels.relax_edges(csr_graph, order[:prefix_length], block, is_stale, minima)
        kernels.store_transposed(block, distances, sources)

    pivots = np.random.default_rng(0).integers(vertex_count, size=_PIVOT_COUNT)
    coordinates = np.column_stack([_search_from_source(csr_graph, pivot)[0] for pivot in pivots])
    context.run_tasks(fill_rows, list(_group_vertices(coordinates, np.arange(vertex_count))))
    return distances


def compute_from_sources(
    graph: csr_array, sources: Indices, dtype: DTypeLike, context: ExecutionContext
) -> Floats:
    """Compute the shortest-path distances from some vertices to all vertices.

    Parameters
    ----------
    graph : csr_array of shape (M, M)
        The symmetric edge lengths. The graph may be disconnected.
    sources : ndarray of shape (S,)
        The start vertices.
    dtype : dtype
        The dtype of the result.
    context : ExecutionContext
        Sets the thread count and receives the progress.

    Returns
    -------
    ndarray of shape (M, S)
        Infinite where there is no path.
    """
    if len(sources) * graph.nnz > _KERNEL_LOAD_COST:
        return compute_from_sources_compiled(graph, sources, dtype, context)
    return np.ascontiguousarray(dijkstra(graph, indices=sources).T, dtype)


def compute_from_sources_compiled(
    graph: csr_array, sources: Indices, dtype: DTypeLike, context: ExecutionContext
) -> Floats:
    """Compute `compute_from_sources` with the Numba kernels, whatever the size of `graph`."""
    # Cache misses dominate the search unless neighbors have nearby indices.
    permutation = reverse_cuthill_mckee(graph, symmetric_mode=True)
    new_indices = np.argsort(permutation)
    csr_graph = _to_kernel_graph(graph[permutation][:, permutation])
    distances = np.empty((graph.shape[0], len(sources)), dtype)

    def fill_column(column: int) -> None:
        permuted_distances, _ = _search_from_source(csr_graph, new_indices[sources[column]])
        distances[:, column] = permuted_distances[new_indices]

    context.run_tasks(fill_column, range(len(sources)))
    return distances


def _should_load_kernels(cost: int) -> bool:
    """Decide by the process's cumulative cost, so that a grid search of small fits benefits too."""
    global _cumulative_cost
    if cost <= _KERNEL_SETUP_COST:
        return False
    _cumulative_cost += cost
    return _cumulative_cost > _KERNEL_LOAD_COST


def _to_kernel_graph(graph: csr_array) -> "CsrGraph":
    return graph.indptr.astype(np.uint64), graph.indices.astype(np.uint32), graph.data


def _search_from_source(graph: "CsrGraph", source: int) -> tuple[Floats, Indices]:
    """Return the distance from `source` to each vertex, and the vertices by ascending distance."""
    from converter.fitting import kernels

    vertex_count = len(graph[0]) - 1
    distances, keys = np.full(vertex_count, np.inf), np.empty(vertex_count)
    order, vertices, slots = np.empty((3, vertex_count), np.uint32)
    kernels.run_dijkstra(graph, int(source), distances, order, (vertices, keys, slots))
    return distances, order


def _group_vertices(coordinates: Floats, vertices: Indices) -> Iterator[Indices]:
    """Bisect `vertices` recursively along their widest coordinate, into groups of nearby ones."""
    if len(vertices) <= SOURCES_PER_GROUP:
        yield vertices
        return
    sort_keys = coordinates[vertices, np.ptp(coordinates[vertices], axis=0).argmax()]
    split_index = -(-len(vertices) // SOURCES_PER_GROUP) // 2 * SOURCES_PER_GROUP
    for half in np.split(vertices[np.argsort(sort_keys)], [split_index]):
        yield from _group_vertices(coordinates, half)
