"""The last step of a pipeline: a classifier, a regressor or a clusterer.

Each supported scikit-learn predictor reduces to a decision function and a link function. A decision
function validates its arrays and rebuilds an estimator from them. skl2onnx and scikit-learn's
compiled code receive only that estimator, never a file's own state.
"""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import (
    Floats,
    Indices,
    is_permutation,
    require_array,
    require_indices,
    to_dense,
)
from converter.model.info import Prediction
from converter.model.search import SearchSettings
from converter.model.steps.base import set_fitted_attributes

LEAF = -1
MAX_DEPTH = 2000  # onnxruntime loads a tree by recursion.

Layers = tuple[tuple[Floats, Floats], ...]
Link = Literal["identity", "exp", "softmax", "one_vs_rest"]


class DecisionFunction(ABC):
    """A map from coordinates to scores, as a frozen dataclass of arrays.

    Each subclass has a tag in `archive.CLASSES_BY_TAG`, and its field names are part of the
    `.isomap` format.
    """

    is_smooth = True  # Whether the scores are continuous in the coordinates.
    splits_at_samples = False  # Whether training rows lie exactly on its discontinuities.
    gives_labels = False  # Whether its estimator predicts class indices, not scores.

    @abstractmethod
    def compute_output_width(self, width: int) -> int:
        """Validate the arrays for `width` coordinates, and count the scores or classes.

        Raises
        ------
        ModelError
            If an array is invalid, or does not match `width`.
        """

    @abstractmethod
    def to_sklearn(self, width: int) -> Any:
        """Build an estimator of `width` features from the validated arrays."""

    def compute_scores(self, x: Floats) -> Floats:
        """Return the scores (N, K) of `x`. If `gives_labels`, those are the probabilities."""
        estimator = self.to_sklearn(x.shape[1])
        method = estimator.predict_proba if self.gives_labels else estimator.predict
        return to_dense(method(x)).reshape(len(x), -1)

    def count_values(self) -> int:
        """Count the entries of the arrays among the fields."""
        return sum(value.size for value in vars(self).values() if isinstance(value, np.ndarray))


def _require_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ModelError(
            f"{name} {value!r:.40} is not supported; fit again with one of {', '.join(choices)}"
        )


@dataclass(frozen=True, eq=False)
class Network(DecisionFunction):
    """A multilayer perceptron whose layers are `x @ weights + bias`. A linear model has one."""

    layers: Layers
    activation: str = "relu"

    def compute_output_width(self, width: int) -> int:
        _require_choice("the activation", self.activation, "identity", "logistic", "relu", "tanh")
        for weights, bias in self.layers:
            require_array("a layer's weights", weights, width, None)
            width = weights.shape[1]
            require_array("a layer's bias", bias, width)
        return width

    def to_sklearn(self, width: int) -> Any:
        from sklearn.neural_network import MLPRegressor

        weights, biases = ([to_dense(layer[index]) for layer in self.layers] for index in (0, 1))
        return set_fitted_attributes(
            MLPRegressor(activation=self.activation),
            coefs_=weights,
            intercepts_=biases,
            n_layers_=len(weights) + 1,
            n_outputs_=len(biases[-1]),
            out_activation_="identity",
        )


