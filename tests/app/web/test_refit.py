"""Refits and sweeps of stored models over HTTP."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests import manifolds
from tests.support import assert_within_bound

POINTS = np.random.default_rng(0).random((420, 3)) * [3, 2, 1]
TABLE = pd.DataFrame(POINTS, columns=list("xyz")).assign(
    sample_id=[f"S{row}" for row in range(420)], kind=["a", "b"] * 210
)
FIT_OPTIONS = {
    "columns": ["x", "y", "z"],
    "label": "kind",
    "id": "sample_id",
    "impute": "none",
    "scale": "standard",
    "metric": "euclidean",
    "n_neighbors": 8,
    "radius": None,
    "n_components": 2,
    "n_landmarks": None,
    "conformal": False,
}


def make_csv_file(table):
    return {"file": ("rows.csv", table.to_csv(index=False).encode())}


def run_job(server, path, files=None, **form):
    response = server.http.post(path, files=files, data=form)
    assert response.status_code == 202, response.text
    job = server.wait_for_job(response.json()["id"])
    assert job["state"] == "done", job["error"]
    return job


def describe_model(server, name, **query):
    return server.http.get(f"/models/{name}", params=query).raise_for_status().json()


@pytest.fixture(scope="module")
def scaled_model(server):
    """The name of a model of the first 300 rows. Tests change only copies of it."""
    form = {"name": "scaled-cube", "scale": "standard", "n_neighbors": 8}
    return run_job(server, "/fit", make_csv_file(TABLE[:300]), **form)["model"]


@pytest.fixture
def name(server, scaled_model, request):
    name = request.node.name.replace("_", "-")[-40:].strip("-")
    server.copy_model(scaled_model, name)
    return name


def test_refit_applies_a_remedy_and_stages_the_result(server, name):
    description = describe_model(server, name)
    assert (description["fit_options"], description["refit_refusal"]) == (FIT_OPTIONS, None)
    [warning] = server.http.get(f"/models/{name}/diagnostics").json()["warnings"]
    assert warning["options"] == {"n_components": 3}

    job = run_job(server, f"/models/{name}/refit", **warning["options"])
    assert (job["kind"], job["version"], job["result"]["warnings"]) == ("refit", 2, [])
    assert job["changes"]["components"] == {"before": 2, "after": 3}
    staged = describe_model(server, name, version=2)
    assert staged["fit_options"] == FIT_OPTIONS | {"n_components": 3}
    assert (staged["active_version"], staged["previous_version"]) == (1, None)
    plot = server.http.get(f"/models/{name}/training?version=2").json()
    assert (plot["ids"], plot["labels"]) == ([*TABLE.sample_id[:300]], [*TABLE.kind[:300]])
    assert [bool(features) for features in plot["axis_features"]] == [True] * 3
    activated = server.http.post(f"/models/{name}/activate", json={"version": 2}).json()
    assert activated["previous_version"] == 1


def test_refit_adds_rows_and_aligns(server, name):
    new_rows = make_csv_file(TABLE[300:400][["kind", "z", "y", "x", "sample_id"]])
    job = run_job(server, f"/models/{name}/refit", new_rows, align="true", activate="true")
    description = describe_model(server, name)
    assert (description["version"], description["n_samples"]) == (job["version"], 400)
    scaler = StandardScaler().fit(POINTS[:300])
    isomap = Isomap(n_neighbors=8).fit(scaler.transform(POINTS[:400]))
    rotation, shift = (np.array(description["alignment"][key]) for key in ("rotation", "shift"))
    actual = (server.embed_points(name, POINTS[400:]).json()["embeddings"] - shift) @ rotation.T
    expected = isomap.transform(scaler.transform(POINTS[400:]))
    assert_within_bound(actual, expected, isomap.embedding_)
    assert server.http.get(f"/models/{name}/training").json()["ids"] == [*TABLE.sample_id[:400]]


@pytest.mark.parametrize(
    ("request_arguments", "status", "message"),
    [
        ({"data": {"n_neighbors": 300}}, 422, "n_neighbors=300 needs 301"),
        ({"data": {"drop_rows": [1, 300]}}, 422, "from 0 to 299; got 300"),
        ({"data": {"neighbours": 3}}, 422, "not a field"),
        ({"data": {"version": 9}}, 404, "no version 9"),
        ({"params": {"version": 9}}, 404, "no version 9"),
        ({"data": {"version": 1}, "params": {"version": 2}}, 422, "form and the query"),
        ({"files": make_csv_file(TABLE)}, 422, "already has 300 of the file's ids"),
        ({"json": {"n_neighbors": 3}}, 415, "not a multipart form"),
    ],
)
def test_refit_rejects_invalid_request(server, scaled_model, request_arguments, status, message):
    response = server.http.post(f"/models/{scaled_model}/refit", **request_arguments)
    assert (response.status_code, message in response.json()["detail"]) == (status, True)


def test_predictor_is_swept_but_not_refitted(server):
    points = manifolds.make_roll(600)
    pipeline = make_pipeline(Isomap(n_neighbors=20), Ridge()).fit(points, points[:, 1])
    description = server.upload_model(pipeline, "refit-predictor").json()
    assert description["fit_options"]["n_neighbors"] == 20
    response = server.http.post("/models/refit-predictor/refit")
    assert (response.status_code, response.json()["detail"]) == (422, description["refit_refusal"])
    assert ".fit(X, y)" in description["refit_refusal"]
    result = run_job(server, "/sweep", model="refit-predictor", values=[7])["result"]
    assert (result["current"], result["recommended"], result["improves"]) == (20, 7, True)


@pytest.mark.parametrize(
    ("files", "form"), [(None, {"over": "radius"}), (make_csv_file(TABLE), {"model": "roll"})]
)
def test_sweep_requires_either_file_or_model(server, files, form):
    response = server.http.post("/sweep", files=files, data=form)
    assert (response.status_code, "'model'" in response.json()["detail"]) == (422, True)
