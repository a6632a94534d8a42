"""A model named after its file does not replace an active version whose callers would break."""

import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from app.storage.compatibility import find_breaking_change
from converter.model.info import ModelInfo

COLOR = {"position": 2, "categories": ("blue", "red"), "allows_unknown": False}
CLASSIFIER = {"task": "classification", "estimator": "SVC", "classes": (0, 1)}
REGRESSOR = {"task": "regression", "estimator": "Ridge"}
WITH_PROBABILITIES = CLASSIFIER | {"has_probabilities": True}


def make_info(**overrides):
    fields = {
        "n_samples": 100,
        "n_features": 3,
        "n_components": 2,
        "feature_names": ("x", "y", "z"),
        "allows_missing": False,
        "metric": "euclidean",
        "precision": "float32",
        "verified_error": 0,
    }
    return ModelInfo(**fields | overrides)


@pytest.mark.parametrize(
    ("active", "new", "expected"),
    [
        ({}, {"n_features": 1, "feature_names": ("x",)}, "takes 1 features instead of 3"),
        ({}, {"feature_names": None}, "no feature names"),
        ({}, {"feature_names": ("x", "z", "y")}, "feature 'z' in place of 'y'"),
        ({"allows_missing": True}, {}, "rejects missing values in feature 'x'"),
        (
            {"allows_missing": True},
            {"allows_missing": True, "required_features": [1]},
            "rejects missing values in feature 'y'",
        ),
        ({}, {"text_features": [COLOR]}, "'z' between text and number"),
        (
            {"text_features": [COLOR]},
            {"text_features": [COLOR | {"categories": ("red",)}]},
            "fewer categories in feature 'z'",
        ),
        ({}, {"discrete_features": [{"position": 0, "values": [1]}]}, "fewer categories"),
        ({}, {"n_components": 3}, "3 components instead of 2"),
        ({"prediction": CLASSIFIER}, {}, "no predictor"),
        ({"prediction": CLASSIFIER}, {"prediction": REGRESSOR}, "does regression"),
        ({"prediction": CLASSIFIER}, {"prediction": CLASSIFIER | {"classes": (0, 2)}}, "(0, 2)"),
        ({"prediction": REGRESSOR}, {"prediction": REGRESSOR | {"n_targets": 2}}, "n_targets=2"),
        ({"prediction": WITH_PROBABILITIES}, {"prediction": CLASSIFIER}, "no probabilities"),
    ],
)
def test_find_breaking_change_names_the_difference(active, new, expected):
    assert expected in find_breaking_change(make_info(**active), make_info(**new))


@pytest.mark.parametrize(
    ("active", "new"),
    [
        ({}, {"n_samples": 500, "metric": "cosine", "allows_missing": True}),
        ({"feature_names": None}, {}),
        ({}, {"prediction": CLASSIFIER}),
        ({"prediction": CLASSIFIER}, {"prediction": WITH_PROBABILITIES | {"estimator": "MLP"}}),
        ({"text_features": [COLOR]}, {"text_features": [COLOR | {"allows_unknown": True}]}),
        (
            {"text_features": [COLOR]},
            {"text_features": [COLOR | {"categories": ("blue", "green", "red")}]},
        ),
    ],
)
def test_find_breaking_change_accepts_a_compatible_refit(active, new):
    assert find_breaking_change(make_info(**active), make_info(**new)) is None


def test_upload_named_by_its_file_does_not_break_callers(server, roll_file, other_roll):
    points, labels = (array[:150] for array in load_breast_cancer(return_X_y=True))
    classifier = make_pipeline(StandardScaler(), Isomap(n_neighbors=10), LogisticRegression())
    classifier.fit(points, labels)

    def upload(model, name=None, **fields):
        return server.upload_model(model, name, filename="unnamed.pkl", **fields)

    assert upload(classifier).status_code == 201
    refused = upload(roll_file)
    assert refused.status_code == 409
    for phrase in "takes 3 features instead of 30", "'name'", "activate=false", "activate=true":
        assert phrase in refused.json()["detail"]
    assert server.http.get("/models/unnamed").json()["versions"] == [1]

    assert upload(roll_file, activate=False).json()["active_version"] == 1
    assert upload(roll_file).status_code == 409  # The same bytes would activate the staged version.
    assert server.embed_points("unnamed", points[:1]).json()["version"] == 1

    for fields in {"activate": True}, {"name": "unnamed"}:
        server.http.post("/models/unnamed/activate", json={"version": 1}).raise_for_status()
        assert upload(roll_file, **fields).json()["active_version"] == 2
    assert upload(other_roll).json()["active_version"] == 3  # A compatible refit needs no field.
