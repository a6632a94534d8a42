"""Staging, comparing, aligning, activating and rolling back versions."""

import asyncio
import copy
import shutil

import numpy as np
import onnxruntime
import pytest
from scipy.linalg import orthogonal_procrustes
from sklearn.datasets import make_swiss_roll
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from app.errors import NotFoundError
from app.web.routes.common import VersionFileResponse
from tests.app.servers import EMBED_KEY, dump_model, make_auth_header
from tests.support import assert_within_bound


@pytest.fixture(scope="module")
def mirrored_file(roll):
    """`roll` with its second axis flipped, as a refit may leave it."""
    mirrored = copy.deepcopy(roll)
    mirrored.embedding_ = roll.embedding_ * [1, -1]
    mirrored.kernel_pca_.eigenvectors_[:, 1] *= -1
    return dump_model(mirrored)


def upload_files(server, name, *files, **fields):
    parts = [("file", (f"{number}.joblib", file)) for number, file in enumerate(files)]
    return server.http.post("/models", files=parts, data={"name": name, **fields})


def get_serving_version(server, name):
    return server.embed_points(name, [[1, 2, 3]]).json().get("version")


def activate_version(server, name, number):
    return server.http.post(f"/models/{name}/activate", json={"version": number})


def test_version_can_be_staged_activated_and_rolled_back(server, roll_file, mirrored_file):
    first = upload_files(server, "staged", roll_file, align=True).json()
    assert (first["changes"], first["alignment"]) == (None, None)
    staged = upload_files(server, "staged", mirrored_file, activate=False).json()
    assert (staged["version"], staged["active"], staged["active_version"]) == (2, False, 1)
    assert [axis["verdict"] for axis in staged["changes"]["axes"]] == ["kept", "flipped"]
    assert "axis 1 flipped" in staged["changes"]["summary"]
    assert get_serving_version(server, "staged") == 1
    assert server.embed_points("staged", [[1, 2, 3]], version=2).json()["version"] == 2
    assert server.read_metric("isomap_model_loads_total", model="staged") == 2
    for number in 2, 1:
        assert activate_version(server, "staged", number).json()["active"]
        assert get_serving_version(server, "staged") == number
    assert activate_version(server, "staged", 3).status_code == 404

    duplicate = upload_files(server, "staged", mirrored_file)
    assert (
        duplicate.status_code,
        duplicate.json()["active"],
        get_serving_version(server, "staged"),
    ) == (200, True, 2)


def test_delete_removes_one_version(server, mirrored_file):
    def delete_version(number):
        return server.http.delete("/models/pruned", params={"version": number})

    server.copy_model("roll", "pruned")
    upload_files(server, "pruned", mirrored_file).raise_for_status()
    assert [delete_version(number).status_code for number in (3, 0, "", 2, 2)] == [
        404,
        422,
        422,
        204,
        404,
    ]
    assert get_serving_version(server, "pruned") == 1
    assert upload_files(server, "pruned", mirrored_file, activate=False).json()["versions"] == [
        1,
        3,
    ]
    error = delete_version(1)
    assert (error.status_code, "is active" in error.json()["detail"]) == (409, True)
    activate_version(server, "pruned", 3).raise_for_status()
    assert delete_version(1).status_code == 204
    assert server.http.get("/models/pruned").json()["versions"] == [3]


def test_source_download_equals_upload_and_requires_api_key(keyed_server, roll_file):
    response = keyed_server.http.get("/models/roll/source")
    assert response.content == roll_file
    assert 'filename="roll.joblib"' in response.headers["content-disposition"]
    assert (
        keyed_server.http.get(
            "/models/roll/source", headers=make_auth_header(EMBED_KEY)
        ).status_code
        == 403
    )


def test_download_of_deleted_file_raises_not_found(tmp_path):
    request = {"type": "http", "method": "GET", "headers": []}
    with pytest.raises(NotFoundError, match="has been deleted"):
        asyncio.run(VersionFileResponse(tmp_path / "source")(request, None, None))


def get_embeddings(server, name, points, **options):
    return np.array(
        server.embed_points(name, points, **options).raise_for_status().json()["embeddings"]
    )


