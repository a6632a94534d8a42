"""Reference outputs: scikit-learn's own code, run in float64 on a model's validated arrays."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.manifold import Isomap
from sklearn.utils.extmath import softmax

from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap, LearnedMap
from converter.model.info import UNREACHABLE
from converter.model.predictors import Link, Network, Predictor
from converter.model.steps.base import set_fitted_attributes
from converter.neighbors.sklearn_search import NeighborResult


@contextmanager
def allow_non_finite() -> Iterator[None]:
    """Let NaN and infinity pass through scikit-learn, as a probe may leave a step's domain."""
    with config_context(assume_finite=True, transform_output="default"), np.errstate(all="ignore"):
        yield


def compute_isomap_embedding(model: FittedIsomap, neighbors: NeighborResult) -> Floats:
    """Run `Isomap.transform` on neighbors that are already known.

    Parameters
    ----------
    model : FittedIsomap
        Supplies the geodesics and the projection. Its output steps are not applied.
    neighbors : NeighborResult
        The result of `SklearnSearch` for N points.

    Returns
    -------
    ndarray of shape (N, C)
        NaN in each row that has no neighbor or an undefined distance.
    """
    counts = neighbors.counts[:, 0]
    [rows] = np.nonzero((counts > 0) & (neighbors.distances.max(axis=1) < UNREACHABLE / 2))
    distances, indices = np.empty((2, len(rows)), object)
    for index, row in enumerate(rows):
        indices[index] = neighbors.indices[row, : counts[row]]
        distances[index] = _scale_conformally(
            model, neighbors.distances[row, : counts[row]], indices[index]
        )

    isomap = Isomap(n_neighbors=None)
    isomap.dist_matrix_ = model.geodesics
    isomap.nbrs_ = SimpleNamespace(
        n_samples_fit_=len(model.weights), radius_neighbors=lambda *_, **__: (distances, indices)
    )
    isomap.kernel_pca_ = SimpleNamespace(
        transform=lambda kernel: -2 * kernel @ model.weights + model.bias
    )
    embedding = np.full((len(counts), len(model.bias)), np.nan)
    embedding[rows] = isomap.transform(neighbors.distances[rows])
    return embedding


def _scale_conformally(model: FittedIsomap, distances: Floats, indices: Indices) -> Floats:
    if model.local_scale is None or not distances.any():
        return distances
    scale = np.sqrt(distances.mean() * model.local_scale[indices])
    return np.asarray(
        np.divide(distances, scale, out=np.zeros_like(distances), where=distances > 0)
    )


def compute_network_embedding(model: LearnedMap, points: Floats) -> Floats:
    """Apply the input steps and the network of `model` to `points` (N, F), giving (N, C)."""
    network = Network(model.layers).to_sklearn(model.inputs.width)
    return np.reshape(network.predict(model.inputs.transform(points)), (len(points), -1))


def predict(predictor: Predictor, coordinates: Floats) -> tuple[Any, Floats | None]:
    """Run the scikit-learn estimator that is rebuilt from `predictor`.

    Parameters
    ----------
    predictor : Predictor
        A classifier, a clusterer or a regressor.
    coordinates : ndarray of shape (N, C)
        The predictor's input: the embedding after the output steps, before any alignment.

    Returns
    -------
    class_indices : ndarray of shape (N,), or None for a regressor
    values : ndarray of shape (N, K), or None
        The regression values, or the probabilities if the predictor has them.
    """
    with warnings.catch_warnings(action="ignore", category=FutureWarning), allow_non_finite():
        return _compute_predictions(predictor, coordinates)


def _compute_predictions(predictor: Predictor, coordinates: Floats) -> tuple[Any, Floats | None]:
    description, function = predictor.description, predictor.function
    if function.gives_labels:
        class_indices = function.to_sklearn(coordinates.shape[1]).predict(coordinates)
        has_probabilities = description.has_probabilities
        return class_indices, function.compute_scores(coordinates) if has_probabilities else None
    scores = function.compute_scores(coordinates)
    if description.classes is None:
        return None, np.exp(scores) if predictor.link == "exp" else scores
    is_binary = scores.shape[1] < len(description.classes)
    class_indices = (np.hstack([0 * scores, scores]) if is_binary else scores).argmax(axis=1)
    if not description.has_probabilities:
        return class_indices, None
    if predictor.probabilities:
        return class_indices, predictor.probabilities.compute_scores(coordinates)
    return class_indices, _compute_probabilities(predictor.link, scores, is_binary)


def _compute_probabilities(link: Link, scores: Floats, is_binary: bool) -> Any:
    """Apply scikit-learn's own link code to `scores`, which has one column if `is_binary`."""
    if link == "identity":
        return scores
    if link == "softmax" and not is_binary:
        return softmax(scores)
    from sklearn.linear_model import SGDClassifier

    # With identity coefficients, the decision function returns `scores` unchanged.
    score_count = scores.shape[1]
    classifier = set_fitted_attributes(
        SGDClassifier(loss="log_loss"), coef_=np.eye(score_count), intercept_=np.zeros(score_count)
    )
    return classifier.predict_proba(scores)
