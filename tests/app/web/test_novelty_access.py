"""The embed key gets no distance to a training row, in any route, format or error message."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from converter.tables import FORMATS
from tests.app.servers import EMBED_KEY, make_auth_header

EMBED_HEADERS = make_auth_header(EMBED_KEY)
WRITABLE_FORMATS = [table_format for table_format in FORMATS if table_format.writer_name]
TENSOR = {"name": "points", "datatype": "FP64", "shape": [1, 3], "data": [1, 2, 3]}
READERS = {
    "application/json": lambda file: pd.read_json(file, typ="series")["novel"],
    "text/csv": lambda file: pd.read_csv(file)["novel"],
    "application/x-npy": lambda file: np.load(file)[:, -1],
    "application/vnd.apache.parquet": lambda file: pd.read_parquet(file)["novel"],
    "application/vnd.apache.arrow.stream": lambda f: pa.ipc.open_stream(f).read_pandas()["novel"],
}


@pytest.fixture(scope="module")
def points(roll):
    """A training point, and a point far from all of them."""
    return [roll.nbrs_._fit_X[0].tolist(), [100, 100, 100]]


@pytest.mark.parametrize("path", ["/embed", "/predict"])
@pytest.mark.parametrize("padding", [0, 70_000], ids=["small", "bulk"])
def test_embed_key_cannot_request_novelty(keyed_server, path, padding):
    spaces = " " * padding
    for query, request in [
        ("&novelty=true", {"content": "[1,2,3]" + spaces}),
        ("", {"content": '{"points":[1,2,3],"novelty":true}' + spaces}),
        ("", {"files": {"file": ("a.csv", "1,2,3" + spaces)}, "data": {"novelty": "true"}}),
    ]:
        url = f"{path}?model=roll{query}"
        response = keyed_server.http.post(url, headers=EMBED_HEADERS, **request)
        assert response.status_code == 403
        assert "ask for 'novel'" in response.json()["detail"]


@pytest.mark.parametrize("media_type", READERS)
def test_embed_key_gets_novel_flag(keyed_server, points, media_type):
    headers = EMBED_HEADERS | {"Accept": media_type}
    response = keyed_server.http.post("/embed?model=roll&novel=true", json=points, headers=headers)
    assert list(READERS[media_type](io.BytesIO(response.content))) == [False, True]


@pytest.mark.parametrize("table_format", WRITABLE_FORMATS, ids=lambda f: f.name)
def test_novel_flag_is_written_in_every_format(keyed_server, points, table_format):
    headers = EMBED_HEADERS | {"Accept": table_format.media_types[0]}
    plain, flagged = (
        keyed_server.http.post(f"/embed?model=roll&novel={flag}", json=points, headers=headers)
        for flag in ("false", "true")
    )
    assert len(flagged.raise_for_status().content) > len(plain.raise_for_status().content)
    assert b"novelty" not in flagged.content


def test_infer_offers_novelty_only_to_api_key(keyed_server):
    def list_outputs(headers):
        metadata = keyed_server.http.get("/v2/models/roll", headers=headers).json()
        return [output["name"] for output in metadata["outputs"]]

    def request_output(name, headers):
        body = {"inputs": [TENSOR], "outputs": [{"name": name}]}
        return keyed_server.http.post("/v2/models/roll/infer", json=body, headers=headers)

    assert list_outputs({}) == ["embedding", "novelty", "novel"]
    assert list_outputs(EMBED_HEADERS) == ["embedding", "novel"]
    for headers in {}, EMBED_HEADERS:
        response = keyed_server.http.post(
            "/v2/models/roll/infer", json={"inputs": [TENSOR]}, headers=headers
        )
        assert [output["name"] for output in response.json()["outputs"]] == list_outputs(headers)
    assert request_output("novelty", {}).json()["outputs"][0]["data"][0] > 1
    assert request_output("novelty", EMBED_HEADERS).status_code == 403
    assert request_output("novel", EMBED_HEADERS).json()["outputs"] == [
        {"name": "novel", "datatype": "BOOL", "shape": [1], "data": [True]}
    ]


def test_error_message_does_not_depend_on_distance(server, keyed_server, radius_model):
    keyed_server.copy_model("radius", source=server)
    for name, coordinates in ("radius", (50, 77)), ("roll", (1e150, 1e153)):
        first, second = (
            keyed_server.http.post(f"/embed?model={name}", json=[x, 0, 0], headers=EMBED_HEADERS)
            for x in coordinates
        )
        assert first.status_code == 422
        assert first.json()["row"] == 0
        assert first.json() == second.json()
    keyed_server.http.delete("/models/radius").raise_for_status()
