"""Crashes, corruption, a full disk and client disconnects."""

import json
import os
import resource
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.app.servers import dump_model, wait_until
from tests.support import assert_within_bound

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
FILE_PART_HEADER = (
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="roll.joblib"\r\n\r\n'
)
FINAL_BOUNDARY = b"\r\n--b--\r\n"


def assert_serves(server, name, model, points):
    reply = server.embed_points(name, points).raise_for_status().json()
    assert_within_bound(reply["embeddings"], model.transform(points), model.embedding_)


def list_scratch_paths(server, pattern="*"):
    return list((server.store_directory / "scratch").glob(pattern))


def test_sigkill_loses_nothing_acknowledged(start_server, roll, other_roll, roll_points):
    server, body = (
        start_server(with_roll=True),
        FILE_PART_HEADER + dump_model(other_roll) + FINAL_BOUNDARY,
    )
    with (
        server.begin_post("/models", body[:-1000], FORM_HEADERS | {"Content-Length": len(body)}),
        server.begin_post("/models", body, FORM_HEADERS),
    ):
        wait_until(lambda: list_scratch_paths(server, "*/0/.staged/cache"))
        table = "\n".join(",".join(map(str, point)) for point in roll.nbrs_._fit_X)
        job = server.http.post("/sweep", files={"file": ("points.csv", table)}).json()
        children = server.list_processes()[1:]
        server.process.kill()
    wait_until(lambda: not any(map(is_running, children)))
    server.kill()

    server.start()
    assert not list_scratch_paths(server)
    for method in "GET", "DELETE":
        job_state = server.http.request(method, f"/jobs/{job['id']}").json()
        assert (job_state["state"], "stopped" in job_state["error"]) == ("failed", True)
    version = server.http.get("/models/roll").json()["version"]
    assert_serves(server, "roll", {1: roll, 2: other_roll}[version], roll_points)
    assert server.upload_model(other_roll, "roll").json()["version"] == 2
    server.kill()

    assert_serves(server.start(), "roll", other_roll, roll_points)
    assert server.list_processes()[1:] == []  # Nothing was converted again.


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("missing_bytes", [1000, 0], ids=["while sending", "while it is converted"])
def test_client_disconnect_during_upload_leaves_no_files(server, roll_file, missing_bytes):
    body, request = (
        FILE_PART_HEADER.replace(b"roll", b"left") + roll_file + FINAL_BOUNDARY,
        f"left-{missing_bytes}",
    )
    headers = FORM_HEADERS | {"Content-Length": len(body) + missing_bytes, "X-Request-ID": request}
    with server.begin_post("/models", body, headers):
        wait_until(lambda: list_scratch_paths(server, "*" if missing_bytes else "*/0"))
    assert server.wait_for_access_log(request)["status"] == 499
    assert not list_scratch_paths(server)
    assert server.http.get("/models/left").status_code == 404


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limits")
def test_full_disk_returns_507_and_keeps_serving(server, roll, other_roll, roll_points):
    """Writes fail here by a limit on the size of files: first the upload's, then the graph's."""
    server.copy_model("roll", "full")
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    for processes, size in (
        (server.list_processes()[:1], 500_000),
        (server.list_processes()[1:], 1000),
    ):
        try:
            for process in processes:
                process.rlimit(resource.RLIMIT_FSIZE, (size, unlimited[1]))
            reply = server.upload_model(other_roll, "full")
        finally:
            for process in processes:
                process.rlimit(resource.RLIMIT_FSIZE, unlimited)
        assert reply.status_code == 507, reply.text
        assert "disk is full" in reply.json()["detail"]
        assert not list_scratch_paths(server)
        assert_serves(server, "full", roll, roll_points)
    assert server.upload_model(other_roll, "full").json()["version"] == 2


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 64
    path.write_bytes(content)


def install_roll_copy(server, name, tmp_path, corrupt):
    """Add a copy of "roll" to the store, changed by `corrupt` and not yet loaded."""
    copy = shutil.copytree(server.store_directory / "models" / "roll", tmp_path / name)
    corrupt(copy / "1")
    shutil.move(copy, server.store_directory / "models")


