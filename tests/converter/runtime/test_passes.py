import sys

import numpy as np
import psutil
import pytest
from sklearn.base import clone
from sklearn.manifold import Isomap
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from converter import Embedder, convert
from converter.runtime import protocol
from converter.runtime.passes import OutputRequest, Passes
from converter.runtime.sessions import LoadedSession
from tests.manifolds import make_curved_surface
from tests.support import assert_within_bound


def test_predictor_runs_only_on_request(roll, roll_points, tmp_path):
    training = roll.nbrs_._fit_X
    pipeline = make_pipeline(clone(roll), KNeighborsClassifier()).fit(training, training[:, 0] > 0)
    convert(pipeline, tmp_path / "model.onnx")
    loaded, predicted_counts = LoadedSession(tmp_path / "model.onnx", "cpu"), []

    def run_and_count(names, feed):
        predicted_counts.append(len(loaded.session.run(["prediction"], feed)[0]))
        return loaded.session.run(names, feed)

    loaded.run = run_and_count
    passes = Passes(loaded, 0, lambda: None)
    passes.run_if_quick(roll_points[:3], OutputRequest(["embedding"]))
    [labels] = passes.run_if_quick(roll_points[:3], OutputRequest(["prediction"]))
    assert predicted_counts == [0, 3]
    np.testing.assert_array_equal(labels, pipeline.predict(roll_points[:3]))
    assert protocol.PREDICT_BELOW not in [each.name for each in loaded.session.get_inputs()]


@pytest.fixture(scope="module")
def large_isomap():
    return Isomap(n_neighbors=8).fit(make_curved_surface(1900, 3))


def test_large_single_file_opens(large_isomap, tmp_path):
    convert(large_isomap, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 2**24
    embedder, points = Embedder(tmp_path / "model.onnx", device="cpu"), make_curved_surface(9, 3, 1)
    assert embedder.kernel_reason is None
    expected = large_isomap.transform(points)
    assert_within_bound(embedder.transform(points), expected, large_isomap.embedding_)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_kernel_reads_the_mapped_geodesics(large_isomap, tmp_path):
    convert(large_isomap, tmp_path / "model.onnx", external_data=True)
    embedder = Embedder(tmp_path / "model.onnx", device="cpu")
    embedder.transform(make_curved_surface(1900, 3))
    resident = sum(m.rss for m in psutil.Process().memory_maps() if str(tmp_path) in m.path)
    assert resident == pytest.approx(1900**2 * 4, rel=0.4)


def test_graph_opens_after_renaming(roll, roll_points, tmp_path):
    convert(roll, tmp_path / "model.onnx", external_data=True)
    embedder = Embedder((tmp_path / "model.onnx").rename(tmp_path / "other.onnx"))
    expected = roll.transform(roll_points[:3])
    assert_within_bound(embedder.transform(roll_points[:3]), expected, roll.embedding_)
