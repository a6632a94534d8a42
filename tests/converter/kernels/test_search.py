"""The search is exact with every layout of the filter, on data that defeats float32."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.manifold import Isomap

from converter import Embedder, convert
from converter.kernels.signatures import FIND_NEIGHBORS
from converter.model.fitted import FittedIsomap, Inputs, Neighborhood
from converter.model.info import Approximation
from converter.model.metric import Metric
from tests.manifolds import make_curved_surface
from tests.support import assert_matches_sklearn, open_with_and_without_kernels

SEEDS = st.integers(0, 999)


def make_indicator_model(points, metric, neighborhood, **params):
    """Return a model whose one coordinate is a function of the exact set of neighbors."""
    rng = np.random.default_rng(0)
    diameter = cdist(points[:50], points, metric, **params).max()
    geodesics = np.float64(np.float32(rng.uniform(0.5, 1, (len(points), 64)) * diameter))
    weights = rng.normal(size=(64, 1))
    weights = (weights - weights.mean()) / diameter
    embedding = geodesics**2 @ weights
    return FittedIsomap(
        inputs=Inputs(points.shape[1]),
        points=points,
        metric=Metric.from_sklearn(metric, params),
        neighbourhood=neighborhood,
        landmarks=np.arange(64),
        geodesics=geodesics,
        weights=weights,
        bias=np.zeros(1),
        embedding=embedding,
        eigenvalues=np.ones(1),
        approximation=Approximation(
            method="landmarks", tolerance=1, median_error=1, p99_error=1, max_error=1
        ),
    )


def make_hard_points(seed, sample_count, feature_count, is_flat):
    """Return training points with mixed units, and queries near the midpoints of pairs of them."""
    rng = np.random.default_rng(seed)
    training = rng.normal(size=(sample_count, feature_count))
    if is_flat:
        training = make_curved_surface(sample_count, feature_count, seed)
    training *= 10 ** rng.uniform(-1, 1, feature_count)
    own = training[:12]
    partners = training[cdist(own, training).argsort(axis=1)[:, 1]]
    shares = 0.5 + np.geomspace(1e-8, 1e-2, 4)[:, None, None]
    midpoints = (own + (partners - own) * shares).reshape(-1, feature_count)
    return training, np.vstack([midpoints, own * (1 + 1e-7), own * 300, own * 1e-40])


def read_filter_shapes(path):
    graph = onnx.load(path, load_external_data=False).graph
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    [node] = [node for node in graph.node if node.op_type == FIND_NEIGHBORS.name]
    return dict(zip(FIND_NEIGHBORS.input_names, map(shapes.get, node.input), strict=True))


@settings(max_examples=30)
@given(
    seed=SEEDS,
    shape=st.sampled_from([(70, 2), (2500, 3), (1500, 24), (600, 200)]),
    is_flat=st.booleans(),
    metric=st.sampled_from(["euclidean", "cityblock", "chebyshev", "canberra", "minkowski"]),
    power=st.sampled_from([1.2, 3]),
    k=st.sampled_from([1, 6, 40]),
)
def test_search_finds_exact_neighbors(seed, shape, is_flat, metric, power, k, device):
    params = {"p": power} if metric == "minkowski" else {}
    training, queries = make_hard_points(seed, *shape, is_flat)
    model = make_indicator_model(training, metric, Neighborhood(k), **params)
    distances = cdist(queries, training, metric, **params)
    indices = distances.argsort(axis=1)[:, : k + 1]
    distances = np.take_along_axis(distances, indices, axis=1)
    is_untied = distances[:, k] > distances[:, k - 1] * (1 + 1e-9)
    geodesics = (model.geodesics[indices[:, :k]] + distances[:, :k, None]).min(axis=1)
    expected = geodesics**2 @ model.weights
    for embedder in open_with_and_without_kernels(model, device):
        errors = abs(embedder.transform(queries) - expected) / (
            model.embedding.std() + abs(expected)
        )
        assert errors[is_untied].max() <= 1e-4


@pytest.mark.parametrize(
    ("metric", "sample_count", "feature_count", "is_flat", "has_boxes", "has_basis"),
    [
        ("euclidean", 2500, 3, True, True, False),
        ("euclidean", 600, 24, False, False, False),
        ("euclidean", 1500, 200, True, None, True),
        ("cityblock", 1500, 24, True, True, False),
        ("cityblock", 600, 24, False, False, False),
    ],
)
def test_filter_layout_follows_the_data(
    metric, sample_count, feature_count, is_flat, has_boxes, has_basis, tmp_path
):
    training, _ = make_hard_points(0, sample_count, feature_count, is_flat)
    convert(make_indicator_model(training, metric, Neighborhood(6)), tmp_path / "model.onnx")
    shapes = read_filter_shapes(tmp_path / "model.onnx")
    assert has_boxes in (None, shapes["leaf_boxes"][0] > 0)
    assert (shapes["basis"][0] > 0) == has_basis
    assert (shapes["rounded_points"][0] > 0) == (feature_count == 200)


@pytest.mark.parametrize("neighborhood", [{"n_neighbors": 7}, {"n_neighbors": None, "radius": 0.2}])
def test_search_by_boxes_matches_sklearn(neighborhood, device):
    noise = np.random.default_rng(0).normal(size=(50, 3))
    points = np.vstack([make_curved_surface(99, 3, seed=1), noise, noise[:20] * 1e4])
    assert_matches_sklearn(Isomap(**neighborhood).fit(make_curved_surface(1100, 3)), points, device)


def test_quick_search_gives_up_on_a_row_with_many_candidates():
    """From far away, float32 cannot distinguish the training points."""
    training = make_curved_surface(3000, 3)
    embedder = Embedder(make_indicator_model(training, "euclidean", Neighborhood(5)), device="cpu")
    assert embedder.embed_if_quick(training[:3] + 1e-3) is not None
    assert embedder.embed_if_quick(training[:3] + 1e6) is None
    assert np.isfinite(embedder.transform(training[:3] + 1e6)).all()
