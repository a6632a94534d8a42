"""XGBoost and LightGBM estimators, compared with those libraries."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from converter import ModelError
from converter.reading import read_model
from converter.reading.boosters import BOOSTERS
from tests.converter.reading.predictions import (
    POINTS,
    TARGETS,
    TRAINING,
    assert_converts_exactly,
    assert_predictions_match,
    fit_pipeline,
    make_isomap,
)
from tests.converter.reading.support import assert_same_model, save_model

xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


def make_booster(class_name, **parameters):
    parameters = {"n_estimators": 6, "n_jobs": 1} | parameters
    if class_name.startswith("XGB"):
        return getattr(xgboost, class_name)(**parameters)
    return getattr(lightgbm, class_name)(min_child_samples=5, verbose=-1, **parameters)


CASES = [
    ("XGBClassifier", {}, "codes"),
    ("XGBClassifier", {}, "bits"),
    ("XGBClassifier", {"n_estimators": 20}, "codes"),  # enough trees for a lookup table
    ("LGBMRegressor", {"n_estimators": 40}, "values"),
    (
        "XGBClassifier",
        {"objective": "multi:softmax", "num_parallel_tree": 2, "subsample": 0.7},
        "codes",
    ),
    ("XGBClassifier", {"rate_drop": 0.5, "one_drop": True}, "bits"),
    ("XGBClassifier", {"tree_method": "exact", "gamma": 3}, "codes"),  # with pruned nodes
    ("XGBRegressor", {}, "pairs"),
    ("XGBRegressor", {"objective": "reg:gamma"}, "values"),
    ("XGBRegressor", {"objective": "reg:logistic"}, "bits"),
    ("XGBRegressor", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}, "values"),
    ("LGBMClassifier", {}, "text"),
    ("LGBMClassifier", {"sigmoid": 0.7}, "booleans"),
    ("LGBMClassifier", {"objective": "multiclassova"}, "integers"),
    ("LGBMClassifier", {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}, "text"),
    ("LGBMClassifier", {"min_split_gain": 1e9}, "text"),  # with trees of one leaf
    ("LGBMRegressor", {"boosting_type": "dart"}, "values"),
    ("LGBMRegressor", {"objective": "tweedie"}, "values"),
    ("LGBMRegressor", {"objective": "cross_entropy"}, "bits"),
]


@pytest.mark.parametrize(("class_name", "parameters", "targets"), CASES, ids=str)
def test_booster_matches_its_library(class_name, parameters, targets, tmp_path):
    pipeline = fit_pipeline(make_booster(class_name, **parameters), targets=targets)
    embedder = assert_converts_exactly(pipeline, tmp_path)
    assert_predictions_match(embedder, pipeline, TRAINING)  # XGBoost splits at these rows.


@pytest.mark.parametrize("class_name", ["XGBClassifier", "LGBMClassifier"])
@pytest.mark.filterwarnings("ignore:.*eval_set")
def test_booster_stops_at_best_iteration(class_name, tmp_path):
    isomap, labels = fit_pipeline()[0], TARGETS["codes"]
    booster = make_booster(class_name, n_estimators=99, learning_rate=0.5, early_stopping_rounds=5)
    booster.fit(
        isomap.embedding_[:80], labels[:80], eval_set=[(isomap.embedding_[80:], labels[80:])]
    )
    best_count = booster.best_iteration + 1 if class_name[0] == "X" else booster.best_iteration_
    pipeline = make_pipeline(isomap, booster)
    assert len(read_model(pipeline).outputs.predictor.function.sizes) == 3 * best_count < 3 * 90
    assert_converts_exactly(pipeline, tmp_path)


def test_boosters_inside_wrappers_match_their_libraries(tmp_path):
    members = [(name, make_booster(name)) for name in ("XGBClassifier", "LGBMClassifier")]
    for wrapper in (
        CalibratedClassifierCV(members[0][1], cv=2),
        VotingClassifier(members, voting="soft"),
        FixedThresholdClassifier(members[1][1], threshold=0.2),
    ):
        assert_converts_exactly(fit_pipeline(wrapper, targets="bits"), tmp_path)


@pytest.mark.parametrize("saver", ["pickle-0", "pickle-2", "pickle-3", "pickle-5", "dill", "skops"])
@pytest.mark.parametrize("class_name", ["XGBRegressor", "LGBMRegressor"])
def test_booster_is_read_from_every_file_format(class_name, saver, tmp_path):
    pipeline = fit_pipeline(make_booster(class_name), targets="values")
    assert_same_model(read_model(save_model(pipeline, saver, tmp_path)), read_model(pipeline))


def test_booster_is_read_without_importing_its_library(tmp_path):
    members = [(name, make_booster(name)) for name in ("XGBClassifier", "LGBMClassifier")]
    path = save_model(fit_pipeline(VotingClassifier(members)), "joblib-4", tmp_path)
    script = (
        "import sys; sys.modules.update(xgboost=None, lightgbm=None); "
        "from converter.reading import read_model; read_model(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


@pytest.mark.parametrize("name", ["xgboost.XGBClassifier", "lightgbm.LGBMClassifier"])
def test_reader_classifies_every_constructor_parameter(name):
    base = xgboost.XGBModel if name.startswith("xgboost") else lightgbm.LGBMModel
    assert inspect.signature(base).parameters.keys() - BOOSTERS[name].parameters <= {"kwargs"}


@pytest.mark.parametrize(
    ("class_name", "parameters", "targets", "message"),
    [
        ("XGBRegressor", {"booster": "gblinear"}, "values", "booster='gblinear'"),
        ("XGBRegressor", {"missing": 0}, "values", "missing=0"),
        ("XGBRegressor", {"multi_strategy": "multi_output_tree"}, "pairs", "vector leaves"),
        ("XGBClassifier", {"objective": "binary:hinge"}, "bits", "objective='binary:hinge'"),
        ("LGBMRegressor", {"linear_tree": True}, "values", "linear trees"),
        ("LGBMRegressor", {"zero_as_missing": True}, "values", "zero_as_missing=True"),
        ("LGBMRegressor", {"reg_sqrt": True}, "values", "objective 'regression sqrt'"),
        ("LGBMClassifier", {"pred_early_stop": True}, "bits", "pred_early_stop=True"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_unsupported_booster_is_refused_by_name(class_name, parameters, targets, message):
    with pytest.raises(ModelError, match=message):
        read_model(fit_pipeline(make_booster(class_name, **parameters), targets=targets))


@pytest.mark.parametrize("class_name", ["XGBRegressor", "LGBMRegressor"])
def test_categorical_splits_are_refused(class_name):
    codes = np.arange(1200) % 4
    frame = pd.DataFrame({"a": pd.Categorical(codes), "b": 0.0})
    booster = make_booster(class_name, enable_categorical=True).fit(frame, codes % 2)
    with pytest.raises(ModelError, match="with categorical splits is not supported"):
        read_model(make_pipeline(fit_pipeline()[0], booster))


def test_xgboost_on_sparse_features_is_refused_with_working_remedy(tmp_path):
    training, points = (np.column_stack([x, np.arange(len(x)) % 20]) for x in (TRAINING, POINTS))
    union = make_column_transformer((make_isomap(), [0, 1, 2, 3]), (OneHotEncoder(), [4]))
    pipeline = make_pipeline(union, make_booster("XGBClassifier")).fit(training, TARGETS["bits"])
    with pytest.raises(ModelError, match=r"sparse input.*sparse_output=False"):
        read_model(pipeline)
    union.set_params(onehotencoder__sparse_output=False)
    assert_converts_exactly(pipeline.fit(training, TARGETS["bits"]), tmp_path, points)


@pytest.mark.parametrize(
    ("class_name", "old", "new", "message"),
    [
        ("XGBRegressor", b"sum_hessian", b"new_feature", "unknown field 'new_feature'"),
        ("XGBRegressor", b"left_children[$l#L\0", b"left_children[$l#L\1", "no .* bytes at offset"),
        ("XGBRegressor", b"left_children[$l", b"left_children[$?", "unknown UBJSON marker"),
        ("LGBMRegressor", b"version=v4", b"version=v9", "format 'v9'"),
        ("LGBMRegressor", b"left_child=2 ", b"left_child=0 ", "trees are damaged"),
        ("LGBMRegressor", b"split_feature=1", b"split_feature=7", "features points outside"),
    ],
)
def test_damaged_or_unknown_serialization_is_refused(class_name, old, new, message, tmp_path):
    content = pickle.dumps(fit_pipeline(make_booster(class_name), targets="values"), 5)
    assert old in content
    (tmp_path / "model").write_bytes(content.replace(old, new))
    with pytest.raises(ModelError, match=message):
        read_model(tmp_path / "model")
