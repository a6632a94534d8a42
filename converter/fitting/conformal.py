"""Conformal Isomap (de Silva and Tenenbaum), for a uniform sample under a conformal map.

Dividing each edge by the local point spacing at its endpoints removes the map's local scaling.
"""

from dataclasses import replace

import numpy as np

from converter.fitting.edges import EdgeList
from converter.model.arrays import Floats

# Relative to the 90th percentile. A smaller scale is rounding error between duplicate points.
_MIN_RELATIVE_SCALE = 1e-4


def compute_local_scale(edges: EdgeList) -> Floats:
    """Return each point's mean distance to its neighbors, with shape (M,).

    A point whose neighbors are all duplicates gets the smallest valid scale, because a scale of
    zero would put it infinitely far from all other points.
    """
    scale = np.bincount(edges.source, edges.length) / np.bincount(edges.source)
    is_valid = scale > _MIN_RELATIVE_SCALE * np.quantile(scale, 0.9)
    return np.where(is_valid, scale, scale[is_valid].min() if is_valid.any() else 1.0)


def rescale_edges(edges: EdgeList, local_scale: Floats) -> EdgeList:
    """Divide each edge's length by the geometric mean of `local_scale` at its endpoints."""
    sqrt_scale = np.sqrt(local_scale)
    return replace(edges, length=edges.length / sqrt_scale[edges.source] / sqrt_scale[edges.target])
