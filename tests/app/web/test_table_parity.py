"""One frame gives one answer through every format and route of the service."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings

from tests.converter.tables.support import (
    FORMAT_BY_NAME,
    convert_to_rows,
    deserialize_table,
    draw_frames,
    fit_category_pipeline,
    make_frame,
    serialize_table,
)
from tests.support import assert_within_bound, compute_expected_embedding

MODEL_NAME = "table-parity"
DATATYPE_BY_KIND = {"b": "BOOL", "i": "INT64", "f": "FP64"}


@pytest.fixture(scope="module")
def client(server):
    server.upload_model(fit_category_pipeline(), MODEL_NAME).raise_for_status()
    yield server.http
    server.http.delete(f"/models/{MODEL_NAME}").raise_for_status()


def post_table(client, model_name, frame, format_name, accept="application/json"):
    headers = {"Content-Type": FORMAT_BY_NAME[format_name].media_types[0], "Accept": accept}
    content = serialize_table(frame, format_name)
    return client.post("/embed", params={"model": model_name}, content=content, headers=headers)


def make_tensor(name, column):
    """As clients do, send a missing value as a bare NaN, or as `str(cell)` among text."""
    datatype = DATATYPE_BY_KIND.get(column.dtype.kind, "BYTES")
    if datatype == "BYTES":
        data = list(map(str, column))
    else:
        data = [None if cell is pd.NA else cell for cell in column.tolist()]
    return {"name": name, "datatype": datatype, "shape": [len(column)], "data": data}


@settings(max_examples=12)
@given(frames=draw_frames())
def test_frame_gives_one_answer_through_every_route(client, frames):
    frame, canonical = frames
    pipeline = fit_category_pipeline()
    expected = compute_expected_embedding(pipeline, canonical)
    responses = [
        client.post("/embed", json={"model": MODEL_NAME, "points": convert_to_rows(frame)}),
        *(
            post_table(client, MODEL_NAME, frame, name)
            for name in sorted(FORMAT_BY_NAME.keys() - {"npy", "xlsx"})
        ),
    ]
    embeddings = [response.raise_for_status().json()["embeddings"] for response in responses]
    request = json.dumps({"inputs": [make_tensor(*item) for item in frame.items()]})
    response = client.post(f"/v2/models/{MODEL_NAME}/infer", content=request)
    output = response.raise_for_status().json()["outputs"][0]
    for embedding in *embeddings, np.reshape(output["data"], output["shape"]):
        assert_within_bound(np.array(embedding), expected, pipeline[-1].embedding_)


def test_label_in_position_of_missing_feature_gives_422(server):
    frame = make_frame(3).rename(columns={"z": "target"})
    response = post_table(server.http, "roll", frame, "csv")
    assert response.status_code == 422
    assert "'target'" in response.json()["detail"]


def test_parquet_reply_joins_with_sliced_frame(server):
    frame = make_frame(4).iloc[1:]
    accept = FORMAT_BY_NAME["parquet"].media_types[0]
    response = post_table(server.http, "roll", frame, "parquet", accept)
    joined = frame.join(deserialize_table(response.content, "parquet"))
    expected = server.embed_points("roll", frame.to_numpy()).json()["embeddings"]
    np.testing.assert_allclose(joined[["isomap0", "isomap1"]], expected)
