"""The exported file runs without this library, in onnxruntime and in the ONNX reference."""

import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from converter import to_onnx
from tests.manifolds import make_curved_surface
from tests.support import assert_within_bound

CENTERS = np.repeat(np.eye(3) * 1e7, 50, axis=0)


@pytest.mark.parametrize("runtime", [onnxruntime.InferenceSession, ReferenceEvaluator])
@pytest.mark.parametrize(
    ("options", "offsets"),
    [
        ({}, 0),
        ({"n_components": 3}, CENTERS),
        ({"metric": "cosine"}, 0),
        ({"metric": "manhattan", "n_neighbors": None, "radius": 1.0}, 0),
    ],
    ids=["euclidean", "distant clusters", "cosine", "radius"],
)
def test_exported_graph_matches_sklearn(runtime, options, offsets, capfd):
    isomap = Isomap(**options).fit(make_curved_surface(150, 3) + offsets)
    points = make_curved_surface(150, 3, seed=1) + offsets
    if isomap.radius is None:
        points[-1] *= 1000
    session = runtime(to_onnx(isomap).SerializeToString())
    embedding, distance = session.run(None, {"points": points})
    assert_within_bound(embedding, isomap.transform(points), isomap.embedding_)
    assert distance == pytest.approx(isomap.nbrs_.kneighbors(points, 1)[0][:, 0], rel=1e-6)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("steps", [[], [StandardScaler()]], ids=["bare", "pipeline"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "nan_euclidean"])
def test_exported_graph_accepts_zero_rows(steps, metric):
    model = to_onnx(make_pipeline(*steps, Isomap(metric=metric)).fit(make_curved_surface(60, 3)))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert [a.shape for a in session.run(None, {"points": np.empty((0, 3))})] == [(0, 2), (0,)]
