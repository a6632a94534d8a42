"""Trace a support vector classifier's margins and votes as float64 matrix products.

onnxruntime's SVMClassifier computes in float32, in which the sums cancel too much to calibrate.
"""

from typing import TypeGuard

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist

from converter.graph.tiling import Tiling
from converter.graph.tracing import F64, Tensor, op
from converter.model.arrays import Floats, to_dense
from converter.model.predictors import DecisionFunction, SupportVectors
from converter.model.scores import MAX_PAIR_WEIGHTS, PairwiseMargins, build_pair_signs

_MIN_TILE_ROWS = 16  # Amortizes the operators' fixed cost per tile.
_MAX_RANK = 512  # The search for a basis takes time quadratic in this.
_RESIDUAL_TOLERANCE = 4e-15  # Just above the rounding of a kernel value.
_MAX_MARGIN_ERROR = 1e-5  # A calibration's probability then changes by about as much.
_CHUNK_ROWS = 256
_MAX_VOTING_CLASSES = 16  # The weights have a column for each pair, and most entries are 0.


def trace_margins(machine: SupportVectors, x: Tensor) -> Tensor:
    """Trace `PairwiseMargins` for the finite float64 matrix `x`."""
    vectors, weights, gamma = to_dense(machine.vectors), machine.build_pair_weights(), machine.gamma
    if machine.kernel == "rbf":  # -|x - v|**2 is an affine function of (x, |x|**2).
        center, scale = vectors.mean(axis=0), abs(gamma) ** 0.5
        vectors, weights = _reduce_expansion((vectors - center) * scale, weights)
        x = (x - center) * scale
        x = op.Concat(x, (x * x).sum(1, keepdims=True), axis=1)
        columns = np.vstack([2 * vectors.T, -np.ones(len(vectors))])
        offsets = -np.square(vectors).sum(axis=1)
    elif machine.kernel == "linear":
        return op.Gemm(x, vectors.T @ weights, to_dense(machine.intercepts))
    else:
        columns, offsets = gamma * vectors.T, np.full(len(vectors), machine.coef0)

    def trace_tile(rows: Tensor) -> list[Tensor]:
        products = op.Gemm(rows, columns, offsets)
        if machine.kernel == "poly":
            kernel = op.Pow(products, machine.degree)
        else:
            kernel = op.Exp(products) if machine.kernel == "rbf" else op.Tanh(products)
        return [op.Gemm(kernel, weights, to_dense(machine.intercepts))]

    tiling = Tiling(2 * offsets.nbytes, _MIN_TILE_ROWS)
    return tiling.map_if_large(trace_tile, x)[0]


def has_traceable_votes(function: DecisionFunction) -> TypeGuard[SupportVectors]:
    """Return whether `function` is a classifier without probabilities that suits `trace_votes`."""
    return (
        isinstance(function, SupportVectors)
        and function.counts is not None
        and function.calibration is None
        and len(function.counts) <= _MAX_VOTING_CLASSES
        and PairwiseMargins(function).count_values() <= MAX_PAIR_WEIGHTS
    )


def trace_votes(machine: SupportVectors, x: Tensor) -> Tensor:
    """Trace each class's number of votes. A positive margin is a vote for the first of a pair."""
    signs = build_pair_signs(machine.compute_output_width(machine.vectors.shape[1]))
    is_second = (trace_margins(machine, x) <= 0).astype(F64)
    return op.Gemm(is_second, signs, (signs < 0).sum(axis=0, dtype=np.float64))


def _reduce_expansion(vectors: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Express `exp(-|x - vectors|**2) @ weights` with fewer vectors, where that is possible.

    In few dimensions the kernel matrix has a low numerical rank. A pivoted Cholesky factorization
    selects a basis, and the function `f` is projected on it. In the kernel's Hilbert space the
    error `e` has the squared norm `<e, f>`, and that norm bounds `|e(x)|` for every `x`.
    """

    def compute_kernel(first: Floats, second: Floats) -> Floats:
        return np.exp(-cdist(first, second, "sqeuclidean"))

    count = len(vectors)
    factor, residuals = np.empty((min(count // 2, _MAX_RANK), count)), np.ones(count)
    pivots: list[int] = []
    while residuals[pivot := int(residuals.argmax())] > _RESIDUAL_TOLERANCE:
        if (rank := len(pivots)) == len(factor):
            return vectors, weights
        row = compute_kernel(vectors[[pivot]], vectors)[0] - factor[:rank, pivot] @ factor[:rank]
        factor[rank] = row / residuals[pivot] ** 0.5
        residuals -= np.square(factor[rank])
        residuals[pivot] = 0
        pivots.append(pivot)
    factor, basis = factor[: len(pivots)], vectors[pivots]
    basis_weights = solve_triangular(factor[:, pivots], factor @ weights)
    errors = np.vstack(
        [
            compute_kernel(rows, vectors) @ weights - compute_kernel(rows, basis) @ basis_weights
            for rows in np.array_split(vectors, -(-count // _CHUNK_ROWS))
        ]
    )
    bound = max(abs(errors).max(), abs((errors * weights).sum(axis=0)).max() ** 0.5)
    return (basis, basis_weights) if bound <= _MAX_MARGIN_ERROR else (vectors, weights)
