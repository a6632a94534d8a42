"""The exact fit, against scikit-learn's."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from sklearn.datasets import load_digits, make_blobs, make_swiss_roll
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances, pairwise_distances_argmin_min
from sklearn.neighbors import kneighbors_graph

from converter import FastIsomap
from tests.support import assert_within_bound

RNG = np.random.default_rng(0)
POINTS = RNG.uniform(0.1, 1, (120, 4)) * [3, 2, 1, 0.5]
BOOLEAN_POINTS = RNG.random((120, 40)) < np.linspace(0.2, 0.8, 120)[:, None]
ROLL = make_swiss_roll(2_100, noise=0.05, random_state=0)[0]


def assert_matches_isomap(points, unseen=None, **params):
    actual, expected = FastIsomap(**params).fit(points), Isomap(**params).fit(points)
    signs = np.where((actual.embedding_ * expected.embedding_).sum(axis=0) < 0, -1, 1)
    np.testing.assert_allclose(actual.dist_matrix_, expected.dist_matrix_, rtol=2e-7, atol=1e-12)
    assert_within_bound(actual.embedding_ * signs, expected.embedding_, expected.embedding_)
    if unseen is not None:
        embedded = actual.transform(unseen) * signs
        assert_within_bound(embedded, expected.transform(unseen), expected.embedding_)
    return actual, expected


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    count=st.sampled_from([12, 60, 350]),
    width=st.sampled_from([2, 5, 20]),
    k=st.integers(3, 11),
    scale=st.sampled_from([1e-3, 1, 1e6]),
    by_radius=st.booleans(),
)
def test_fit_matches_isomap_on_random_points(seed, count, width, k, scale, by_radius):
    points = (
        np.random.default_rng(seed).normal(size=(count, width)) * scale / np.arange(1, width + 1)
    )
    params = {"n_neighbors": k}
    if by_radius:
        params = {
            "n_neighbors": None,
            "radius": np.quantile(pairwise_distances(points), 0.3) * 1.01,
        }
    assert_matches_isomap(points, **params)


def test_large_geodesic_matrix_is_float32_within_bound(roll_points):
    actual, expected = assert_matches_isomap(ROLL, roll_points, n_neighbors=10)
    assert actual.dist_matrix_.dtype == np.float32
    assert actual.reconstruction_error() == pytest.approx(expected.reconstruction_error(), rel=1e-5)
    assert actual.eigenvalues_ == pytest.approx(expected.kernel_pca_.eigenvalues_)


def test_low_variance_component_forces_float64():
    positions = np.linspace(0, 1, 2_100) + RNG.uniform(0, 1e-4, 2_100)
    ribbon = np.column_stack([positions, RNG.uniform(0, 2e-5, 2_100)])
    actual, _ = assert_matches_isomap(ribbon, n_neighbors=8)
    assert actual.dist_matrix_.dtype == np.float64


def test_fit_matches_isomap_on_tied_disconnected_digits():
    actual, _ = assert_matches_isomap(load_digits().data[:700], n_neighbors=3, n_components=12)
    assert len(actual.model_.part_sizes) > 2


@pytest.mark.parametrize(
    "params",
    [
        *({"metric": name} for name in ["l1", "chebyshev", "cosine", "correlation", "canberra"]),
        *({"metric": name} for name in ["braycurtis", "sqeuclidean", "nan_euclidean"]),
        {"p": 3},
        {"p": 1.5, "metric_params": {"w": [1, 2, 3, 4]}},
        {"metric": "seuclidean", "metric_params": {"V": POINTS.var(axis=0)}},
        {"metric": "mahalanobis", "metric_params": {"VI": np.diag([1.0, 2, 3, 4]) + 0.2}},
        {"neighbors_algorithm": "brute", "eigen_solver": "dense", "path_method": "FW"},
    ],
    ids=str,
)
def test_fit_matches_isomap_for_metric(params):
    assert_matches_isomap(POINTS[:100], POINTS[100:], n_neighbors=2, **params)


@pytest.mark.parametrize("metric", ["jaccard", "dice", "hamming", "yule", "russellrao"])
def test_fit_matches_isomap_for_boolean_metric(metric):
    assert_matches_isomap(BOOLEAN_POINTS, n_neighbors=8, metric=metric)


@pytest.mark.parametrize("algorithm", ["brute", "ball_tree"])
def test_fit_matches_isomap_for_braycurtis_with_negative_values(algorithm):
    points = POINTS - 0.3
    params = {"metric": "braycurtis", "neighbors_algorithm": algorithm}
    assert_matches_isomap(points[:100], points[100:], **params)


def test_fit_matches_isomap_for_haversine():
    assert_matches_isomap(POINTS[:100, 1:3] / 2, POINTS[100:, 1:3] / 2, metric="haversine")


def test_fit_matches_isomap_with_missing_values():
    points = np.where(RNG.random(POINTS.shape) < 0.03, np.nan, POINTS)
    assert_matches_isomap(points[:100], points[100:], metric="nan_euclidean")


def test_fit_matches_isomap_on_sparse_points():
    points = sparse.csr_matrix(POINTS * (POINTS > 0.3))
    actual, _ = assert_matches_isomap(points[:100], points[100:], n_neighbors=2)
    assert sparse.issparse(actual.model_.points)


def test_fit_matches_isomap_on_precomputed_distances():
    distances = pairwise_distances(POINTS, POINTS[:100]) * RNG.uniform(0.9, 1.1, (120, 100))
    assert_matches_isomap(distances[:100], distances[100:], metric="precomputed", n_neighbors=2)


def test_fit_matches_isomap_on_precomputed_sparse_graph():
    graph = kneighbors_graph(POINTS, 9, mode="distance", include_self=True)
    assert_matches_isomap(graph, metric="precomputed", n_neighbors=8)


def test_duplicates_have_zero_geodesic():
    actual, _ = assert_matches_isomap(np.vstack([POINTS, *[POINTS[:3]] * 9]), n_neighbors=6)
    assert actual.dist_matrix_[0, 120] == 0


def test_fit_connects_and_reports_components():
    points = make_blobs([20, 70, 40, 10], centers=np.eye(4) * 30, random_state=0)[0]
    with pytest.warns(UserWarning, match="connected components") as caught:
        assert_matches_isomap(points, n_neighbors=6)
    assert "4 connected components, of 70, 40, 20 and 10 points" in str(caught[0].message)


def test_large_fit_connects_components_at_closest_points():
    """Above 30,000 points, the bridges are found with a tree."""
    points, labels = make_blobs(
        [20, 30_000, 40, 10], centers=np.eye(4, 2) * 30 + [[0], [0], [0], [60]], random_state=0
    )
    isomap = FastIsomap(n_neighbors=8, n_landmarks=3).fit(points)
    assert isomap.model_.part_sizes == (30_000, 40, 20, 10)
    graph = kneighbors_graph(points, 8, mode="distance").tolil()
    for pair in combinations(range(4), 2):
        sources, targets = (np.flatnonzero(labels == label) for label in pair)
        nearest, lengths = pairwise_distances_argmin_min(points[sources], points[targets])
        graph[sources[lengths.argmin()], targets[nearest[lengths.argmin()]]] = lengths.min()
    expected = dijkstra(graph, directed=False, indices=isomap.model_.landmarks)
    np.testing.assert_allclose(isomap.dist_matrix_, expected.T, rtol=1e-9)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e8)])
def test_fit_is_invariant_to_scale_and_offset(scale, offset):
    points = np.round(np.hstack([ROLL[:400]] * 6), 3)
    expected = FastIsomap(n_neighbors=7).fit_transform(points)
    actual = FastIsomap(n_neighbors=7).fit_transform(points * scale + offset)
    assert_within_bound(actual / scale, expected, expected)


def test_eigenvalues_are_selected_by_signed_value():
    """A ring's third largest eigenvalue by magnitude is negative."""
    angles = np.sort(RNG.uniform(0, 0.02, 400) + np.linspace(0, 6.26, 400))
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    actual, _ = assert_matches_isomap(ring, n_neighbors=4, n_components=3)
    assert (actual.eigenvalues_ > 0).all()


@pytest.mark.parametrize("count", [30, 400])
def test_components_beyond_data_rank_are_zero(count):
    line = FastIsomap(n_components=3).fit(np.arange(count)[:, None] ** 1.1)
    assert line.embedding_[:, 0].any()
    assert not line.embedding_[:, 1:].any()
    assert not FastIsomap().fit_transform(np.ones((count, 2))).any()


def test_embedding_has_fixed_signs_for_any_thread_count():
    first, second = (FastIsomap(n_neighbors=10, n_jobs=n).fit_transform(ROLL) for n in (1, 3))
    np.testing.assert_array_equal(first, second)
    assert (first.max(axis=0) > -first.min(axis=0)).all()
