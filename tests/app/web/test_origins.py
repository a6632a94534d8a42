"""--allow-origin, and browser caching."""

from dataclasses import replace

import click
import pytest

from app.cli.serve import parse_origin
from app.errors import AuthorizationError
from app.web.auth import Authorizer, Role
from tests.app.servers import EMBED_KEY, LISTED_ORIGIN, make_auth_header

ALLOW_ORIGIN = "access-control-allow-origin"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization, content-type",
    "Authorization": "",
}


def test_cors_permits_allowed_origin(keyed_server):
    origin_header = {"Origin": LISTED_ORIGIN}
    preflight = keyed_server.http.options("/embed", headers=origin_header | PREFLIGHT)
    assert (preflight.status_code, preflight.headers[ALLOW_ORIGIN]) == (200, LISTED_ORIGIN)
    for key, status in (EMBED_KEY, 200), ("wrong", 401):
        response = keyed_server.http.post(
            "/embed?model=roll", json=[1, 2, 3], headers=origin_header | make_auth_header(key)
        )
        assert (response.status_code, response.headers[ALLOW_ORIGIN]) == (status, LISTED_ORIGIN)
        assert "X-Model-Version" in response.headers["access-control-expose-headers"]


def test_cors_headers_are_omitted_for_other_origins(keyed_server):
    origin_header = {"Origin": LISTED_ORIGIN + ".other.example"}
    preflight = keyed_server.http.options("/embed", headers=origin_header | PREFLIGHT)
    assert preflight.status_code == 401
    assert ALLOW_ORIGIN not in {
        *preflight.headers,
        *keyed_server.http.get("/models", headers=origin_header).headers,
    }


def test_keyless_authorizer_accepts_only_allowed_origin(settings):
    authorizer = Authorizer(replace(settings, allow_origin=(LISTED_ORIGIN,)))
    listed = {b"sec-fetch-site": b"cross-site", b"origin": LISTED_ORIGIN.encode()}
    assert authorizer.authorize_request("GET", "/models", listed) is Role.ADMIN
    for changes, cause in ({b"origin": b"null"}, "another site"), ({b"host": b"a.example"}, "Host"):
        with pytest.raises(AuthorizationError, match=cause):
            authorizer.authorize_request("GET", "/models", listed | changes)


def test_origin_option_is_normalized():
    assert parse_origin("HTTPS://App.Example:443/") == "https://app.example"
    assert parse_origin("http://[::1]:3000") == "http://[::1]:3000"
    for text in "*", "null", "app.example", "https://app.example/page":
        with pytest.raises(click.BadParameter, match="is not an origin"):
            parse_origin(text)


@pytest.mark.parametrize("path", ["/models", "/models/roll/training", "/models/absent", "/docs"])
def test_response_forbids_caching(server, path):
    assert server.http.get(path).headers["cache-control"] == "no-store"
