import pickle

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler

from converter import Embedder, FastIsomap, ModelError, PointsError, convert
from tests.manifolds import make_curved_surface, make_roll, unroll_points
from tests.support import assert_within_bound

TRAINING, UNSEEN = make_curved_surface(300, 6), make_curved_surface(60, 6, seed=1)


@pytest.fixture(scope="module")
def dense_roll_isomap():
    return FastIsomap(n_neighbors=10, n_landmarks=300).fit(make_roll(4000))


@pytest.fixture(scope="module")
def embedder(roll):
    return Embedder(roll)


def embed_and_invert(embedder, points):
    return embedder.inverse_transform(embedder.transform(points))


def assert_close_to(actual, points):
    """Assert that the median error is a small fraction of the data's standard deviation."""
    assert np.isfinite(actual).all()
    errors = np.linalg.norm(actual - points, axis=1)
    assert np.median(errors) < 0.08 * np.linalg.norm(points.std(axis=0))


def compute_distance_from_roll(points):
    radius = np.hypot(points[:, 0], points[:, 2])
    angle = np.arctan2(points[:, 2], points[:, 0])
    return abs((radius - angle + np.pi) % (2 * np.pi) - np.pi)


def test_inverse_recovers_unseen_points(dense_roll_isomap):
    unseen = make_roll(2000, seed=1)
    assert (
        np.median(np.linalg.norm(embed_and_invert(dense_roll_isomap, unseen) - unseen, axis=1))
        < 0.25
    )


def test_interpolation_stays_on_manifold(dense_roll_isomap):
    start, end = ([t * np.cos(t), y, t * np.sin(t)] for t, y in [(5.5, 4), (13, 17)])
    points, embeddings = dense_roll_isomap.interpolate(start, end, 50)
    assert (
        compute_distance_from_roll(points).max()
        < 0.25
        < 2
        < compute_distance_from_roll(np.linspace(start, end)).max()
    )
    assert points[[0, -1]].tolist() == [start, end]
    assert_within_bound(
        embeddings,
        np.linspace(*dense_roll_isomap.transform([start, end]), 50),
        dense_roll_isomap.embedding_,
    )
    assert (np.diff(unroll_points(points)[:, 0]) > 0).all()


def test_interpolation_between_digits_gives_valid_images():
    images = load_digits().data[:400]
    path = FastIsomap(n_neighbors=8, n_components=6).fit(images).interpolate(*images[:2], 12).points
    assert (path >= 0).all()
    assert (path <= 16).all()
    assert cdist(path, images).min(axis=1).max() < np.sort(cdist(images, images))[:, 1].max()


def test_inverse_recovers_training_points_exactly(embedder, roll):
    assert np.allclose(embedder.inverse_transform(roll.embedding_), make_roll(400), atol=1e-6)


def test_distant_coordinates_map_to_edge_of_data(embedder):
    actual = embedder.inverse_transform([[1e3, 0], [0, -1e3], [1e9, 1e9]])
    assert cdist(actual, make_roll(400)).min(axis=1).max() < 3


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(0, 3000))
def test_inverse_is_independent_of_batch(embedder, seed, count):
    coordinates = np.random.default_rng(seed).normal(0, 15, (count, 2))
    actual = embedder.inverse_transform(coordinates)
    assert actual.shape == (count, 3)
    assert np.allclose(actual[-7:], embedder.inverse_transform(coordinates[-7:]), atol=1e-9)


@pytest.mark.parametrize("external_data", [False, True])
def test_converted_file_inverts_and_stores_points_once(
    embedder, roll, tmp_path, capfd, external_data
):
    convert(roll, path := tmp_path / "roll.onnx", external_data=external_data)
    onnxruntime.InferenceSession(path)
    assert not capfd.readouterr().err
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert sum(np.array_equal(array, make_roll(400)) for array in arrays) == 1
    loaded = Embedder(path)
    for file in tmp_path.iterdir():
        file.unlink()
    expected = embedder.inverse_transform([[3, 1]])
    assert (loaded.inverse_transform([[3, 1]]) == expected).all()
    assert (pickle.loads(pickle.dumps(loaded)).inverse_transform([[3, 1]]) == expected).all()


@pytest.mark.parametrize(
    ("steps", "options", "modify_points"),
    [
        ([StandardScaler(), PCA(5)], {}, lambda x: x * [1, 9, 90, 1, 1, 1] + 40),
        ([MinMaxScaler()], {"metric": "manhattan"}, lambda x: x),
        ([], {"metric": "cosine"}, lambda x: 50 * (x + 2) / np.linalg.norm(x + 2, axis=1)[:, None]),
        ([], {"n_components": 5}, lambda x: x * 1e-9),
        ([], {"n_neighbors": None, "radius": 1.0}, lambda x: x + 1e7),
    ],
)
def test_inverse_undoes_steps_under_any_metric(steps, options, modify_points):
    pipeline = make_pipeline(*steps, FastIsomap(**{"n_neighbors": 10} | options))
    pipeline.fit(modify_points(TRAINING))
    assert_close_to(
        embed_and_invert(Embedder(pipeline), modify_points(UNSEEN)), modify_points(UNSEEN)
    )


def test_fast_isomap_inverts_in_pipeline():
    pipeline = make_pipeline(StandardScaler(), FastIsomap(n_neighbors=10))
    pipeline.set_output(transform="pandas").fit(pd.DataFrame(TRAINING))
    assert_close_to(embed_and_invert(pipeline, pd.DataFrame(UNSEEN)), UNSEEN)


