"""Detect holes: empty regions of the embedding that geodesics must go around.

In a convex region, the midpoint of any two points has data near it. The distance is measured
relative to the local point spacing, so that sparse tails and random gaps do not count.
"""

from typing import Any

import numpy as np
from scipy.spatial import KDTree

from converter.model.arrays import Floats

_PAIR_COUNT = 4_000  # Estimates a fraction of 1.5% with a relative standard error under 1/7.
_SPACING_RANK = 10  # The spacing at a point is the distance to its neighbor of this rank.
_MIDPOINT_NEIGHBOR_COUNT = 30  # The local spacing at a midpoint is the median over this many.
_MIN_GAP_IN_SPACINGS = 2  # Random sampling rarely leaves a wider gap.
_MIN_GAP_IN_EXTENTS = 0.02  # A smaller hole does not lengthen long paths.
_DUPLICATE_DECIMALS = 6  # Duplicates are removed, because their spacing would be zero.


def compute_empty_midpoint_fraction(coordinates: Floats) -> float:
    """Return the fraction of random pairs of `coordinates` (N, C) whose midpoint is in a hole."""
    extent = np.ptp(coordinates) or 1.0
    points = np.unique(np.round(coordinates / extent, _DUPLICATE_DECIMALS), axis=0)
    if len(points) <= 2 * _MIDPOINT_NEIGHBOR_COUNT:
        return 0.0
    tree: Any = KDTree(points)
    spacing = tree.query(points, _SPACING_RANK + 1)[0][:, -1]
    pairs = np.random.default_rng(0).integers(len(points), size=(2, _PAIR_COUNT))
    distances, neighbors = tree.query(points[pairs].mean(axis=0), _MIDPOINT_NEIGHBOR_COUNT)
    local_spacing = np.median(spacing[neighbors], axis=1)
    threshold = np.maximum(_MIN_GAP_IN_SPACINGS * local_spacing, _MIN_GAP_IN_EXTENTS)
    return float(np.mean(distances[:, 0] > threshold))
