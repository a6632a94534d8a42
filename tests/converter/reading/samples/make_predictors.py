"""Save predictors with the installed libraries, and their answers, beside this script.

Run it in an environment with old releases of scikit-learn, XGBoost, LightGBM and imbalanced-learn.
"""

import json
from pathlib import Path

import imblearn
import joblib
import lightgbm
import numpy as np
import sklearn
import xgboost
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_swiss_roll
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

TRAINING, ANGLES = make_swiss_roll(48, noise=1, random_state=0)
POINTS = make_swiss_roll(20, noise=1, random_state=1)[0].round(3)
LABELS = np.searchsorted([7, 9.5], ANGLES)
ISOMAP = Isomap(n_neighbors=8, eigen_solver="dense").fit(TRAINING)


def save_sample(name, module, pipeline):
    path = Path(__file__).with_name("predictors") / f"{name}-{module.__version__}.joblib.xz"
    joblib.dump(pipeline, path)
    answers = {"points": POINTS.tolist(), "predictions": pipeline.predict(POINTS).tolist()}
    if hasattr(pipeline, "predict_proba"):
        answers["probabilities"] = pipeline.predict_proba(POINTS).astype(float).round(8).tolist()
    path.with_name(f"{path.name}.json").write_text(json.dumps(answers) + "\n")


def fit_after_isomap(predictor, targets, **parameters):
    return make_pipeline(ISOMAP, predictor.fit(ISOMAP.embedding_, targets, **parameters))


def save_boosters():
    options = {"n_estimators": 30, "learning_rate": 0.5, "early_stopping_rounds": 3}
    # Noisy validation labels make the boosting stop early.
    validation = {"eval_set": [(ISOMAP.embedding_, np.where(np.arange(48) % 4, LABELS, 0))]}
    classifier = fit_after_isomap(xgboost.XGBClassifier(**options), LABELS, **validation)
    save_sample("xgboost-classifier", xgboost, classifier)
    regressor = xgboost.XGBRegressor(
        n_estimators=4, objective="count:poisson", booster="dart", rate_drop=0.5
    )
    save_sample("xgboost-regressor", xgboost, fit_after_isomap(regressor, ANGLES))
    classifier = lightgbm.LGBMClassifier(min_child_samples=3, verbose=-1, **options)
    save_sample("lightgbm-classifier", lightgbm, fit_after_isomap(classifier, LABELS, **validation))
    regressor = lightgbm.LGBMRegressor(n_estimators=4, min_child_samples=3, verbose=-1)
    save_sample("lightgbm-regressor", lightgbm, fit_after_isomap(regressor, ANGLES))


def save_wrappers():
    """Calibration before 1.10 prefers the decision function, so this covers each kind of those."""
    estimators = [
        SVC(),
        OneVsRestClassifier(LogisticRegression()),
        OneVsOneClassifier(SVC()),
        QuadraticDiscriminantAnalysis(),
        ensemble.GradientBoostingClassifier(n_estimators=2, random_state=0),
        ensemble.AdaBoostClassifier(n_estimators=3, random_state=0),
        ensemble.AdaBoostClassifier(n_estimators=3, algorithm="SAMME", random_state=0),
        lightgbm.LGBMClassifier(n_estimators=2, min_child_samples=3, verbose=-1),
    ]
    members = [(str(i), CalibratedClassifierCV(each, cv=2)) for i, each in enumerate(estimators)]
    voting = ensemble.VotingClassifier(members, voting="soft")
    save_sample("calibrations", sklearn, fit_after_isomap(voting, LABELS))
    trees = OneVsRestClassifier(DecisionTreeClassifier(max_depth=1, random_state=0))
    save_sample("one-vs-rest", sklearn, fit_after_isomap(trees, np.arange(48) % 3))
    forest = ensemble.IsolationForest(n_estimators=5, contamination=0.3, random_state=0)
    save_sample("isolation-forest", sklearn, fit_after_isomap(forest, None))
    resampling = imblearn.pipeline.make_pipeline(
        StandardScaler(),
        imblearn.under_sampling.RandomUnderSampler(random_state=0),
        make_union(Isomap(n_neighbors=8, eigen_solver="dense"), PolynomialFeatures()),
        LogisticRegression(),
    )
    save_sample("imblearn-union", imblearn, resampling.fit(TRAINING, LABELS))


if __name__ == "__main__":
    save_boosters()
    save_wrappers()