@pytest.mark.parametrize(
    ("first_step", "expected"), [("passthrough", 0), (StandardScaler(), 7), (SimpleImputer(), 7)]
)
def test_dropped_column_takes_value_from_earlier_step(first_step, expected):
    training = np.insert(TRAINING, 2, 7, axis=1)
    embedder = Embedder(make_pipeline(first_step, VarianceThreshold(), Isomap()).fit(training))
    assert embed_and_invert(embedder, training[:5])[:, 2].tolist() == [expected] * 5
    path = embedder.interpolate(training[0], np.insert(TRAINING[1], 2, 9), 3).points
    assert path[:, 2].tolist() == [7, 8, 9]


def test_interpolation_restores_norms_removed_by_normalizer():
    embedder = Embedder(make_pipeline(Normalizer(), Isomap(n_neighbors=10)).fit(TRAINING + 2))
    start, end = (UNSEEN[:2] + 2) / np.linalg.norm(UNSEEN[:2] + 2, axis=1)[:, None]
    path = embedder.interpolate(100 * start, 200 * end, 5).points
    assert np.allclose(np.linalg.norm(path, axis=1), [100, 125, 150, 175, 200], rtol=0.02)


def test_inverse_imputes_missing_values():
    incomplete = np.where(np.random.default_rng(0).random(TRAINING.shape) < 0.03, np.nan, TRAINING)
    isomap = Isomap(n_neighbors=15, metric="nan_euclidean").fit(incomplete)
    embedder, is_missing = Embedder(isomap), np.isnan(incomplete)
    actual = embedder.inverse_transform(isomap.embedding_)
    assert np.allclose(actual[~is_missing], incomplete[~is_missing], atol=1e-6)
    column_mean_error = np.median(abs(TRAINING - TRAINING.mean(axis=0))[is_missing])
    assert np.median(abs(actual - TRAINING)[is_missing]) < column_mean_error / 2
    path = embedder.interpolate([None, *UNSEEN[0, 1:]], UNSEEN[1]).points
    assert path[0] == pytest.approx(UNSEEN[0], abs=0.3)


def test_sparse_training_data_matches_dense():
    wide = np.pad(TRAINING, [(0, 0), (0, 200)])
    actual = [
        embed_and_invert(Embedder(Isomap(n_neighbors=10).fit(data)), wide[:20] * 1.01)
        for data in (wide, csr_array(wide))
    ]
    assert np.allclose(*actual, atol=1e-3)


def test_duplicates_do_not_displace_neighbors():
    unique_points = np.linspace([0, 0, 0], [9, 18, 0], 10)
    embedder = Embedder(
        Isomap(n_neighbors=70, n_components=2).fit(unique_points.repeat(30, axis=0))
    )
    assert embed_and_invert(embedder, [[4.4, 8.8, 0]]) == pytest.approx(
        np.array([[4.4, 8.8, 0]]), abs=0.1
    )


def test_inverse_handles_identical_training_points():
    embedder = Embedder(FastIsomap(n_neighbors=2).fit(np.full((5, 3), 4.0)))
    assert embedder.inverse_transform([[0, 0], [1, 2]]).tolist() == [[4, 4, 4]] * 2


def test_discrete_metric_gives_training_points():
    bits = make_curved_surface(200, 40) > 0
    actual = embed_and_invert(
        Embedder(FastIsomap(n_neighbors=10, metric="hamming").fit(bits)), ~bits[:9]
    )
    assert (cdist(actual, bits).min(axis=1) == 0).all()


def test_interpolation_crosses_date_line():
    locations = np.random.default_rng(0).uniform([-0.3, 2.8], [0.3, 3.5], (300, 2))
    locations[locations[:, 1] > np.pi, 1] -= 2 * np.pi
    isomap = Isomap(n_neighbors=10, metric="haversine").fit(locations)
    path = Embedder(isomap).interpolate([0, 2.9], [0, -2.9], 40).points
    assert np.allclose(np.unwrap(path[:, 1]), np.linspace(2.9, 2 * np.pi - 2.9, 40), atol=0.03)


def test_interpolate_accepts_named_and_sparse_endpoints():
    table = pd.DataFrame(TRAINING, columns=list("abcdef"))
    embedder, shuffled = Embedder(Isomap().fit(table)), table[list("fedcba")]
    path = embedder.interpolate(shuffled.iloc[0], shuffled.iloc[[1]]).points
    assert (path == embedder.interpolate(*TRAINING[:2]).points).all()
    assert (path == embedder.interpolate(*csr_array(TRAINING[:2])).points).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.inverse_transform([[1, 2], [1, 2, 3]]), "row 1 has 3 values; .* takes 2"),
        (lambda e: e.inverse_transform([[1, 2]] * 900 + [[np.nan, 0]]), "row 900 has a missing"),
        (lambda e: e.inverse_transform([[1, 2], [1e200, 0]]), "row 1 is too far"),
        (lambda e: e.interpolate([1, 2, 3], [1, 2]), "'end' has 2 values; .* takes 3"),
        (lambda e: e.interpolate(np.ones((2, 3)), [1, 2, 3]), "'start' has 2 rows"),
        (lambda e: e.interpolate([1, 2, 3], [1, 2, 3], 1), "steps is 1"),
    ],
)
def test_invalid_input_is_named(embedder, call, message):
    with pytest.raises(PointsError, match=message):
        call(embedder)


def test_inverse_rejects_precomputed_model():
    embedder = Embedder(Isomap(metric="precomputed").fit(cdist(UNSEEN, UNSEEN)))
    with pytest.raises(ModelError, match=r"precomputed.*no input space"):
        embedder.inverse_transform([[0, 0]])
