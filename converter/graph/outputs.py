"""Trace the output steps and the predictor.

They do not depend on the search, so they also apply to rows whose neighbors scikit-learn selected.
"""

from typing import Any

import numpy as np

from converter.graph.predictors import trace_decision_function, trace_labels, trace_neighbor_vote
from converter.graph.scores import ScoreTracer
from converter.graph.support_vectors import has_traceable_votes, trace_votes
from converter.graph.tracing import Tensor, add_constant, add_setting, op, trace_if
from converter.model.fitted import FeatureJoin, OutputSteps
from converter.model.predictors import Link, NeighborVote, Predictor
from converter.model.steps import Quantile
from converter.runtime import protocol

# Below this score `exp(-score)` overflows, and scikit-learn's sigmoid is exactly 0.
_SIGMOID_UNDERFLOW_SCORE = -float(np.log(np.finfo(np.float64).max))
# Finite, so that a row of zero sigmoids gets uniform probabilities, as in scikit-learn.
_LOG_OF_ZERO = -1e4


def trace_output_steps(outputs: OutputSteps, embedding: Tensor) -> Tensor:
    """Trace the steps after the Isomap, without the alignment.

    Parameters
    ----------
    outputs : OutputSteps
    embedding : Tensor of shape (N, C)

    Returns
    -------
    Tensor
        All NaN in each row whose input or output is not finite.
    """
    if not outputs.steps:
        return embedding
    x = embedding
    for step in outputs.steps:
        if isinstance(step, Quantile) and not np.diff(step.quantiles, axis=0).all():
            x = step.trace_snapping(op, x)
        x = step.trace_transform(op, x)
    # A step may impute a row that has no embedding.
    return op.Where(_trace_non_finite_mask(embedding) | _trace_non_finite_mask(x), np.nan, x)


def trace_join(join: FeatureJoin, points: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """Trace the features that a union puts beside the Isomap's coordinates.

    Parameters
    ----------
    join : FeatureJoin
    points : Tensor of shape (N, F)
        The graph's input. If it has no rows, the setting `protocol.GIVEN_POINTS` has them.
    coordinates : Tensor of shape (N, C)
        The result of `trace_output_steps`.

    Returns
    -------
    coordinates, features : Tensor
        `features` is the predictor's input. Both are NaN in each row where either is not finite.
    """
    given_points = add_setting(protocol.GIVEN_POINTS, np.zeros((0, join.n_features)))

    def trace_features() -> list[Tensor]:
        rows = op.Concat(op.Concat(points, given_points, axis=0), coordinates, axis=1)
        features = join.trace_transform(op, rows)
        is_invalid = _trace_non_finite_mask(features) | _trace_non_finite_mask(coordinates)
        return [op.Where(is_invalid, np.nan, x) for x in (coordinates, features)]

    coordinates, features = trace_if(  # Some operators fail on zero rows.
        op.Size(coordinates) > 0,
        trace_features,
        lambda: [add_constant(np.empty((0, width))) for width in (join.n_components, join.width)],
    )
    return coordinates, features


def trace_predictions(
    predictor: Predictor, x: Tensor, width: int, dtype: np.dtype[Any]
) -> list[Tensor]:
    """Trace a predictor, in a branch that the setting `protocol.PREDICT_BELOW` can disable.

    Parameters
    ----------
    predictor : Predictor
    x : Tensor of shape (N, width)
        The result of `trace_output_steps` or of `trace_join`.
    width : int
        The number of columns.
    dtype : dtype
        The precision of the graph.

    Returns
    -------
    list of Tensor
        The outputs in `predictor.description.shapes`, then a mask of the rows whose kNN vote has
        tied neighbors, which broadcasts to (N, 1).
    """
    description, function, no_ties = predictor.description, predictor.function, np.array([[False]])

    def trace_predictor() -> list[Tensor]:
        finite_x = op.Where(is_non_finite := _trace_non_finite_mask(x), 0, x)
        tracer, is_tied = ScoreTracer(dtype), None
        if isinstance(function, NeighborVote):
            *decision, is_tied = trace_neighbor_vote(function, finite_x)
        elif has_traceable_votes(function):
            votes = trace_votes(function, finite_x)
            decision = [op.ArgMin(op.Neg(votes), axis=1), votes]
        elif function.gives_labels:
            decision = trace_decision_function(function, finite_x, width, dtype)
        else:
            decision = [tracer.trace_scores(function, finite_x, width)]
        probabilities = None
        if predictor.probabilities:
            probabilities = tracer.trace_scores(predictor.probabilities, finite_x, width)
        outputs = _trace_outputs(predictor, decision, probabilities, is_non_finite, width)
        return [*outputs, is_tied or add_constant(no_ties)]

    def trace_empty_outputs() -> list[Tensor]:
        arrays: list[Any] = [np.empty((0, *shape)) for shape in description.shapes.values()]
        if description.classes:
            arrays[0] = trace_labels(description.classes, add_constant(arrays[0].astype(np.int64)))
        return list(map(add_constant, [*arrays, no_ties]))

    size = op.Size(x)
    is_requested = (size > 0) & (size < add_setting(protocol.PREDICT_BELOW, np.array(2**62)))
    return trace_if(is_requested, trace_predictor, trace_empty_outputs)


def _trace_outputs(
    predictor: Predictor,
    decision: list[Tensor],
    probabilities: Tensor | None,
    is_non_finite: Tensor,
    width: int,
) -> list[Tensor]:
    """Turn the result of a decision function into predictions, and probabilities unless given."""
    description, function = predictor.description, predictor.function
    if description.classes is None:
        values = op.Where(is_non_finite, np.nan, _trace_link(predictor.link, decision[0]))
        return [values.reshape(-1, *description.shapes["prediction"])]
    if function.gives_labels:
        index, scores = decision
    else:
        [scores] = decision
        if function.compute_output_width(width) < len(description.classes):
            scores = op.Concat(scores * 0, scores, axis=1)
        index = op.ArgMin(op.Neg(scores), axis=1)
    results = [trace_labels(description.classes, index.reshape(-1))]
    if description.has_probabilities:
        probabilities = probabilities or _trace_link(predictor.link, scores)
        probabilities = op.Min(probabilities, 1)  # float32 sums can exceed 1.
        results.append(op.Where(is_non_finite, np.nan, probabilities))
    return results


def _trace_non_finite_mask(x: Tensor) -> Tensor:
    """Return a mask (N, 1) of the rows that hold NaN or infinity."""
    return op.IsNaN((x - x).sum(1, keepdims=True))


def _trace_link(link: Link, scores: Tensor) -> Tensor:
    if link == "exp":
        return op.Exp(scores)
    if link == "one_vs_rest":  # Softmax of the log-sigmoids normalizes the sigmoids.
        log_sigmoids = op.Min(scores, 0) - op.Log(op.Exp(op.Neg(op.Abs(scores))) + 1)
        scores = op.Where(scores < _SIGMOID_UNDERFLOW_SCORE, _LOG_OF_ZERO, log_sigmoids)
    return scores if link == "identity" else op.Softmax(scores, axis=1)
