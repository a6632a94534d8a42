"""Landmark and conformal Isomap, and the automatic dimension."""

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path
from scipy.spatial import procrustes
from sklearn.decomposition import KernelPCA
from sklearn.neighbors import NearestNeighbors

from converter import FastIsomap
from tests.manifolds import make_cube, make_fishbowl, make_helix, make_roll, unroll_points
from tests.support import assert_within_bound


@pytest.mark.parametrize(("count", "landmarks"), [(1_500, 40), (30_000, 150)])
def test_landmarks_unroll_training_and_unseen_points(count, landmarks):
    points = make_roll(count + 300)
    isomap = FastIsomap(n_neighbors=10, n_landmarks=landmarks).fit(points[:count])
    assert isomap.dist_matrix_.shape == (count, landmarks)
    assert procrustes(unroll_points(points[:count]), isomap.embedding_)[2] < 0.002
    assert procrustes(unroll_points(points[count:]), isomap.transform(points[count:]))[2] < 0.002
    assert_within_bound(isomap.transform(points[:200]), isomap.embedding_[:200], isomap.embedding_)


def test_landmarks_match_center_and_axes_of_exact_fit():
    points = make_roll(1_000)
    exact = FastIsomap(n_neighbors=8).fit(points)
    approximate = FastIsomap(n_neighbors=8, n_landmarks=100).fit(points)
    difference = abs(approximate.embedding_) - abs(exact.embedding_)
    assert (difference.std(axis=0) < 0.1 * exact.embedding_.std(axis=0)).all()
    scatter = approximate.embedding_.T @ approximate.embedding_
    np.testing.assert_allclose(scatter, np.diag(approximate.eigenvalues_), atol=1e-6)


def test_random_state_determines_landmarks():
    first, repeated, other = (
        FastIsomap(n_landmarks=20, random_state=seed).fit_transform(make_cube(100))
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_landmark_count_above_row_count_gives_exact_fit():
    assert FastIsomap(n_landmarks=500).fit(make_cube(100)).model_.landmarks is None


def test_conformal_matches_reference_formula():
    points, unseen = np.split(make_fishbowl(350)[0], [300])
    index = NearestNeighbors(n_neighbors=8).fit(points)
    sqrt_scale = np.sqrt(index.kneighbors()[0].mean(axis=1))
    graph = index.kneighbors_graph(mode="distance").toarray() / np.outer(sqrt_scale, sqrt_scale)
    geodesics = shortest_path(graph, directed=False)
    mds = KernelPCA(2, kernel="precomputed")
    expected = mds.fit_transform(-0.5 * geodesics**2)
    lengths, neighbors = index.kneighbors(unseen)
    lengths = lengths / sqrt_scale[neighbors] / np.sqrt(lengths.mean(axis=1, keepdims=True))
    expected_unseen = mds.transform(
        -0.5 * (lengths[:, :, None] + geodesics[neighbors]).min(axis=1) ** 2
    )

    isomap = FastIsomap(n_neighbors=8, conformal=True)
    assert_within_bound(isomap.fit_transform(points), expected, expected)
    assert_within_bound(isomap.transform(unseen), expected_unseen, expected)


@pytest.mark.parametrize("landmarks", [None, 60])
def test_conformal_flattens_fishbowl_unlike_plain_isomap(landmarks):
    points, disc = make_fishbowl(1_000)
    plain, conformal = (
        FastIsomap(n_neighbors=12, n_landmarks=landmarks, conformal=flag).fit_transform(points)
        for flag in (False, True)
    )
    assert procrustes(disc, conformal)[2] < 0.02 < 0.1 < procrustes(disc, plain)[2]


@pytest.mark.parametrize("row", range(4))
def test_conformal_handles_more_duplicates_than_neighbors(row):
    points = np.vstack([make_cube(100), *[make_cube(100)[row]] * 10])
    isomap = FastIsomap(conformal=True).fit(points)
    assert isomap.dist_matrix_.max() < 50  # spacings
    assert_within_bound(isomap.transform(points), isomap.embedding_, isomap.embedding_)


@pytest.mark.parametrize("landmarks", [None, 80])
@pytest.mark.parametrize(
    ("points", "dimension"),
    [(make_helix(500), 1), (make_roll(800), 2), (make_cube(500, 3), 3), (make_cube(800, 5), 5)],
)
def test_auto_components_equal_intrinsic_dimension(points, dimension, landmarks):
    isomap = FastIsomap(n_neighbors=8 + 4 * (dimension == 1), n_components="auto")
    assert isomap.set_params(n_landmarks=landmarks).fit_transform(points).shape[1] == dimension
    assert len(isomap.get_feature_names_out()) == isomap.n_components_ == dimension
