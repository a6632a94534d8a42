"""Wrappers and ensembles, compared with their own `predict` and `predict_proba`."""

import copy
import inspect

import numpy as np
import pytest
from sklearn import ensemble, metrics, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, RidgeClassifier
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    KFold,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from converter import Embedder, ModelError
from converter.reading import read_model
from tests.converter.reading.predictions import (
    POINTS,
    TARGETS,
    TRAINING,
    assert_converts_exactly,
    assert_predictions_match,
    fit_pipeline,
    fit_seeded,
    format_case_id,
    make_isomap,
)
from tests.converter.reading.support import MAIN_SAVERS, assert_same_model, save_model
from tests.support import assert_within_bound

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore:.*probability.*:FutureWarning"
)

FOREST = ensemble.RandomForestClassifier(10)
SCALED_SVC = make_pipeline(StandardScaler(), svm.SVC())
VOTERS = [("linear", LogisticRegression()), ("forest", FOREST), ("knn", KNeighborsClassifier())]


def calibrate(estimator, method="sigmoid", **parameters):
    return CalibratedClassifierCV(estimator, method=method, **{"cv": 2} | parameters)


def transform_target(transformer, regressor=None):
    return TransformedTargetRegressor(regressor or Ridge(), transformer=transformer)


CASES = [
    (calibrate(svm.SVC(), ensemble=False), "text"),
    (calibrate(SCALED_SVC), "booleans"),
    (calibrate(svm.SVC(kernel="poly", decision_function_shape="ovo")), "integers"),
    (calibrate(svm.SVC(kernel="linear"), "isotonic"), "text"),
    (calibrate(svm.SVC(kernel="sigmoid"), "temperature"), "booleans"),
    (calibrate(svm.SVC(gamma=40), "temperature"), "text"),
    (calibrate(svm.LinearSVC(), "isotonic"), "booleans"),
    (calibrate(LogisticRegression(), "temperature"), "text"),
    (calibrate(GaussianNB()), "booleans"),
    (calibrate(FOREST), "text"),
    (calibrate(FOREST, "isotonic"), "booleans"),
    (calibrate(KNeighborsClassifier()), "text"),
    (FixedThresholdClassifier(FOREST, threshold=0.3), "booleans"),
    (FixedThresholdClassifier(FOREST, threshold=0.7, pos_label=0), "bits"),
    (FixedThresholdClassifier(svm.SVC(), threshold=0.6, pos_label=False), "booleans"),
    (FixedThresholdClassifier(svm.SVC(probability=True)), "bits"),
    (FixedThresholdClassifier(calibrate(svm.SVC()), threshold=0.8), "bits"),
    (
        FixedThresholdClassifier(
            ensemble.GradientBoostingClassifier(n_estimators=5, loss="exponential"),
            threshold=0.3,
            response_method="decision_function",
        ),
        "bits",
    ),
    (TunedThresholdClassifierCV(LogisticRegression(), cv=2), "bits"),
    (TransformedTargetRegressor(Ridge(), func=np.log1p, inverse_func=np.expm1), "values"),
    (TransformedTargetRegressor(PoissonRegressor()), "values"),
    (transform_target(StandardScaler(), svm.SVR()), "values"),
    (transform_target(preprocessing.MinMaxScaler(clip=True)), "pairs"),
    (transform_target(preprocessing.PowerTransformer()), "pairs"),
    (transform_target(preprocessing.PowerTransformer("box-cox")), "values"),
    (transform_target(preprocessing.QuantileTransformer(n_quantiles=30)), "pairs"),
    (
        transform_target(
            preprocessing.QuantileTransformer(n_quantiles=100, output_distribution="normal")
        ),
        "values",
    ),
    (ensemble.VotingClassifier([*VOTERS, ("svc", SCALED_SVC)]), "text"),
    (
        ensemble.VotingClassifier([("off", "drop"), *VOTERS], voting="soft", weights=[9, 1, 2, 3]),
        "text",
    ),
    (
        ensemble.VotingRegressor([("a", Ridge()), ("b", KNeighborsRegressor())], weights=[1, 3]),
        "values",
    ),
    (OneVsRestClassifier(svm.SVC()), "text"),
    (OneVsRestClassifier(LogisticRegression()), "integers"),
    (OneVsRestClassifier(DecisionTreeClassifier()), "text"),
    (OneVsRestClassifier(FOREST), "booleans"),
    (OneVsOneClassifier(RidgeClassifier()), "text"),
    (OneVsOneClassifier(QuadraticDiscriminantAnalysis()), "integers"),
    (OneVsOneClassifier(GaussianNB()), "booleans"),
    (ensemble.AdaBoostClassifier(n_estimators=8), "text"),
    (ensemble.AdaBoostClassifier(LogisticRegression(), n_estimators=4), "booleans"),
    (ensemble.AdaBoostRegressor(n_estimators=8), "values"),
]


