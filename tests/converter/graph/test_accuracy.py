"""The accuracy bound on the data that breaks a float32 graph."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits, make_swiss_roll
from sklearn.manifold import Isomap

from converter import Embedder, PointsError, to_onnx
from converter.graph import projection
from tests.manifolds import make_curved_surface
from tests.support import assert_matches_sklearn, assert_within_bound

ROLL, QUERIES = (make_swiss_roll(n, random_state=n)[0] for n in (300, 80))
NOISE = np.random.default_rng(0).normal(size=(200, 3))


@pytest.mark.parametrize(
    ("scale", "offset"),
    [
        (1, [5e5, 5e6, 0]),
        (1e-3, 1e6),
        (1e-9, 0),
        (1e-30, 0),
        (1e25, 0),
        ([1e4, 1, 1e-4], 0),
        ([1e3, 1e3, 1e-6], [0, 1e9, 1]),
    ],
)
def test_embedding_holds_bound_at_any_scale_and_offset(scale, offset, device):
    isomap = Isomap(n_neighbors=10).fit(ROLL * scale + offset)
    assert_matches_sklearn(isomap, np.vstack([QUERIES, ROLL[:20]]) * scale + offset, device)


@pytest.mark.parametrize("offset", [0, 1000])
def test_float32_model_holds_bound(offset, device):
    isomap = Isomap(n_neighbors=10).fit((ROLL + offset).astype(np.float32))
    actual = Embedder(isomap, device=device).transform(QUERIES + offset)
    assert_within_bound(actual, isomap.transform(QUERIES + offset), isomap.embedding_)


def test_unconverged_float32_model_holds_bound(device):
    training, points = np.split(np.random.default_rng(0).normal(0, 1e-9, (450, 12)), [400])
    isomap = Isomap(n_neighbors=10, n_components=8).fit(training.astype(np.float32))
    actual = Embedder(isomap, device=device).transform(points)
    assert_within_bound(actual, isomap.transform(points), isomap.embedding_)


def test_small_float32_components_hold_bound(device):
    centres = np.repeat(np.eye(3) * 300, 10, axis=0)
    isomap = Isomap(n_components=6).fit((centres + NOISE[:30]).astype(np.float32))
    actual = Embedder(isomap, device=device).transform(centres + NOISE[30:60])
    assert_within_bound(actual, isomap.transform(centres + NOISE[30:60]), isomap.embedding_)


def test_training_points_get_their_own_embedding(device):
    isomap = Isomap(n_neighbors=10, n_components=3).fit(ROLL)
    actual = Embedder(isomap, device=device).embed(ROLL)
    assert_within_bound(actual.embeddings, isomap.embedding_, isomap.embedding_)
    assert not actual.distances.any()


def test_mixed_far_and_near_points_hold_bound(roll, device):
    far = NOISE * np.geomspace(10, 1e7, len(NOISE))[:, None]
    assert_matches_sklearn(
        roll, np.random.default_rng(0).permutation(np.vstack([QUERIES, far])), device
    )


def test_far_points_hold_bound_where_a_component_is_zero(device):
    """There the bound is narrowest, while the distance magnifies the table's rounding."""
    isomap = Isomap(n_neighbors=3, n_components=8).fit(make_curved_surface(200, 3))
    directions = np.random.default_rng(0).normal(size=(3_000, 3))
    embedder = Embedder(isomap, device=device)
    actual, expected = embedder.transform(directions * 1e5), isomap.transform(directions * 1e5)
    assert embedder.info.precision == "float32"
    assert_within_bound(actual, expected, isomap.embedding_)


@pytest.mark.parametrize("value", [1e15, 1e30, 1e39, -1e200, 1.7e308])
def test_values_that_would_overflow_are_refused(roll, value, device):
    embedder = Embedder(roll, device=device)
    for points in [[0, 0, 0], [1, value, 1]], [[0, 0, 0], [value] * 3, *QUERIES]:
        with pytest.raises(PointsError, match=r"row 1 (is too far|has no distance)"):
            embedder.transform(points)


