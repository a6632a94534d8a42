"""POST /predict and the same outputs under /v2, against scikit-learn's own pipeline."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_swiss_roll
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.app.servers import EMBED_KEY, make_auth_header
from tests.support import assert_within_bound


def make_table(count, seed):
    points, position = make_swiss_roll(count, random_state=seed)
    frame = pd.DataFrame(points, columns=["x", "y", "z"])
    frame.insert(1, "site", np.where(points[:, 1] > 10, "north", "süd"))
    return frame, position


NEW_ROWS = make_table(40, seed=1)[0]


@pytest.fixture(scope="module")
def pipeline(server, keyed_server):
    """A pipeline with a text feature and text classes, which is served as "sites"."""
    frame, position = make_table(300, seed=0)
    columns = make_column_transformer((OneHotEncoder(), ["site"]), remainder="passthrough")
    pipeline = make_pipeline(columns, Isomap(n_neighbors=10), LogisticRegression(alpha=100))
    pipeline.fit(frame, np.array(["inner", "middle", "äußere"])[np.digitize(position, [8, 11])])
    server.upload_model(pipeline, "sites").raise_for_status()
    keyed_server.copy_model("sites", source=server)
    yield pipeline
    keyed_server.http.delete("/models/sites")


def post_prediction(server, query="", **request):
    return server.http.post(f"/predict?model=sites{query}", **request)


@pytest.mark.parametrize("copies", [1, 250], ids=["on the event loop", "in several batches"])
def test_predict_matches_sklearn(keyed_server, pipeline, copies):
    before = keyed_server.read_metric("isomap_points_total", model="sites")
    body = {
        "points": NEW_ROWS.to_dict("records") * copies,
        "probabilities": True,
        "embeddings": True,
    }
    response = post_prediction(keyed_server, "&novelty=true", json=body).raise_for_status().json()
    assert response["predictions"] == pipeline.predict(NEW_ROWS).tolist() * copies
    assert response["classes"] == pipeline.classes_.tolist()
    np.testing.assert_allclose(
        response["probabilities"][-40:], pipeline.predict_proba(NEW_ROWS), atol=1e-4
    )
    embeddings = np.array(response["embeddings"][-40:])
    assert_within_bound(embeddings, pipeline[:-1].transform(NEW_ROWS), pipeline[1].embedding_)
    assert len(response["novelty"]) == 40 * copies
    assert keyed_server.read_metric("isomap_points_total", model="sites") == before + 40 * copies


def test_predict_returns_only_predictions_by_default(keyed_server, pipeline):
    response = post_prediction(
        keyed_server, json=NEW_ROWS.iloc[0].tolist(), headers=make_auth_header(EMBED_KEY)
    )
    assert response.json() == {
        "model": "sites",
        "version": 1,
        "predictions": pipeline.predict(NEW_ROWS[:1]).tolist(),
    }
    assert keyed_server.read_metric("isomap_request_seconds_count", route="/predict", status="200")


def test_predict_returns_id_column(keyed_server, pipeline):
    csv = NEW_ROWS.rename_axis("id").to_csv()
    response = post_prediction(
        keyed_server,
        files={"file": ("new.csv", csv)},
        data={"probabilities": "true"},
        headers={"Accept": "text/csv"},
    )
    actual = pd.read_csv(io.BytesIO(response.raise_for_status().content))
    assert list(actual) == ["id", "prediction", *(f"probability_{c}" for c in pipeline.classes_)]
    assert actual["id"].tolist() == list(range(40))
    assert actual["prediction"].tolist() == pipeline.predict(NEW_ROWS).tolist()


def test_predict_batch_isolates_errors(server):
    points, position = make_swiss_roll(400, random_state=0)
    targets = np.column_stack([position, points[:, 1]])
    regressor = make_pipeline(Isomap(n_neighbors=10), Ridge()).fit(points, targets)
    server.upload_model(regressor, "regressor").raise_for_status()
    rows = [[1, 2, 3], [1e200, 0, 0], [[1, 2, 3], [None, 0, 0]], [6, 10, 0]]
    first, far, missing, last = server.post_concurrently(rows, "/predict?model=regressor")
    assert server.read_metric("isomap_batch_rows_count", model="regressor") == 1
    assert server.read_metric("isomap_points_total", model="regressor") == 2
    assert far[1]["detail"].startswith("row 0 has no distance")
    assert missing[1]["detail"].startswith("row 1 has a missing value")
    actual = first[1]["predictions"] + last[1]["predictions"]
    np.testing.assert_allclose(actual, regressor.predict(rows[::3]), atol=1e-4)
    error_response = server.http.post("/predict?model=regressor&probabilities=true", json=rows[0])
    assert "Ridge gives no probabilities" in error_response.json()["detail"]


def encode_columns(frame):
    """As MLServer's `PandasCodec` sends a DataFrame."""
    text = {"datatype": "BYTES", "parameters": {"content_type": "str"}}
    return [
        {"name": name, "shape": [len(frame), 1], "data": column.tolist()}
        | (text if name == "site" else {"datatype": "FP64", "parameters": None})
        for name, column in frame.items()
    ]


