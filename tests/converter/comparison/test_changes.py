"""Comparison and alignment of two versions of a model."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import procrustes
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_swiss_roll
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.manifold import Isomap
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from converter import Embedder, ModelError
from converter.comparison.changes import compare_models, find_alignment, sample_training_points
from converter.model.fitted import Inputs
from converter.reading import read_model

ROTATION = np.array([[0.8, -0.6], [0.6, 0.8]])


@pytest.fixture(scope="module")
def model(roll):
    return replace(read_model(roll), inputs=Inputs(3, ("x", "y", "z")))


@pytest.fixture(scope="module")
def old(model):
    return Embedder(model)


def compare_with_version_7(old, new):
    return compare_models(old, Embedder(new), sample_training_points(read_model(new)), 7)


def transform_embedding(model, matrix):
    transformed = {name: getattr(model, name) @ matrix for name in ("weights", "bias", "embedding")}
    return replace(model, **transformed)


@pytest.mark.parametrize(
    ("matrix", "verdicts", "phrase"),
    [
        (np.eye(2), [("kept", 0), ("kept", 1)], "version 7, every axis is kept"),
        ([[1, 0], [0, -1]], [("kept", 0), ("flipped", 1)], "axis 1 flipped"),
        ([[0, -1], [1, 0]], [("swapped", 1), ("swapped", 0)], "axes 0 and 1 swapped"),
    ],
)
def test_rigid_transform_has_zero_aligned_difference(model, old, matrix, verdicts, phrase):
    changes = compare_with_version_7(old, transform_embedding(model, np.array(matrix, float)))
    assert [(axis.verdict, axis.matches) for axis in changes.axes] == verdicts
    assert phrase in changes.summary
    assert changes.aligned_difference < 1e-4
    assert changes.neighbours_kept > 0.999
    assert (changes.features, changes.components, changes.n_points) == (None, None, 400)


def test_rescaling_is_reported_as_change(model, old):
    changes = compare_with_version_7(old, transform_embedding(model, 2 * np.eye(2)))
    assert [axis.verdict for axis in changes.axes] == ["changed", "changed"]
    assert changes.aligned_difference == pytest.approx(1, abs=1e-3)


def test_alignment_undoes_rotation_and_shift(model, old):
    new = transform_embedding(model, ROTATION)
    new = replace(new, bias=new.bias + 5, embedding=new.embedding + 5)
    alignment = find_alignment(old, Embedder(new), sample_training_points(new), 7)
    assert np.allclose(
        new.embedding @ alignment.rotation + alignment.shift, model.embedding, 0, 1e-3
    )


def test_refit_statistics_match_reference(roll, old):
    points = make_swiss_roll(300, random_state=3)[0]
    refit = Isomap(n_neighbors=8).fit(points)
    changes, before, after = (
        compare_with_version_7(old, refit),
        roll.transform(points),
        refit.transform(points),
    )

    # SciPy's disparity allows scaling too; undo that with the two maps' sizes.
    fit = np.sqrt(1 - procrustes(before, after)[2])
    ratio = np.sqrt(after.var(axis=0).sum() / before.var(axis=0).sum())
    assert changes.aligned_difference == pytest.approx(
        np.sqrt(1 + ratio**2 - 2 * ratio * fit), 1e-3
    )
    graphs = [NearestNeighbors(n_neighbors=10).fit(y).kneighbors_graph() for y in (before, after)]
    assert changes.neighbours_kept == pytest.approx(
        graphs[0].multiply(graphs[1]).sum() / 3000, 1e-2
    )
    for axis in changes.axes:
        expected = np.corrcoef(before[:, axis.axis], after[:, axis.axis])[0, 1]
        assert axis.correlation == pytest.approx(expected, abs=1e-3)
    assert "has no feature names" in changes.summary


def test_features_are_matched_by_name(roll, old):
    points = roll.nbrs_._fit_X[:, ::-1]
    new = read_model(Isomap(n_neighbors=10, n_components=3).fit(np.c_[points, np.ones(400)]))
    changes = compare_with_version_7(old, replace(new, inputs=Inputs(4, ("z", "y", "x", "one"))))
    assert (changes.features.added, changes.features.reordered) == (["one"], True)
    assert (changes.components.before, changes.components.after) == (2, 3)
    assert changes.aligned_difference < 1e-4


def test_dropped_feature_prevents_comparison(model, old):
    new = replace(model, inputs=Inputs(3, ("x", "y", "height")))
    changes = compare_with_version_7(old, new)
    assert (changes.features.removed, changes.n_points, changes.difference) == (["z"], 0, None)
    assert "drops 'z'. The maps cannot be compared" in changes.summary
    with pytest.raises(ModelError, match="needs features that the new one lacks"):
        find_alignment(old, Embedder(new), sample_training_points(new), 7)


def test_points_without_embedding_are_excluded():
    line = np.linspace([0, 0], [10, 1], 100) + np.random.default_rng(0).normal(0, 0.01, (100, 2))
    half_model, whole_model = (
        Isomap(n_neighbors=None, radius=1).fit(part) for part in (line[:50], line)
    )
    assert 50 < compare_with_version_7(Embedder(half_model), whole_model).n_points < 65


@pytest.mark.parametrize("predictor", [LogisticRegression, Ridge])
def test_predictions_changed_matches_reference(predictor):
    points, position = make_swiss_roll(200, random_state=0)
    is_regression = predictor is Ridge
    targets = (
        (position, position + (position > 12)) if is_regression else (position > 9, position > 10)
    )
    old, new = (make_pipeline(Isomap(n_neighbors=8), predictor()).fit(points, y) for y in targets)
    before, after = old.predict(points), new.predict(points)
    fraction = np.mean(
        abs(after - before) > 0.1 * before.std() if is_regression else after != before
    )
    changes = compare_with_version_7(Embedder(old), new)
    assert 0 < changes.predictions_changed == pytest.approx(fraction) != 1
    assert f"{fraction:.1%} of predictions changed" in changes.summary


def test_categories_are_matched_by_name_and_new_ones_excluded():
    table = pd.DataFrame(make_swiss_roll(150, random_state=0)[0], columns=[*"xyz"])
    table["kind"] = np.resize([*"abc"], 150)
    make_encoder = partial(
        make_column_transformer, (OneHotEncoder(), ["kind"]), remainder="passthrough"
    )
    known = table[table["kind"] != "a"]
    old, new = (make_pipeline(make_encoder(), Isomap(n_neighbors=9)).fit(t) for t in (known, table))
    changes, before = compare_with_version_7(Embedder(old), new), old.transform(known)
    difference = np.linalg.norm(new.transform(known) - before) / np.linalg.norm(
        before - before.mean(0)
    )
    assert (changes.n_points, changes.difference) == (100, pytest.approx(difference, 1e-3))
    assert "does not know" not in changes.summary
    assert compare_with_version_7(Embedder(new), old).summary.startswith(
        "The new version does not know 'a'."
    )


def test_summary_reports_removed_imputer(roll):
    imputing = make_pipeline(SimpleImputer().fit(roll.nbrs_._fit_X), roll)
    assert compare_with_version_7(Embedder(imputing), roll).summary.startswith(
        "The new version rejects missing values."
    )
