"""Keys, and the cross-site checks that apply when no key is set."""

import re
import stat
from dataclasses import replace

import pytest

from app.storage.store import Store
from app.web.server import resolve_keys
from converter.errors import IsomapError
from tests.app.servers import ADMIN_KEY, EMBED_KEY, METRICS_KEY, make_auth_header

PUBLIC_PATHS = {"/", "/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}


def test_every_route_requires_its_role(keyed_server):
    paths = keyed_server.http.get("/openapi.json").json()["paths"]
    for path, operations in paths.items():
        for method in operations:
            url = re.sub(r"{\w+}", "1", path)
            no_key_status, wrong_key_status, embed_key_status = (
                keyed_server.http.request(method, url, headers={"Authorization": value}).status_code
                for value in ("", "Bearer wrong", f"bearer {EMBED_KEY}")
            )
            accepts_embed_key = path.startswith(("/embed", "/predict", "/v2")) or (
                method,
                path,
            ) == (
                "get",
                "/models/{name}",
            )
            if path in PUBLIC_PATHS:
                assert no_key_status == 200
            else:
                assert (no_key_status, wrong_key_status, embed_key_status == 403) == (
                    401,
                    401,
                    not accepts_embed_key,
                ), (method, path)


def test_metrics_key_reads_only_metrics(keyed_server):
    paths = keyed_server.http.get("/openapi.json").json()["paths"]
    statuses = {
        (method, path): keyed_server.http.request(
            method, re.sub(r"{\w+}", "1", path), headers=make_auth_header(METRICS_KEY)
        ).status_code
        for path in paths.keys() - PUBLIC_PATHS
        for method in paths[path]
    }
    assert statuses.pop(("get", "/metrics")) == 200
    assert set(statuses.values()) == {403}


def test_embed_key_embeds_and_reads_only_input_description(keyed_server):
    headers = make_auth_header(EMBED_KEY)
    assert keyed_server.http.post("/embed?model=roll", json=[1, 2, 3], headers=headers).is_success
    assert keyed_server.http.get("/models/roll", headers=headers).json() == {
        "name": "roll",
        "version": 1,
        "n_features": 3,
        "n_components": 2,
        "feature_names": None,
        "allows_missing": False,
        "text_features": [],
        "prediction": None,
    }
    assert keyed_server.http.get("/models/roll%2Fonnx", headers=headers).status_code == 403
    assert "verified_error" in keyed_server.http.get("/models/roll").json()
    assert ADMIN_KEY not in keyed_server.read_log()


def test_api_key_permits_any_host_header(keyed_server):
    assert keyed_server.http.get("/models", headers={"Host": "isomap.example"}).is_success


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.other.example"},
    ],
)
def test_keyless_server_rejects_cross_site_requests(server, headers):
    for method, path in ("GET", "/models/roll/onnx"), ("DELETE", "/models/x"), ("POST", "/models"):
        assert server.http.request(method, path, headers=headers).status_code == 403
    assert server.http.get("/healthz", headers=headers).is_success


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "[::1]:80", "127.0.0.1"])
def test_keyless_server_accepts_same_origin_requests(server, host):
    assert server.http.get("/models", headers={"Host": host, "Origin": f"http://{host}"}).is_success


@pytest.mark.parametrize(
    ("changes", "generates"),
    [
        ({}, False),
        ({"host": "::1"}, False),
        ({"host": "0.0.0.0"}, True),
        ({"host": ""}, True),
        ({"host": "isomap.example"}, True),
        ({"embed_key": EMBED_KEY}, True),
        ({"metrics_key": METRICS_KEY}, True),
        ({"host": "0.0.0.0", "open": True}, False),
    ],
)
def test_resolve_keys_generates_and_stores_key_when_required(settings, changes, generates, caplog):
    store = Store(settings.store)
    key = resolve_keys(replace(settings, **changes), store).api_key
    assert bool(key) == generates
    if generates:
        path = store.root / "key"
        assert path.read_text().strip() == key == store.get_or_create_api_key()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert str(path) in caplog.text
        assert key not in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"open": True, "api_key": "k"},
        {"open": True, "metrics_key": "k"},
        {"api_key": "k", "embed_key": "k"},
        {"api_key": "k", "metrics_key": "k"},
        {"embed_key": "k", "metrics_key": "k"},
    ],
)
def test_resolve_keys_rejects_conflicting_settings(settings, changes):
    with pytest.raises(IsomapError, match=r"key|KEY"):
        resolve_keys(replace(settings, **changes), Store(settings.store))