@pytest.mark.parametrize(("wrapper", "targets"), CASES, ids=format_case_id)
def test_wrapper_as_last_step_matches_sklearn(wrapper, targets, tmp_path):
    assert_converts_exactly(fit_pipeline(wrapper, targets=targets), tmp_path)


@pytest.mark.parametrize(
    ("wrap", "targets"),
    [
        (lambda inner: calibrate(inner, ensemble=False), "text"),
        (lambda inner: FixedThresholdClassifier(inner, threshold=0.9), "booleans"),
        (lambda inner: TunedThresholdClassifierCV(calibrate(inner, ensemble=False), cv=2), "bits"),
        (lambda inner: transform_target(StandardScaler(), inner), "values"),
    ],
)
def test_wrapper_around_pipeline_embeds_with_its_last_transformer(wrap, targets, tmp_path):
    predictor = Ridge() if targets == "values" else LogisticRegression()
    inner = make_pipeline(StandardScaler(), make_isomap(), StandardScaler(), predictor)
    wrapper = fit_seeded(wrap(inner), targets)
    embedder = assert_converts_exactly(wrapper, tmp_path)
    assert embedder.info.prediction.estimator == type(wrapper).__name__
    expected = fit_seeded(inner[:-1]).transform(POINTS)
    assert_within_bound(embedder.transform(POINTS), expected, [1, 1])


def test_wrappers_of_fitted_pipeline_match_sklearn(tmp_path):
    pipeline = fit_pipeline(svm.SVC(), targets="bits")
    calibrated = calibrate(FrozenEstimator(pipeline)).fit(TRAINING, TARGETS["bits"])
    assert_converts_exactly(calibrated, tmp_path)
    assert_converts_exactly(FixedThresholdClassifier(pipeline, threshold=0.5), tmp_path)


@pytest.mark.parametrize("saver", MAIN_SAVERS)
def test_nested_wrappers_are_read_from_every_file_format(saver, tmp_path):
    search = GridSearchCV(calibrate(svm.SVC(), "isotonic"), {"estimator__C": [1, 2]}, cv=2)
    pipeline = fit_pipeline(TunedThresholdClassifierCV(search, cv=2), targets="bits")
    assert_same_model(read_model(save_model(pipeline, saver, tmp_path)), read_model(pipeline))


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_calibration_fold_may_lack_a_class():
    labels = np.append(TARGETS["codes"][:-3], [3, 3, 3])
    folds = list(KFold(2).split(TRAINING))
    pipeline = make_pipeline(make_isomap(), calibrate(LogisticRegression(), cv=folds))
    assert_predictions_match(Embedder(pipeline.fit(TRAINING, labels)), pipeline)


def test_large_batch_of_calibrated_svc_matches_sklearn():
    pipeline = fit_pipeline(calibrate(svm.SVC()))
    expected, actual = (
        pipeline.predict_proba(POINTS),
        Embedder(pipeline).predict_proba(np.tile(POINTS, (130, 1))),
    )
    np.testing.assert_allclose(actual, np.tile(expected, (130, 1)), atol=1e-4)


def test_tuned_threshold_takes_positive_class_from_scorer():
    labels = TARGETS["bits"] + 1  # The default pos_label of f1_score is then the first class.
    for scoring in "f1", metrics.make_scorer(metrics.f1_score, pos_label=2):
        tuned = TunedThresholdClassifierCV(LogisticRegression(), scoring=scoring, cv=2)
        pipeline = make_pipeline(make_isomap(), tuned).fit(TRAINING, labels)
        assert_predictions_match(Embedder(pipeline), pipeline)


def test_default_positive_label_of_every_metric_is_known():
    pipeline = fit_pipeline(TunedThresholdClassifierCV(LogisticRegression(), cv=2), targets="bits")
    tuned = pipeline[-1]
    tuned.estimator_.classes_ += 1
    coordinates = pipeline[0].transform(POINTS)
    for name in metrics.__all__:
        if name.endswith(("_score", "_loss")) and inspect.isfunction(getattr(metrics, name)):
            tuned._curve_scorer._score_func = getattr(metrics, name)
            scores = read_model(pipeline).outputs.predictor.function.compute_scores(coordinates)
            assert (scores.argmax(axis=1) + 1 == tuned.predict(coordinates)).all(), name


