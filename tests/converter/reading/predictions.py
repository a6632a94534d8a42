"""Data for pipelines that predict, and assertions that compare them with the fitted estimator."""

import numpy as np
from sklearn.base import clone
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline

from converter import Embedder
from converter.reading import read_model
from tests.converter.reading.support import assert_same_model, save_model
from tests.manifolds import make_curved_surface

TRAINING, POINTS = make_curved_surface(120, 4), make_curved_surface(60, 4, seed=1)
_SIGNAL = TRAINING[:, 0] + np.random.default_rng(0).normal(0, 0.2, 120)
TARGETS = {
    "text": np.array(["low", "größer", "top"])[np.argsort(np.argsort(_SIGNAL)) // 40],
    "integers": np.array([7, -2, 30])[np.argsort(np.argsort(_SIGNAL)) // 40],
    "codes": np.searchsorted([20, 70], np.argsort(np.argsort(_SIGNAL))),
    "bits": (np.argsort(np.argsort(_SIGNAL)) > 80).astype(int),
    "booleans": np.median(_SIGNAL) < _SIGNAL,
    "values": 100 * np.exp(_SIGNAL),
    "pairs": np.column_stack([_SIGNAL, 1000 * TRAINING[:, 1]]),
}


def fit_pipeline(*steps, targets="text"):
    return fit_seeded(make_pipeline(make_isomap(), *steps), targets)


def make_isomap():
    return Isomap(n_neighbors=8, eigen_solver="dense")


def fit_seeded(estimator, targets="text", points=TRAINING):
    seeds = {name: 0 for name in estimator.get_params() if name.endswith("__random_state")}
    return clone(estimator).set_params(**seeds).fit(points, TARGETS[targets])


def assert_predictions_match(embedder, pipeline, points=POINTS):
    actual, expected = embedder.predict(points), pipeline.predict(points)
    assert actual.shape == expected.shape
    if embedder.info.prediction.task == "regression":
        assert (abs(actual - expected) <= 1e-4 * (expected.std(axis=0) + abs(expected))).all()
    else:
        assert [(type(x), x) for x in actual.tolist()] == [(type(x), x) for x in expected.tolist()]
    assert embedder.info.prediction.has_probabilities == hasattr(pipeline, "predict_proba")
    if hasattr(pipeline, "predict_proba"):
        expected = pipeline.predict_proba(points)
        np.testing.assert_allclose(actual := embedder.predict_proba(points), expected, 0, 1e-4)
        assert actual.max() <= 1


def assert_converts_exactly(estimator, directory, points=POINTS):
    """Assert that `estimator` predicts as in Python, and that its files give the same model."""
    assert_predictions_match(embedder := Embedder(estimator), estimator, points)
    for saver in "joblib-4", "isomap":
        assert_same_model(
            read_model(save_model(estimator, saver, directory)), read_model(estimator)
        )
    return embedder


def format_case_id(value):
    return "".join(str(value).split())[:70]
