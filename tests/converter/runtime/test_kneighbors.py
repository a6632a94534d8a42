"""`Embedder.kneighbors`, against geodesics that are computed from scikit-learn's neighbors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.manifold import Isomap

from converter import Embedder, FastIsomap, ModelError, PointsError
from converter.graph import projection
from converter.reading import read_model
from tests.manifolds import make_curved_surface
from tests.support import open_with_and_without_kernels

SURFACE, DIGITS = make_curved_surface(1200, 3), load_digits().data


def compute_geodesics(isomap, points):
    search = isomap.nbrs_.kneighbors if isomap.radius is None else isomap.nbrs_.radius_neighbors
    rows = zip(*search(points), strict=True)
    return np.array([(isomap.dist_matrix_[i] + d[:, None]).min(axis=0) for d, i in rows])


@pytest.mark.parametrize(
    ("options", "training", "points"),
    [
        ({}, SURFACE[:1100], np.vstack([SURFACE[1100:], SURFACE[:5], SURFACE[:5] * 1e4])),
        ({}, SURFACE[:300] * 1e-20, SURFACE[1100:] * 1e-20),
        ({"n_neighbors": None, "radius": 0.6}, SURFACE[:300], SURFACE[1100:]),
        ({"neighbors_algorithm": "kd_tree"}, DIGITS[:400], DIGITS[400:600]),
    ],
    ids=["panels and far points", "tiny", "radius", "tied digits"],
)
def test_kneighbors_returns_smallest_geodesics(options, training, points, monkeypatch, device):
    monkeypatch.setattr(projection, "_PANEL_BYTES", 1)
    isomap = Isomap(**options).fit(training)
    geodesics = compute_geodesics(isomap, points)
    for embedder in open_with_and_without_kernels(isomap, device):
        for count in 1, 10, 300:
            distances, indices = embedder.kneighbors(points, count)
            np.testing.assert_allclose(distances, np.sort(geodesics)[:, :count], rtol=1e-6)
            np.testing.assert_allclose(np.take_along_axis(geodesics, indices, 1), distances, 1e-6)
            assert all(len(set(row)) == count for row in indices.tolist())
        assert embedder.kneighbors(points[:0], 3)[1].shape == (0, 3)


def test_converted_file_keeps_ids_and_labels(roll):
    ids = np.array([f"röw {row}" for row in range(400)])
    embedder = Embedder(replace(read_model(roll), ids=ids, id_name="id"))
    assert embedder.training_ids.tolist() == ids.tolist()
    assert embedder.training_labels is None


@pytest.mark.parametrize("count", [0, -1, 401, 2.5])
def test_kneighbors_rejects_invalid_count(count, converted_roll):
    with pytest.raises(PointsError, match=f"n_neighbors must be from 1 to 400; got {count}"):
        Embedder(converted_roll).kneighbors([[1, 2, 3]], count)


def test_kneighbors_names_row_without_embedding(converted_roll):
    with pytest.raises(PointsError, match="row 1 is too far"):
        Embedder(converted_roll).kneighbors([[1, 2, 3], [1e15, 0, 0]])


def test_kneighbors_explains_unsupported_models():
    stored = Path(__file__).parents[1] / "stored"
    for source, cause in [
        (FastIsomap(n_landmarks=20).fit(SURFACE[:200]), "a landmark model"),
        (stored / "mlp.onnx", "an mlp model"),
        (stored / "radius.onnx", "convert the model again"),
    ]:
        with pytest.raises(ModelError, match=cause):
            Embedder(source).kneighbors([[1, 2, 3]])
