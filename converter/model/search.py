"""The settings of scikit-learn's neighbor search, which determine its choice among tied neighbors.

No rule on indices reproduces that choice, because it depends on the order in which the search
visits the training points. These settings are enough to build the same search again.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, is_permutation, require_array
from converter.model.metric import Metric

Algorithm = Literal["brute", "kd_tree", "ball_tree"]
# scikit-learn uses a different implementation of a metric under each of these names.
MetricAlias = Literal["l1", "l2", "cityblock"]
# Distances computed from dot products lose six digits at this ratio of offset to data range.
_MAX_OFFSET_RATIO = 1e3
# scikit-learn's algorithm="auto" selects brute force above this number of features.
_MAX_TREE_FEATURES = 15


@dataclass(frozen=True, eq=False)
class SearchSettings:
    """The settings of the model's `NearestNeighbors`, or of the neighbors transformer before it.

    Parameters
    ----------
    algorithm, leaf_size
        As in `NearestNeighbors`, with "auto" resolved.
    uses_heap
        Whether brute force selects neighbors with a heap, as it does when the queries and the
        training points have the same float dtype. Otherwise it partitions all distances.
    alias
        The metric name to pass to scikit-learn, if it is not the canonical one.
    tree_order
        Shape (M,): the index array of the saved tree, which differs between releases and systems.
    origin
        Shape (F,): a vector that is subtracted from every point before the search.
    n_neighbors, radius
        The neighborhood of a neighbors transformer, from which the Isomap selects its own.
    dtype
        The dtype of the queries and the training points in a brute-force search.
    """

    algorithm: Algorithm
    leaf_size: int = 30
    uses_heap: bool = True
    alias: MetricAlias | None = None
    tree_order: Indices | None = None
    origin: Floats | None = None
    n_neighbors: int | None = None
    radius: float | None = None
    dtype: Literal["float64", "float32"] = "float64"

    @classmethod
    def infer_default(cls, metric: Metric, points: Any) -> Self:
        """Return the settings that `algorithm="auto"` is likely to select.

        Parameters
        ----------
        metric, points
            The metric and the training points of a model that was saved without settings.
        """
        supports_tree = metric.tree and isinstance(points, np.ndarray)
        if not supports_tree or (
            metric.traits.tree_formula and points.shape[1] > _MAX_TREE_FEATURES
        ):
            return cls("brute", origin=choose_origin(metric, points))
        return cls(
            "kd_tree" if metric.traits.axis_aligned and "w" not in metric.params else "ball_tree"
        )

    def resolve_metric(self, metric: Metric) -> Metric:
        """Return `metric` with the formula that this search uses.

        Brute force with a heap uses the trees' `DistanceMetric`, where the metric has one.
        """
        uses_tree_formula = self.uses_heap and metric.traits.tree_formula and not metric.params
        return replace(metric, tree=self.algorithm != "brute" or uses_tree_formula)

    def validate_shape(self, n_samples: int, n_features: int) -> None:
        """Check the settings against the shape of the training points.

        Raises
        ------
        ModelError
            If a setting is invalid for `n_samples` points of `n_features` features.
        """
        if self.algorithm not in get_args(Algorithm) or not 0 < self.leaf_size < 2**31:
            raise ModelError(
                f"the neighbor search has no valid algorithm: got algorithm={self.algorithm!r:.40} "
                f"and leaf_size={self.leaf_size}; fit the model again"
            )
        if self.tree_order is not None and not is_permutation(self.tree_order, n_samples):
            raise ModelError("the search tree does not hold each point once; save the model again")
        if self.origin is not None:
            require_array("the search's origin", self.origin, n_features)
        if self.n_neighbors is not None and not 0 < self.n_neighbors <= n_samples:
            raise ModelError(
                f"the search's n_neighbors must be in 1..{n_samples}; got {self.n_neighbors}"
            )
        if self.radius is not None and not self.radius >= 0:
            raise ModelError(f"the search's radius must not be negative; got {self.radius}")


def choose_origin(metric: Metric, points: Any) -> Floats | None:
    """Choose the origin of a brute-force search over data that lies far from zero.

    Parameters
    ----------
    metric, points
        The metric and the training points.

    Returns
    -------
    ndarray or None
        A training point, so that integer data stays integer and exact ties stay exact. None if
        the search loses no precision without a shift.
    """
    if metric.name != "euclidean" or not isinstance(points, np.ndarray):
        return None
    low, high = points.min(axis=0), points.max(axis=0)
    has_large_offset = max(-low.min(), high.max()) > _MAX_OFFSET_RATIO * (high - low).max()
    return points[0].astype(np.float64) if has_large_offset else None
