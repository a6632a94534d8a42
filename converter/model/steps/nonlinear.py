"""Nonlinear steps. A value outside a step's domain becomes NaN."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, require_array, require_indices
from converter.model.steps.base import (
    Mask,
    Step,
    Traced,
    create_dense_transformer,
    search_sorted,
    set_fitted_attributes,
)

_EPSILON = float(np.finfo(np.float64).eps)
_BOUNDS_THRESHOLD = 1e-7  # The tail probability at which scikit-learn clips normal scores.
_SNAPPING_TOLERANCE = 1e-11  # Of a column's range. A float64 embedding is accurate to about 1e-14.
_PROBIT_DEGREE = 16  # The polynomial's error is then under 1e-13.


def _trace_log1p(op: Traced, x: Traced) -> Traced:
    """ONNX has no log1p. The quotient compensates for the rounding of `1 + x`."""
    rounded = x + 1
    return op.Where(op.Equal(rounded, 1), x, op.Log(rounded) * (x / (rounded - 1)))


def _trace_expm1(op: Traced, x: Traced) -> Traced:
    half_tanh = op.Tanh(x / 2)
    return op.Where(op.Abs(x) < 0.5, 2 * half_tanh / (1 - half_tanh), op.Exp(x) - 1)


class _ElementwiseFunction(NamedTuple):
    trace: Callable[[Traced, Traced], Traced]
    inverse: Callable[[Floats], Floats]


# The keys are the names of NumPy's ufuncs.
FUNCTIONS = {
    "absolute": _ElementwiseFunction(lambda op, x: op.Abs(x), np.positive),
    "exp": _ElementwiseFunction(lambda op, x: op.Exp(x), lambda y: np.log(y.clip(1e-300))),
    "expm1": _ElementwiseFunction(_trace_expm1, lambda y: np.log1p(y.clip(_EPSILON - 1))),
    "log": _ElementwiseFunction(lambda op, x: op.Log(x), np.exp),
    "log10": _ElementwiseFunction(lambda op, x: op.Log(x) / float(np.log(10)), lambda y: 10**y),
    "log1p": _ElementwiseFunction(_trace_log1p, np.expm1),
    "log2": _ElementwiseFunction(lambda op, x: op.Log(x) / float(np.log(2)), np.exp2),
    "sqrt": _ElementwiseFunction(lambda op, x: op.Sqrt(x), np.square),
    "square": _ElementwiseFunction(lambda op, x: x * x, lambda y: np.sqrt(y.clip(0))),
    "tanh": _ElementwiseFunction(
        lambda op, x: op.Tanh(x), lambda y: np.arctanh(y.clip(_EPSILON - 1, 1 - _EPSILON))
    ),
}


@dataclass(frozen=True, eq=False)
class Function(Step):
    """Apply `FUNCTIONS[name]` to each value."""

    name: str

    def compute_output_width(self, width: int) -> int:
        if self.name not in FUNCTIONS:
            raise ModelError(
                f"the FunctionTransformer's function {self.name!r:.80} is not supported; apply it "
                f"to the data yourself and fit again. Supported are NumPy's {', '.join(FUNCTIONS)}"
            )
        return width

    def to_sklearn(self) -> Any:
        return create_dense_transformer(getattr(np, self.name))

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        return FUNCTIONS[self.name].trace(op, x)

    def inverse_transform(self, points: Floats) -> Floats:
        return FUNCTIONS[self.name].inverse(points)


@dataclass(frozen=True, eq=False)
class Products(Step):
    """Multiply columns, in the order of `factors`. The index `width` stands for a column of 1."""

    width: int
    factors: Indices  # (degree, output columns)

    def compute_output_width(self, width: int) -> int:
        require_array("a polynomial's factors", self.factors, None, None, kinds="i")
        require_indices("a polynomial's factors", self.factors.ravel(), width + 1)
        if width != self.width or not len(self.factors):
            raise ModelError(f"a PolynomialFeatures takes {self.width} columns, and gets {width}")
        return int(self.factors.shape[1])

    def to_sklearn(self) -> Any:
        def multiply_columns(x: Floats) -> Floats:
            padded = np.column_stack([x, np.ones(len(x))])
            return reduce(np.multiply, (padded[:, columns] for columns in self.factors))

        return create_dense_transformer(multiply_columns)

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        padded = op.Pad(x, [0, 0, 0, 1], 1.0)
        factors = (op.Gather(padded, columns.astype(np.int64), axis=1) for columns in self.factors)
        return reduce(op.Mul, factors)

    def inverse_transform(self, points: Floats) -> Floats:
        """Return the terms of degree 1, and zeros for the columns that have none."""
        is_linear = (self.factors < self.width).sum(axis=0) == 1
        restored = np.zeros((len(points), self.width))
        restored[:, self.factors.min(axis=0)[is_linear]] = points[:, is_linear]
        return restored

    def propagate_missing_mask(self, output_mask: Mask) -> Mask:
        return np.zeros(self.width, bool)


@dataclass(frozen=True, eq=False)
class Power(Step):
    """Apply the Box-Cox transform if `box_cox`, otherwise Yeo-Johnson, with a lambda per column."""

    lambdas: Floats
    box_cox: bool

    def compute_output_width(self, width: int) -> int:
        require_array("a PowerTransformer's lambdas", self.lambdas, width)
        return width

    def to_sklearn(self) -> Any:
        from sklearn.preprocessing import PowerTransformer

        power = PowerTransformer("box-cox" if self.box_cox else "yeo-johnson", standardize=False)
        set_fitted_attributes(power, lambdas_=self.lambdas)
        if not self.box_cox:
            return power
        return create_dense_transformer(lambda x: power.transform(np.where(x > 0, x, np.nan)))

    @cached_property
    def exponents(self) -> tuple[Floats, Floats]:
        """The exponents for x >= 0 and x < 0. A tiny value replaces 0, whose limit is the log."""
        positive_power, negative_power = (
            np.where(p, p.astype(np.float64), _EPSILON**2) for p in (self.lambdas, 2 - self.lambdas)
        )
        return positive_power, negative_power

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        positive_power, negative_power = self.exponents
        if self.box_cox:
            return op.Where(
                x > 0, _trace_expm1(op, op.Log(x) * positive_power) / positive_power, np.nan
            )
        power = op.Where(x < 0, negative_power, positive_power)
        magnitude = _trace_expm1(op, _trace_log1p(op, op.Abs(x)) * power) / power
        return op.Where(x < 0, op.Neg(magnitude), magnitude)

    def inverse_transform(self, points: Floats) -> Floats:
        sign = 1 if self.box_cox else np.where(points < 0, -1, 1)
        power = np.where(sign > 0, *self.exponents)
        logarithm = (np.log1p((sign * points * power).clip(_EPSILON - 1)) / power).clip(-200, 200)
        return np.asarray(np.exp(logarithm) if self.box_cox else sign * np.expm1(logarithm))


@dataclass(frozen=True, eq=False)
class Quantile(Step):
    """Map each value to its rank in the training data, from 0 to 1, or to its normal score."""

    quantiles: Floats  # (Q, F)
    references: Floats  # (Q,), the rank of each row of `quantiles`
    normal: bool

    def compute_output_width(self, width: int) -> int:
        require_array("a QuantileTransformer's references", self.references, None)
        require_array(
            "a QuantileTransformer's quantiles", self.quantiles, len(self.references), width
        )
        if not self.quantiles.size or (np.diff(self.quantiles, axis=0) < 0).any():
            raise ModelError("a QuantileTransformer's quantiles are out of order; fit it again")
        return width

    def to_sklearn(self) -> Any:
        from sklearn.preprocessing import QuantileTransformer

        transformer = QuantileTransformer(
            output_distribution="normal" if self.normal else "uniform"
        )
        return set_fitted_attributes(
            transformer, quantiles_=self.quantiles, references_=self.references
        )

    @cached_property
    def _knots(self) -> list[Floats]:
        """The quantiles, their ranks, left slopes and mid-ranks, each flattened by column."""
        values, ranks = self.quantiles.T.astype(np.float64), self.references.astype(np.float64)
        intervals = np.diff(values, prepend=-np.inf)
        slopes = np.diff(ranks, prepend=0) / np.where(intervals, intervals, np.inf)
        mid_ranks = [
            (ranks + ranks[column.searchsorted(column, "right") - 1]) / 2 for column in values
        ]
        return [
            np.ravel(table) for table in (values, np.tile(ranks, len(values)), slopes, mid_ranks)
        ]

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        count, width = self.quantiles.shape
        index = search_sorted(op, self._knots[0], np.full(width, count), x)
        knot, rank, slope, mid_rank = (op.Gather(table, index) for table in self._knots)
        rank = op.Where(op.Equal(x, knot), mid_rank, rank + slope * (x - knot))
        margin = _BOUNDS_THRESHOLD if self.normal else 0
        low, high = self.quantiles[[0, -1]].astype(np.float64)
        rank = op.Where(x <= low + margin, 0, op.Where(x >= high - margin, 1, rank))
        return _trace_probit(op, rank) if self.normal else rank

    def trace_snapping(self, op: Traced, x: Traced) -> Traced:
        """Replace each value of `x` that is within rounding error of a quantile by that quantile.

        The rank jumps at a repeated quantile, which is where a training row's embedding lies. With
        snapping such a row gets the mid-rank, as in `fit_transform`, whatever the batch.
        """
        count, width = self.quantiles.shape
        tolerance = _SNAPPING_TOLERANCE * np.ptp(self.quantiles, axis=0).astype(np.float64)
        # onnxruntime drops the addition of a tiny constant, so the table is shifted in place of x.
        upper_limits = np.ravel((self.quantiles + tolerance).T)
        knot = op.Gather(self._knots[0], search_sorted(op, upper_limits, np.full(width, count), x))
        return op.Where(op.Abs(x - knot) <= tolerance, knot, x)

    def inverse_transform(self, points: Floats) -> Floats:
        from scipy.special import ndtr

        ranks = ndtr(points) if self.normal else points
        columns = zip(ranks.T, self.quantiles.T, strict=True)
        return np.column_stack(
            [np.interp(rank, self.references, column) for rank, column in columns]
        )


@cache
def _fit_probit_polynomial() -> np.polynomial.Polynomial:
    """Approximate the normal quantile function, which ONNX lacks, in `log(-log(tail))`."""
    from scipy.special import ndtri

    domain = np.log(-np.log([0.5, _BOUNDS_THRESHOLD]))
    series = np.polynomial.Chebyshev.interpolate(
        lambda argument: -ndtri(np.exp(-np.exp(argument))), _PROBIT_DEGREE, domain
    )
    return series.convert(domain, np.polynomial.Polynomial)


def _trace_probit(op: Traced, rank: Traced) -> Traced:
    polynomial, min_tail = _fit_probit_polynomial(), _BOUNDS_THRESHOLD - _EPSILON
    tail = op.Where(rank < 0.5, rank, 1 - rank)
    offset, scale = map(float, polynomial.mapparms())
    argument = op.Log(op.Neg(op.Log(op.Where(tail < min_tail, min_tail, tail)))) * scale + offset
    *coefficients, score = map(float, polynomial.coef)
    for coefficient in reversed(coefficients):
        score = argument * score + coefficient
    return op.Where(rank < 0.5, op.Neg(score), score)
