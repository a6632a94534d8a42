"""Connect a disconnected graph as scikit-learn does.

A bridge is an edge between the closest points of two connected components. Every pair gets one.
"""

import numpy as np
from sklearn.base import clone
from sklearn.metrics import pairwise_distances

from converter.errors import PointsError
from converter.fitting.edges import EdgeList, count_component_sizes, describe_components
from converter.fitting.neighbors import NeighborIndex
from converter.model.arrays import Floats, Indices
from converter.system.execution import ExecutionContext, make_slices

# Up to this size all pairs are compared, which breaks ties as scikit-learn does.
_MAX_BRUTE_FORCE_POINTS = 30_000
_BLOCK_VALUES = 2**22  # 32 MiB of distances at a time


def find_bridges(
    index: NeighborIndex, component_labels: Indices, context: ExecutionContext
) -> EdgeList:
    """Find the shortest edge between every pair of connected components.

    Parameters
    ----------
    index : NeighborIndex
        The training points and their metric.
    component_labels : ndarray of shape (M,)
        Each point's connected component.
    context : ExecutionContext
        Receives the progress.

    Returns
    -------
    EdgeList
        One edge for each pair.

    Raises
    ------
    PointsError
        If the distances are a sparse precomputed matrix, or a bridge's length is not finite.
    """
    labels = component_labels
    if index.metric.traits.precomputed and not isinstance(index.points, np.ndarray):
        raise PointsError(
            f"{describe_components(count_component_sizes(labels))}, and sparse distances cannot "
            "connect them; increase n_neighbors, or pass the dense distance matrix"
        )
    use_tree = index.has_tree and index.n_points > _MAX_BRUTE_FORCE_POINTS
    if use_tree:
        # Renumber by descending size, so that the largest component's points are never queries.
        labels = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
    find_nearest = _find_nearest_by_tree if use_tree else _find_nearest_by_brute_force
    sorted_rows = np.argsort(labels, kind="stable").astype(np.int32)
    stops = np.cumsum(np.bincount(labels))
    edge_lists = []
    for label, (start, stop) in enumerate(zip([0, *stops], stops[:-1], strict=False)):
        member_rows, query_rows = sorted_rows[start:stop], sorted_rows[stop:]
        lengths, nearest = find_nearest(index, query_rows, member_rows)
        # The position of the shortest edge from each component with a higher label.
        shortest = np.lexsort((lengths, labels[query_rows]))[stops[label:-1] - stop]
        sources, targets = query_rows[shortest], member_rows[nearest[shortest]]
        ranks = np.zeros(len(shortest), np.int32)
        edge_lists.append(EdgeList(len(labels), sources, targets, lengths[shortest], ranks))
        context.report_progress((label + 1) / (len(stops) - 1))
    edges = EdgeList.concatenate(edge_lists)
    index.validate_edge_lengths(edges)
    return edges


def _find_nearest_by_tree(
    index: NeighborIndex, query_rows: Indices, member_rows: Indices
) -> tuple[Floats, Indices]:
    """Return each query's distance to its nearest member, and that member's position."""
    estimator, points = index.estimator, index.indexed_points
    tree = clone(estimator).set_params(algorithm=estimator._fit_method, n_jobs=None)
    lengths, nearest = tree.fit(points[member_rows]).kneighbors(points[query_rows], 1)
    return lengths[:, 0], nearest[:, 0]


def _find_nearest_by_brute_force(
    index: NeighborIndex, query_rows: Indices, member_rows: Indices
) -> tuple[Floats, Indices]:
    """Return each query's distance to its nearest member, and that member's position."""
    lengths, nearest = np.empty(len(query_rows)), np.empty(len(query_rows), np.intp)
    points, metric = index.indexed_points, index.metric
    members = None if metric.traits.precomputed else points[member_rows]
    block_size = max(1, _BLOCK_VALUES // max(len(member_rows), points.shape[1]))
    for block in make_slices(len(query_rows), block_size):
        rows = query_rows[block]
        if members is None:
            distances = points[np.ix_(rows, member_rows)]
        else:
            distances = pairwise_distances(points[rows], members, metric.name, **metric.params)
        distances[np.isnan(distances)] = np.inf
        lengths[block], nearest[block] = distances.min(axis=1), distances.argmin(axis=1)
    return lengths, nearest
