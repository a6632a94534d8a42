"""Several workers, and replicas, on one store."""

import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.servers import Server, dump_model, list_mapped_files, wait_until
from tests.support import assert_within_bound


@pytest.fixture(scope="module")
def replica(server, tmp_path_factory):
    """Two workers on the store of `server`."""
    replica = Server(
        tmp_path_factory.mktemp("replica"), "--store", server.store_directory, "--workers", 2
    )
    yield replica.start()
    assert replica.stop() == 0


@pytest.fixture(scope="module")
def workers(replica):
    """One client per worker. The prefix of a request id identifies the worker."""
    clients = {}

    def has_client_per_worker():
        client = replica.create_client()
        prefix = client.get("/healthz").headers["x-request-id"].partition("-")[0]
        if clients.setdefault(prefix, client) is not client:
            client.close()
        return len(clients) == 2

    wait_until(has_client_per_worker)
    yield list(clients.values())
    for client in clients.values():
        client.close()


def test_workers_see_an_upload_or_delete_immediately(
    server, workers, roll, other_roll, roll_points
):
    def embed_on_each_worker():
        return [w.post("/embed?model=shared", json=roll_points.tolist()) for w in workers]

    for model, is_deleted in (roll, False), (other_roll, True), (roll, False):
        server.upload_model(model, "shared").raise_for_status()
        for reply in embed_on_each_worker():
            expected = model.transform(roll_points)
            assert_within_bound(reply.json()["embeddings"], expected, model.embedding_)
        if is_deleted:
            workers[0].delete("/models/shared").raise_for_status()
            assert [reply.status_code for reply in embed_on_each_worker()] == [404, 404]
            assert server.embed_points("shared", roll_points).status_code == 404


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_one_mapping_and_release_it_after_a_delete(server, replica, workers):
    def list_mappings():
        return [
            files
            for process in replica.list_processes()
            if (files := list_mapped_files(process.pid, "/mapped/"))
        ]

    server.copy_model("roll", "mapped")
    for worker in workers:
        worker.get("/models/mapped").raise_for_status()
    first, second = list_mappings()
    assert first == second
    server.http.delete("/models/mapped")
    wait_until(
        lambda: (
            not any(
                list_mapped_files(process.pid, "/mapped/") for process in replica.list_processes()
            )
        )
    )


def test_metrics_omit_a_deleted_version(server, replica):
    server.copy_model("roll", "watched")
    for instance in server, replica:
        instance.embed_points("watched", [[1, 2, 3]]).raise_for_status()
        assert instance.read_metric("isomap_model_seconds_count", model="watched", version="1") == 1
    server.http.delete("/models/watched?version=1").raise_for_status()
    assert not any(
        "watched" in instance.http.get("/metrics").text for instance in (server, replica)
    )


def test_metrics_are_summed(replica, workers):
    before = replica.read_metric("isomap_points_total", model="roll")
    for worker in workers:
        worker.post("/embed?model=roll", json=[[1, 2, 3]] * 5).raise_for_status()
    assert replica.read_metric("isomap_points_total", model="roll") == before + 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["resident_memory_bytes", "cpu_seconds_total", "open_fds"])
def test_metrics_include_each_worker_process(server, replica, workers, name):
    for instance, count in (server, 1), (replica, 2):
        values = re.findall(rf"^process_{name}\S* (.+)", instance.http.get("/metrics").text, re.M)
        assert [float(value) > 0 for value in values] == [True] * count


def test_no_request_fails_while_versions_change(
    server, replica, workers, roll, other_roll, roll_points
):
    references, done = {}, threading.Event()
    for number, model in enumerate([roll, other_roll], 1):
        server.upload_model(model, "rolled").raise_for_status()
        references[number] = model.transform(roll_points)

    def embed_and_get_version(client):
        reply = client.post("/embed?model=rolled", json=roll_points.tolist())
        number = reply.raise_for_status().json()["version"]
        assert_within_bound(reply.json()["embeddings"], references[number], roll.embedding_)
        return number

    def send_requests():
        with replica.create_client() as client:
            while not done.wait(0.002):
                embed_and_get_version(client)

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(send_requests) for _ in range(2)]
        try:
            for number in 1, 2, 1, 2:
                server.http.post("/models/rolled/activate", json={"version": number})
                assert [embed_and_get_version(worker) for worker in workers] == [number, number]
            server.http.delete("/models/rolled?version=2").raise_for_status()
            assert [embed_and_get_version(worker) for worker in workers] == [1, 1]
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_concurrent_uploads_get_distinct_versions(server, roll, other_roll, roll_points):
    files = [
        (model, dump_model(model, protocol=protocol))
        for model in (roll, other_roll)
        for protocol in (3, 4)
    ]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda file: server.upload_model(file[1], "raced").json(), files))
    assert sorted(reply["version"] for reply in replies) == [1, 2, 3, 4]
    for (model, _), reply in zip(files, replies, strict=True):
        actual = server.embed_points("raced", roll_points, version=reply["version"]).json()[
            "embeddings"
        ]
        assert_within_bound(actual, model.transform(roll_points), model.embedding_)


def test_replace_and_delete_under_load_return_correct_answers(
    server, workers, roll, other_roll, roll_points
):
    models, seen_versions, done = [roll, other_roll, roll], [], threading.Event()
    references = [model.transform(roll_points) for model in models]

    def send_requests(client):
        while not done.wait(0.01):
            reply = client.post("/embed?model=busy", json=roll_points.tolist())
            assert reply.status_code in (200, 404)
            seen_versions.append(version := reply.json().get("version"))
            if version:
                assert_within_bound(
                    reply.json()["embeddings"], references[version - 1], roll.embedding_
                )

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(send_requests, client) for client in [server.http, *workers]]
        try:
            for version, model in enumerate(models, 1):
                server.upload_model(model, "busy").raise_for_status()
                wait_until(lambda version=version: version in seen_versions)
                if version == 2:
                    server.http.delete("/models/busy").raise_for_status()
        finally:
            done.set()
        for caller in callers:
            caller.result()
