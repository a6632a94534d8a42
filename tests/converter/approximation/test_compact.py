import re

import joblib
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from app.cli import main
from converter import Embedder, FastIsomap, ModelError, archive, compact, to_onnx
from converter.diagnostics import diagnose
from tests.manifolds import make_curved_surface, make_roll

ROLL, UNSEEN_ROLL = make_roll(1600), make_roll(3000, seed=1)
TRAINING, UNSEEN = make_curved_surface(300, 6), make_curved_surface(300, 6, seed=1)


@pytest.fixture(scope="module")
def landmarks(exact):
    return compact(exact, "landmarks", 0.005)


@pytest.fixture(scope="module")
def mlp(exact):
    return compact(exact, "mlp", 0.4)


def compute_errors(embedder, exact, points):
    """Return each row's error of `embedder`, against `exact.transform`."""
    std = (exact[-1] if hasattr(exact, "steps") else exact).embedding_.std(axis=0)
    is_significant = std > 1e-5 * std.max()
    differences = abs(embedder.transform(points) - exact.transform(points))
    return (differences[:, is_significant] / std[is_significant]).max(axis=1)


@pytest.mark.parametrize("method", ["landmarks", "mlp"])
def test_reported_error_holds_on_unseen_points(exact, method, request):
    model = request.getfixturevalue(method)
    reported, actual = model.approximation, compute_errors(Embedder(model), exact, UNSEEN_ROLL)
    assert reported.method == method
    assert (
        np.quantile(actual, 0.99)
        <= reported.p99_error
        <= min(reported.tolerance, reported.max_error)
    )
    assert np.median(actual) == pytest.approx(reported.median_error, rel=0.25)


def test_reported_error_holds_on_unseen_images():
    images = np.random.default_rng(0).permutation(load_digits().data)
    exact = FastIsomap(n_neighbors=10, n_components=8).fit(images[:1100])
    model = compact(exact, "landmarks", 0.1)
    assert (
        np.quantile(compute_errors(Embedder(model), exact, images[1100:]), 0.99)
        <= model.approximation.p99_error
    )


def test_landmark_model_keeps_few_exact_columns(exact, landmarks):
    assert len(compact(exact, "landmarks", 0.05).landmarks) < len(landmarks.landmarks) / 3 < 60
    assert (landmarks.geodesics == exact.dist_matrix_[:, landmarks.landmarks]).all()
    assert abs(landmarks.weights.sum(axis=0)).max() < 1e-12 * abs(landmarks.weights).max()


def test_landmark_model_supports_saving_inverse_and_diagnostics(landmarks, tmp_path):
    archive.save(landmarks, tmp_path / "small.isomap")
    embedder = Embedder(tmp_path / "small.isomap")
    assert embedder.info.approximation == landmarks.approximation
    assert embedder.info.precision == "float32"
    reconstructed = embedder.inverse_transform(embedder.transform(UNSEEN_ROLL))
    assert np.median(np.linalg.norm(reconstructed - UNSEEN_ROLL, axis=1)) < 0.25
    assert diagnose(landmarks).intrinsic_dimension == 2


def test_mlp_is_small_and_stores_no_training_values(mlp, tmp_path):
    archive.save(mlp, tmp_path / "small.isomap")
    graph = to_onnx(tmp_path / "small.isomap")
    assert graph.ByteSize() < 100_000
    for tensor in graph.graph.initializer:
        assert not np.isin(onnx.numpy_helper.to_array(tensor), ROLL).any()
    assert not any(value.tobytes() in graph.SerializeToString() for value in ROLL[:20].ravel())
    with pytest.raises(ModelError, match="mlp model holds no training points"):
        Embedder(mlp).inverse_transform([[0, 0]])


def add_missing_values(points):
    return np.where(np.random.default_rng(0).random(points.shape) < 0.01, np.nan, points)


def pad_to_sparse(points):
    return csr_array(np.pad(points, [(0, 0), (0, 150)]))


