"""Requests with `Upgrade: h2c` are answered over HTTP/1.1."""

import json
import shutil
import socket
import subprocess

import pytest

from tests.support import assert_within_bound

JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

class Client {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        var request = HttpRequest.newBuilder(URI.create(arguments[0]))
            .POST(HttpRequest.BodyPublishers.ofString(arguments[1])).build();
        for (int count = 0; count < 2; count++)
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
UPGRADE_HEAD = (
    b"POST /embed?model=roll HTTP/1.1\r\nHost: localhost\r\n"
    b"Connection: Upgrade, HTTP2-Settings%s\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n%s\r\n\r\n"
)
requires_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def run_curl(*arguments):
    command = ["curl", "-sS", "--http2", "--noproxy", "*", *arguments]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def exchange_bytes(server, request):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(request)
        return connection.makefile("rb").read()


@requires_curl
def test_curl_http2_embeds_points(server, roll, roll_points):
    response = run_curl(f"{server.url}/embed?model=roll", "-d", json.dumps(roll_points.tolist()))
    assert_within_bound(response["embeddings"], roll.transform(roll_points), roll.embedding_)


@requires_curl
def test_curl_http2_uploads_model(server, roll_file, tmp_path):
    (path := tmp_path / "roll.joblib").write_bytes(roll_file)
    assert len(roll_file) > 2**20  # From this size curl also sends `Expect: 100-continue`.
    description = run_curl(f"{server.url}/models", "-F", f"file=@{path}")
    assert (description["name"], description["version"]) == ("roll", 1)


@pytest.mark.skipif(not shutil.which("javac"), reason="a JDK is not installed")
def test_java_http_client_embeds_points(server, tmp_path):
    (source := tmp_path / "Client.java").write_text(JAVA_CLIENT)
    command = [
        "java",
        "-XX:TieredStopAtLevel=1",
        source,
        f"{server.url}/embed?model=roll",
        "[[1,2,3]]",
    ]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    assert list(map(json.loads, lines)) == [server.embed_points("roll", [[1, 2, 3]]).json()] * 2


def test_upgrade_keeps_framing_of_pipelined_requests(server):
    requests = [
        UPGRADE_HEAD % (b"", b"Content-Length: 7") + b"[1,2,3]",
        UPGRADE_HEAD % (b"", b"Transfer-Encoding: chunked") + b"7\r\n[1,2,3]\r\n0\r\n\r\n",
        UPGRADE_HEAD % (b", close", b"Content-Length: 7") + b"[1,2,3]",
    ]
    responses = exchange_bytes(server, b"".join(requests)).split(b"HTTP/1.1 ")[1:]
    expected = server.embed_points("roll", [[1, 2, 3]]).content
    assert [response.partition(b"\r\n\r\n")[2] for response in responses] == [expected] * 3


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"CONNECT / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\n\r\n",
    ],
    ids=["connect", "http2 preface", "no host"],
)
def test_other_protocols_get_json_error(server, request_bytes):
    head, _, body = exchange_bytes(server, request_bytes).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "not valid HTTP/1.1" in json.loads(body)["detail"]