@dataclass(frozen=True, eq=False)
class Trees(DecisionFunction):
    """The mean of the trees' leaf values, per group. Tree `i` belongs to group `i % groups`."""

    sizes: Indices  # (T,), the node count of each tree
    children: Indices  # (nodes, 2), node indices in the tree, or LEAF
    features: Indices  # (nodes,)
    thresholds: Floats  # (nodes,); a value <= its threshold selects the first child
    values: Floats  # (nodes, V)
    groups: int = 1
    splits_at_samples: bool = False  # XGBoost's thresholds are values of the training data.

    is_smooth = False

    def compute_output_width(self, width: int) -> int:
        require_array("the trees' values", self.values, None, None)
        node_count = len(self.values)
        require_array("the trees' thresholds", self.thresholds, node_count)
        require_array("the trees' features", self.features, node_count, kinds="i")
        require_indices("the trees' features", self.features, width)
        require_array("the trees' children", self.children, node_count, 2, kinds="i")
        require_array("the trees' sizes", self.sizes, None, kinds="i")
        require_indices("the trees' sizes", self.sizes - 1, node_count)
        if self.groups < 1 or len(self.sizes) % self.groups or not self._is_forest():
            raise ModelError(
                f"the predictor's trees are damaged, or over {MAX_DEPTH:,} levels deep; "
                "fit them again, with max_depth if need be"
            )
        return self.groups * int(self.values.shape[1])

    def _is_forest(self) -> bool:
        """Return whether each node is reachable exactly once, from the root of its own tree."""
        if not 0 < self.sizes.sum() == len(self.values):
            return False
        roots, is_split = np.cumsum(self.sizes) - self.sizes, (self.children != LEAF).any(axis=1)
        is_in_tree = (self.children > 0) & (
            self.children < np.repeat(self.sizes, self.sizes)[:, None]
        )
        children = self.children + np.repeat(roots, self.sizes)[:, None]
        if not is_in_tree[is_split].all() or not is_permutation(
            np.append(roots, children[is_split]), len(children)
        ):
            return False
        level, visited_count = roots, 0
        for _ in range(MAX_DEPTH + 1):
            visited_count += len(level)
            if not len(level := children[level[is_split[level]]].ravel()):
                break
        return visited_count == len(children)

    def to_sklearn(self, width: int) -> Any:
        from sklearn.ensemble import RandomForestRegressor
        from sklearn.multioutput import MultiOutputRegressor
        from sklearn.tree import DecisionTreeRegressor
        from sklearn.tree._tree import NODE_DTYPE

        nodes, output_count = np.zeros(len(self.values), NODE_DTYPE), self.values.shape[1]
        nodes["left_child"], nodes["right_child"] = self.children.T
        nodes["feature"], nodes["threshold"] = self.features, self.thresholds
        shape = {"n_features_in_": width, "n_outputs_": output_count}
        # A tree's constructor arguments and attributes vary by release, so copy a fitted stump's.
        stump = DecisionTreeRegressor().fit(np.zeros((1, width)), np.zeros((1, output_count)))
        tree_class, arguments, _ = stump.tree_.__reduce__()
        trees = []
        for size, end in zip(self.sizes, np.cumsum(self.sizes), strict=True):
            tree, rows = tree_class(*arguments), slice(end - size, end)
            values = np.array(self.values[rows, :, None], np.float64, order="C")
            tree.__setstate__(
                {"max_depth": 0, "node_count": size, "nodes": nodes[rows], "values": values}
            )
            trees.append(set_fitted_attributes(copy(stump), tree_=tree))
        forests = [
            set_fitted_attributes(RandomForestRegressor(len(group)), estimators_=group, **shape)
            for group in (trees[first :: self.groups] for first in range(self.groups))
        ]
        if self.groups == 1:
            return forests[0]
        return set_fitted_attributes(MultiOutputRegressor(forests[0]), estimators_=forests)


@dataclass(frozen=True, eq=False)
class SupportVectors(DecisionFunction):
    """A libsvm model, in libsvm's sign convention. `counts` is None for a regressor."""

    vectors: Floats  # (S, C)
    coefficients: Floats  # (K - 1, S)
    intercepts: Floats  # one for each pair of classes
    kernel: str
    gamma: float
    coef0: float
    degree: int
    counts: Indices | None = None  # (K,), the number of support vectors per class
    calibration: Floats | None = None  # (2, pairs), the parameters of Platt scaling

    @property
    def gives_labels(self) -> bool:  # type: ignore[override]
        return self.counts is not None

    def compute_output_width(self, width: int) -> int:
        _require_choice("the kernel", self.kernel, "linear", "poly", "rbf", "sigmoid")
        require_array("the kernel's parameters", np.array([self.gamma, self.coef0]), 2)
        require_indices("the kernel's degree", np.array([self.degree]), 2**10)
        require_array("the support vectors", self.vectors, None, width)
        class_count = 2 if self.counts is None else len(self.counts)
        pair_count, vector_count = class_count * (class_count - 1) // 2, len(self.vectors)
        require_array("the dual coefficients", self.coefficients, class_count - 1, vector_count)
        require_array("the intercepts", self.intercepts, pair_count)
        if self.calibration is not None:
            require_array("the probabilities' calibration", self.calibration, 2, pair_count)
        if self.counts is not None:
            require_indices("the counts of support vectors", self.counts, vector_count + 1)
        if (
            not vector_count
            or not pair_count
            or (self.counts is not None and self.counts.sum() != vector_count)
        ):
            raise ModelError(
                f"the predictor's support vectors are missing: got {vector_count}, with the counts "
                f"{self.counts} per class; fit it again"
            )
        return 1 if self.counts is None else class_count

    def build_pair_weights(self) -> Floats:
        """Return a classifier's coefficient of each support vector for each pair of classes."""
        assert self.counts is not None
        classes = np.repeat(np.arange(len(self.counts)), self.counts)[:, None]
        i, j = np.triu_indices(len(self.counts), 1)
        # libsvm stores the halves of the pair (i, j) in row j - 1 of class i and row i of class j.
        coefficients = to_dense(self.coefficients).T
        return to_dense(
            coefficients[:, j - 1] * (classes == i) + coefficients[:, i] * (classes == j)
        )

    def to_sklearn(self, width: int) -> Any:
        from sklearn.svm import SVC, SVR

        vector_count, is_calibrated = len(self.vectors), self.calibration is not None
        settings = {"kernel": self.kernel, "coef0": self.coef0, "degree": self.degree}
        if self.counts is None:
            estimator, counts, sign = SVR(**settings), np.array([vector_count, vector_count]), 1
        else:
            estimator = SVC(**settings, probability=is_calibrated, decision_function_shape="ovo")
            counts, sign = self.counts, -1 if len(self.counts) == 2 else 1
            estimator.classes_ = np.arange(len(counts))
        platt = np.empty((2, 0)) if self.calibration is None else self.calibration
        vectors, coefficients, intercepts, platt = (
            np.array(array, np.float64, order="C")
            for array in (self.vectors, self.coefficients, self.intercepts, platt)
        )
        return set_fitted_attributes(
            estimator,
            support_vectors_=vectors,
            support_=np.arange(vector_count, dtype=np.int32),
            dual_coef_=sign * coefficients,
            intercept_=sign * intercepts,
            _dual_coef_=coefficients,
            _intercept_=intercepts,
            _n_support=counts.astype(np.int32),
            _probA=platt[0],
            _probB=platt[1],
            _gamma=self.gamma,
            _sparse=False,
        )


