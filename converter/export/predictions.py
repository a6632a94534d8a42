"""Compare predictions with those of the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from converter.export import reference
from converter.model.arrays import Floats
from converter.model.info import BOUND
from converter.model.predictors import NeighborVote, Predictor

# A predictor may round its input by this many standard deviations: a few float32 ulps.
_ROUNDING_TOLERANCE = 1e-6
_PERTURBATION_COUNT = 8
_NORMAL_MAD = 0.6745  # The median absolute deviation of a standard normal distribution.


def measure_prediction_error(
    predictor: Predictor, coordinates: Floats, outputs: Sequence[Any], std: Floats
) -> float:
    """Return the largest difference between `outputs` and the reference predictions.

    Rows that rounding decides are exempt: those on a decision boundary, and ties of a kNN vote.

    Parameters
    ----------
    predictor : Predictor
        The predictor that the reference runs.
    coordinates : ndarray of shape (N, C)
        The predictor's input.
    outputs : sequence of ndarray
        The predictions to check, followed by the probabilities if there are any.
    std : ndarray of shape (C,)
        The standard deviation of each coordinate.

    Returns
    -------
    float
        Absolute for a probability, relative to `std + |ref|` for a regression, and 1 for a wrong
        label.
    """
    errors, rng = _compute_row_errors(predictor, coordinates, outputs), np.random.default_rng(0)
    for _ in range(_PERTURBATION_COUNT if errors.max() > BOUND else 0):
        signs = rng.choice([-1, 1], coordinates.shape)
        perturbed = coordinates + signs * _ROUNDING_TOLERANCE * (std.min() + abs(coordinates))
        errors = np.minimum(errors, _compute_row_errors(predictor, perturbed, outputs))
    if isinstance(vote := predictor.function, NeighborVote) and vote.k < len(vote.points):
        distances, _ = vote.to_sklearn(coordinates.shape[1]).kneighbors(coordinates, vote.k + 1)
        tolerance = _ROUNDING_TOLERANCE * std.max()
        errors[np.isclose(distances[:, -2], distances[:, -1], atol=tolerance)] = 0
    return float(errors.max())


def _compute_row_errors(
    predictor: Predictor, coordinates: Floats, outputs: Sequence[Any]
) -> Floats:
    class_indices, expected = reference.predict(predictor, coordinates)
    if (classes := predictor.description.classes) is None:
        assert expected is not None
        actual, is_defined = outputs[0].reshape(expected.shape), np.isfinite(expected)
        # The inverse of a target's transformer can overflow, or be undefined.
        expected, actual = np.where(is_defined, expected, 0), np.where(is_defined, actual, 0)
        robust_std = np.median(abs(expected - np.median(expected, axis=0)), axis=0) / _NORMAL_MAD
        differences = abs(actual - expected)
        return np.asarray((differences / (robust_std + abs(expected) + 1e-300)).max(axis=1))
    is_mislabeled = np.array(classes, object)[class_indices] != outputs[0]
    if expected is None:
        return np.asarray(is_mislabeled, np.float64)
    # Before 1.9, scikit-learn gives NaN probabilities where every sigmoid underflows.
    differences = np.where(np.isnan(expected), 0, abs(outputs[1] - expected))
    # Rounding decides between classes of equal probability.
    second, first = np.sort(np.hstack([expected, 0 * expected[:, :1]]), axis=1)[:, -2:].T
    return np.asarray(np.maximum(differences.max(axis=1), is_mislabeled & (first - second > BOUND)))