def compute_profit(expected, actual, pos_label=0):
    return ((actual == pos_label) * np.where(expected == pos_label, 1, -2)).sum()


def test_tuned_threshold_with_custom_metric_is_refused_with_working_remedy():
    inner = make_pipeline(make_isomap(), LogisticRegression())
    scorer = metrics.make_scorer(compute_profit)
    tuned = fit_seeded(TunedThresholdClassifierCV(inner, scoring=scorer, cv=2), "bits")
    with pytest.raises(ModelError, match=r"compute_profit.*FixedThresholdClassifier"):
        read_model(tuned)
    fixed = FixedThresholdClassifier(tuned.estimator_, threshold=tuned.best_threshold_, pos_label=0)
    assert_predictions_match(Embedder(fixed), tuned)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (calibrate, r"2 estimators with Isomaps.*ensemble=False.*make_pipeline\(isomap, Calib"),
        (OneVsRestClassifier, r"3 estimators with Isomaps.*make_pipeline\(isomap, OneVsRest"),
    ],
)
def test_wrapper_with_several_isomaps_is_refused(wrap, message):
    with pytest.raises(ModelError, match=message):
        read_model(fit_seeded(wrap(make_pipeline(make_isomap(), svm.SVC()))))


@pytest.mark.parametrize(
    ("wrapper", "targets", "message"),
    [
        (transform_target(None, KernelRidge()), "values", "estimator '.*KernelRidge' is not supp"),
        (transform_target(PCA()), "pairs", "PCA is not supported as the transformer of a target"),
        (
            TransformedTargetRegressor(Ridge(), func=np.arcsinh, inverse_func=np.sinh),
            "values",
            "function 'sinh' is not supported",
        ),
    ],
)
def test_unsupported_member_is_refused_by_name(wrapper, targets, message):
    with pytest.raises(ModelError, match=message):
        read_model(fit_pipeline(wrapper, targets=targets))


def test_multilabel_one_vs_rest_is_refused():
    pipeline = make_pipeline(make_isomap(), OneVsRestClassifier(LogisticRegression()))
    with pytest.raises(ModelError, match="several labels at once"):
        read_model(pipeline.fit(TRAINING, np.eye(3)[TARGETS["codes"]]))


def test_wrapped_knn_with_conflicting_duplicates_is_refused():
    isomap = fit_pipeline()[0]
    voting = ensemble.VotingClassifier(VOTERS).fit(
        isomap.embedding_[:40].repeat(3, 0), TARGETS["text"]
    )
    with pytest.raises(ModelError, match="duplicate rows with different targets"):
        read_model(make_pipeline(isomap, voting))


def test_recursive_or_oversized_ensemble_is_refused(tmp_path):
    pipeline = fit_pipeline(ensemble.VotingClassifier(VOTERS))
    recursive, oversized = copy.deepcopy(pipeline), copy.deepcopy(pipeline)
    recursive[-1].estimators_[0] = recursive[-1]
    oversized[-1].estimators_ *= 1000
    for source in recursive, oversized:
        with pytest.raises(ModelError, match="over 2,048 estimators, or is nested over 6 levels"):
            read_model(save_model(source, "pickle-5", tmp_path))


@pytest.mark.parametrize("penalty", [1, 1e4])
def test_calibrated_svc_with_many_support_vectors_matches_sklearn(penalty):
    """In two dimensions, the graph needs only some of the support vectors."""
    rng, isomap = np.random.default_rng(0), fit_pipeline()[0]
    coordinates = rng.normal(size=(900 if penalty == 1 else 500, 2)) * isomap.embedding_.std(axis=0)
    calibrated = calibrate(svm.SVC(C=penalty, gamma=0.03, max_iter=9999), ensemble=False)
    labels = np.digitize(coordinates[:, 0] + rng.normal(0, 3, len(coordinates)), [-1, 1])
    pipeline = make_pipeline(isomap, calibrated.fit(coordinates, labels))
    points = np.vstack([POINTS * scale for scale in (1, 2, 5, 20)])
    assert_predictions_match(Embedder(pipeline), pipeline, points)