@dataclass(frozen=True, eq=False)
class NeighborVote(DecisionFunction):
    """The mean of the `k` nearest points' values, by the Minkowski distance of order `p`."""

    points: Floats  # (M, C)
    values: Floats  # (M, V)
    k: int
    p: float
    is_weighted: bool  # by inverse distance
    search: SearchSettings  # breaks ties between equidistant points

    is_smooth = False

    def compute_output_width(self, width: int) -> int:
        require_array("the predictor's points", self.points, None, width)
        require_array("the predictor's targets", self.values, len(self.points), None)
        if not (0 < self.k <= len(self.points) and self.p >= 1):
            raise ModelError(
                f"the predictor has n_neighbors={self.k} and p={self.p}, for "
                f"{len(self.points)} points; fit it again with fewer neighbors and p >= 1"
            )
        self.search.validate_shape(*self.points.shape)
        return int(self.values.shape[1])

    def to_sklearn(self, width: int) -> Any:
        from sklearn.neighbors import KNeighborsRegressor

        weights = "distance" if self.is_weighted else "uniform"
        vote = KNeighborsRegressor(self.k, weights=weights, algorithm="kd_tree", p=self.p)
        return vote.fit(to_dense(self.points), self.values)


@dataclass(frozen=True, eq=False)
class Gaussians(DecisionFunction):
    """A Gaussian mixture with one component per class."""

    weights: Floats  # (K,)
    means: Floats  # (K, C)
    whitening: Floats  # (K, C, C), the Cholesky factors of the precisions

    gives_labels = True

    def compute_output_width(self, width: int) -> int:
        require_array("the mixture's weights", self.weights, None)
        require_array("the mixture's means", self.means, len(self.weights), width)
        require_array("the mixture's precisions", self.whitening, len(self.weights), width, width)
        return len(self.weights)

    def to_sklearn(self, width: int) -> Any:
        from sklearn.mixture import GaussianMixture

        return set_fitted_attributes(
            GaussianMixture(len(self.weights)),
            weights_=to_dense(self.weights).clip(np.finfo(np.float64).tiny),
            means_=to_dense(self.means),
            precisions_cholesky_=to_dense(self.whitening),
        )


@dataclass(frozen=True, eq=False)
class Predictor:
    """A decision function, and the link from its scores to regression values or probabilities.

    The predicted class is the first with the highest score. A binary classifier may have a single
    score, for the second class; that of the first is then 0. Where the probabilities do not follow
    from the scores, as under a tuned threshold, `probabilities` computes them instead of `link`.
    """

    description: Prediction
    function: DecisionFunction
    link: Link = "identity"
    probabilities: DecisionFunction | None = None

    def validate_width(self, width: int) -> None:
        """Raise `ModelError` unless `width` coordinates give one score per class or target."""
        score_count, classes = self.function.compute_output_width(width), self.description.classes
        expected_count = self.description.n_targets or 1 if classes is None else len(classes)
        is_binary = score_count == 1 and len(classes or ()) == 2
        if not score_count or (score_count != expected_count and not is_binary):
            raise ModelError(
                f"the predictor has {score_count} scores for {expected_count} classes or targets; "
                "fit it again"
            )
        if self.probabilities and self.probabilities.compute_output_width(width) != expected_count:
            raise ModelError(
                f"the predictor's probabilities do not match its {expected_count} classes; "
                "fit it again"
            )
