"""`--poll-interval`, buckets and `--import-only`."""

import asyncio
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from app.container import Service
from tests.app.buckets import S3Bucket
from tests.app.servers import SERVE_COMMAND, Server, dump_model, wait_until

UNCHANGED_SECONDS = 1.05  # Just above the time for which a file must be unchanged.


@pytest.fixture
def bucket(monkeypatch):
    with S3Bucket() as bucket:
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        yield bucket


def start_replica(request, directory, bucket, *options):
    options = "--models", bucket.uri, "--store", directory / "store", *options
    server = Server(directory, *options, env=bucket.env)
    request.addfinalizer(server.kill)
    return server.start(wait_for_ready=False)


def list_failures(server):
    return server.http.get("/models").json()["failed"]


def assert_serves(server, name, isomap, version):
    points = isomap.nbrs_._fit_X[:5] + 0.01
    reply = server.embed_points(name, points).raise_for_status().json()
    assert reply["version"] == version
    expected = isomap.transform(points)
    bound = 1e-4 * (isomap.embedding_.std(axis=0) + np.abs(expected))
    assert (np.abs(reply["embeddings"] - expected) <= bound).all()


def test_polling_ignores_a_file_until_it_is_complete(settings, roll_file):
    path, service = settings.models / "roll.joblib", Service(settings)

    async def poll_once():
        failures = await service.importer.import_files(is_startup=False)
        return [failure.error for failure in failures], service.store.list_version_numbers("roll")

    async def main():
        for byte_count in 100, 200:  # The file grows between polls.
            path.write_bytes(roll_file[:byte_count])
            assert await poll_once() == ([], ())
            await asyncio.sleep(UNCHANGED_SECONDS)
        [error], versions = await poll_once()  # The writer has stalled.
        assert ("truncated" in error, versions) == (True, ())
        path.write_bytes(roll_file)
        assert await poll_once() == ([error], ())
        await asyncio.sleep(UNCHANGED_SECONDS)
        assert await poll_once() == ([], (1,))
        service.store.delete_versions("roll")
        assert await poll_once() == ([], ())

    asyncio.run(main())


def test_importer_fetches_again_only_after_a_read_error(settings, bucket, roll_file, caplog):
    bucket.write_file("bad.pkl", b"\x80\x04?")
    bucket.write_file("roll.joblib", roll_file)
    settings = replace(settings, models=bucket.uri)
    service = Service(settings)

    async def list_failed_files(service):
        return [failure.file for failure in await service.importer.import_files()]

    async def main():
        bucket.intercept = lambda request: request.path.endswith("roll.joblib") and 403
        assert await list_failed_files(service) == ["bad.pkl", "roll.joblib"]
        bucket.intercept = lambda request: None
        for _ in range(2):
            assert await list_failed_files(service) == ["bad.pkl"]
        assert bucket.downloads == ["bad.pkl", "roll.joblib"]
        assert caplog.text.count("bad.pkl is not served") == 1

        await list_failed_files(Service(settings))  # A restart retries only what failed.
        assert bucket.downloads[2:] == ["bad.pkl"]

        version = service.store.find_version("roll")
        version.source.write_bytes(b"?")
        assert (await service.cache.ensure_model_file(version)).read_bytes() == roll_file

    asyncio.run(main())


def test_server_follows_a_bucket_through_an_outage(
    request, tmp_path, bucket, roll, roll_file, other_roll
):
    bucket.write_file("roll/MLmodel", b"flavors: {sklearn: {pickled_model: model.pkl}}\n")
    bucket.write_file("roll/model.pkl", roll_file)
    server = start_replica(request, tmp_path, bucket, "--poll-interval", 0.5, "--workers", 2)
    assert_serves(server, "roll", roll, version=1)

    bucket.intercept = lambda request: request.method != "PUT" and 403
    bucket.write_file("roll/model.pkl", dump_model(other_roll))
    [failure] = wait_until(lambda: list_failures(server))
    assert (failure["file"], failure["name"]) == (bucket.uri, None)
    assert "ACCESS_DENIED" in failure["error"]
    wait_until(lambda: server.http.get("/readyz").is_success)
    assert_serves(server, "roll", roll, version=1)
    assert server.embed_points("other", [[1, 2, 3]]).status_code == 404

    bucket.intercept = lambda request: None
    wait_until(lambda: server.http.get("/models/roll").json()["versions"] == [1, 2])
    assert_serves(server, "roll", other_roll, version=2)
    wait_until(lambda: not list_failures(server))
    assert bucket.downloads == ["model.pkl", "model.pkl"]
    assert server.stop() == 0


def test_server_retries_an_unreadable_bucket_without_polling(
    request, tmp_path, bucket, roll, roll_file
):
    bucket.write_file("roll.joblib", roll_file)
    bucket.intercept = lambda request: 403
    server = start_replica(request, tmp_path, bucket)
    [failure] = list_failures(server)
    assert server.http.get("/readyz").status_code == 503
    reply = server.embed_points("roll", [[1, 2, 3]])
    assert (reply.status_code, failure["error"] in reply.json()["detail"]) == (503, True)

    bucket.intercept = lambda request: None
    wait_until(lambda: server.http.get("/readyz").is_success)
    assert_serves(server, "roll", roll, version=1)
    assert server.stop() == 0


def test_import_only_leaves_a_store_that_needs_no_conversion(request, tmp_path, roll, roll_file):
    (files := tmp_path / "files").mkdir()
    (files / "roll.joblib").write_bytes(roll_file)
    (files / "bad.pkl").write_bytes(b"\x80\x04?")
    server = Server(tmp_path, "--convert-timeout", 1e-9, env={"ISOMAP_DISABLE_KERNELS": "1"})
    options = ["--import-only", "--models", files, "--store", server.store_directory]
    result = subprocess.run([*SERVE_COMMAND, *options], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Error: bad.pkl: the model is truncated" in result.stderr

    request.addfinalizer(server.kill)
    assert_serves(server.start(), "roll", roll, version=1)
    assert "ISOMAP_DISABLE_KERNELS" in server.http.get("/models/roll").json()["kernel_reason"]
