"""The distance metric of a model, with one canonical name for each formula."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import require_array


@dataclass(frozen=True)
class MetricTraits:
    """The properties of a metric, which other code reads in place of its name."""

    parameters: tuple[str, ...] = ()  # Of these only the weights `w` are optional.
    precomputed: bool = False  # A point is its distances to the training points.
    allows_missing: bool = False
    discrete: bool = False  # Points cannot be interpolated.
    boolean: bool = False  # Values are only tested for zero.
    angular: bool = False  # It is invariant to a point's norm.
    scale_free: bool = False  # It is invariant to a feature's unit.
    spherical: bool = False  # A point is a latitude and a longitude.
    axis_aligned: bool = False  # A k-d tree can search by it.
    by_products: bool = False  # scikit-learn's brute force computes it from dot products.
    sparse_products: bool = False  # For sparse rows, it follows from their dot product.
    tree_formula: bool = False  # scikit-learn's trees and SciPy define it differently.
    misleads_trees: bool = False  # Ball trees accept it without a triangle inequality.


_BOOLEAN = MetricTraits(discrete=True, boolean=True)
METRICS = {
    "braycurtis": MetricTraits(("w",), tree_formula=True, misleads_trees=True),
    "canberra": MetricTraits(("w",), scale_free=True),
    "chebyshev": MetricTraits(("w",), axis_aligned=True),
    "correlation": MetricTraits(angular=True),
    "cosine": MetricTraits(angular=True, sparse_products=True),
    "dice": replace(_BOOLEAN, misleads_trees=True),
    "euclidean": MetricTraits(axis_aligned=True, by_products=True, sparse_products=True),
    "hamming": MetricTraits(("w",), discrete=True),
    "haversine": MetricTraits(spherical=True),
    "jaccard": _BOOLEAN,
    "kulsinski": _BOOLEAN,
    "mahalanobis": MetricTraits(("VI",)),
    "manhattan": MetricTraits(axis_aligned=True),
    "matching": _BOOLEAN,
    "minkowski": MetricTraits(("p", "w"), axis_aligned=True),
    "nan_euclidean": MetricTraits(allows_missing=True, by_products=True),
    "precomputed": MetricTraits(precomputed=True),
    "rogerstanimoto": _BOOLEAN,
    "russellrao": _BOOLEAN,
    "seuclidean": MetricTraits(("V",)),
    "sokalmichener": _BOOLEAN,
    "sokalsneath": _BOOLEAN,
    "sqeuclidean": MetricTraits(("w",), by_products=True),
    "yule": _BOOLEAN,
}
_ALIASES = {
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "l1": "manhattan",
    "l2": "euclidean",
    "p": "minkowski",
}
_UNWEIGHTED_MINKOWSKI = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}


def get_metric_traits(name: object) -> MetricTraits:
    """Return the traits of the metric called `name`, or the defaults if it is unknown."""
    return METRICS.get(name, MetricTraits()) if isinstance(name, str) else MetricTraits()


@dataclass(frozen=True, eq=False)
class Metric:
    """A metric by scikit-learn's name, with its parameters as float64 arrays (`p` has no axes).

    `tree` says that the model uses the formulas of scikit-learn's trees, as a brute-force search of
    float data does too. They differ from SciPy's in one place: braycurtis with negative values.
    """

    name: str = "euclidean"
    params: Mapping[str, np.typing.NDArray[np.float64]] = field(default_factory=dict)
    tree: bool = False

    @classmethod
    def from_sklearn(cls, name: object, params: Mapping[str, Any], *, tree: bool = False) -> Self:
        """Create the metric from `effective_metric_` and `effective_metric_params_`.

        Raises
        ------
        ModelError
            If `name` is a callable, or `params` has an invalid value.
        """
        if not isinstance(name, str):
            raise ModelError(
                "the metric is a callable, which is code and cannot be converted; "
                "fit with a named metric, or with metric='precomputed'"
            )
        try:
            arrays = {k: np.asarray(v, np.float64) for k, v in params.items() if v is not None}
        except (TypeError, ValueError) as error:
            raise ModelError(f"the parameters of metric {name!r} are not numbers") from error
        name = _ALIASES.get(name, name)
        if name == "mahalanobis" and "V" in arrays:
            require_array("the metric's parameter V", covariance := arrays.pop("V"), None, None)
            arrays.setdefault("VI", np.linalg.inv(covariance).astype(np.float64))
        if name not in ("minkowski", "wminkowski"):
            arrays.pop("p", None)
            return cls(name, arrays, tree)
        p = arrays.setdefault("p", np.array(2.0))
        if p.ndim or not p > 0:
            raise ModelError(f"the Minkowski power p is {p}; it must be one positive number")
        if name == "wminkowski" and "w" in arrays:
            arrays["w"] = np.abs(arrays["w"]) ** p
        if arrays.keys() == {"p"} and float(p) in _UNWEIGHTED_MINKOWSKI:
            return cls(_UNWEIGHTED_MINKOWSKI[float(p)], {}, tree)
        return cls("minkowski", arrays, tree)

    @property
    def traits(self) -> MetricTraits:
        return get_metric_traits(self.name)

    def validate_parameters(self, width: int) -> None:
        """Check the metric against points with `width` features.

        Raises
        ------
        ModelError
            If the metric is unknown, or a parameter is missing, unsupported or of the wrong shape.
        """
        if self.name not in METRICS:
            known = ", ".join(METRICS)
            raise ModelError(f"metric {self.name!r} is not supported; use one of {known}")
        allowed = self.traits.parameters
        if unknown := sorted(set(self.params) - set(allowed)):
            raise ModelError(
                f"metric {self.name!r} with parameter {unknown[0]!r} is not supported; "
                "fit without it, or with metric='precomputed'"
            )
        if absent := sorted(set(allowed) - set(self.params) - {"w"}):
            raise ModelError(f"metric {self.name!r} needs {absent[0]!r} in metric_params")
        for name, shape in {"w": (width,), "V": (width,), "VI": (width, width)}.items():
            if name in self.params:
                require_array(f"the metric's parameter {name}", self.params[name], *shape)
        if np.any(self.params.get("w", 0) < 0) or np.any(self.params.get("V", 1) <= 0):
            raise ModelError("the metric has a negative weight or a variance that is not positive")
        if self.traits.spherical and width != 2:
            raise ModelError(f"{self.name} takes latitude and longitude, not {width} features")
