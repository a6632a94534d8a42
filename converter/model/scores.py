"""Decision functions that are composed of others, and the formulas between them.

A wrapper or an ensemble becomes an expression of these classes. For example, a sigmoid calibration
of two classifiers is `Chain(Concatenation(first, second), Affine, Activation("sigmoid"), Affine)`.
Every function maps a float64 matrix to another, row by row.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, require_array, require_indices, to_dense
from converter.model.predictors import DecisionFunction, SupportVectors
from converter.model.steps.base import Step, Steps, Traced, search_sorted

MAX_PAIR_WEIGHTS = 2**24
MAX_PAIRWISE_CLASSES = 256  # The matrix from pairs to classes grows with the cube of this.


class Expression(DecisionFunction):
    """A decision function that NumPy evaluates, as no single estimator corresponds to it."""

    @abstractmethod
    def compute_scores(self, x: Floats) -> Floats: ...

    def to_sklearn(self, width: int) -> Any:
        raise TypeError(f"a {type(self).__name__} has no estimator; call compute_scores")


class Formula(Expression):
    """An expression that also traces itself."""

    @abstractmethod
    def trace_scores(self, op: Traced, x: Traced, width: int) -> Traced:
        """Trace `compute_scores` for `x` of `width` columns. See `Step.trace_transform`."""


class Composition(Expression):
    """The base of a dataclass with the field `members`."""

    members: tuple[DecisionFunction, ...]

    @property
    def is_smooth(self) -> bool:  # type: ignore[override]
        return all(member.is_smooth for member in self.members)

    @property
    def splits_at_samples(self) -> bool:  # type: ignore[override]
        return any(member.splits_at_samples for member in self.members)

    def count_values(self) -> int:
        return sum(member.count_values() for member in self.members)


@dataclass(frozen=True, eq=False)
class Chain(Composition):
    """Apply each of `members` to the output of the previous one."""

    members: tuple[DecisionFunction, ...]

    def compute_output_width(self, width: int) -> int:
        for member in self.members:
            width = member.compute_output_width(width)
        return width

    def compute_scores(self, x: Floats) -> Floats:
        for member in self.members:
            x = member.compute_scores(x)
        return x


@dataclass(frozen=True, eq=False)
class Concatenation(Composition):
    """Apply all of `members` to the same input, and concatenate their columns."""

    members: tuple[DecisionFunction, ...]

    def compute_output_width(self, width: int) -> int:
        if not self.members:
            raise ModelError("an ensemble has no estimators; fit it again")
        return sum(member.compute_output_width(width) for member in self.members)

    def compute_scores(self, x: Floats) -> Floats:
        return np.hstack([member.compute_scores(x) for member in self.members])


@dataclass(frozen=True, eq=False)
class PairwiseMargins(Expression):
    """libsvm's decision value for each pair of classes `i < j`. A positive one votes for `i`."""

    machine: SupportVectors

    def compute_output_width(self, width: int) -> int:
        if self.machine.compute_output_width(width) < 2:
            raise ModelError("a support vector classifier has no classes; fit it again")
        if self.count_values() > MAX_PAIR_WEIGHTS:
            raise ModelError(
                f"an SVC inside another estimator has over {MAX_PAIR_WEIGHTS:,} support vectors "
                "times pairs of classes; fit a OneVsRestClassifier of it"
            )
        return len(self.machine.intercepts)

    def count_values(self) -> int:
        return len(self.machine.vectors) * len(self.machine.intercepts)

    def compute_scores(self, x: Floats) -> Floats:
        margins = self.machine.to_sklearn(x.shape[1]).decision_function(x)
        return np.asarray(-margins[:, None] if margins.ndim == 1 else margins)


@dataclass(frozen=True, eq=False)
class Transform(Steps, Formula):
    """Apply `steps`."""

    steps: tuple[Step, ...]

    def compute_scores(self, x: Floats) -> Floats:
        return self.transform(x)

    def trace_scores(self, op: Traced, x: Traced, width: int) -> Traced:
        return self.trace_transform(op, x)


@dataclass(frozen=True, eq=False)
class Affine(Formula):
    """Compute `x @ weights + bias`."""

    weights: Floats
    bias: Floats

    def compute_output_width(self, width: int) -> int:
        require_array("a predictor's weights", self.weights, width, None)
        require_array("a predictor's bias", self.bias, self.weights.shape[1])
        return len(self.bias)

    def compute_scores(self, x: Floats) -> Floats:
        return x @ self.weights + self.bias

    def trace_scores(self, op: Traced, x: Traced, width: int) -> Traced:
        return op.Gemm(x, to_dense(self.weights), to_dense(self.bias))


class _ActivationFunction(NamedTuple):
    compute: Callable[[Floats], Any]
    trace: Callable[[Traced, Traced, int], Traced]


def _normalize_rows(x: Floats, fill_value: float) -> Floats:
    totals = x.sum(axis=1, keepdims=True)
    return np.asarray(np.divide(x, totals, out=np.full_like(x, fill_value), where=totals != 0))


def _trace_normalization(op: Traced, x: Traced, fill_value: float) -> Traced:
    totals = x.sum(1, keepdims=True)
    return op.Where(op.Equal(totals, 0), fill_value, x / totals)