@pytest.mark.parametrize("copies", [2, 3, 30])
def test_duplicate_training_points_match_sklearn(copies, device):
    training = np.vstack([ROLL, *[ROLL[:5]] * copies] if copies > 3 else [ROLL[:100]] * copies)
    assert_matches_sklearn(
        Isomap(n_neighbors=10).fit(training), np.vstack([QUERIES, ROLL[:9]]), device
    )


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("k", [2, 3, 6])
def test_grid_ties_match_sklearn(metric, k, device):
    grid = np.random.default_rng(0).permutation(np.mgrid[:17, :11].reshape(2, -1).T * 1.0)
    isomap = Isomap(n_neighbors=k, metric=metric).fit(grid + 1000)
    assert_matches_sklearn(isomap, np.vstack([grid[:40], grid[:40] + 0.5]) + 1000, device)


def test_a_grid_of_tenths_converts(device):
    grid = np.mgrid[:6, :6, :5].reshape(3, -1).T * 0.1
    assert_matches_sklearn(Isomap(n_neighbors=7).fit(grid), NOISE[:50] * 0.2, device)


def test_digits_match_sklearn(device):
    digits = load_digits().data
    assert_matches_sklearn(
        Isomap(n_neighbors=10, n_components=8).fit(digits[:500]), digits[500:800], device
    )


@pytest.mark.parametrize("separation", [1e3, 1e5, 1e7])
def test_distant_clusters_match_sklearn(separation, device):
    centres = np.repeat(np.eye(3) * separation, 100, axis=0)
    isomap = Isomap(n_neighbors=5, n_components=3).fit(centres + ROLL / 100)
    assert_matches_sklearn(isomap, centres[::4] + QUERIES[:75] / 100, device)


@pytest.mark.parametrize(("rows", "k"), [(2, 1), (3, 1), (3, 2), (6, 5), (300, 299), (300, 120)])
def test_extreme_n_neighbors_matches_sklearn(rows, k, device):
    assert_matches_sklearn(
        Isomap(n_neighbors=k, n_components=min(2, rows - 1)).fit(ROLL[:rows]), QUERIES, device
    )


def test_zero_eigenvalues_give_zeros(device):
    line = np.arange(40.0)[:, None] * [1, 2]
    isomap = Isomap(n_neighbors=3, n_components=3, eigen_solver="dense").fit(line)
    actual = assert_matches_sklearn(isomap, line + NOISE[:40, :2], device).transform(line)
    assert not actual[:, isomap.kernel_pca_.eigenvalues_ == 0].any()


def test_small_component_selects_float64(device):
    scales = [1, 1e-3]
    isomap = Isomap(n_neighbors=199).fit(NOISE[:, :2] * scales)
    embedder = assert_matches_sklearn(isomap, NOISE[:50, 1:] * scales, device)
    assert embedder.info.precision == "float64"
    assert embedder.info.verified_error < 1e-6


def test_several_panels_match_sklearn(monkeypatch, device):
    monkeypatch.setattr(projection, "_PANEL_BYTES", 1)
    isomap = Isomap(n_neighbors=6).fit(make_curved_surface(1100, 3))
    assert [node.op_type for node in to_onnx(isomap).graph.node].count("ProjectGeodesics") == 3
    assert_matches_sklearn(isomap, make_curved_surface(99, 3, seed=1), device)


def test_a_point_outside_the_radius_is_named(device):
    embedder = Embedder(Isomap(n_neighbors=None, radius=5).fit(ROLL), device=device)
    with pytest.raises(PointsError, match=r"row 2 has no neighbour within the radius 5; \D+$"):
        embedder.transform([*ROLL[:2], [50, 50, 50]])


@settings(max_examples=30)
@given(
    rows=st.integers(12, 120),
    features=st.integers(1, 30),
    k=st.integers(1, 11),
    components=st.integers(1, 2),
    metric=st.sampled_from(["euclidean", "manhattan", "chebyshev", "canberra"]),
    exponent=st.integers(-12, 12),
    offset=st.sampled_from([0, 3, 1e4]),
    seed=st.integers(0, 999),
)
def test_random_models_match_sklearn(
    rows, features, k, components, metric, exponent, offset, seed, device
):
    rng = np.random.default_rng(seed)
    training, points = (
        (rng.normal(size=(n, features)) + offset) * 10.0**exponent for n in (rows, 20)
    )
    isomap = Isomap(n_neighbors=k, n_components=components, metric=metric, eigen_solver="dense")
    if features == 1 and metric == "canberra":  # All points of the other sign would tie.
        isomap.metric = "euclidean"
    assert_matches_sklearn(isomap.fit(training), points, device)
