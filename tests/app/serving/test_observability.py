"""Logs, metrics and the OpenAPI schema."""

import re
import subprocess
import sys
from pathlib import Path


def test_access_log_has_the_request_id_and_no_points(server):
    reply = server.embed_points("roll", [[1, 2, "secret-value"]])
    assert "secret-value" in reply.text
    line = server.wait_for_access_log(reply.headers["x-request-id"])
    assert line.items() >= {"method": "POST", "path": "/embed", "status": 422}.items()
    assert "secret-value" not in server.read_log()


def test_access_log_escapes_client_text(server):
    reply = server.http.get('/a%0A"b', headers={"X-Request-ID": '"quoted"'})
    assert reply.status_code == 404
    assert "quoted" not in reply.headers["x-request-id"]
    assert server.wait_for_access_log(reply.headers["x-request-id"])["path"] == '/a\n"b'


def test_request_metric_is_labelled_by_route(server):
    labels = {"method": "GET", "route": "/models/{name}", "status": "404"}
    before = server.read_metric("isomap_request_seconds_count", **labels)
    server.http.get("/models/unheard-of")
    assert server.read_metric("isomap_request_seconds_count", **labels) == before + 1
    assert "unheard-of" not in server.http.get("/metrics").text


def test_wrong_method_returns_the_standard_error_body(server):
    reply = server.http.get("/embed")
    assert (reply.status_code, reply.headers["allow"], [*reply.json()]) == (405, "POST", ["detail"])


def test_docs_page_loads_only_local_public_assets(keyed_server):
    no_key = {"Authorization": ""}
    page = keyed_server.http.get("/docs", headers=no_key).text
    assert "://" not in page
    urls = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert len(urls) >= 3
    assert all(keyed_server.http.get(url, headers=no_key).is_success for url in urls)


def test_responses_conform_to_the_openapi_schema(start_server, tmp_path):
    server = start_server(with_roll=True)
    (tmp_path / "schemathesis.toml").write_text(
        """
        [[operations]]
        exclude-method = "DELETE"
        parameters = { "path.name" = "roll", "path.version" = 1, "query.model" = "roll" }
        [[operations]]
        include-method = "DELETE"
        parameters = { "path.name" = "absent" }
        """
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
        *("--checks", f"{checks},response_schema_conformance", "--phases", "examples,fuzzing"),
        *("--max-examples", "8", "--seed", "0", "--generation-database", "none", "--no-shrink"),
        *("--request-timeout", "120", "--suppress-health-check", "all"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
