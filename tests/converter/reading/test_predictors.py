"""Pipelines that end in a predictor, compared with their own `predict` and `predict_proba`."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from sklearn import cluster, ensemble, linear_model, neighbors, svm, tree
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.manifold import Isomap
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler

from converter import Embedder, ModelError, PointsError, to_onnx
from converter.embedder import Embedded
from converter.export import conversion, reference
from converter.model.fitted import align_model
from converter.reading import read_model
from tests.converter.reading.predictions import (
    POINTS,
    TARGETS,
    TRAINING,
    assert_converts_exactly,
    assert_predictions_match,
    fit_pipeline,
    format_case_id,
)
from tests.converter.reading.support import assert_same_model, save_model
from tests.support import assert_within_bound

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore:.*probability.*:FutureWarning"
)

CASES = [
    (linear_model.LogisticRegression(), "text"),
    (linear_model.LogisticRegression(), "booleans"),
    (linear_model.SGDClassifier(loss="log_loss"), "integers"),
    (linear_model.RidgeClassifier(), "text"),
    (linear_model.LinearRegression(), "pairs"),
    (linear_model.Lasso(), "values"),
    (linear_model.PoissonRegressor(), "values"),
    (linear_model.SGDClassifier(loss="modified_huber"), "text"),
    (linear_model.SGDClassifier(loss="modified_huber"), "booleans"),
    (LinearDiscriminantAnalysis(), "integers"),
    (QuadraticDiscriminantAnalysis(), "text"),
    (QuadraticDiscriminantAnalysis(reg_param=0.2), "booleans"),
    (ensemble.IsolationForest(n_estimators=9), "values"),
    (ensemble.IsolationForest(n_estimators=9, max_features=1, contamination=0.3), "values"),
    (svm.LinearSVC(), "booleans"),
    (svm.SVC(), "text"),
    (svm.SVC(kernel="poly"), "booleans"),
    (svm.SVC(probability=True), "booleans"),
    (svm.NuSVC(kernel="linear", probability=True), "integers"),
    (svm.SVR(), "values"),
    (svm.SVR(C=1e4), "values"),
    (svm.SVR(kernel="poly", coef0=1, C=100), "values"),
    (svm.SVR(kernel="linear"), "values"),
    (neighbors.KNeighborsClassifier(4), "text"),
    (neighbors.KNeighborsClassifier(weights="distance", p=1), "booleans"),
    (neighbors.KNeighborsRegressor(weights="distance", p=3), "pairs"),
    (neighbors.KNeighborsRegressor(metric="chebyshev"), "values"),
    (tree.DecisionTreeClassifier(), "booleans"),
    (tree.DecisionTreeRegressor(), "pairs"),
    (tree.DecisionTreeRegressor(), "booleans"),  # with leaves of zero
    (ensemble.RandomForestClassifier(6), "text"),
    (ensemble.RandomForestClassifier(40), "integers"),  # enough trees for a lookup table
    (ensemble.ExtraTreesRegressor(5), "values"),
    (ensemble.GradientBoostingClassifier(n_estimators=5), "integers"),
    (ensemble.GradientBoostingClassifier(n_estimators=5, loss="exponential"), "booleans"),
    (ensemble.GradientBoostingRegressor(n_estimators=5, loss="huber"), "values"),
    (ensemble.HistGradientBoostingClassifier(max_iter=5), "text"),
    (ensemble.HistGradientBoostingClassifier(max_iter=5), "booleans"),
    (ensemble.HistGradientBoostingRegressor(max_iter=5, loss="poisson"), "values"),
    (MLPClassifier((6, 5), activation="tanh", max_iter=20), "text"),
    (MLPClassifier((6,), max_iter=20), "booleans"),
    (MLPRegressor(hidden_layer_sizes=(6,), activation="logistic", max_iter=20), "pairs"),
    (GaussianNB(), "text"),
    (cluster.KMeans(4), "values"),
    *((GaussianMixture(3, covariance_type=name), "values") for name in ("full", "tied", "diag")),
    (GaussianMixture(2, covariance_type="spherical"), "values"),
]


@pytest.mark.parametrize(("predictor", "targets"), CASES, ids=format_case_id)
def test_predictor_matches_sklearn(predictor, targets, tmp_path):
    assert_converts_exactly(fit_pipeline(predictor, targets=targets), tmp_path)


@pytest.fixture(scope="module")
def pipeline():
    return fit_pipeline(StandardScaler(), ensemble.GradientBoostingClassifier(n_estimators=3))


@pytest.fixture(scope="module")
def embedder(pipeline):
    return Embedder(pipeline)


@pytest.mark.parametrize("saver", ["pickle-2", "pickle-5", "cloudpickle", "dill", "skops"])
def test_trees_are_read_from_every_file_format(pipeline, saver, tmp_path):
    assert_same_model(read_model(save_model(pipeline, saver, tmp_path)), read_model(pipeline))


def test_embedding_is_output_of_last_transformer(pipeline, embedder):
    expected, training = pipeline[:-1].transform(POINTS), pipeline[:-1].transform(TRAINING)
    assert_within_bound(embedder.transform(POINTS), expected, training)
    assert embedder.embed(POINTS).predictions is None
    np.testing.assert_allclose(embedder.inverse_transform(training), TRAINING, atol=1e-4)


def test_output_steps_without_predictor_match_sklearn():
    pipeline = fit_pipeline(QuantileTransformer(n_quantiles=20), PCA(1))
    embedder = Embedder(pipeline)
    assert_within_bound(
        embedder.transform(POINTS), pipeline.transform(POINTS), pipeline.transform(TRAINING)
    )
    assert embedder.info.n_components == 1
    with pytest.raises(ModelError, match="has no predictor"):
        embedder.predict(POINTS)


def test_predictions_are_independent_of_batch_size(pipeline, embedder):
    batch = np.tile(POINTS, (50, 1))
    batch_result = pickle.loads(pickle.dumps(embedder)).embed_validated(batch, predict=True)
    parts = [embedder.embed_if_quick(batch[:1], predict=True), batch_result[1:7], batch_result[7:]]
    assert Embedded.concatenate_rows(parts).predictions.tolist() == pipeline.predict(batch).tolist()
    np.testing.assert_allclose(
        Embedded.concatenate_rows(parts).probabilities, batch_result.probabilities, atol=1e-6
    )
    assert embedder.predict_proba(POINTS[:0]).shape == (0, 3)


def test_predict_rejects_point_without_embedding(embedder):
    with pytest.raises(PointsError, match="row 1 "):
        embedder.predict([POINTS[0], [1e300] * 4])


@pytest.mark.parametrize(
    "predictor", [linear_model.LogisticRegression(), neighbors.KNeighborsClassifier()]
)
def test_exported_graph_predicts_in_plain_onnxruntime(predictor, capfd):
    pipeline = fit_pipeline(predictor)
    session = onnxruntime.InferenceSession(to_onnx(pipeline).SerializeToString())
    assert not capfd.readouterr().err
    assert [len(output) for output in session.run(None, {"points": POINTS[:0]})] == [0] * 4
    names = [output.name for output in session.get_outputs()]
    assert names == ["embedding", "distance", "prediction", "probabilities"]
    *_, labels, probabilities = session.run(None, {"points": np.vstack([POINTS, [np.nan] * 4])})
    assert labels[:-1].tolist() == pipeline.predict(POINTS).tolist()
    np.testing.assert_allclose(probabilities[:-1], pipeline.predict_proba(POINTS), atol=1e-4)
    assert np.isnan(probabilities[-1]).all()


def test_tied_rows_are_predicted_from_sklearn_neighbors():
    data = np.random.default_rng(0).integers(1, 6, (260, 5)).astype(float)
    pipeline = make_pipeline(Isomap(n_neighbors=10), linear_model.LogisticRegression())
    embedder = Embedder(pipeline.fit(data[:200], data[:200, 0] > 2))
    assert embedder.info.tied_share > 0.3
    assert_predictions_match(embedder, pipeline, data[200:])


@pytest.mark.parametrize(
    "settings",
    [{}, {"algorithm": "ball_tree", "p": 1, "weights": "distance"}, {"algorithm": "brute", "p": 3}],
)
def test_knn_breaks_ties_among_duplicates_like_sklearn(settings, tmp_path):
    isomap = fit_pipeline()[0]
    duplicates = np.repeat(isomap.embedding_[:40], 3, axis=0)
    predictor = neighbors.KNeighborsClassifier(**settings).fit(duplicates, np.arange(120) * 7 % 5)
    pipeline, rotation = make_pipeline(isomap, predictor), np.array([[0.6, 0.8], [-0.8, 0.6]])
    embedder = Embedder(align_model(read_model(pipeline), rotation, np.ones(2)))
    assert_predictions_match(embedder, pipeline)
    assert embedder.embed_if_quick(POINTS[:1], predict=True) is None
    assert embedder.embed_if_quick(POINTS[:1]) is not None


@pytest.mark.parametrize("search", [GridSearchCV, RandomizedSearchCV])
def test_parameter_search_serves_best_estimator(search, tmp_path):
    grid = {"svc__C": np.geomspace(1e-3, 10, 5), "isomap__n_neighbors": [8, 12]}
    fitted_search = search(make_pipeline(Isomap(), svm.SVC()), grid, cv=2).fit(
        TRAINING, TARGETS["text"]
    )
    embedder = Embedder(save_model(fitted_search, "joblib-4", tmp_path))
    assert_predictions_match(embedder, fitted_search)
    with pytest.raises(ModelError, match="SVC gives no probabilities"):
        embedder.predict_proba(POINTS)


@pytest.mark.parametrize("has_predictor", [False, True])
def test_alignment_changes_only_coordinates(pipeline, has_predictor, tmp_path):
    source = pipeline if has_predictor else pipeline[0]
    rotation, reflection = np.array([[0.6, 0.8], [-0.8, 0.6]]), np.diag([1.0, -1.0])
    model = align_model(
        align_model(read_model(source), rotation, np.array([3.0, 1])), reflection, np.ones(2)
    )
    assert (model.outputs.alignment is not None) == has_predictor
    embedder = Embedder(save_model(model, "isomap", tmp_path))
    transformer = pipeline[:-1] if has_predictor else source
    expected = (transformer.transform(POINTS) @ rotation + [3, 1]) @ reflection + 1
    assert_within_bound(embedder.transform(POINTS), expected, model.coordinates)
    np.testing.assert_allclose(embedder.inverse_transform(model.coordinates), TRAINING, atol=1e-4)
    if has_predictor:
        assert_predictions_match(embedder, pipeline)


@pytest.mark.parametrize(
    "estimator_class",
    [
        tree.DecisionTreeClassifier,
        ensemble.ExtraTreesRegressor,
        ensemble.HistGradientBoostingClassifier,
    ],
)
def test_categorical_splits_are_refused(estimator_class, tmp_path):
    pipeline = make_pipeline(Isomap(), estimator_class(categorical_features=[0]))
    pipeline.fit(TRAINING, TARGETS["booleans"])
    with pytest.raises(ModelError, match="with categorical features is not supported"):
        read_model(save_model(pipeline, "joblib-4", tmp_path))


def test_predictor_that_fails_verification_is_refused(pipeline, monkeypatch):
    original_predict = reference.predict
    monkeypatch.setattr(
        reference,
        "predict",
        lambda *args: (original_predict(*args)[0], original_predict(*args)[1] + 2e-4),
    )
    with pytest.raises(ModelError, match=r"GradientBoostingClassifier differs.* by 0\.0002"):
        conversion.to_onnx(pipeline)


@pytest.mark.parametrize(
    ("field", "row", "value", "message"),
    [
        ("children", 0, [0, 2], "trees are damaged"),
        ("children", 0, [1, 1], "trees are damaged"),
        ("children", 0, [1, 10**6], "trees are damaged"),
        ("children", 0, [1, -1], "trees are damaged"),
        ("features", 0, 2, "features points outside"),
        ("sizes", 0, 3, "trees are damaged"),
        ("values", 3, np.nan, "values holds NaN"),
    ],
)
def test_damaged_trees_never_reach_compiled_code(pipeline, field, row, value, message):
    trees = read_model(pipeline).outputs.predictor.function
    array = getattr(trees, field).copy()
    array[row] = value
    with pytest.raises(ModelError, match=message):
        replace(trees, **{field: array}).compute_output_width(2)


def test_damaged_support_vectors_never_reach_libsvm():
    pipeline = fit_pipeline(svm.SVC())
    for name, change, message in [
        ("_n_support", lambda counts: counts + 1, "support vectors"),
        ("_dual_coef_", lambda values: values[:, 1:], "dual coefficients has shape"),
        ("classes_", lambda classes: classes[:2], "3 scores for 2 classes"),
    ]:
        damaged = copy.deepcopy(pipeline)
        setattr(damaged[-1], name, change(getattr(damaged[-1], name)))
        with pytest.raises(ModelError, match=message):
            read_model(damaged)