@pytest.mark.parametrize("predicts", [False, True], ids=["bare", "with a classifier"])
def test_alignment_applies_to_every_route(server, roll, roll_points, predicts):
    name, (points, position) = f"aligned-{predicts}", make_swiss_roll(300, random_state=2)
    isomap = Isomap(n_neighbors=8)
    refit = make_pipeline(isomap, LogisticRegression()).fit(points, position > 9)
    server.copy_model("roll", name)
    description = upload_files(
        server, name, dump_model(refit if predicts else isomap), align=True
    ).json()
    changes, path = description["changes"], f"/models/{name}"
    assert description["alignment"]["onto"] == 1
    assert changes["difference"] == pytest.approx(changes["aligned_difference"], 1e-4)

    # SciPy's own solution, on the training points.
    unaligned, target = isomap.embedding_, roll.transform(points)
    rotation, _ = orthogonal_procrustes(
        unaligned - unaligned.mean(axis=0), target - target.mean(axis=0)
    )
    shift = target.mean(axis=0) - unaligned.mean(axis=0) @ rotation
    assert abs(rotation - np.eye(2)).max() > 0.1
    assert np.allclose(description["alignment"]["rotation"], rotation, atol=1e-4)
    expected, training = (
        isomap.transform(roll_points) @ rotation + shift,
        unaligned @ rotation + shift,
    )
    assert_within_bound(get_embeddings(server, name, roll_points), expected, training)

    graph = onnxruntime.InferenceSession(server.http.get(f"{path}/onnx").content)
    assert_within_bound(graph.run(["embedding"], {"points": roll_points})[0], expected, training)
    plot = server.http.get(f"{path}/training").json()["components"]
    assert_within_bound(np.transpose(plot), training, training)
    inverse = server.http.post("/inverse", json={"model": name, "embeddings": training.tolist()})
    assert np.median(abs(inverse.json()["points"] - points)) < 0.2

    upload_files(
        server, f"{name}-moved", server.http.get(f"{path}/source").content
    ).raise_for_status()
    directory = server.store_directory / "models" / name
    shutil.copytree(directory, f"{directory}-rebuilt", ignore=shutil.ignore_patterns("cache"))
    for model_name in name, f"{name}-moved", f"{name}-rebuilt":
        assert_within_bound(get_embeddings(server, model_name, roll_points), expected, training)
        if predicts:
            response = server.http.post(f"/predict?model={model_name}", json=roll_points.tolist())
            assert response.json()["predictions"] == refit.predict(roll_points).tolist()


def test_failed_alignment_publishes_nothing(server, roll_points):
    server.copy_model("roll", "unaligned")
    response = upload_files(
        server, "unaligned", dump_model(Isomap(n_components=3).fit(roll_points)), align=True
    )
    assert (response.status_code, "3 components, not 2" in response.json()["detail"]) == (422, True)
    assert server.http.get("/models/unaligned").json()["versions"] == [1]


def test_upload_combines_files_into_pipeline(server, roll_points):
    points, position = make_swiss_roll(200, random_state=2)
    pipeline = make_pipeline(StandardScaler(), Isomap(n_neighbors=10), LogisticRegression())
    pipeline.fit(points, np.where(position > 9, "outer", "inner"))
    files = [dump_model(step) for _, step in pipeline.steps]
    description = upload_files(server, "steps", *files).json()
    assert description["prediction"]["classes"] == ["inner", "outer"]
    assert upload_files(server, "steps", *files).status_code == 200

    source = server.http.get("/models/steps/source")
    assert 'filename="steps.zip"' in source.headers["content-disposition"]
    assert (
        upload_files(server, "steps-moved", source.content).json()["sha256"]
        == description["sha256"]
    )
    expected = pipeline[:-1].transform(roll_points)
    assert_within_bound(get_embeddings(server, "steps-moved", roll_points), expected, expected)
    error = upload_files(server, "steps", files[0], b"x,y\n").json()["detail"]
    assert error.startswith("'1.joblib': the file is not a model")