def test_infer_accepts_one_tensor_per_column(keyed_server, pipeline):
    def post_inference(inputs):
        body = {"inputs": inputs, "parameters": {"content_type": "pd"}, "outputs": None}
        return keyed_server.http.post("/v2/models/sites/infer", json=body).json()

    x, site, y, z = encode_columns(NEW_ROWS)
    quoted = {
        "data": list(map(json.dumps, NEW_ROWS.site)),
        "parameters": {"content_type": "pd_json"},
    }
    for inputs in [z, y, site, x], [x, site | quoted, y, z]:
        assert post_inference(inputs)["outputs"][0]["data"] == pipeline.predict(NEW_ROWS).tolist()
    for inputs, cause in [
        ([x, site, y], "'z'"),
        ([x, site, y, z, z], "'z' is given twice"),
        ([x, site, y, encode_columns(NEW_ROWS[:3])[3]], "has shape [3, 1], not [40]"),
        ([x, x | {"name": "site"}, y, z], "in column 'site', which the model was not fitted on"),
        ([site | {"name": "x"}, site, y, z], "takes numbers"),
    ]:
        assert cause in post_inference(inputs)["error"]


def test_inverse_and_interpolate_decode_text_features(keyed_server, pipeline):
    start, end = NEW_ROWS[:2].to_dict("records")
    path = keyed_server.http.post(
        "/interpolate?model=sites", json={"start": start, "end": end}
    ).json()
    assert path["points"][0] == pytest.approx(list(start.values()))
    inverse = keyed_server.http.post(
        "/inverse?model=sites", json={"embeddings": path["embeddings"]}
    )
    assert {point[1] for point in inverse.json()["points"]} <= {"north", "süd"}


def test_predict_rejects_invalid_requests(keyed_server, pipeline):
    tensor = {"name": "x", "datatype": "FP64", "shape": [1, 3], "data": [1, 2, 3]}
    inference = {"inputs": [tensor], "outputs": [{"name": "prediction"}]}
    for url, body, cause in [
        ("/predict?model=roll", [1, 2, 3], "has no predictor"),
        ("/v2/models/roll/infer", inference, "has no predictor"),
        ("/predict?model=sites", [1, "west", 2, 3], "'west' in column 'site'"),
        ("/embed?model=sites&probabilities=true", [], "'probabilities' is not a field"),
    ]:
        response = keyed_server.http.post(url, content=json.dumps(body))
        assert response.status_code == 422
        assert cause in response.json()["detail"]


@pytest.mark.parametrize("binary", [True, False])
def test_triton_client_receives_outputs_declared_in_metadata(keyed_server, pipeline, binary):
    with triton.InferenceServerClient(f"127.0.0.1:{keyed_server.port}") as client:
        metadata = client.get_model_metadata("sites", headers=make_auth_header(EMBED_KEY))
        inputs = [
            triton.InferInput(tensor["name"], [40], tensor["datatype"]).set_data_from_numpy(
                NEW_ROWS[tensor["name"]].to_numpy(), binary
            )
            for tensor in metadata["inputs"]
        ]
        requested = [
            triton.InferRequestedOutput(out["name"], binary) for out in metadata["outputs"]
        ]
        result = client.infer(
            "sites", inputs, outputs=requested, headers=make_auth_header(EMBED_KEY)
        )
        default_result = client.infer("sites", inputs, headers=make_auth_header(EMBED_KEY))
    for declared, actual in zip(metadata["outputs"], result.get_response()["outputs"], strict=True):
        assert (actual["datatype"], actual["shape"]) == (
            declared["datatype"],
            [40, *declared["shape"][1:]],
        )
    probabilities = result.as_numpy("probabilities")
    np.testing.assert_allclose(probabilities, pipeline.predict_proba(NEW_ROWS), atol=1e-4)
    default_names = [output["name"] for output in default_result.get_response()["outputs"]]
    assert default_names == ["prediction", "probabilities", "embedding", "novel"]
    assert default_names == [output["name"] for output in metadata["outputs"]]
    labels = [label.decode() for label in default_result.as_numpy("prediction")]
    assert labels == pipeline.predict(NEW_ROWS).tolist()


def test_grpc_predicts_from_text_and_numeric_columns(keyed_server, pipeline):
    inputs = [
        triton_grpc.InferInput(name, [40], "BYTES" if name == "site" else "FP64")
        for name in NEW_ROWS
    ]
    for tensor in inputs:
        tensor.set_data_from_numpy(NEW_ROWS[tensor.name()].to_numpy())
    with triton_grpc.InferenceServerClient(keyed_server.grpc_address) as client:
        result = client.infer("sites", inputs, headers={"authorization": f"Bearer {EMBED_KEY}"})
    labels = [label.decode() for label in result.as_numpy("prediction")]
    assert labels == pipeline.predict(NEW_ROWS).tolist()
    probabilities = result.as_numpy("probabilities")
    np.testing.assert_allclose(probabilities, pipeline.predict_proba(NEW_ROWS), atol=1e-4)
