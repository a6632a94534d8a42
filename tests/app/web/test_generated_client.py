"""A Python client that openapi-python-client generates from /openapi.json calls the main routes."""

import io
import shutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from sklearn.datasets import make_swiss_roll

from tests.app.servers import ADMIN_KEY, wait_until
from tests.support import assert_within_bound

PACKAGE_NAME = "generated_isomap_client"


@pytest.fixture(scope="module")
def description(keyed_server):
    return keyed_server.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def package(keyed_server, tmp_path_factory):
    """The generated package. Any warning from the generator fails the tests that use it."""
    if not (generator := shutil.which("openapi-python-client")):
        pytest.skip("openapi-python-client is not on PATH")
    directory = tmp_path_factory.mktemp("client")
    (directory / "openapi.json").write_bytes(keyed_server.http.get("/openapi.json").content)
    (directory / "config.yaml").write_text("post_hooks: []")  # They only format the code.
    command = [generator, "generate", "--path=openapi.json", "--config=config.yaml", "--meta=none"]
    command += [f"--output-path={PACKAGE_NAME}", "--fail-on-warning"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[:2000]
    sys.path.insert(0, str(directory))
    import_module(f"{PACKAGE_NAME}.models")
    yield sys.modules[PACKAGE_NAME]
    sys.path.remove(str(directory))


@pytest.fixture(scope="module")
def call_operation(package, keyed_server):
    """A function that calls an operation, given as "tag.name", and returns its parsed response."""

    def call_operation(name, *arguments, **options):
        operation = import_module(f"{PACKAGE_NAME}.api.{name}")
        response = operation.sync_detailed(*arguments, client=client, **options)
        assert response.status_code.is_success, response.content
        return response.parsed

    with package.AuthenticatedClient(
        keyed_server.url, ADMIN_KEY, httpx_args={"trust_env": False}
    ) as client:
        yield call_operation


def make_csv_file(package, points):
    np.savetxt(content := io.BytesIO(), points, delimiter=",", header="x,y,z", comments="")
    return package.types.File(io.BytesIO(content.getvalue()), "points.csv")


def test_operation_ids_are_unique(description):
    ids = [item["operationId"] for path in description["paths"].values() for item in path.values()]
    assert len(ids) == len(set(ids))
    assert "embed_points" in ids


def test_json_responses_have_no_alternative_type(description):
    """TypeScript would type such a response as a union, whose fields cannot be accessed."""
    for path, operations in description["paths"].items():
        for operation in operations.values():
            content = operation["responses"].get("200", {}).get("content", {})
            assert "application/json" not in content or len(content) == 1, path


def test_generated_client_embeds_and_inverts(package, call_operation, roll, roll_points):
    models, rows = package.models, roll_points.tolist()
    for body, query in [
        (models.EmbedRequest(points=rows, model="roll", novelty=True), {}),
        (models.EmbedRequest(points=rows), {"model": "roll", "novelty": True}),
        (models.EmbedForm(make_csv_file(package, rows), model="roll", novelty=True), {}),
    ]:
        reply = call_operation("embedding.embed_points", body=body, **query)
        assert_within_bound(np.array(reply.embeddings), roll.transform(rows), roll.embedding_)
        assert len(reply.novelty) == len(rows)
    body = models.InverseRequest(embeddings=reply.embeddings, model="roll")
    assert np.shape(call_operation("inverse.invert_embeddings", body=body).points) == (50, 3)
    body = models.InterpolateRequest(start=rows[0], end=rows[1], model="roll", steps=4)
    assert len(call_operation("inverse.interpolate_points", body=body).points) == 4
    body = models.NeighborsRequest(points=rows[0], model="roll", n_neighbors=3)
    assert np.shape(call_operation("embedding.find_neighbors", body=body).indices) == (1, 3)
    tensor = {"name": "points", "datatype": "FP64", "shape": [50, 3], "data": rows}
    body = models.InferenceRequest.from_dict({"inputs": [tensor]})
    inference = call_operation("open_inference_protocol.run_inference", "roll", body=body)
    assert inference.outputs[0].data == np.ravel(reply.embeddings).tolist()


def test_generated_client_fits_uploads_and_deletes(package, call_operation, roll_file):
    models, name = package.models, "generated"
    table = make_csv_file(package, make_swiss_roll(200, random_state=0)[0])
    job = call_operation("fitting.fit_model", body=models.FitForm(table, name=name, n_neighbors=9))
    wait_until(lambda: call_operation("jobs.get_job", job.id).state not in ("queued", "running"))
    record = models.JsonRecord.from_dict({"z": 3, "y": 2, "x": 1})
    replies = [
        call_operation("embedding.embed_points", body=models.EmbedRequest(points, model=name))
        for points in ([record], [1, 2, 3])
    ]
    assert replies[0] == replies[1]
    form = models.UploadForm([package.types.File(io.BytesIO(roll_file), "a.joblib")], name=name)
    assert call_operation("models.upload_model", body=form).version == 2
    call_operation("models.activate_version", name, body=models.Activation(version=1))
    assert call_operation("models.describe_model", name).n_neighbors == 9
    call_operation("models.delete_model", name)
    assert name not in [model.name for model in call_operation("models.list_models").models]