_ACTIVATIONS = {
    # One-hot: the first column with the highest value.
    "argmax": _ActivationFunction(
        lambda x: x.argmax(axis=1)[:, None] == np.arange(x.shape[1]),
        lambda op, x, width: op.Equal(op.ArgMin(op.Neg(x), axis=1), np.arange(width)),
    ),
    "nonnegative": _ActivationFunction(lambda x: x >= 0, lambda op, x, _: x >= 0),
    "normalize": _ActivationFunction(
        lambda x: _normalize_rows(x, 0), lambda op, x, _: _trace_normalization(op, x, 0)
    ),
    "normalize_or_uniform": _ActivationFunction(
        lambda x: _normalize_rows(x, 1 / x.shape[1]),
        lambda op, x, width: _trace_normalization(op, x, 1 / width),
    ),
    # onnxruntime's Sigmoid has only absolute accuracy, and a later logarithm needs relative.
    "sigmoid": _ActivationFunction(
        lambda x: 1 / (1 + np.exp(-x)), lambda op, x, _: 1 / (op.Exp(op.Neg(x)) + 1)
    ),
    "softmax": _ActivationFunction(
        lambda x: _normalize_rows(np.exp(x - x.max(axis=1, keepdims=True)), 0),
        lambda op, x, _: _trace_normalization(op, op.Exp(x - x.max(1, keepdims=True)), 0),
    ),
    "softsign": _ActivationFunction(lambda x: x / (abs(x) + 1), lambda op, x, _: x / (abs(x) + 1)),
}


@dataclass(frozen=True, eq=False)
class Activation(Formula):
    """Apply the function called `name` in `_ACTIVATIONS` to each row."""

    name: str

    @property
    def is_smooth(self) -> bool:  # type: ignore[override]
        return self.name not in ("argmax", "nonnegative")

    def compute_output_width(self, width: int) -> int:
        if self.name not in _ACTIVATIONS:
            raise ModelError(f"the activation {self.name!r:.40} is unknown; upgrade isomap-service")
        return width

    def compute_scores(self, x: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return to_dense(_ACTIVATIONS[self.name].compute(x))

    def trace_scores(self, op: Traced, x: Traced, width: int) -> Traced:
        return _ACTIVATIONS[self.name].trace(op, x, width).astype(x.dtype)


@dataclass(frozen=True, eq=False)
class PiecewiseLinear(Formula):
    """Interpolate each column in its own table. Beyond the table's ends the value is constant."""

    sizes: Indices  # (F,), the number of knots of each column
    knots: Floats  # concatenated by column, ascending within each
    values: Floats  # one for each knot

    def compute_output_width(self, width: int) -> int:
        require_array("a calibration's knots", self.knots, None)
        require_array("a calibration's values", self.values, len(self.knots))
        require_array("a calibration's sizes", self.sizes, width, kinds="i")
        require_indices("a calibration's sizes", self.sizes - 1, len(self.knots))
        if self.sizes.sum() != len(self.knots) or any(
            (np.diff(knots) <= 0).any() for knots, _ in self._column_tables
        ):
            raise ModelError("a calibration's knots are out of order; fit it again")
        return width

    @cached_property
    def _column_tables(self) -> list[tuple[Floats, Floats]]:
        ends = np.cumsum(self.sizes)[:-1]
        knots, values = np.split(to_dense(self.knots), ends), np.split(to_dense(self.values), ends)
        return list(zip(knots, values, strict=True))

    def compute_scores(self, x: Floats) -> Floats:
        columns = zip(x.T, self._column_tables, strict=True)
        return np.column_stack([np.interp(column, *table) for column, table in columns])

    def trace_scores(self, op: Traced, x: Traced, width: int) -> Traced:
        knots, values = to_dense(self.knots), to_dense(self.values)
        left_slopes = np.concatenate(
            [np.append(0, np.diff(ys) / np.diff(xs)) for xs, ys in self._column_tables]
        )
        index = search_sorted(op, knots, self.sizes, x)
        offsets = op.Min(x - op.Gather(knots, index), 0)
        return op.Gather(values, index) + op.Gather(left_slopes, index) * offsets


@dataclass(frozen=True, eq=False)
class WeightedMedian(Formula):
    """The lowest value of a row at which the cumulative weight reaches half of the total."""

    weights: Floats

    def compute_output_width(self, width: int) -> int:
        require_array("an ensemble's weights", self.weights, width)
        return 1

    def compute_scores(self, x: Floats) -> Floats:
        cumulative = self.weights[x.argsort(axis=1)].cumsum(axis=1)
        is_upper = cumulative >= cumulative[:, -1:] / 2
        return np.asarray(np.where(is_upper, np.sort(x, axis=1), np.inf).min(axis=1, keepdims=True))

    def trace_scores(self, op: Traced, x: Traced, width: int) -> Traced:
        ascending, order = x.find_smallest(width)
        cumulative = op.CumSum(op.Gather(to_dense(self.weights), order), np.array(1))
        is_upper = cumulative >= cumulative.get_column(width - 1) / 2
        return op.Where(is_upper, ascending, np.inf).min(1, keepdims=True)


def chain_functions(*members: DecisionFunction | Step) -> Chain:
    """Return the `Chain` of `members`, which may also be steps."""
    return Chain(tuple(Transform((m,)) if isinstance(m, Step) else m for m in members))


def build_affine(weights: Any, bias: Any = 0.0) -> Affine:
    """Return the `Affine` of `weights` (inputs, outputs) and a `bias` that broadcasts."""
    weights = np.array(weights, np.float64, order="C", ndmin=2)
    return Affine(weights, np.zeros(weights.shape[1]) + bias)


def build_pair_signs(class_count: int) -> Floats:
    """Return a row for each pair `i < j`, with -1 in column `i` and 1 in column `j`.

    Raises
    ------
    ModelError
        If `class_count` exceeds `MAX_PAIRWISE_CLASSES`.
    """
    if class_count > MAX_PAIRWISE_CLASSES:
        raise ModelError(
            f"a one-vs-one classifier has {class_count} classes, over the limit of "
            f"{MAX_PAIRWISE_CLASSES}; fit a OneVsRestClassifier"
        )
    first, second = np.triu_indices(class_count, 1)
    return np.eye(class_count)[second] - np.eye(class_count)[first]
