"""Limits of size, queue length and memory."""

import pickle
import select
import socket
import zlib

import numpy as np
import pandas as pd
import pytest

from tests.app.servers import list_mapped_files, wait_until

MAX_BODY_BYTES = 200_000


@pytest.fixture(scope="module")
def limited_server(create_server_with_roll):
    server = create_server_with_roll(
        *("--max-body", "200kB", "--max-rows", 6000, "--max-queue", 4, "--max-loaded", 1),
        env={"ISOMAP_MAX_UPLOAD": "2MB", "ISOMAP_MAX_UNPACKED": "3MB"},
    ).start()
    yield server
    server.stop()


def test_model_option_defaults_to_only_model(limited_server):
    assert (
        limited_server.http.post("/embed", json={"points": [[1, 2, 3]]}).json()["model"] == "roll"
    )


def test_staged_model_does_not_count_as_default(limited_server, other_roll):
    limited_server.upload_model(other_roll, "staged", activate=False).raise_for_status()
    assert (
        "no active version" in limited_server.embed_points("staged", [[1, 2, 3]]).json()["detail"]
    )
    assert limited_server.embed_points(None, [[1, 2, 3]]).json()["model"] == "roll"
    models = limited_server.http.get("/models").json()["models"]
    assert {model["name"]: model["active"] for model in models} == {"staged": False, "roll": True}
    limited_server.http.delete("/models/staged").raise_for_status()


@pytest.mark.parametrize(
    ("path", "option"), [("/embed", "--max-body"), ("/models", "--max-upload")]
)
def test_oversized_body_is_rejected_before_it_ends(limited_server, path, option):
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    start = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + bytes(2_100_000)
    for headers, payload in [
        (form | {"Content-Length": 10**12}, b""),
        (form | {"Transfer-Encoding": "chunked"}, b"%x\r\n%s\r\n" % (len(start), start)),
    ]:
        with limited_server.begin_post(path, payload, headers) as connection:
            response = connection.getresponse()
            assert response.status == 413
            assert option in response.read().decode()


def test_oversized_headers_are_rejected(limited_server):
    with socket.create_connection(("127.0.0.1", limited_server.port), timeout=120) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: ".ljust(2**20 + 1, b"x"))
        assert b"headers are over the limit" in connection.recv(1000)


def test_max_rows_limits_request(limited_server):
    assert limited_server.embed_points("roll", np.ones((6000, 3))).is_success
    response = limited_server.embed_points("roll", np.ones((6001, 3)))
    assert response.status_code == 413
    assert "6,001 rows" in response.json()["detail"]


def test_max_body_limits_response_size(limited_server):
    def get_status(path, **body):
        return limited_server.http.post(path, json={"model": "roll", **body}).status_code

    max_rows = MAX_BODY_BYTES // (8 * (3 + 2))  # A point and an embedding, as float64.
    assert get_status("/inverse", embeddings=[[0, 0]] * max_rows) == 200
    assert get_status("/inverse", embeddings=[[0, 0]] * (max_rows + 1)) == 413
    assert get_status("/interpolate", start=[1, 2, 3], end=[4, 5, 6], steps=max_rows + 1) == 413


def test_management_route_rejects_large_body(limited_server):
    response = limited_server.http.post("/models/roll/compact", content=b"{}".ljust(MAX_BODY_BYTES))
    assert response.status_code == 413
    assert "takes no points" in response.json()["detail"]


def test_unpacked_size_is_limited(limited_server):
    frame = pd.DataFrame({"x": 1.0, "y": 2.0, "z": 3.0, "note": [f"{n:9000}" for n in range(900)]})
    headers = {"Content-Type": "application/vnd.apache.parquet"}
    body = frame.to_parquet(compression="zstd")
    assert len(body) < MAX_BODY_BYTES
    assert (
        limited_server.http.post("/embed?model=roll", content=body, headers=headers).status_code
        == 413
    )
    response = limited_server.upload_model(zlib.compress(pickle.dumps(bytes(10**7))), "bomb")
    assert response.is_client_error
    assert "3,000,000 bytes" in response.json()["detail"]


def test_full_queue_rejects_requests_then_recovers(limited_server):
    responses = limited_server.post_concurrently([{"model": "roll", "points": [[1, 2, 3]]}] * 40)
    assert {status for status, _ in responses} == {200, 429}
    assert limited_server.embed_points("roll", [[1, 2, 3]]).is_success


def test_bulk_overload_does_not_affect_small_requests(limited_server):
    def post_bulk_body():
        return limited_server.http.post(
            "/embed?model=roll", content=b"[[1,2,3]]".ljust(MAX_BODY_BYTES)
        )

    stalled = [
        limited_server.begin_post(
            "/embed", bytes(MAX_BODY_BYTES - 1), {"Content-Length": MAX_BODY_BYTES}
        )
        for _ in range(5)
    ]
    try:
        [rejected_socket] = select.select([connection.sock for connection in stalled], [], [], 60)[
            0
        ]
        response = next(
            connection for connection in stalled if connection.sock is rejected_socket
        ).getresponse()
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert limited_server.http.get("/healthz").is_success
        assert limited_server.embed_points("roll", [[1, 2, 3]]).is_success
    finally:
        for connection in stalled:
            connection.close()
    wait_until(lambda: post_bulk_body().is_success)


def test_max_loaded_evicts_and_reloads_models(limited_server):
    def list_loaded_models():
        return [
            m["name"] for m in limited_server.http.get("/models").json()["models"] if m["loaded"]
        ]

    before = limited_server.embed_points("roll", [[1, 2, 3]]).json()
    limited_server.copy_model("roll", "other")
    limited_server.embed_points("other", [[1, 2, 3]]).raise_for_status()
    assert list_loaded_models() == ["other"]
    assert limited_server.embed_points("roll", [[1, 2, 3]]).json() == before
    assert list_loaded_models() == ["roll"]
    assert limited_server.read_metric("isomap_loaded_models") == 1
    assert not list_mapped_files(limited_server.process.pid, "/other/")
    limited_server.http.delete("/models/other").raise_for_status()
