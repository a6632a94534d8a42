"""Tied neighbors, against each model's own `transform`."""

import copy
import pickle
import subprocess
import sys

import joblib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import load_digits, load_iris
from sklearn.decomposition import PCA
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import (
    VALID_METRICS,
    KNeighborsTransformer,
    RadiusNeighborsTransformer,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler
from threadpoolctl import threadpool_info, threadpool_limits

from converter import Embedder, FastIsomap, PointsError, archive, convert, to_onnx
from converter.reading import read_model
from converter.runtime import passes
from tests.support import assert_matches_sklearn, assert_within_bound, compute_expected_embedding

pytestmark = pytest.mark.filterwarnings("ignore:Data was converted to boolean")

SURVEY, ANSWERS = np.split(np.random.default_rng(0).integers(1, 6, (600, 5)), [500])
POINTS = ANSWERS.astype(float)


@pytest.fixture(scope="module")
def survey():
    return Isomap(n_neighbors=10).fit(SURVEY)


@pytest.fixture(params=["marked by the graph", "all searched"])
def tie_breaking_path(request, monkeypatch):
    """Rows reach scikit-learn in two ways, depending on the share that ties."""
    share = 2 if request.param == "marked by the graph" else -1
    monkeypatch.setattr(passes, "_MAX_TIED_SHARE", share)


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree", "brute"])
@pytest.mark.parametrize("dtype", [np.int64, np.float32, np.float64])
def test_integer_ties_match_sklearn(algorithm, dtype, tie_breaking_path, device):
    isomap = Isomap(n_neighbors=10, neighbors_algorithm=algorithm).fit(SURVEY[:250].astype(dtype))
    assert assert_matches_sklearn(isomap, POINTS[:40], device).info.tied_share > 0.5


@pytest.mark.parametrize("load", [load_digits, load_iris])
def test_ties_in_real_data_match_sklearn(load, device):
    data = np.random.default_rng(0).permutation(load().data)[:700]
    training, points = np.split(data, [len(data) * 2 // 3])
    assert_matches_sklearn(Isomap(n_neighbors=10, n_components=3).fit(training), points, device)


@pytest.mark.parametrize("algorithm", ["kd_tree", "brute"])
def test_points_at_the_radius_match_sklearn(algorithm, tie_breaking_path, device):
    isomap = Isomap(n_neighbors=None, radius=0.2, neighbors_algorithm=algorithm)
    assert_matches_sklearn(
        isomap.fit(SURVEY[:300] * 0.1), np.vstack([POINTS * 0.1, POINTS[:2]]), device
    )


@pytest.mark.parametrize("neighbors", [{"n_neighbors": 6}, {"n_neighbors": None, "radius": 0.3}])
@pytest.mark.parametrize("metric", ["braycurtis", "dice"])
def test_inexact_ball_tree_is_reproduced(metric, neighbors, device):
    data = np.random.default_rng(1).exponential(size=(1000, 4 if metric == "braycurtis" else 12))
    data = data**3 if metric == "braycurtis" else (data > 1) | np.eye(12, dtype=bool)[0]
    isomap = Isomap(metric=metric, **neighbors).fit(data[:700])
    assert isomap.nbrs_._fit_method == "ball_tree"
    assert_matches_sklearn(isomap, data[700:] * 1.0, device)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_sparse_ties_match_sklearn(metric, tie_breaking_path, device):
    counts = sparse.csr_matrix(np.random.default_rng(0).poisson(0.3, (260, 30)) * 1.0)
    assert_matches_sklearn(
        Isomap(n_neighbors=8, metric=metric).fit(counts[:200]), counts[200:], device
    )


def test_precomputed_ties_match_sklearn(tie_breaking_path, device):
    isomap = Isomap(n_neighbors=8, metric="precomputed")
    isomap.fit(pairwise_distances(SURVEY[:200], metric="manhattan"))
    distances = pairwise_distances(POINTS, SURVEY[:200], metric="manhattan")
    embedder = assert_matches_sklearn(isomap, distances, device)
    with pytest.raises(PointsError, match="row 0 holds the negative distance"):
        embedder.transform(distances - 100)


@pytest.mark.parametrize(
    ("graph", "neighbors"),
    [
        (KNeighborsTransformer(n_neighbors=12, leaf_size=7), {"n_neighbors": 8}),
        (KNeighborsTransformer(n_neighbors=12), {"n_neighbors": None, "radius": 3}),
        (RadiusNeighborsTransformer(radius=4), {"n_neighbors": 6}),
    ],
)
def test_neighbors_transformer_ties_match_sklearn(graph, neighbors, tie_breaking_path, device):
    pipeline = make_pipeline(graph, Isomap(metric="precomputed", **neighbors))
    assert_matches_sklearn(pipeline.fit(SURVEY[:300]), POINTS, device)


@pytest.mark.parametrize("value", [1e15, 1e200, 1.7e308])
def test_invalid_row_among_tied_rows_is_named(value, tie_breaking_path, device):
    pipeline = make_pipeline(StandardScaler(), Isomap(n_neighbors=10)).fit(SURVEY[:200] / 10)
    with pytest.raises(PointsError, match=r"row 1 (is too far|has no distance)"):
        Embedder(pipeline, device=device).transform([POINTS[0], [value] * 5])


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_saved_tree_order_is_kept(algorithm, tmp_path):
    isomap = Isomap(n_neighbors=10, neighbors_algorithm=algorithm).fit(SURVEY)
    rebuilt = isomap.transform(POINTS)
    _, order, nodes, _ = isomap.nbrs_._tree.get_arrays()
    for start, end in nodes[nodes["is_leaf"] == 1][["idx_start", "idx_end"]]:
        order[start:end] = order[start:end][::-1].copy()
    assert abs(isomap.transform(POINTS) - rebuilt).max() > 0.1
    joblib.dump(isomap, tmp_path / "model.joblib")
    actual = Embedder(tmp_path / "model.joblib").transform(POINTS)
    assert_within_bound(actual, isomap.transform(POINTS), isomap.embedding_)


@pytest.mark.parametrize("index", [-1, 7, 10**9])
def test_corrupt_tree_is_rebuilt(survey, index):
    damaged = copy.deepcopy(survey)
    damaged.nbrs_._tree.get_arrays()[1][:2] = index
    actual = Embedder(read_model(damaged)).transform(POINTS)
    assert_within_bound(actual, survey.transform(POINTS), survey.embedding_)


def test_every_form_of_a_model_keeps_its_ties(survey, tmp_path):
    convert(survey, tmp_path / "one.onnx")
    archive.save(read_model(survey), tmp_path / "model.isomap")
    embedders = [Embedder(tmp_path / name) for name in ("one.onnx", "model.isomap")]
    for embedder in *embedders, pickle.loads(pickle.dumps(embedders[0])):
        assert_within_bound(
            embedder.transform(ANSWERS), survey.transform(POINTS), survey.embedding_
        )


def test_the_graph_alone_differs_in_no_more_rows_than_it_states(survey):
    model = to_onnx(survey)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert [output.name for output in session.get_outputs()] == ["embedding", "distance"]
    actual = session.run(None, {"points": POINTS})[0]
    differing = np.mean(abs(actual - survey.transform(POINTS)).max(axis=1) > 1e-3)
    assert 0.3 < differing <= Embedder(survey).info.tied_share


def test_data_without_ties_is_served_without_scikit_learn(converted_roll):
    program = f"""
import sys, numpy, converter
embedder = converter.Embedder({str(converted_roll)!r})
embedder.transform(numpy.random.default_rng(0).normal(size=(20_000, 3)) * 100)
print(embedder.info.tied_share, "sklearn" in sys.modules, "onnx_ir" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"0.0 False False\n"


def test_embed_if_quick_declines_tied_rows(roll, roll_points, survey):
    embedder = Embedder(roll)
    many = np.tile(roll_points[:5], (300, 1))
    for points in many[:1], many:
        assert_within_bound(
            embedder.embed_if_quick(points).embeddings, roll.transform(points), roll.embedding_
        )
        assert embedder.embed_if_quick(np.vstack([points, [1e12, 0, 0]])) is None
    assert Embedder(survey).embed_if_quick(POINTS) is None


def test_threads_restore_blas_limit():
    isomap = Isomap(n_neighbors=10, neighbors_algorithm="brute").fit(SURVEY * 1.0)
    points = np.tile(POINTS, (60, 1))
    expected = compute_expected_embedding(isomap, points)
    with threadpool_limits(2):
        before = threadpool_info()
        assert_within_bound(
            Embedder(isomap, threads=4).transform(points), expected, isomap.embedding_
        )
        assert threadpool_info() == before


@pytest.mark.parametrize("algorithm", ["auto", "brute"])
@pytest.mark.parametrize(
    "form", [np.array, np.float32, np.float64, pd.DataFrame, lambda x: x * 0.1 + 1000]
)
def test_fast_isomap_breaks_ties_as_isomap_does(algorithm, form):
    if algorithm == "brute" and np.max(form(SURVEY)) > 1000:
        form = np.float64  # Far from the origin, Isomap's brute force is the less exact.
    options = {"n_neighbors": 10, "neighbors_algorithm": algorithm, "eigen_solver": "dense"}
    with threadpool_limits(1):
        expected_model = Isomap(**options).fit(form(SURVEY[:300]))
    with threadpool_limits(2):
        actual_model = FastIsomap(**options).fit(form(SURVEY[:300]))
    points = np.asarray(form(ANSWERS), np.float64)
    signs = np.sign((actual_model.embedding_ * expected_model.embedding_).sum(axis=0))
    assert_within_bound(
        actual_model.embedding_ * signs, expected_model.embedding_, expected_model.embedding_
    )
    expected = compute_expected_embedding(expected_model, points)
    assert_within_bound(actual_model.transform(points) * signs, expected, expected_model.embedding_)


METRICS = [
    *("euclidean", "l2", "sqeuclidean", "manhattan", "chebyshev", "cosine", "canberra"),
    *("braycurtis", "hamming", "jaccard", "dice", "rogerstanimoto", "nan_euclidean"),
]


@settings(max_examples=25)
@given(
    dtype=st.sampled_from([np.float64, np.float32, np.int16]),
    metric=st.sampled_from(METRICS),
    algorithm=st.sampled_from(["kd_tree", "ball_tree", "brute"]),
    levels=st.sampled_from([2, 5, 1000]),
    features=st.sampled_from([6, 20]),
    step=st.sampled_from([None, StandardScaler, MinMaxScaler, Normalizer, PCA]),
    k=st.integers(3, 12),
    seed=st.integers(0, 999),
)
def test_random_tied_models_match_sklearn(
    dtype, metric, algorithm, levels, features, step, k, seed, device
):
    data = np.random.default_rng(seed).integers(0, levels, (192, features))
    data[:, 0] += 1  # No row is zero.
    algorithm = algorithm if metric in VALID_METRICS[algorithm] else "auto"
    if metric in ("hamming", "jaccard", "dice", "rogerstanimoto"):
        data, step = np.column_stack([data[:, 0], data[:, 1:] % 2]), None
    isomap = Isomap(n_neighbors=k, metric=metric, neighbors_algorithm=algorithm)
    model = make_pipeline(step(), isomap) if step else isomap
    assert_matches_sklearn(model.fit(data[:128].astype(dtype)), data[128:] * 1.0, device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_after_pca_keep_its_rounding(dtype, tmp_path, device):
    """`components_` is in Fortran order, and a copy in C order would round differently."""
    data = np.random.default_rng(0).integers(0, 5, (400, 6))
    pipeline = make_pipeline(PCA(), Isomap(n_neighbors=12)).fit(data[:128].astype(dtype))
    assert_matches_sklearn(pipeline, data[128:] * 1.0, device)
    joblib.dump(pipeline, tmp_path / "model.joblib")
    archive.save(read_model(tmp_path / "model.joblib"), tmp_path / "model.isomap")
    expected = compute_expected_embedding(pipeline, data[128:] * 1.0)
    actual = Embedder(tmp_path / "model.isomap").transform(data[128:])
    assert_within_bound(actual, expected, pipeline[-1].embedding_)
