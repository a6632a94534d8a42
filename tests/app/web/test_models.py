"""Uploading, describing, downloading and deleting models."""

import os
import pickle

import onnx
import onnxruntime
import pytest
from sklearn.manifold import Isomap

from tests.app.servers import dump_model
from tests.support import assert_within_bound


def test_model_description_has_shape_device_and_error(server):
    description = server.http.get("/models/roll").json()
    assert description.items() >= {
        "name": "roll",
        "version": 1,
        "n_samples": 400,
        "n_features": 3,
        "n_components": 2,
        "feature_names": None,
        "metric": "euclidean",
        "loaded": True,
    }.items()  # fmt: skip
    assert description["provider"] == f"{description['device'].upper()}ExecutionProvider"
    assert description["verified_error"] <= 1e-4
    assert description in server.http.get("/models").json()["models"]


def test_model_versions_are_added_selected_and_deleted(
    server, roll, roll_file, other_roll, roll_points
):
    assert server.upload_model(roll_file, "versioned").status_code == 201
    duplicate = server.upload_model(roll_file, "versioned")
    assert (duplicate.status_code, duplicate.json()["version"]) == (200, 1)
    newer = server.upload_model(dump_model(other_roll, compress=3), "versioned")
    assert (newer.status_code, newer.json()["versions"]) == (201, [1, 2])

    for options, model, number in ({}, other_roll, 2), ({"version": 1}, roll, 1):
        response = server.embed_points("versioned", roll_points, **options).json()
        assert response["version"] == number
        assert_within_bound(response["embeddings"], model.transform(roll_points), model.embedding_)
    assert (
        "it has 1, 2" in server.embed_points("versioned", roll_points, version=3).json()["detail"]
    )

    assert server.upload_model(roll_file[:5000], "versioned").status_code == 422
    assert server.embed_points("versioned", roll_points).json()["version"] == 2

    assert server.http.delete("/models/versioned").status_code == 204
    assert server.http.delete("/models/versioned").status_code == 404
    assert server.embed_points("versioned", roll_points).status_code == 404
    assert not list((server.store_directory / "models" / "versioned").rglob("source"))

    assert server.upload_model(roll_file, "versioned").json()["versions"] == [3]
    assert server.embed_points("versioned", roll_points, version=2).status_code == 404


def test_onnx_download_is_valid_and_named_after_upload(server, roll, roll_file, roll_points):
    assert server.upload_model(roll_file, filename="Rülle (1).pkl.gz").json()["name"] == "Rülle (1)"
    response = server.http.get("/models/Rülle (1)/onnx")
    assert response.headers["content-disposition"].endswith("R%C3%BClle%20%281%29.onnx")
    onnx.checker.check_model(response.content, full_check=True)
    session = onnxruntime.InferenceSession(response.content, providers=["CPUExecutionProvider"])
    actual = session.run(None, {session.get_inputs()[0].name: roll_points})[0]
    assert_within_bound(actual, roll.transform(roll_points), roll.embedding_)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"x,y\n1,2\n", "not a model"), (dump_model(Isomap()), "fit")],
    ids=["empty", "text", "unfitted"],
)
def test_upload_rejects_file_without_fitted_model(server, content, cause):
    response = server.upload_model(content, "refused")
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert not (server.store_directory / "models" / "refused").exists()


def test_upload_executes_no_code(server, tmp_path):
    class MaliciousObject:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    assert server.upload_model(pickle.dumps(MaliciousObject()), "trap").status_code == 422
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("name", ["../up", "a/b", "a\\b", "..", ".store", "a\n", "a\0", "x" * 64])
def test_upload_rejects_unsafe_model_name(server, roll_file, name):
    response = server.upload_model(roll_file, name)
    assert response.status_code == 422
    assert "cannot name a model" in response.json()["detail"]


@pytest.mark.parametrize("name", ["nope", "%2e%2e", "%00", "x" * 300, "%ff"])
def test_unknown_model_returns_404(server, name):
    for method, suffix in ("GET", ""), ("GET", "/onnx"), ("DELETE", ""):
        response = server.http.request(method, f"/models/{name}{suffix}")
        assert response.status_code == 404
        assert "no model" in response.json()["detail"]
