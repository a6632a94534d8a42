"""A compact model keeps the steps around the Isomap, and the predictor."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, Normalizer, StandardScaler

from converter import Embedder, FastIsomap, compact
from tests.manifolds import make_roll

ROLL, UNSEEN_ROLL = make_roll(1600), make_roll(2000, seed=1)


def append_steps(isomap, steps, targets):
    """Fit `steps` on the embedding of the fitted `isomap`, and return the whole pipeline."""
    make_pipeline(*steps).fit(isomap.embedding_, targets)
    return make_pipeline(isomap, *steps)


def compute_errors(embedder, transformer):
    std = transformer.transform(ROLL).std(axis=0)
    return (abs(embedder.transform(UNSEEN_ROLL) - transformer.transform(UNSEEN_ROLL)) / std).max(
        axis=1
    )


@pytest.mark.parametrize(("method", "tolerance"), [("landmarks", 0.05), ("mlp", 0.4)])
def test_classifier_is_kept_and_changed_labels_reported(exact, method, tolerance):
    labels = np.array([*"abcdef"])[(ROLL[:, 1] // 3.6).astype(int)]
    pipeline = append_steps(exact, [StandardScaler(), LogisticRegression()], labels)
    embedder = Embedder(compact(pipeline, method, tolerance))
    reported = embedder.info.approximation
    assert np.quantile(compute_errors(embedder, pipeline[:-1]), 0.99) <= reported.p99_error
    changed = np.mean(embedder.predict(UNSEEN_ROLL) != pipeline.predict(UNSEEN_ROLL))
    assert 0 < changed == pytest.approx(reported.changed_labels, rel=0.5)


def test_tolerance_holds_after_step_that_magnifies_errors(exact):
    pipeline = append_steps(exact, [Normalizer(), Ridge()], ROLL[:, 1])
    model = compact(pipeline, "landmarks", 0.02)
    assert len(model.landmarks) > len(compact(exact, "landmarks", 0.02).landmarks)
    assert np.quantile(compute_errors(Embedder(model), pipeline[:-1]), 0.99) <= 0.02
    assert model.approximation.changed_labels is None


def test_compact_handles_points_outside_domain_of_later_step():
    steps = MinMaxScaler(), FunctionTransformer(np.sqrt), Normalizer()
    pipeline = make_pipeline(FastIsomap(n_neighbors=10), *steps).fit(ROLL[:900])
    assert compact(pipeline, "landmarks", 0.1).approximation.p99_error <= 0.1
