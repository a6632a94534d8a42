import logging
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from converter import Embedder, IsomapError, PointsError
from converter.bulk import embed_file
from tests.neighbors import assert_neighbors_match_sklearn
from tests.support import assert_within_bound

dask = pytest.importorskip("dask", reason="needs the dask extra")
distributed = pytest.importorskip("distributed", reason="needs the dask extra")
CLUSTER_OPTIONS = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def shared_client():
    with (
        # Otherwise the cluster removes a killed worker that is slow to restart.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(
            n_workers=2, silence_logs=logging.CRITICAL, **CLUSTER_OPTIONS
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cluster(shared_client):
    """The shared client. After each test, assert that the cluster holds no tasks or data."""
    shared_client.wait_for_workers(2, 60)
    yield shared_client
    wait_until(lambda: not shared_client.cluster.scheduler.tasks)
    shared_client.wait_for_workers(2, 60)
    wait_until(
        lambda: not any(shared_client.run(lambda dask_worker: len(dask_worker.data)).values())
    )


@pytest.fixture(scope="module")
def files(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("in")
    for number, start in enumerate(range(0, len(table), 10_000)):
        table[start : start + 10_000].to_parquet(directory / f"part.{number}.parquet")
    return directory


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_complete(output_path, table, roll):
    result = pd.read_parquet(output_path)
    assert result["id"].equals(table["id"])
    expected = roll.transform(table[[*"xyz"]].to_numpy()[::101])
    assert_within_bound(result[["isomap0", "isomap1"]][::101], expected, roll.embedding_)


def test_output_is_complete_after_workers_die(cluster, embedder, roll, table, files, tmp_path):
    """One dies as the model is sent, all die midway, and one dies after the last shard."""
    scheduler, killed_pids = cluster.cluster.scheduler, []

    def kill_workers(count):
        for pid in [worker.pid for worker in scheduler.workers.values()][:count]:
            os.kill(pid, signal.SIGKILL)
            killed_pids.append(pid)

    class KillFirstBusyWorker(distributed.SchedulerPlugin):
        def transition(self, key, start, finish, *args, **kwargs):
            if finish == "processing" and not killed_pids:
                killed_pids.append(scheduler.tasks[key].processing_on.pid)
                os.kill(killed_pids[0], signal.SIGKILL)

    def kill_at_checkpoints(completed_rows, total_rows):
        if completed_rows in (30_000, total_rows):
            wait_until(
                lambda: len({w.pid for w in scheduler.workers.values()} - {*killed_pids}) == 2
            )
            kill_workers(1 if completed_rows == total_rows else 2)

    scheduler.add_plugin(KillFirstBusyWorker())
    output_path = tmp_path / "out.parquet"
    embed_file(
        embedder, files, output_path, scheduler=scheduler.address, progress=kill_at_checkpoints
    )
    assert len(set(killed_pids)) == 4
    assert_complete(output_path, table, roll)
    wait_until(lambda: not {worker.pid for worker in scheduler.workers.values()} & {*killed_pids})


def test_cluster_predicts_from_text_with_model_in_several_chunks(
    cluster, classifier, penguins, tmp_path
):
    training = penguins.sample(1_600, replace=True, random_state=0)
    training["bill_length_mm"] += np.random.default_rng(0).normal(0, 1, len(training))
    pipeline = clone(classifier[0]).fit(
        training.drop(columns=["id", "species"]), training["species"]
    )
    embedder = Embedder(pipeline, threads=1)
    assert len(pickle.dumps(embedder)) > 10e6  # Dask would warn about one message of this size.
    points, output_path = tmp_path / "in.parquet", tmp_path / "out.csv"
    penguins.to_parquet(points)
    embed_file(embedder, points, output_path, predict=True, scheduler=cluster.scheduler.address)
    assert pd.read_csv(output_path)["prediction"].tolist() == pipeline.predict(penguins).tolist()


def test_invalid_row_in_later_shard_is_named(cluster, embedder, table, tmp_path):
    invalid_table = table.assign(x=np.where(table["id"] == 139_000, np.nan, table["x"]))
    invalid_table.to_parquet(tmp_path / "in.parquet", row_group_size=2**14)
    address = cluster.scheduler.address
    with pytest.raises(PointsError, match=r"^row 139000 "):
        embed_file(embedder, tmp_path / "in.parquet", tmp_path / "out.csv", scheduler=address)
    assert not (tmp_path / "out.csv").exists()


def test_worker_error_opening_model_is_raised(cluster, embedder, files, tmp_path):
    def set_temporary_directory(directory):
        import tempfile

        tempfile.tempdir = directory

    cluster.run(set_temporary_directory, str(tmp_path / "gone"))
    try:
        with pytest.raises(FileNotFoundError, match="gone"):
            embed_file(embedder, files, tmp_path / "out.csv", scheduler=cluster.scheduler.address)
    finally:
        cluster.run(set_temporary_directory, None)


def test_command_logs_stall_and_releases_model_when_killed(converted_roll, files, tmp_path):
    command = [Path(sys.executable).with_name("isomap"), "embed", converted_roll, files]
    with distributed.LocalCluster(n_workers=0, **CLUSTER_OPTIONS) as empty_cluster:
        command += ["-o", tmp_path / "out.csv", "--scheduler", empty_cluster.scheduler_address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            message, task_count = process.stderr.readline(), len(empty_cluster.scheduler.tasks)
            process.kill()
        assert (
            message
            == f"Waiting for the cluster at {empty_cluster.scheduler_address}: it has no workers\n"
        )
        assert task_count
        wait_until(lambda: not empty_cluster.scheduler.tasks)


def test_invalid_scheduler_address_is_named(embedder, files, tmp_path):
    with pytest.raises(IsomapError, match="cannot connect to scheduler='nope:"):
        embed_file(embedder, files, tmp_path / "out.csv", scheduler="nope://127.0.0.1:1")


def test_cluster_finds_neighbors(cluster, embedder, files, table, roll, tmp_path):
    output_path, address = tmp_path / "out.parquet", cluster.scheduler.address
    embed_file(embedder, files, output_path, n_neighbors=2, scheduler=address)
    result, points = pd.read_parquet(output_path)[::997], table[[*"xyz"]].to_numpy()[::997]
    distances, indices = result.filter(like="_distance"), result.filter(like="_index")
    assert_neighbors_match_sklearn(roll, points, distances, indices, 2)
