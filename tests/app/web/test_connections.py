"""Silent, slow and disconnected clients, and a killed parent process."""

import errno
import json
import resource
import select
import socket
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import psutil
import pytest

from app.errors import to_service_error
from app.web.errors import get_status
from tests.app.servers import wait_until

MAX_OPEN_FILES = 128
REQUEST_HEAD = b"POST /embed?model=roll HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
LARGE_BODY = json.dumps([[1, 2, 3]] * 40_000).encode()  # 440 kB, and a reply of 1.5 MB


@pytest.fixture(scope="module")
def timeout_server(create_server_with_roll):
    server = create_server_with_roll("--client-timeout", 1, "--max-body", "1MB").start(
        file_limits=(64, MAX_OPEN_FILES)
    )
    yield server
    server.stop()


@pytest.fixture
def open_socket(timeout_server):
    def open_socket(payload=b""):
        client = stack.enter_context(socket.socket())
        client.settimeout(60)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        client.connect(("127.0.0.1", timeout_server.port))
        client.sendall(payload)
        return client

    with ExitStack() as stack:
        yield open_socket


def is_readable(client):
    return bool(select.select([client], [], [], 0)[0])


def test_stalled_request_times_out(open_socket):
    prefixes = [
        b"",
        REQUEST_HEAD[:20],
        REQUEST_HEAD % 100 + b"[",
        REQUEST_HEAD % 900_000 + bytes(200_000),
    ]
    for client in [open_socket(start) for start in prefixes]:
        response = client.makefile("rb").read()
        assert response.startswith(b"HTTP/1.1 408")
        assert b"--client-timeout" in response


def test_request_times_out_only_below_minimum_rate(open_socket):
    body = b"[1,2,3]".ljust(100_000)
    too_slow_client, slow_client = (
        open_socket(REQUEST_HEAD % len(body)),
        open_socket(REQUEST_HEAD % len(body)),
    )
    for start in range(0, len(body), 2500):
        slow_client.sendall(body[start : start + 2500])
        if not is_readable(too_slow_client):
            too_slow_client.sendall(b" ")
        time.sleep(0.05)
    assert slow_client.recv(12) == b"HTTP/1.1 200"
    assert is_readable(too_slow_client)
    assert too_slow_client.recv(12) == b"HTTP/1.1 408"


def test_budget_ignores_declared_but_unreceived_bytes(timeout_server, open_socket):
    senders = [open_socket(REQUEST_HEAD % 1_000_000 + b"[") for _ in range(8)]
    assert timeout_server.http.post(
        "/embed?model=roll", content=b"[1,2,3]".ljust(900_000)
    ).is_success
    assert {sender.recv(12) for sender in senders} == {b"HTTP/1.1 408"}


def test_unread_responses_use_budget_and_time_out(timeout_server, open_socket):
    clients = [open_socket(REQUEST_HEAD % len(LARGE_BODY) + LARGE_BODY) for _ in range(6)]
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200", b"HTTP/1.1 429"}
    assert timeout_server.embed_points("roll", [[1, 2, 3]]).is_success
    wait_until(lambda: "stopped reading" in timeout_server.read_log())
    wait_until(lambda: timeout_server.http.post("/embed?model=roll", content=LARGE_BODY).is_success)


def test_slow_reader_receives_complete_response(open_socket):
    response = HTTPResponse(open_socket(REQUEST_HEAD % len(LARGE_BODY) + LARGE_BODY))
    response.begin()
    chunks = []
    while chunk := response.read(2**15):
        chunks.append(chunk)
        time.sleep(0.04)
    assert len(json.loads(b"".join(chunks))["embeddings"]) == 40_000


def test_pipelined_requests_are_answered_in_order(open_socket):
    bodies = [b"[1,2,3]", b"[1,2]", b"[[1,2,3],[4,5,6]]"]
    last = (REQUEST_HEAD % 7).replace(b"Host", b"Connection: close\r\nHost") + b"[1,2,3]"
    client = open_socket(b"".join(REQUEST_HEAD % len(body) + body for body in bodies) + last)
    responses = client.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [response[:3] for response in responses] == [b"200", b"422", b"200", b"200"]
    assert responses[0].endswith(responses[3].partition(b"\r\n\r\n")[2])
    assert all(b"cache-control: no-store" in response for response in responses)


def test_connection_limit_evicts_oldest_silent_connection(timeout_server, open_socket):
    silent = [open_socket() for _ in range(MAX_OPEN_FILES + 20)]
    with timeout_server.create_client() as client:
        assert client.post("/embed?model=roll", json=[1, 2, 3]).is_success
    response = silent[0].makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 503")
    assert b"open files" in response


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limit")
def test_server_raises_soft_file_limit(timeout_server):
    assert resource.prlimit(timeout_server.process.pid, resource.RLIMIT_NOFILE) == (
        MAX_OPEN_FILES,
        MAX_OPEN_FILES,
    )


@pytest.mark.parametrize(
    ("number", "cause"), [(errno.EROFS, "read-only"), (errno.EMFILE, "open files")]
)
def test_os_error_maps_to_503_with_cause(number, cause):
    error = to_service_error(OSError(number, "?"))
    assert get_status(error) == 503
    assert cause in error.detail


def test_workers_exit_when_parent_is_killed(start_server):
    server = start_server("--workers", 2, with_roll=True)
    _, *children = server.list_processes()
    server.process.kill()

    def is_alive(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE
        return False

    try:
        wait_until(lambda: not any(map(is_alive, children)), 30)
    finally:
        for child in filter(is_alive, children):
            child.kill()
