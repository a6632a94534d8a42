"""POST /inverse, /interpolate and /models/{name}/compact."""

import numpy as np
import pytest

from converter import Embedder
from tests.app.servers import EMBED_KEY, make_auth_header

ENDPOINTS = {"start": [6.3, 10, 0], "end": [-9.4, 5, 0]}


@pytest.fixture(scope="module")
def embedder(roll):
    return Embedder(roll)


def post_json(server, path, model="roll", **body):
    return server.http.post(path, json={"model": model, **body})


def start_compaction(server, name, method, tolerance, source="roll"):
    body = {"name": name, "method": method, "tolerance": tolerance}
    return server.http.post(f"/models/{source}/compact", json=body)


def test_inverse_matches_embedder(server, embedder):
    coordinates = np.random.default_rng(0).normal(0, 10, (5000, 2))
    response = post_json(server, "/inverse", embeddings=coordinates.tolist()).json()
    assert (response["model"], response["version"]) == ("roll", 1)
    assert np.allclose(response["points"], embedder.inverse_transform(coordinates))
    record = {"isomap1": coordinates[0, 1], "isomap0": coordinates[0, 0]}
    assert np.allclose(
        post_json(server, "/inverse", embeddings=record).json()["points"], response["points"][0]
    )
    assert post_json(server, "/inverse", embeddings=[]).json()["points"] == []


def test_interpolate_matches_embedder(server, embedder):
    response = post_json(server, "/interpolate", **ENDPOINTS, steps=7).json()
    expected = embedder.interpolate(**ENDPOINTS, steps=7)
    assert np.allclose(response["points"], expected.points)
    assert np.allclose(response["embeddings"], expected.embeddings)


def test_interpolate_accepts_records(server, radius_model):
    start, end = {"z": 0, "y": 10, "x": 6.3, "id": "a"}, ENDPOINTS["end"]
    points = post_json(server, "/interpolate", "radius", start=start, end=end).json()["points"]
    assert (len(points), points[0], points[-1]) == (10, ENDPOINTS["start"], end)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/inverse", {}, 422, "'embeddings' is missing"),
        ("/inverse", {"embeddings": [[1, 2], [1, 2, 3]]}, 422, "row 1 has 3 values"),
        ("/inverse", {"embeddings": [[1, None]]}, 422, "row 0 has a missing value"),
        ("/inverse", {"embeddings": [[1, 1e308]]}, 422, "row 0 is too far"),
        ("/inverse", {"embeddings": [[1, 2]], "model": "none"}, 404, "no model 'none'"),
        ("/interpolate", {"start": [1, 2, 3]}, 422, "'end' is missing"),
        ("/interpolate", ENDPOINTS | {"start": [1, 2]}, 422, "'start' has 2 values"),
        ("/interpolate", ENDPOINTS | {"start": []}, 422, "'start' has 0 "),
        ("/interpolate", ENDPOINTS | {"end": [1e308, 0, 0]}, 422, "'end' has no distance"),
        ("/interpolate", ENDPOINTS | {"steps": 1}, 422, "'steps' is 1"),
        ("/interpolate", ENDPOINTS | {"steps": 10**9}, 422, "10000"),
    ],
)
def test_inverse_and_interpolate_reject_invalid_requests(server, path, body, status, message):
    response = post_json(server, path, **body)
    assert response.status_code == status
    assert message in response.json()["detail"]


@pytest.mark.parametrize("path", ["/inverse", "/interpolate", "/models/roll/compact"])
def test_derived_routes_reject_embed_key(keyed_server, path):
    assert (
        keyed_server.http.post(path, json={}, headers=make_auth_header(EMBED_KEY)).status_code
        == 403
    )


@pytest.mark.parametrize(("method", "tolerance"), [("landmarks", 0.02), ("mlp", 2)])
def test_compact_publishes_separate_approximate_model(server, roll, roll_points, method, tolerance):
    name = f"derived-{method}"
    started = start_compaction(server, name, method, tolerance)
    assert started.status_code == 202
    job = server.wait_for_job(started.json()["id"])
    assert (job["state"], job["model"], job["version"]) == ("done", name, 1), job
    declared = server.http.get(f"/models/{name}").json()["approximation"]
    assert declared == job["result"]
    assert declared["median_error"] < declared["p99_error"] <= tolerance
    actual = server.embed_points(name, roll_points).json()["embeddings"]
    errors = abs(actual - roll.transform(roll_points)) / roll.embedding_.std(axis=0)
    assert np.median(errors.max(axis=1)) < 2 * declared["median_error"]
    assert server.http.get("/models/roll").json()["versions"] == [1]
    assert post_json(server, "/inverse", name, embeddings=[0, 0]).is_success == (
        method == "landmarks"
    )
    assert "approximate already" in start_compaction(server, "derived-twice", method, 1, name).text


def test_compact_job_fails_for_unreachable_tolerance(server):
    job = server.wait_for_job(
        start_compaction(server, "derived-failed", "landmarks", 1e-7).json()["id"]
    )
    assert job["state"] == "failed"
    assert "the best error reached is" in job["error"]
    assert server.http.get("/models/derived-failed").status_code == 404


@pytest.mark.parametrize(
    ("name", "method", "tolerance", "message"),
    [
        ("roll", "landmarks", 0.1, "never replaces"),
        ("../small", "landmarks", 0.1, "cannot name a model"),
        ("small", "pruning", 0.1, "'landmarks' or 'mlp'"),
        ("small", "mlp", 0, "greater than 0"),
    ],
)
def test_compact_rejects_invalid_options_before_starting_job(
    server, name, method, tolerance, message
):
    response = start_compaction(server, name, method, tolerance)
    assert response.status_code == 422
    assert message in response.json()["detail"]
