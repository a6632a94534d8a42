import multiprocessing
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import joblib
import numpy as np
import onnxruntime.datasets
import pandas as pd
import pytest
from scipy import sparse
from sklearn.manifold import Isomap

from converter import Embedder, ModelError, PointsError, convert
from converter.errors import DeviceError
from converter.runtime import runner
from tests import manifolds
from tests.support import assert_within_bound


@pytest.fixture(scope="module")
def embedder(roll):
    return Embedder(roll, threads=3)


@pytest.fixture(scope="module")
def converted(roll, tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "roll.onnx"
    convert(roll, path)
    return path


def test_opens_an_estimator_a_model_file_or_a_graph(roll, roll_points, converted, tmp_path):
    joblib.dump(roll, tmp_path / "roll")
    for source in roll, tmp_path / "roll", converted, str(converted):
        actual = Embedder(source).transform(roll_points)
        assert_within_bound(actual, roll.transform(roll_points), roll.embedding_)


@pytest.mark.parametrize("by_region", [False, True])
@pytest.mark.parametrize("count", [0, 1, 2, 63, 700, 2_501])
def test_batches_of_any_size_keep_their_order(roll, converted, count, by_region, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_RUN_ROWS", 300)
    monkeypatch.setattr(runner, "_MAX_CACHED_ENTRIES", 0 if by_region else 10**9)
    points = manifolds.make_roll(count + 1, seed=3)
    actual = Embedder(converted, threads=3).embed(points[:count])
    assert_within_bound(actual.embeddings, roll.transform(points)[:count], roll.embedding_)
    assert actual.distances == pytest.approx(roll.nbrs_.kneighbors(points)[0][:count, 0], abs=1e-5)


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, np.asfortranarray, pd.DataFrame, sparse.coo_matrix, np.int16]
)
def test_transform_accepts_each_container_type(embedder, roll_points, form):
    whole = roll_points.round()
    assert np.array_equal(embedder.transform(form(whole)), embedder.transform(whole))


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(manifolds.make_roll(100), columns=["x", "y", "Depth"])
    embedder = Embedder(Isomap().fit(frame))
    shuffled = frame[["Depth", "x", "y"]].rename(columns={"Depth": " depth"}).assign(id="text")
    assert np.array_equal(embedder.transform(shuffled), embedder.transform(frame.to_numpy()))
    with pytest.raises(PointsError, match="missing column 'y'"):
        embedder.transform(frame.drop(columns="y"))


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([[1, 2]], "row 0 has 2 values; the model takes 3"),
        (np.zeros((2, 4)), "row 0 has 4 values"),
        ([[1, 2, 3], [1, 2]], "row 1 has 2 values"),
        ([[1, 2, 3], [1, None, 3]], "row 1 has a missing value .* in column 1"),
        ([[1, 2, 3]] * 900 + [[1, 2, np.inf]] * 900, "row 900 has infinity in column 2"),
        ([[1, 2, 3], [1, "two", 3]], "row 1 is not a list of real numbers"),
        ([[1, 2, 3j]], "row 0 is not a list of real numbers"),
        ([[1, 2, 10**400]], "row 0 is not a list of real numbers"),
        ([1, 2, 3], "row 0 is not a list"),
        (np.zeros(3), r"shape \(3,\); pass rows"),
    ],
)
def test_bad_points_are_named(embedder, points, message):
    with pytest.raises(PointsError, match=message):
        embedder.transform(points)


def test_novelty_separates_new_from_known_points(embedder):
    assert np.mean(embedder.embed(manifolds.make_roll(2_000, seed=5)).novelty > 1) < 0.05
    assert embedder.embed([[40, 40, 40]]).novelty[0] > 10


def test_memory_does_not_grow_with_the_batch(embedder):
    points = np.broadcast_to(np.float32([1, 2, 3]), (300_000, 3))
    tracemalloc.start()
    actual = embedder.embed(points)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < actual.embeddings.nbytes + actual.distances.nbytes + 3e6


def test_threads_share_an_embedder(embedder):
    batches = [manifolds.make_roll(size, seed=size) for size in (1, 5, 900, 3_000) * 3]
    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(embedder.transform, batches))
    assert all(map(np.array_equal, concurrent_results, map(embedder.transform, batches)))


def test_a_pickle_holds_the_whole_model(roll, roll_points, tmp_path):
    convert(roll, tmp_path / "roll.onnx", external_data=True)
    embedder = Embedder(tmp_path / "roll.onnx")
    for file in tmp_path.iterdir():
        file.unlink()
    copy = pickle.loads(pickle.dumps(embedder))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.submit(copy.transform, roll_points).result()
    assert np.array_equal(actual, embedder.transform(roll_points))


def test_running_a_graph_imports_no_converter(converted):
    script = (
        "import sys, converter; converter.Embedder(sys.argv[1]).transform([[1, 2, 3]] * 999);"
        "print({'sklearn', 'scipy', 'onnx_ir', 'pyarrow'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, converted], capture_output=True, text=True
    )
    assert (process.stdout, process.stderr) == ("set()\n", "")


def test_other_files_are_refused(converted, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(converted.read_bytes()[:5000])
    with pytest.raises(ModelError, match=r"cut\.onnx cannot be opened"):
        Embedder(tmp_path / "cut.onnx")
    with pytest.raises(ModelError, match="is not a converted Isomap"):
        Embedder(onnxruntime.datasets.get_example("mul_1.onnx"))


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA")
def test_missing_cuda_is_explained(converted):
    with pytest.raises(DeviceError, match="install onnxruntime-gpu"):
        Embedder(converted, device="cuda")
    automatic = Embedder(converted)
    assert automatic.provider == "CPUExecutionProvider"
    assert "no CUDA provider" in automatic.device_reason
