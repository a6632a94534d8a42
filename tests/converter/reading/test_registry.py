"""The tables of supported classes account for every parameter, and refuse any other."""

import copy
import inspect
import pickle
from functools import cache

import numpy as np
import pytest
import sklearn
from sklearn.base import is_regressor
from sklearn.dummy import DummyClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators

from converter import FastIsomap, ModelError
from converter.reading import accept_scalar_metadata, read_model
from converter.reading.isomaps import GRAPH_TRANSFORMERS, ISOMAPS
from converter.reading.predictors import PREDICTORS
from converter.reading.transformers import CONTAINERS, TRANSFORMERS
from converter.reading.wrappers import WRAPPERS
from tests.converter.reading.support import MAIN_SAVERS, assert_same_model, save_model

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning", "ignore::UserWarning"
)

READERS = {
    name.partition(".")[2]: reader
    for table in (CONTAINERS, GRAPH_TRANSFORMERS, ISOMAPS, PREDICTORS, TRANSFORMERS, WRAPPERS)
    for name, reader in table.items()
    if reader.package != "imblearn"
}
TRAINING = np.random.default_rng(0).uniform(1, 3, (30, 4))
LABELS = (TRAINING[:, 0] > 2).astype(int)
ISOMAP = Isomap().fit(TRAINING)
# Values that make a fit possible or quick, for the classes that have these parameters.
TEST_PARAMETERS = {
    "estimator": Ridge(),
    "transformers": [("scaler", StandardScaler(), [0, 1])],
    "transformer_list": [("scaler", StandardScaler())],
    "cv": 2,
    "k": 2,
    "n_estimators": 2,
}
# Inference reads these parameters, but only to copy, log, parallelize, name columns or validate.
OPERATIONAL_PARAMETERS = {
    *("cache_size", "copy", "feature_names_out", "n_estimators", "n_jobs", "validate", "verbose"),
    *("estimator", "l1_ratio", "l1_ratios"),  # in `__sklearn_tags__`
}
# Attributes that a release from 0.24 on saved, and the latest does not.
REMOVED_PARAMETERS = {
    "AdaBoostClassifier": "algorithm base_estimator",
    "CalibratedClassifierCV": "base_estimator",
    "ARDRegression": "n_iter normalize",
    "BayesianRidge": "n_iter normalize",
    "ColumnTransformer": "force_int_remainder_cols",
    "DecisionTreeClassifier": "min_impurity_split",
    "ElasticNetCV": "n_alphas normalize",
    "GammaRegressor": "family link",
    "GradientBoostingRegressor": "base_estimator min_impurity_split",
    "KMeans": "n_jobs precompute_distances",
    "LinearRegression": "normalize",
    "LogisticRegression": "multi_class n_jobs penalty",
    "OneHotEncoder": "sparse",
    "RandomForestClassifier": "base_estimator min_impurity_split",
    "RidgeClassifierCV": "normalize store_cv_values",
    "SGDClassifier": "C",
    "SimpleImputer": "verbose",
    "TheilSenRegressor": "copy_X",
}


@cache
def list_classes():
    return dict(all_estimators(), FastIsomap=FastIsomap, FrozenEstimator=FrozenEstimator)


@cache
def fit_pipeline(name):
    """Return a pipeline around the named transformer or predictor, and that estimator."""
    estimator_class = list_classes()[name]
    signature = inspect.signature(estimator_class).parameters
    estimator = estimator_class(
        **{key: value for key, value in TEST_PARAMETERS.items() if key in signature}
    )
    if name.startswith(("Hist", "MLP")):
        estimator.set_params(max_iter=2)
    if name in TRANSFORMERS.class_names:
        return make_pipeline(estimator, Isomap()).fit(TRAINING, LABELS), estimator
    estimator.fit(ISOMAP.embedding_, TRAINING[:, 0] if is_regressor(estimator) else LABELS)
    return make_pipeline(ISOMAP, estimator), estimator


def run_inference(estimator):
    points, methods = TRAINING, ["transform"]
    if type(estimator).__name__ in PREDICTORS.class_names:
        points, methods = ISOMAP.embedding_, ["predict", "predict_proba"]
    outputs = [getattr(estimator, name)(points) for name in methods if hasattr(estimator, name)]
    return [output.toarray() if hasattr(output, "toarray") else output for output in outputs]


