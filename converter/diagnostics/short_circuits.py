"""Detect short circuits: edges between points that are far apart along the manifold.

No local test separates them from the long edges of sparse or noisy data, and removing one has no
effect while parallel ones remain. So all untrusted edges are removed at once. That barely changes
the long paths of a correct graph, but multiplies the length of paths that used a short circuit.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import minimum_spanning_tree

from converter.fitting.edges import EdgeList
from converter.fitting.shortest_paths import compute_from_sources
from converter.fitting.spectrum import sample_indices
from converter.model.arrays import Indices
from converter.model.fitted import Neighborhood
from converter.system.execution import ExecutionContext

MAX_REMAINING_FRACTION = 0.8  # A change that keeps more of the short circuits is no remedy.
_TRUSTED_NEIGHBOR_COUNT = 10  # Mutual neighbors within this rank rarely lie on different folds.
_DUPLICATE_TOLERANCE = 1e-6  # of the longest edge; the rounding error of dot products
_SOURCE_COUNT = 16  # Paths are sampled from this many random points.
_LONG_PATH_FRACTION = 0.25  # of the longest path; shorter paths vary too much at random
# A path is affected if its stretch is this multiple of the lower quartile. In correct graphs, less
# than this fraction of the long paths is affected.
_MIN_RELATIVE_STRETCH, _MIN_AFFECTED_FRACTION = 1.6, 0.08
# The detour around a short circuit exceeds this multiple of its length, and this fraction of the
# longest path.
_MIN_DETOUR_RATIO, _MIN_DETOUR_FRACTION = 5, 0.2
# Edges only span a gap in a closed curve if the shortest detour is this fraction of the longest,
# and the worst edge's detour is this fraction of the longest path from its endpoints.
_LOOP_DETOUR_SIMILARITY, _LOOP_DIAMETER_FRACTION = 0.8, 0.97


@dataclass(frozen=True, eq=False)
class ShortCircuits:
    """The short-circuit edges of a graph."""

    endpoints: Indices  # (n, 2) row indices, the worst edge first
    affected_fraction: float  # of the long paths


def widen_neighborhood(neighborhood: Neighborhood) -> Neighborhood:
    """Return the neighborhood whose edges `find_short_circuits` needs to check `neighborhood`."""
    return replace(neighborhood, k=neighborhood.k and max(neighborhood.k, _TRUSTED_NEIGHBOR_COUNT))


def find_short_circuits(
    widened_edges: EdgeList, neighborhood: Neighborhood, context: ExecutionContext
) -> ShortCircuits:
    """Find the short circuits of a neighborhood graph.

    Parameters
    ----------
    widened_edges : EdgeList
        The edges of `widen_neighborhood(neighborhood)`, or of a larger neighborhood.
    neighborhood : Neighborhood
        The neighbor count or radius of the graph to check.
    context : ExecutionContext
        Sets the thread count.

    Returns
    -------
    ShortCircuits
        Empty unless they shorten a significant fraction of the long paths.
    """
    edges = widened_edges.restrict_to_neighborhood(neighborhood)
    graph = edges.to_undirected_graph()
    # Trust the edges between mutual near neighbors, and those of the minimum spanning tree.
    is_near = _rank_ignoring_duplicates(widened_edges) < _TRUSTED_NEIGHBOR_COUNT
    near_graph = widened_edges.filter_by_mask(is_near).to_directed_graph() > 0
    spanning_tree = minimum_spanning_tree(graph) > 0
    trusted_graph = graph * (near_graph * near_graph.T + spanning_tree + spanning_tree.T)
    sources = sample_indices(edges.n_points, _SOURCE_COUNT)
    distances = compute_from_sources(graph, sources, np.float64, context)
    trusted_distances = compute_from_sources(trusted_graph, sources, np.float64, context)
    is_unreachable = np.isinf(distances)
    distances[is_unreachable] = trusted_distances[is_unreachable] = 0

    empty_result = ShortCircuits(np.empty((0, 2), np.intp), 0.0)
    max_distance = float(trusted_distances.max())
    is_long = trusted_distances > max(_LONG_PATH_FRACTION * max_distance, 1e-150)
    if not is_long.any():
        return empty_result
    stretch = trusted_distances[is_long] / distances[is_long]
    affected_fraction = float(np.mean(stretch > _MIN_RELATIVE_STRETCH * np.quantile(stretch, 0.25)))
    if affected_fraction < _MIN_AFFECTED_FRACTION:
        return empty_result

    detours = np.zeros(len(edges.length))  # lower bounds, by the triangle inequality
    for column in trusted_distances.T:
        np.maximum(detours, abs(column[edges.source] - column[edges.target]), out=detours)
    thresholds = np.maximum(_MIN_DETOUR_RATIO * edges.length, _MIN_DETOUR_FRACTION * max_distance)
    edge_indices = np.flatnonzero(detours > thresholds)
    edge_indices = edge_indices[np.argsort(-detours[edge_indices], kind="stable")]
    endpoints = np.sort(np.column_stack([edges.source[edge_indices], edges.target[edge_indices]]))
    if not len(endpoints):
        return empty_result
    are_similar = detours[edge_indices[-1]] > _LOOP_DETOUR_SIMILARITY * detours[edge_indices[0]]
    if are_similar and _closes_loop(trusted_graph, endpoints[0], context):
        return empty_result
    first_occurrences = np.sort(np.unique(endpoints, axis=0, return_index=True)[1])
    return ShortCircuits(endpoints[first_occurrences], affected_fraction)


def _rank_ignoring_duplicates(edges: EdgeList) -> Indices:
    """Return each edge's neighbor rank, counting duplicate points once."""
    is_duplicate = np.zeros(edges.n_points, bool)
    is_zero_length = edges.length <= _DUPLICATE_TOLERANCE * edges.length.max(initial=0)
    is_duplicate[np.maximum(edges.source[is_zero_length], edges.target[is_zero_length])] = True
    duplicate_counts = np.append(0, np.cumsum(is_duplicate[edges.target]))
    positions = np.arange(len(edges.rank))
    skipped_counts = duplicate_counts[positions + 1] - duplicate_counts[positions - edges.rank]
    return np.asarray(edges.rank - skipped_counts)


def _closes_loop(trusted_graph: csr_array, endpoints: Indices, context: ExecutionContext) -> bool:
    """Return whether each of the two `endpoints` is about the farthest point from the other."""
    distances = compute_from_sources(trusted_graph, endpoints, np.float64, context)
    max_distance = distances[np.isfinite(distances)].max()
    return bool(distances[endpoints[1], 0] > _LOOP_DIAMETER_FRACTION * max_distance)