CORRUPTIONS = {
    "flipped": lambda directory: flip_bit(
        next(directory.glob("cache/model.onnx.*/model.onnx.data"))
    ),
    "emptied": lambda directory: next(directory.glob("cache/model.onnx.*/model.onnx")).write_bytes(
        b""
    ),
    "removed": lambda directory: shutil.rmtree(directory / "cache"),
    "outdated": lambda directory: next(directory.glob("cache/model.onnx.r*")).rename(
        directory / "cache" / "model.onnx.r0"
    ),
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corrupt_cache_is_rebuilt(server, roll, roll_points, tmp_path, name):
    install_roll_copy(server, name, tmp_path, CORRUPTIONS[name])
    assert_serves(server, name, roll, roll_points)
    assert len(list((server.store_directory / "models" / name).glob("1/cache/model.onnx.r*"))) == 1


def test_cache_deleted_under_a_loaded_model_is_rebuilt(server, tmp_path):
    install_roll_copy(server, "cleared", tmp_path, lambda _: None)
    plot = server.http.get("/models/cleared/training").raise_for_status().content
    shutil.rmtree(server.store_directory / "models/cleared/1/cache")
    assert server.http.get("/models/cleared/training").content == plot


def test_corrupt_source_is_reported_and_repaired_by_upload(server, roll_file, tmp_path):
    def corrupt_version(directory):
        shutil.rmtree(directory / "cache")
        flip_bit(directory / "source")

    install_roll_copy(server, "corrupt", tmp_path, corrupt_version)
    reply = server.embed_points("corrupt", [[1, 2, 3]])
    assert reply.status_code == 503
    assert "upload it again" in reply.json()["detail"]
    assert server.upload_model(roll_file, "corrupt").status_code == 200
    assert server.embed_points("corrupt", [[1, 2, 3]]).is_success


@pytest.mark.skipif(sys.platform != "linux", reason="needs leases")
def test_overwriting_loaded_files_fails_no_request(server, roll, roll_points, tmp_path):
    install_roll_copy(server, "restored", tmp_path, lambda _: None)
    points, done, answered = np.tile(roll_points, (40, 1)), threading.Event(), []
    expected = roll.transform(points)

    def send_requests():
        while not done.is_set():
            reply = server.embed_points("restored", points).raise_for_status().json()
            assert_within_bound(reply["embeddings"], expected, roll.embedding_)
            answered.append(True)

    def overwrite_with_zeros(path):
        with path.open("r+b") as file:
            file.write(bytes(os.fstat(file.fileno()).st_size))

    def wait_for_responses():
        answered.clear()
        wait_until(lambda: answered[4:] or any(caller.done() for caller in callers))

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(send_requests) for _ in range(2)]
        try:
            for corrupt in overwrite_with_zeros, lambda path: os.truncate(path, 0):
                wait_for_responses()
                corrupt(
                    next(server.store_directory.glob("models/restored/1/cache/*/model.onnx.data"))
                )
            wait_for_responses()
        finally:
            done.set()
        for caller in callers:
            caller.result()
    assert server.read_metric("isomap_model_loads_total", model="restored") >= 3


def test_removed_working_directories_are_recreated(server, roll_file):
    for directory in "scratch", "jobs":
        shutil.rmtree(server.store_directory / directory)
    assert server.http.get("/jobs").json() == {"jobs": []}
    assert server.upload_model(roll_file, "recreated").status_code == 201
    shutil.rmtree(server.store_directory / "scratch")
    assert server.http.delete("/models/recreated").status_code == 204


def test_corrupt_version_can_be_replaced_but_not_activated(server, other_roll, tmp_path):
    def corrupt_version(directory):
        shutil.rmtree(directory / "cache")
        (directory / "source").unlink()

    install_roll_copy(server, "broken", tmp_path, corrupt_version)
    assert "1 is damaged" in server.upload_model(other_roll, "broken", align=True).json()["detail"]
    assert (
        "1 does not load" in server.upload_model(other_roll, "broken").json()["changes"]["summary"]
    )
    assert server.http.post("/models/broken/activate", json={"version": 1}).status_code == 503
    assert server.http.delete("/models/broken?version=2").status_code == 503
    assert server.embed_points("broken", [[1, 2, 3]]).json()["version"] == 2


def test_sigterm_drains_requests_in_flight(start_server, roll, roll_points):
    server = start_server(with_roll=True)
    body = json.dumps({"points": roll_points.tolist()}).encode()
    with server.begin_post("/embed", body[:10], {"Content-Length": len(body)}) as connection:
        server.http.get("/healthz")
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not psutil.Process(server.process.pid).net_connections()[1:])
        connection.send(body[10:])
        reply = json.load(connection.getresponse())
    assert_within_bound(reply["embeddings"], roll.transform(roll_points), roll.embedding_)
    assert server.process.wait(60) == 0
    assert "/embed" in [line.get("path") for line in server.read_log_records()]
