"""The Open Inference Protocol, through Triton's own client."""

import json

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support import assert_within_bound

MATRIX = {"name": "any", "datatype": "FP64", "shape": [2, 3], "data": [1, 2, 3, 4, 5, 6]}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def make_input(points, binary=True):
    tensor = triton.InferInput("points", points.shape, np_to_triton_dtype(points.dtype))
    return tensor.set_data_from_numpy(points, binary_data=binary)


def test_triton_client_reads_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("roll", "1")
    assert not client.is_model_ready("roll", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("roll")
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [{"name": "points", "datatype": "FP64", "shape": [-1, 3]}]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
@pytest.mark.parametrize("binary", [True, False])
def test_infer_matches_sklearn(client, roll, roll_points, dtype, binary):
    points = np.tile(roll_points, (100, 1)).astype(dtype)
    outputs = [
        triton.InferRequestedOutput("novelty", binary_data=not binary),
        triton.InferRequestedOutput("embedding", binary_data=binary),
    ]
    result = client.infer("roll", [make_input(points, binary)], "1", outputs, request_id="mine")
    assert result.get_response()["id"] == "mine"
    assert ("data" in result.get_output("embedding")) != binary
    assert result.as_numpy("novelty").shape == (5000,)
    reference = roll.transform(points[:50].astype(float))
    assert_within_bound(result.as_numpy("embedding")[-50:], reference, roll.embedding_)


def test_infer_returns_embedding_by_default(client, server, roll_points):
    actual = client.infer("roll", [make_input(roll_points)]).as_numpy("embedding")
    assert actual.tolist() == server.embed_points("roll", roll_points).json()["embeddings"]


def test_triton_client_receives_error_message(client):
    with pytest.raises(InferenceServerException, match="row 1 "):
        client.infer("roll", [make_input(np.array([[1, 2, 3], [1, 2, np.nan]]))])
    with pytest.raises(InferenceServerException, match="no model 'nope'"):
        client.infer("nope", [make_input(np.ones((1, 3)))])


def post_inference(server, *inputs, model="roll", **fields):
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})


def get_output_data(response):
    assert response.is_success, response.text
    return {output["name"]: output["data"] for output in response.json()["outputs"]}


@pytest.mark.parametrize(
    ("changes", "points"),
    [
        ({"data": [[1, 2, 3], [4, 5, 6]]}, [[1, 2, 3], [4, 5, 6]]),
        ({"data": [1, 2, 3], "shape": [3], "name": "[any]"}, [[1, 2, 3]]),
        ({"data": [], "shape": [0, 3]}, []),
        ({"data": [True, False, 1], "shape": [1, 3], "datatype": "BOOL"}, [[1, 0, 1]]),
        ({"data": [255, 0, 1.0], "shape": [1, 3], "datatype": "UINT8"}, [[255, 0, 1]]),
    ],
)
def test_infer_accepts_json_tensor_layouts(server, changes, points):
    response = post_inference(
        server, MATRIX | changes | {"parameters": None}, parameters=None, outputs=None
    )
    expected = np.ravel(server.embed_points("roll", points).json()["embeddings"])
    assert get_output_data(response)["embedding"] == expected.tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": [1, 2, 3]}, "has 3 values, and its shape is [2, 3]"),
        ({"data": [[1, 2], [3, 4], [5, 6]]}, "is not nested as its shape"),
        ({"data": [[1, 2], [3, 4, 5, 6]]}, "is not nested as its shape"),
        ({"data": [[1, 2, 3], 4]}, "is not nested as its shape"),
        ({"data": [[1, 2, 3], [4, 5, [6]]]}, "holds [6], which is not FP64"),
        ({"data": [1, [2, 3], [], 4, 5, 6]}, "holds [2,3], which is not FP64"),
        ({"data": [1, 2, 3, 4, 5, "6"]}, 'holds "6", which is not FP64'),
        ({"data": [1, 2, 3, 4, 5, True]}, "holds true, which is not FP64"),
        ({"data": [1, 2, 3, 4, 5, None]}, "row 1 has a missing value"),
        ({"data": [1, 2, 3, 4, 5, 6.3], "datatype": "UINT8"}, "holds 6.3, which is not UINT8"),
        ({"data": [1, 2, 3, 4, 5, -10], "datatype": "UINT8"}, "holds -10, which is not UINT8"),
        ({"data": [1, 2, 3, 4, 5, 999], "datatype": "UINT8"}, "holds 999, which is not UINT8"),
        ({"data": [1, 2, 3, 4, 5, 1e39], "datatype": "FP32"}, "holds 1e+39, which is not FP32"),
        ({"datatype": "BOOL"}, "holds 2, which is not BOOL"),
        ({"datatype": "BYTES"}, "holds 1, which is not BYTES"),
        ({"datatype": "FP8"}, "has the datatype 'FP8'"),
        ({"data": None}, "has no list"),
        ({"shape": [3, 2]}, "row 0 has 2 values"),
        ({"shape": [10**12, 3]}, "1,000,000,000,000 rows"),
        ({"shap": [2, 3]}, "'inputs.0.shap' is not a field"),
        ({"parameters": {"binary_data_size": 48}}, "has binary_data_size 48"),
    ],
)
def test_infer_rejects_inconsistent_tensor(server, changes, cause):
    response = post_inference(server, MATRIX | changes)
    assert response.is_client_error
    assert cause in response.json()["error"]


@pytest.mark.parametrize("padding", [0, 70_000], ids=["small", "bulk"])
def test_infer_resolves_version_and_route_label(server, padding):
    body = json.dumps({"inputs": [MATRIX]}) + " " * padding
    labels = {"route": "/v2/models/{name}/versions/{version}/infer", "status": "200"}
    before = server.read_metric("isomap_request_seconds_count", **labels)
    responses = [
        server.http.post(f"/v2/models/roll/versions/{number}/infer", content=body)
        for number in (1, 2, 0)
    ]
    assert responses[0].json()["model_version"] == "1"
    assert "has no version 2" in responses[1].json()["error"]
    assert "'version' is '0'" in responses[2].json()["error"]
    assert server.read_metric("isomap_request_seconds_count", **labels) == before + 1


def test_infer_rejects_conflicting_model_name(server):
    assert post_inference(server, MATRIX, model_name="roll").is_success
    assert (
        "'roll' in the path and 'b'"
        in post_inference(server, MATRIX, model_name="b").json()["error"]
    )