@pytest.mark.parametrize(
    ("estimator", "modify_points"),
    [
        (make_pipeline(StandardScaler(), Isomap(n_neighbors=10)), lambda x: x * 1e-6 + 3),
        (Isomap(n_neighbors=None, radius=0.05, metric="cosine"), lambda x: x + 1),
        (Isomap(n_neighbors=10, metric="precomputed"), lambda x: cdist(x, TRAINING)),
        (Isomap(n_neighbors=10), pad_to_sparse),
        (Isomap(n_neighbors=99, n_components=4), lambda x: x[:100, :2]),
        (FastIsomap(n_neighbors=10, conformal=True), lambda x: x + 1e6),
        (FastIsomap(n_neighbors=10, n_landmarks=100, metric="nan_euclidean"), add_missing_values),
    ],
)
def test_landmarks_approximate_every_model_type(estimator, modify_points):
    exact = estimator.fit(modify_points(TRAINING))
    model = compact(exact, "landmarks", 0.05)
    assert np.quantile(compute_errors(Embedder(model), exact, modify_points(UNSEEN)), 0.97) < 0.05


@pytest.mark.parametrize(
    ("estimator", "modify_points"),
    [
        (
            make_pipeline(StandardScaler(), Isomap(n_neighbors=10)),
            lambda x: pad_to_sparse(x).toarray() + 1e7,
        ),
        (FastIsomap(n_neighbors=10, metric="nan_euclidean"), lambda x: add_missing_values(x) + 1e3),
        (Isomap(n_neighbors=None, radius=0.004, metric="cosine"), lambda x: x + 2),
    ],
)
def test_mlp_approximates_every_model_type_in_float32(estimator, modify_points):
    exact = estimator.fit(modify_points(TRAINING))
    embedder = Embedder(compact(exact, "mlp", 5))
    assert embedder.info.precision == "float32"
    assert np.median(compute_errors(embedder, exact, modify_points(UNSEEN))) < 0.1


@pytest.mark.parametrize("method", ["landmarks", "mlp"])
def test_unreachable_tolerance_reports_reachable_one(roll, method):
    with pytest.raises(ModelError, match="cannot meet tolerance=1e-06") as error:
        compact(roll, method, 1e-6)
    best = float(re.search(r"best error reached is ([^,]+),", str(error.value))[1])
    assert 1e-6 < best < 2
    if method == "landmarks":
        assert compact(roll, method, 1.01 * best).approximation.p99_error <= 1.01 * best


def test_progress_increases_and_result_is_deterministic(roll):
    fractions = []
    first = compact(
        roll, "landmarks", 0.02, progress=lambda fraction, _: fractions.append(fraction)
    )
    assert fractions == sorted(fractions)
    assert fractions[0] == 0 < fractions[-1] <= 1
    assert (first.weights == compact(roll, "landmarks", 0.02).weights).all()


def test_compact_reports_invalid_arguments(roll, landmarks):
    distances = cdist(UNSEEN, UNSEEN)
    for source, method, tolerance, message in [
        (roll, "pruning", 0.1, "'landmarks' or 'mlp'; got 'pruning'"),
        (roll, "mlp", np.nan, "must be a positive number"),
        (landmarks, "mlp", 0.1, "approximate already"),
        (Isomap().fit(TRAINING[:20]), "landmarks", 0.1, "20 training points"),
        (Isomap(metric="precomputed").fit(distances), "mlp", 0.1, "precomputed"),
        (Isomap().fit(make_curved_surface(60, 5000)), "mlp", 0.1, "5,000 features"),
        (
            FastIsomap(n_neighbors=10, metric="precomputed", n_landmarks=50).fit(distances),
            "landmarks",
            0.1,
            "keeps no distances",
        ),
    ]:
        with pytest.raises(ModelError, match=message):
            compact(source, method, tolerance)


def test_convert_command_compacts_or_writes_nothing(roll, tmp_path):
    joblib.dump(roll, source := tmp_path / "roll.joblib")
    output_path = tmp_path / "small.onnx"

    def run_convert(*options):
        return CliRunner().invoke(main, ["convert", str(source), "-o", str(output_path), *options])

    assert "must be given together" in run_convert("--compact", "landmarks").output
    assert (
        "best error reached" in run_convert("--compact", "landmarks", "--tolerance", "1e-6").output
    )
    assert not output_path.exists()
    assert "99th percentile" in run_convert("--compact", "landmarks", "--tolerance", "0.05").output
    assert Embedder(output_path).info.approximation.tolerance == 0.05
