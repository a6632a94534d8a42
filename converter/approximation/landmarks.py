"""The `landmarks` method: keep a few columns of the geodesic matrix, and refit the projection.

This is forward selection in a ridge regression of the exact embedding on squared geodesics. A
reference landmark's column is subtracted from all others, so that the weights sum to zero.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np
from scipy.linalg import solve_triangular

from converter.approximation.evaluation import Candidate, Evaluator, LeaveOneOutPoint
from converter.export.jitter import jitter_points
from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap
from converter.model.info import Approximation
from converter.system.execution import ExecutionContext

# The regression overfits with fewer rows, so jittered copies are added to reach both numbers.
_MIN_ROWS_PER_COLUMN, _MIN_ROWS = 4, 4096
# Fewer held-out points would miss the tail of the errors, so jittered sets are added.
_MIN_HELD_OUT_POINTS, _MAX_JITTERED_SETS = 1000, 4
_MIN_KEPT_NEIGHBOR_FRACTION = 0.6  # in a jittered copy
_JITTER_STD = 0.2  # Changes an edge's length by about 0.3 of the std of its point's edges.
_MAX_LANDMARK_FRACTION = 0.75  # of the columns; above it, the exact model is barely larger
_GROWTH_FACTOR = 1.03  # of the landmark count, from one candidate to the next
# The ridge penalty models this relative error in each squared geodesic. It prevents weights so
# large that their sum loses all precision in float32.
_RELATIVE_NOISE = 1e-4


def generate_candidates(evaluator: Evaluator, context: ExecutionContext) -> Iterator[Candidate]:
    """Generate landmark models with an increasing number of landmarks.

    Parameters
    ----------
    evaluator : Evaluator
        Supplies the exact model, and its training and held-out points.
    context : ExecutionContext
        Sets the thread count and receives the progress.

    Yields
    ------
    Candidate
        Nothing if all geodesics are zero.
    """
    rng, held_out = np.random.default_rng(0), evaluator.held_out_points
    validation_sets = [(evaluator.held_out_squares, evaluator.held_out_embedding)]
    for _ in range(min(_MIN_HELD_OUT_POINTS // len(held_out), _MAX_JITTERED_SETS)):
        copies = list(_generate_jittered_copies(held_out, len(held_out), rng))
        validation_sets.append(evaluator.embed_exactly(copies, ExecutionContext()))
    points = evaluator.training_points
    copy_count = max(_MIN_ROWS, _MIN_ROWS_PER_COLUMN * len(evaluator.columns)) - len(points)
    points = [*points, *_generate_jittered_copies(points, copy_count, rng)]
    squares, embedding = evaluator.embed_exactly(points, context.start_stage("labelling", 0.1, 0.5))
    reference_column = int(squares.mean(axis=0).argmin())  # The most central minimizes differences.
    ridge = len(squares) * (_RELATIVE_NOISE * squares.mean()) ** 2
    squares -= squares[:, [reference_column]]
    mean_squares, mean_embedding = squares.mean(axis=0), embedding.mean(axis=0)
    squares -= mean_squares
    gram = squares.T @ squares + ridge * np.eye(len(mean_squares))
    cross_products = squares.T @ ((embedding - mean_embedding) * evaluator.inverse_std)
    del squares

    max_count = int(_MAX_LANDMARK_FRACTION * len(evaluator.columns)) - 1 if ridge else 0
    stage = context.start_stage("choosing", 0.5, 1)
    for selected, coefficients in _select_columns(gram, cross_products, max_count):
        stage.report_progress((len(selected) / max_count) ** 0.5)
        columns = np.append(reference_column, selected)
        weights = np.vstack([-coefficients.sum(axis=0), coefficients]) * evaluator.std
        bias = mean_embedding - mean_squares[selected] @ weights[1:]
        yield Candidate(
            [(inputs[:, columns] @ weights + bias, exact) for inputs, exact in validation_sets],
            f"{len(columns):,} landmarks",
            partial(_build_model, evaluator.model, evaluator.columns[columns], weights, bias),
        )


def _generate_jittered_copies(
    points: list[LeaveOneOutPoint], count: int, rng: np.random.Generator
) -> Iterator[LeaveOneOutPoint]:
    """Yield `count` copies of `points`, each with a subset of neighbors at perturbed distances."""
    for row, neighbors, lengths in islice(cycle(points), max(count, 0)):
        size = max(1, round(len(lengths) * rng.uniform(_MIN_KEPT_NEIGHBOR_FRACTION, 1)))
        subset = rng.permutation(len(lengths))[:size]
        move = rng.choice(lengths, size), rng.normal(0, _JITTER_STD, size)
        yield LeaveOneOutPoint(
            row, neighbors[subset], abs(jitter_points(lengths[subset], [move], rng))
        )


def _select_columns(
    gram: Floats, cross_products: Floats, max_count: int
) -> Iterator[tuple[Indices, Floats]]:
    """Yield growing sets of columns and their regression coefficients, by forward selection.

    This is a pivoted Cholesky factorization of `gram`, in which each pivot is the column that
    explains most of the targets' residual.
    """
    factor = np.empty((max_count, len(gram)))
    projections = np.empty((max_count, cross_products.shape[1]))
    pivots, residual_diagonal = np.empty(max_count, np.intp), gram.diagonal().copy()
    next_yield_count = 1.0
    for index in range(max_count):
        gains = np.square(cross_products).sum(axis=1) / residual_diagonal
        gains[pivots[:index]] = -1
        pivots[index] = pivot = gains.argmax()
        previous_rows, pivot_norm = factor[:index], np.sqrt(residual_diagonal[pivot])
        factor[index] = row = (gram[pivot] - previous_rows[:, pivot] @ previous_rows) / pivot_norm
        projections[index] = cross_products[pivot] / pivot_norm
        cross_products = cross_products - np.outer(row, projections[index])
        residual_diagonal -= np.square(row)
        residual_diagonal[pivot] = np.inf
        if (count := index + 1) >= next_yield_count or count == max_count:
            next_yield_count, columns = _GROWTH_FACTOR * count, pivots[:count]
            yield columns, solve_triangular(factor[:count, columns], projections[:count])


def _build_model(
    model: FittedIsomap,
    columns: Indices,
    weights: Floats,
    bias: Floats,
    approximation: Approximation,
) -> FittedIsomap:
    """Return `model` with only `columns` of its geodesic matrix, and a new projection."""
    order = np.argsort(columns)
    columns = columns[order]
    return replace(
        model,
        geodesics=model.geodesics.take(columns, axis=1),
        weights=weights[order],
        bias=bias,
        landmarks=columns if model.landmarks is None else model.landmarks[columns],
        approximation=approximation,
    )
