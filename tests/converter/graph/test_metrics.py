"""The parity matrix: every metric, with k neighbors and with a radius, against scikit-learn."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances

from converter import Embedder, PointsError
from converter.graph import isomap as isomap_graph
from tests.manifolds import make_curved_surface
from tests.support import assert_matches_sklearn, assert_within_bound

pytestmark = pytest.mark.filterwarnings("ignore:Data was converted to boolean")

W = np.array([1.0, 0.2, 3.0, 0.0, 1.5])
COVARIANCE = np.cov(make_curved_surface(200, 5).T) + 0.1 * np.eye(5)
SMOOTH = [
    *((name, {}) for name in ["euclidean", "l2", "sqeuclidean", "manhattan", "cityblock", "l1"]),
    *((name, {}) for name in ["chebyshev", "cosine", "correlation", "canberra", "braycurtis"]),
    *(("minkowski", {"p": p}) for p in [1, 1.5, 2, 3]),
    *(("minkowski", {"p": p, "metric_params": {"w": W}}) for p in [1, 2, 2.5]),
    ("seuclidean", {"metric_params": {"V": W + 0.5}}),
    ("mahalanobis", {"metric_params": {"VI": np.linalg.inv(COVARIANCE)}}),
    ("braycurtis", {"neighbors_algorithm": "brute"}),
    ("nan_euclidean", {}),
]
DISCRETE = ["dice", "hamming", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]


def fit_isomap(training, mode, **settings):
    isomap = Isomap(n_neighbors=8, n_components=3, **settings).fit(training)
    if mode == "radius":
        radius = 1.0001 * np.quantile(isomap.nbrs_.kneighbors()[0][:, -1], 0.9)
        isomap.set_params(n_neighbors=None, radius=radius).fit(training)
    return isomap


@pytest.fixture(params=["k", "radius"])
def mode(request):
    return request.param


@pytest.mark.parametrize(("metric", "settings"), SMOOTH, ids=lambda x: x if type(x) is str else "")
def test_continuous_metric_matches_sklearn(metric, settings, mode, device):
    isomap = fit_isomap(make_curved_surface(200, 5), mode, metric=metric, **settings)
    assert_matches_sklearn(isomap, make_curved_surface(90, 5, seed=1), device)


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "canberra", "cosine", "euclidean"])
@pytest.mark.parametrize("features", [20, 300])
def test_wide_data_matches_sklearn(metric, features, device):
    isomap = fit_isomap(
        make_curved_surface(800 if metric == "euclidean" else 150, features), "k", metric=metric
    )
    noise = np.random.default_rng(0).normal(size=(10, features))
    assert_matches_sklearn(
        isomap, np.vstack([make_curved_surface(60, features, seed=1), noise]), device
    )


@pytest.mark.parametrize("metric", DISCRETE)
def test_discrete_metric_matches_sklearn(metric, mode, device):
    training, points = (
        (make_curved_surface(n, 40, seed) > 0) * 1.0 for n, seed in [(150, 0), (70, 1)]
    )
    assert_matches_sklearn(fit_isomap(training, mode, metric=metric), points, device)


def test_mahalanobis_accepts_covariance(device):
    settings = {"metric_params": {"V": COVARIANCE}, "neighbors_algorithm": "ball_tree"}
    isomap = fit_isomap(make_curved_surface(200, 5), "k", metric="mahalanobis", **settings)
    assert_matches_sklearn(isomap, make_curved_surface(40, 5, seed=1), device)


def test_haversine_matches_sklearn_up_to_antipodes(mode, device):
    rng = np.random.default_rng(0)
    training = rng.uniform([-1.5, 0], [1.5, 2], (200, 2))
    points = rng.uniform([-np.pi / 2, -np.pi], [np.pi / 2, np.pi], (100, 2))
    antipodes = np.column_stack([-training[:5, 0], training[:5, 1] - np.pi])
    assert_matches_sklearn(
        fit_isomap(training, mode, metric="haversine"), np.vstack([points, antipodes]), device
    )


def test_haversine_matches_sklearn_at_small_distances(device):
    training, points = (
        make_curved_surface(n, 2, seed) * 1e-5 + [0.9, 0.1] for n, seed in [(200, 0), (50, 1)]
    )
    assert_matches_sklearn(fit_isomap(training, "k", metric="haversine"), points, device)


def test_nan_euclidean_matches_sklearn(mode, device):
    training, points = make_curved_surface(200, 8), make_curved_surface(60, 8, seed=1)
    for data in training, points:
        data[np.random.default_rng(0).random(data.shape) < 0.1] = np.nan
    isomap = fit_isomap(training, mode, metric="nan_euclidean")
    embedder = assert_matches_sklearn(isomap, points, device)
    with pytest.raises(PointsError, match="row 1 has no distance"):
        embedder.transform([training[0], [np.nan] * 8])


@pytest.mark.parametrize("metric", ["canberra", "braycurtis"])
@pytest.mark.parametrize("rows", [9, 150])
def test_zero_over_zero_counts_as_no_difference(metric, rows, device):
    training, points = (
        make_curved_surface(rows, 6).clip(0),
        make_curved_surface(30, 6, seed=1).clip(0),
    )
    assert_matches_sklearn(fit_isomap(training, "k", metric=metric), points, device)


def test_cosine_matches_sklearn_for_zero_rows(device):
    training = np.vstack([make_curved_surface(100, 5), np.zeros(5)])
    points = np.vstack([np.zeros(5), make_curved_surface(20, 5, seed=1)])
    assert_matches_sklearn(fit_isomap(training, "k", metric="cosine"), points, device)


def test_correlation_of_a_constant_row_is_refused(device):
    embedder = Embedder(
        fit_isomap(make_curved_surface(100, 5), "k", metric="correlation"), device=device
    )
    with pytest.raises(PointsError, match="row 0 has no distance"):
        embedder.transform([[2, 2, 2, 2, 2]])


def test_precomputed_metric_matches_sklearn(mode, device):
    training = make_curved_surface(150, 4)
    isomap = fit_isomap(pairwise_distances(training), mode, metric="precomputed")
    distances = pairwise_distances(make_curved_surface(60, 4, seed=1), training)
    embedder = assert_matches_sklearn(isomap, distances, device)
    with pytest.raises(PointsError, match="row 0 holds the negative distance"):
        embedder.transform(distances - 10)


def test_absent_sparse_distances_are_not_neighbors(device):
    training = make_curved_surface(150, 4)
    isomap = fit_isomap(pairwise_distances(training), "k", metric="precomputed")
    distances = pairwise_distances(make_curved_surface(30, 4, seed=1), training)
    ranks = distances.argsort().argsort()
    embedder = Embedder(isomap, device=device)
    actual = embedder.transform(sparse.csr_matrix(distances * (ranks < 12)))
    assert_within_bound(actual, isomap.transform(distances), isomap.embedding_)
    with pytest.raises(PointsError, match="fewer than 8 training points"):
        embedder.transform(sparse.csr_matrix(distances * (ranks < 5)))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("stays_sparse", [False, True])
def test_sparse_training_data_matches_sklearn(metric, stays_sparse, mode, device, monkeypatch):
    if stays_sparse:
        monkeypatch.setattr(isomap_graph, "MAX_DENSE_VALUES", 0)
    training, points = (
        sparse.csr_matrix((make_curved_surface(n, 400, seed) - 0.97).clip(0))
        for n, seed in [(150, 0), (50, 1)]
    )
    assert isomap_graph.is_stored_sparse(sparse.csr_array(training)) == stays_sparse
    assert_matches_sklearn(fit_isomap(training, mode, metric=metric), points, device)


@pytest.mark.parametrize("feature_count", [40, 150])
@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "minkowski", "correlation"])
def test_wide_change_of_coordinates_matches_sklearn(metric, feature_count, device):
    """Its constants are too large to be stored in the subgraph that uses them."""
    weights = np.linspace(0.5, 2, feature_count)
    params = {
        "seuclidean": {"V": weights},
        "mahalanobis": {"VI": np.diag(weights)},
        "minkowski": {"w": weights},
    }
    training, points = np.split(make_curved_surface(100, feature_count), [80])
    isomap = fit_isomap(training, "k", metric=metric, metric_params=params.get(metric))
    assert_matches_sklearn(isomap, points, device)
