"""The neighborhood graph as an edge list, which is cheap to filter, extend and rescale."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from converter.model.arrays import Floats, Indices
from converter.model.fitted import Neighborhood

# Replaces zero lengths, because sparse arithmetic would drop the edges between duplicate points.
MIN_EDGE_LENGTH = np.finfo(np.float64).tiny
_MAX_LISTED_COMPONENTS = 8


@dataclass(frozen=True, eq=False)
class EdgeList:
    """Directed edges from points to their neighbors, as parallel arrays.

    Parameters
    ----------
    n_points : int
        The number of vertices.
    source, target : ndarray of int
        The row indices of each edge's point and of its neighbor.
    length : ndarray of float
        The distance between them.
    rank : ndarray of int
        The position of `target` among the neighbors of `source`; 0 is the nearest.
    """

    n_points: int
    source: Indices
    target: Indices
    length: Floats
    rank: Indices

    @classmethod
    def concatenate(cls, edge_lists: list[Self]) -> Self:
        """Return the edges of all `edge_lists`, which must share their vertices."""
        columns = zip(*(edges._columns for edges in edge_lists), strict=True)
        return cls(edge_lists[0].n_points, *map(np.concatenate, columns))

    def filter_by_mask(self, mask: NDArray[np.bool_]) -> Self:
        """Return the edges for which `mask` is true."""
        return type(self)(self.n_points, *(column[mask] for column in self._columns))

    def restrict_to_neighborhood(self, neighborhood: Neighborhood) -> Self:
        """Return the edges that a search with the smaller `neighborhood` would find."""
        k, radius = neighborhood.k, neighborhood.radius
        mask = (self.rank < (k or np.inf)) & (self.length <= (np.inf if radius is None else radius))
        return self if mask.all() else self.filter_by_mask(mask)

    def to_directed_graph(self) -> csr_array:
        """Return the (M, M) adjacency matrix of edge lengths."""
        lengths = np.maximum(self.length, MIN_EDGE_LENGTH)
        shape = self.n_points, self.n_points
        return csr_array((lengths, (self.source, self.target)), shape=shape)

    def to_undirected_graph(self) -> csr_array:
        """Return the symmetric adjacency matrix, using the shorter of an edge's two directions."""
        forward = self.to_directed_graph()
        backward = forward.T.tocsr()
        union, intersection = forward.maximum(backward), forward.minimum(backward)
        return csr_array(union - union * (intersection > 0) + intersection)

    def label_components(self) -> Indices:
        """Return each point's connected component, numbered in order of first appearance."""
        return connected_components(self.to_directed_graph(), directed=False)[1]

    @property
    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.source, self.target, self.length, self.rank


def count_component_sizes(component_labels: Indices) -> tuple[int, ...]:
    """Return the number of points in each connected component, in descending order."""
    return tuple(sorted(np.bincount(component_labels).tolist(), reverse=True))


def describe_components(component_sizes: tuple[int, ...]) -> str:
    """Return a clause for messages that lists two or more connected components by size."""
    sizes = [f"{size:,}" for size in component_sizes[:_MAX_LISTED_COMPONENTS]]
    last_size = "fewer" if len(component_sizes) > _MAX_LISTED_COMPONENTS else sizes.pop()
    return (
        f"the neighborhood graph has {len(component_sizes):,} connected components, "
        f"of {', '.join(sizes)} and {last_size} points"
    )