@pytest.mark.parametrize("name", READERS)
def test_reader_classifies_every_constructor_parameter_once(name):
    reader = READERS[name]
    parameters = inspect.signature(list_classes()[name]).parameters
    assert {*parameters, *REMOVED_PARAMETERS.get(name, "").split()} - reader.parameters == set()
    assert set(reader.ignored.split()).isdisjoint([*reader.handled.split(), *reader.choices])


@pytest.mark.parametrize("name", TRANSFORMERS.class_names + PREDICTORS.class_names)
def test_ignored_parameters_do_not_affect_sklearn_inference(name):
    pipeline, estimator = fit_pipeline(name)
    assert read_model(pipeline).n_samples == len(TRAINING)
    modified = copy.copy(estimator)
    for parameter in set(READERS[name].ignored.split()) - OPERATIONAL_PARAMETERS:
        if parameter in vars(modified):
            setattr(modified, parameter, object())
    np.testing.assert_equal(run_inference(modified), run_inference(estimator))


@pytest.mark.parametrize("saver", [None, *MAIN_SAVERS])
def test_unknown_parameter_is_refused_by_name(saver, tmp_path):
    pipeline = copy.deepcopy(make_pipeline(*fit_pipeline("ColumnTransformer")[0]))
    pipeline.steps.append(("ridge", Ridge().fit(ISOMAP.embedding_, LABELS)))
    for estimator in pipeline, *pipeline, pipeline[0].named_transformers_["scaler"]:
        estimator.new_option = True
        message = f"the {type(estimator).__name__} has the unknown parameter 'new_option'"
        with pytest.raises(ModelError, match=message):
            read_model(save_model(pipeline, saver, tmp_path) if saver else pipeline)
        del estimator.new_option


def test_user_metadata_is_accepted_only_from_known_release(tmp_path):
    isomap = copy.copy(ISOMAP)
    isomap.feature_names = ["a", "b", "c", "d"]
    assert_same_model(read_model(save_model(isomap, "pickle-5", tmp_path)), read_model(ISOMAP))
    # Protocol 0 has no length prefixes, so the version can be replaced.
    content = pickle.dumps(isomap, 0).replace(f"V{sklearn.__version__}\n".encode(), b"V9.0.0\n")
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(ModelError, match="unknown parameter 'feature_names'"):
        read_model(tmp_path / "model")


def test_scalar_metadata_is_accepted_in_stored_file_of_known_release(tmp_path):
    isomap = copy.copy(ISOMAP)
    isomap.version = "1"
    path, later_path = save_model(isomap, "pickle-0", tmp_path), tmp_path / "later"
    version = f"V{sklearn.__version__}\n".encode()
    later_path.write_bytes(path.read_bytes().replace(version, b"V9.0.0\n"))
    with accept_scalar_metadata():
        assert_same_model(read_model(path), read_model(ISOMAP))
        with pytest.raises(ModelError, match="unknown parameter 'version'"):
            read_model(later_path)
    with pytest.raises(ModelError, match="unknown parameter 'version'"):
        read_model(path)


@pytest.mark.parametrize(
    ("name", "parameter", "value", "message"),
    [
        ("OneHotEncoder", "handle_unknown", "nearest", "handle_unknown='nearest'"),
        ("QuantileTransformer", "ignore_implicit_zeros", True, "ignore_implicit_zeros=True"),
        ("SVC", "kernel", "precomputed", "kernel='precomputed'.*'rbf'"),
        ("GradientBoostingClassifier", "init", DummyClassifier(), "init=<DummyClassifier>"),
        ("HistGradientBoostingRegressor", "loss", "tweedie", "loss='tweedie'"),
    ],
)
def test_unsupported_parameter_value_is_refused(name, parameter, value, message):
    pipeline, estimator = copy.deepcopy(fit_pipeline(name))
    setattr(estimator, parameter, value)
    with pytest.raises(ModelError, match=f"the {name} has {message}"):
        read_model(pipeline)
