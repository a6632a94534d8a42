"""POST /embed: formats, bad points, and many callers at once."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.datasets import make_swiss_roll

from tests.app.servers import wait_until
from tests.support import assert_within_bound

CSV, NPY = "text/csv", "application/x-npy"
ARROW, PARQUET = "application/vnd.apache.arrow.stream", "application/vnd.apache.parquet"


def encode_npy(array):
    np.save(file := io.BytesIO(), np.asarray(array))
    return file.getvalue()


def encode_arrow(frame):
    table = pa.table(frame)
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return file.getvalue()


CODECS = {
    CSV: (lambda frame: frame.to_csv(index=False), pd.read_csv),
    ARROW: (encode_arrow, lambda file: pa.ipc.open_stream(file).read_pandas()),
    PARQUET: (pd.DataFrame.to_parquet, pd.read_parquet),
}


@pytest.fixture
def frame(roll_points):
    return pd.DataFrame(roll_points, columns=["x", "y", "z"])


@pytest.mark.parametrize("rows", [1, 64, 65, 9000])
def test_embed_matches_sklearn(server, roll, rows):
    points = make_swiss_roll(rows, random_state=rows)[0]
    response = server.embed_points("roll", points).json()
    assert (response.pop("model"), response.pop("version"), [*response]) == (
        "roll",
        1,
        ["embeddings"],
    )
    assert_within_bound(response["embeddings"], roll.transform(points), roll.embedding_)


def test_embed_accepts_zero_points(server):
    assert server.embed_points("roll", []).json()["embeddings"] == []


def test_embed_accepts_records_in_any_key_order(server, radius_model, frame):
    response = server.embed_points("radius", frame[["z", "x", "y"]].to_dict("records")).json()
    assert_within_bound(
        response["embeddings"], radius_model.transform(frame), radius_model.embedding_
    )


def test_json_is_parsed_under_curl_default_content_type(server):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.http.post(
        "/embed?model=roll", content='{"points":[[1,2,3]]}', headers=headers
    )
    assert response.json() == server.embed_points("roll", [[1, 2, 3]]).json()
    body = '{"name": "small", "method": "mlp", "tolerance": 0.1}'
    assert (
        server.http.post("/models/nope/compact", content=body, headers=headers).status_code == 404
    )


@pytest.mark.parametrize("media_type", CODECS)
def test_embed_returns_non_feature_columns(server, radius_model, frame, media_type):
    write, read = CODECS[media_type]
    payload = frame[["z", "y", "x"]].assign(sample=[f"s{row}" for row in frame.index])
    headers = {"Content-Type": media_type, "Accept": media_type}
    response = server.http.post(
        "/embed?model=radius&novelty=true", content=write(payload), headers=headers
    )
    assert (response.headers["content-type"], response.headers["x-model-version"]) == (
        media_type,
        "1",
    )
    table = read(io.BytesIO(response.content))
    assert list(table) == ["sample", "isomap0", "isomap1", "novelty"]
    assert list(table["sample"]) == list(payload["sample"])
    assert_within_bound(
        table[["isomap0", "isomap1"]], radius_model.transform(frame), radius_model.embedding_
    )


@pytest.mark.parametrize("copies", [1, 100])
def test_embed_accepts_multipart_file(server, radius_model, frame, copies):
    payload = pd.concat([frame] * copies).to_csv(index=False)
    fields = {"model": "radius", "version": "", "novelty": "true"}
    response = server.http.post("/embed", files={"file": ("New.CSV", payload)}, data=fields).json()
    assert len(response["novelty"]) == copies * len(frame)
    assert_within_bound(
        response["embeddings"][-50:], radius_model.transform(frame), radius_model.embedding_
    )


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("a.csv", {"modle": ""}, "'modle' is not a field"),
        ("a.csv", {"novelty": ["true", "false"]}, "'novelty' is given twice"),
        ("a.csv", {"model": "radius"}, "'roll' in the query and 'radius' in the form"),
        ("a.png", {}, "'a.png' is not named as a table"),
    ],
)
def test_embed_rejects_invalid_form(server, name, fields, cause):
    response = server.http.post("/embed?model=roll", files={"file": (name, "1,2,3")}, data=fields)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


def test_latency_metric_has_model_and_version_labels(server):
    before = server.read_metric("isomap_model_seconds_count", model="roll", version="1")
    server.embed_points("roll", [[1, 2, 3]]).raise_for_status()
    assert server.read_metric("isomap_model_seconds_count", model="roll", version="1") == before + 1


def test_embed_reads_and_writes_npy(server, roll):
    points = make_swiss_roll(5000, random_state=2)[0]
    headers = {"Content-Type": NPY, "Accept": NPY}
    response = server.http.post("/embed?model=roll", content=encode_npy(points), headers=headers)
    assert_within_bound(
        np.load(io.BytesIO(response.content)), roll.transform(points), roll.embedding_
    )


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("text/html, */*", "application/json"),
        (f"{CSV};q=0.5, {NPY};q=0.75", NPY),
        (f"application/json;q=0.9, {CSV}", CSV),
        (f"{CSV};q=0", "application/json"),
    ],
)
def test_accept_header_selects_output_format(server, accept, chosen):
    response = server.http.post("/embed?model=roll", json=[[1, 2, 3]], headers={"Accept": accept})
    assert response.headers["content-type"] == chosen


def test_novelty_is_returned_and_counted(server, roll):
    before = server.read_metric("isomap_novel_points_total", model="roll")
    points = [roll.nbrs_._fit_X[0].tolist(), [100, 100, 100]]
    known, far = server.embed_points("roll", points, novelty=True).json()["novelty"]
    spacing = server.http.get("/models/roll").json()["spacing"]
    assert known == pytest.approx(0, abs=1e-6)
    assert far == pytest.approx(roll.nbrs_.kneighbors(points)[0][1, 0] / spacing, rel=1e-5)
    assert server.read_metric("isomap_novel_points_total", model="roll") == before + 1


@pytest.mark.parametrize(
    "row",
    [
        "[1,2]",
        "[1,2,3,4]",
        "[1,2,null]",
        "[1,2,NaN]",
        "[1,2,Infinity]",
        '[1,2,"3"]',
        "[1,2,[3]]",
        "[1e300,1e300,1e300]",
    ],
)
def test_embed_error_names_invalid_row(server, row):
    response = server.http.post("/embed", content=f'{{"model":"roll","points":[[1,2,3],{row}]}}')
    assert (response.status_code, response.json()["row"]) == (422, 1)
    assert response.json()["detail"].startswith("row 1 ")


def test_embed_error_locates_row_without_neighbors(server, radius_model, frame):
    points = np.tile(frame, (200, 1))
    points[9000] = 500
    assert server.embed_points("radius", points).json()["row"] == 9000
    body, headers = "x,y,z\n\n500,500,500\n", {"Content-Type": CSV}
    response = server.http.post("/embed?model=radius", content=body, headers=headers)
    assert response.json()["detail"].startswith("line 3 ")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("", 422, "not valid"),
        ("[" * 10**6 + "]" * 10**6, 422, "nested"),
        ('{"model":"roll"}', 422, "'points' is missing"),
        ('{"model":"nope","points":[]}', 404, "no model 'nope'"),
        ('{"model":7,"points":[]}', 422, "'model' is 7"),
        ('{"model":"roll","version":0,"points":[]}', 422, "'version' is 0"),
        ('{"model":"roll","verison":1,"points":[]}', 422, "'verison' is not a field"),
        ('{"points":[]}', 422, "name one"),
    ],
    ids=range(8),
)
def test_embed_rejects_invalid_json_body(server, radius_model, body, status, cause):
    response = server.http.post("/embed", content=body)
    assert response.status_code == status
    assert cause in response.json()["detail"]


@pytest.mark.parametrize("headers", [{"Content-Type": "image/png"}, {"Content-Encoding": "gzip"}])
def test_embed_rejects_unsupported_type_and_encoding(server, headers):
    assert server.http.post("/embed", content=b"x", headers=headers).status_code == 415


def test_batching_isolates_rows_and_errors(server, radius_model, frame):
    rng, reference = np.random.default_rng(0), radius_model.transform(frame)
    batch_count = server.read_metric("isomap_batch_rows_count", model="radius")
    calls = [(rng.integers(50, size=rng.integers(1, 5)), call % 7 == 0) for call in range(200)]
    bodies = [
        {"model": "radius", "points": frame.to_numpy()[rows].tolist() + [[500, 0, 0]] * is_invalid}
        for rows, is_invalid in calls
    ]
    for (rows, is_invalid), (status, response) in zip(
        calls, server.post_concurrently(bodies), strict=True
    ):
        if is_invalid:
            assert (status, response["row"]) == (422, len(rows))
        else:
            assert_within_bound(response["embeddings"], reference[rows], radius_model.embedding_)
    assert (
        server.read_metric("isomap_batch_rows_count", model="radius") - batch_count < len(calls) / 2
    )


@pytest.mark.parametrize("size", [100, 3_000, 9_000])
def test_batching_isolates_large_requests(server, radius_model, frame, size):
    row_indices = np.random.default_rng(size).integers(50, size=(4, size))
    bodies = [
        {"model": "radius", "points": frame.to_numpy()[rows].tolist()} for rows in row_indices
    ]
    bodies[2]["points"][-1] = [500, 0, 0]
    with ThreadPoolExecutor(4) as pool:
        responses = list(
            pool.map(lambda body: server.http.post("/embed", json=body).json(), bodies)
        )
    assert responses[2]["row"] == size - 1
    for call in 0, 1, 3:
        expected = radius_model.transform(frame)[row_indices[call]]
        assert_within_bound(responses[call]["embeddings"], expected, radius_model.embedding_)


def test_bulk_request_does_not_block_and_is_cancelled_on_disconnect(server):
    def count_processed_rows():
        return server.read_metric("isomap_batch_rows_sum", model="roll")

    before, body = count_processed_rows(), encode_npy(np.ones((1_000_000, 3), np.float32))
    with server.begin_post(
        "/embed?model=roll", body, {"Content-Type": NPY, "X-Request-ID": "gone"}
    ):
        wait_until(lambda: count_processed_rows() > before)
        assert server.embed_points("roll", [[1, 2, 3]]).is_success
        assert server.http.get("/healthz").is_success
    assert server.wait_for_access_log("gone")["status"] == 499
    assert count_processed_rows() - before < 1_000_000


def test_busy_model_does_not_block_other_models(server, radius_model, frame):
    def count_processed_rows():
        return server.read_metric("isomap_batch_rows_sum", model="roll") - before

    before = server.read_metric("isomap_batch_rows_sum", model="roll")
    body, headers = (
        encode_npy(np.ones((500_000, 3), np.uint8)),
        {"Content-Type": NPY, "Accept": NPY},
    )
    with ExitStack() as calls:
        for _ in range(10):
            calls.enter_context(server.begin_post("/embed?model=roll", body, headers))
        wait_until(count_processed_rows)
        body = encode_npy(np.tile(frame, (100, 1)))
        assert server.http.post("/embed?model=radius", content=body, headers=headers).is_success
        assert count_processed_rows() < 4 * 500_000  # It did not wait for a slot of the busy model.
