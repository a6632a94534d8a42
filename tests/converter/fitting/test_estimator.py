"""FastIsomap's conformance to scikit-learn's estimator interface."""

import pickle
import re

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.manifold import Isomap
from sklearn.neighbors import kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from converter import Embedder, FastIsomap, IsomapError, archive
from converter.reading import read_model
from tests.manifolds import make_cube, make_roll
from tests.support import assert_within_bound

POINTS = make_roll(200)


def make_points_with_value(row, column, value):
    points = POINTS.copy()
    points[row, column] = value
    return points


def test_estimator_passes_sklearn_checks():
    results = check_estimator(FastIsomap(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_parameters_and_defaults_include_those_of_isomap():
    assert Isomap().get_params().items() <= FastIsomap().get_params().items()


def test_saved_pipeline_matches_live_pipeline(tmp_path):
    frame = pd.DataFrame(POINTS, columns=list("xyz"))
    pipeline = make_pipeline(StandardScaler(), FastIsomap(n_landmarks=30))
    embedding = pipeline.set_output(transform="pandas").fit_transform(frame)
    assert list(embedding.columns) == ["fastisomap0", "fastisomap1"]
    expected = pipeline.transform(frame + 0.1)
    joblib.dump(pipeline, tmp_path / "model.joblib")
    embedded = Embedder(tmp_path / "model.joblib").transform(frame[["z", "x", "y"]] + 0.1)
    assert_within_bound(embedded, expected, embedding)


def test_pickle_names_only_the_estimator_and_excludes_the_session(tmp_path):
    isomap = FastIsomap().fit(POINTS)
    before = pickle.dumps(isomap)
    expected = isomap.transform(POINTS + 0.1)
    assert pickle.dumps(isomap) == before
    assert re.findall(rb"converter[\w.]*", before) == [b"converter.fitting.estimator"]
    np.testing.assert_array_equal(pickle.loads(before).transform(POINTS + 0.1), expected)
    archive.save(isomap.model_, tmp_path / "model.isomap")
    assert read_model(tmp_path / "model.isomap").part_sizes == isomap.model_.part_sizes


def test_refit_replaces_model_and_copies_points():
    isomap, points = FastIsomap().fit(POINTS), POINTS * 2
    isomap.transform(POINTS)
    embedding = isomap.fit_transform(points)
    points[:] = 0
    assert_within_bound(isomap.transform(POINTS * 2), embedding, embedding)


@pytest.mark.parametrize(
    "params",
    [{}, {"n_landmarks": 40}, {"metric": "cosine"}, {"n_neighbors": None, "radius": 5}],
    ids=str,
)
def test_small_transform_skips_conversion_and_matches_embedder(params, monkeypatch):
    isomap, points = FastIsomap(**{"n_neighbors": 9} | params).fit(POINTS), POINTS[:60] * 1.01
    with monkeypatch.context() as patch:
        patch.setattr("converter.embedder.Embedder", lambda *_, **__: pytest.fail("converted"))
        actual = isomap.transform(points)
    assert_within_bound(actual, Embedder(isomap).transform(points), isomap.embedding_)


def test_small_transform_reports_row_without_neighbors():
    isomap = FastIsomap(n_neighbors=None, radius=5).fit(POINTS)
    with pytest.raises(IsomapError, match=r"row 1 has no neighbou?r within the radius 5"):
        isomap.transform([POINTS[0], [90, 90, 90]])


def test_fit_progress_increases_to_one():
    reports = []
    FastIsomap(n_neighbors=10).fit(
        make_roll(2_100), progress=lambda *report: reports.append(report)
    )
    fractions = [fraction for fraction, _ in reports]
    assert len(set(fractions)) > 20
    assert (np.diff(fractions) > -1e-12).all()
    assert (reports[0], reports[-1]) == ((0, "neighbours"), (1, "eigenvectors"))


@pytest.mark.parametrize(
    ("params", "points", "message"),
    [
        ({}, POINTS[:5], "too few rows: n_samples=5, and n_neighbors=5 needs 6"),
        ({}, POINTS[:0], "too few rows: n_samples=0"),
        ({}, make_points_with_value(12, 1, np.nan), "row 12 has a missing value .* in column 1"),
        (
            {},
            sparse.csr_array(make_points_with_value(7, 2, np.inf)),
            "row 7 has infinity in column 2",
        ),
        ({}, make_points_with_value(3, 0, 1e200), "row 3 is at a euclidean distance of inf"),
        (
            {"metric": "correlation"},
            make_points_with_value(4, slice(None), 1),
            "row 4 is at a correlation distance",
        ),
        ({"radius": 2}, POINTS, "n_neighbors=5 and radius=2 are both given"),
        (
            {"radius": 2, "n_neighbors": None, "conformal": True},
            POINTS,
            "conformal=True requires n_neighbors; got radius=2",
        ),
        ({"n_landmarks": 2}, POINTS, "n_landmarks=2 cannot span n_components=2"),
        ({"metric": lambda a, b: 1}, POINTS, "callable"),
        ({"metric": "seuclidean"}, POINTS, "needs 'V'"),
        (
            {"metric": "precomputed", "n_neighbors": 1},
            kneighbors_graph(POINTS, 2, mode="distance", include_self=True),
            "sparse distances cannot connect them",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fit_reports_invalid_arguments(params, points, message):
    with pytest.raises(IsomapError, match=message):
        FastIsomap(**params).fit(points)


def test_oversized_fit_suggests_feasible_landmarks():
    points = np.random.default_rng(0).random((1_000_000, 1))
    with pytest.raises(IsomapError, match=r"needs about 4,00\d\.\d GB of memory") as error:
        FastIsomap(neighbors_algorithm="brute").fit(points)
    landmarks = int(re.search(r"n_landmarks=(\d+) would fit", str(error.value))[1])
    FastIsomap(n_landmarks=landmarks, neighbors_algorithm="brute").create_plan(
        points
    ).estimate_memory().check_available_memory()


def test_fit_rejects_radius_with_too_many_edges():
    isomap = FastIsomap(n_neighbors=None, radius=9, n_landmarks=20, max_memory=4e9)
    with pytest.raises(IsomapError, match="fewer edges than 99,990,000"):
        isomap.fit(make_cube(10_000))
