"""A model's life cycle in the service: rollout of a refit, upload, restart and download.

    python -m benchmarks.serving [rollout] [upload] [large]

`large` uploads a model whose graph exceeds protobuf's 2 GB. It needs 40 GB of disk. Linux only.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from benchmarks.common import (
    CACHE_DIRECTORY,
    DIGITS,
    LARGE,
    MNIST,
    SWISS_1000,
    SWISS_5000,
    SWISS_10000,
    print_table,
)
from benchmarks.servers import run_isomap_server

ROLLOUT_ROUND_COUNT = 5


def measure_max_memory_mb(processes):
    """Return the largest resident size among `processes`, without and with mapped files."""
    sizes = [(0, 0)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            sizes.append((memory.rss - memory.shared, memory.rss))
    return np.max(sizes, axis=0) / 1e6


def embed_points(server, name, points):
    with server.create_client() as client:
        response = client.post("/embed", json={"model": name, "points": points.tolist()})
    return np.array(response.raise_for_status().json()["embeddings"])


def time_curl(server, path, *options):
    command = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", server.url + path, *options]
    start = time.perf_counter()
    subprocess.check_output(command)
    return time.perf_counter() - start


def time_upload(server, name, model_path, *fields):
    form = [f"file=@{model_path}", f"name={name}", *fields]
    return time_curl(server, "/models", *(f"-F{field}" for field in form))


def measure_upload(server, name, model_path, points):
    """Return the seconds until the first embedding, and three peaks of memory in megabytes.

    The peaks are those of the server, of its largest child, and of that child with mapped files.
    """

    def upload_and_embed():
        start = time.perf_counter()
        time_upload(server, name, model_path)
        embed_points(server, name, points)
        return time.perf_counter() - start

    with ThreadPoolExecutor(1) as pool:
        future, samples = pool.submit(upload_and_embed), []
        while wait([future], timeout=0.05).not_done:
            main_process, *children = server.list_processes()
            samples.append(
                [measure_max_memory_mb([main_process])[0], *measure_max_memory_mb(children)]
            )
    return future.result(), *map(float, np.max(samples, axis=0))


def measure_life_cycle(case):
    model_path, points = case.model_path, case.make_queries(1)
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        with run_isomap_server(directory) as server:
            first_seconds, *peaks_mb = measure_upload(server, "model", model_path, points)
            second_seconds = measure_upload(server, "copy", model_path, points)[0]
            time_curl(server, "/models/copy", "-X", "DELETE")
            expected = embed_points(server, "model", points)
        start = time.perf_counter()
        with run_isomap_server(directory) as server:
            ready_seconds = time.perf_counter() - start
            assert (embed_points(server, "model", points) == expected).all()
            embed_seconds = time.perf_counter() - start
            with (
                server.create_client() as client,
                client.stream("GET", "/models/model/onnx") as response,
            ):
                download_bytes = sum(map(len, response.raise_for_status().iter_raw()))
            download_seconds = time.perf_counter() - start - embed_seconds
    return [
        *(case.name, model_path.stat().st_size / 1e6, first_seconds, second_seconds, *peaks_mb),
        *(ready_seconds, embed_seconds, download_bytes / 1e6, download_seconds),
    ]


def measure_rollout(case):
    """Return the median seconds of each step of rolling out a refit on 50 more points."""
    refit_path, rounds = replace(case, n_samples=case.n_samples + 50).model_path, []
    with (
        tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory,
        run_isomap_server(directory) as server,
    ):
        for round_index in range(ROLLOUT_ROUND_COUNT):
            # Each round uploads three versions, and version numbers are never reused.
            activation = json.dumps({"version": 3 * round_index + 2})
            rounds.append(
                [
                    time_upload(server, "model", case.model_path),
                    time_upload(server, "model", refit_path, "activate=false"),
                    time_upload(server, "model", refit_path, "activate=false", "align=true"),
                    time_curl(server, "/models/model/activate", "-d", activation),
                ]
            )
            time_curl(server, "/models/model", "-X", "DELETE")
    return [case.name, *map(float, np.median(rounds, axis=0))]


def benchmark_rollout(*cases):
    header = ["model", "first version, s", "staged and compared, s", "aligned, s", "activated, s"]
    print_table("Rollout", header, map(measure_rollout, cases))


def benchmark_life_cycle(*cases):
    header = [
        *("model", "file MB", "first upload to embedding, s", "later upload, s"),
        *("server MB", "child MB", "with mapped files", "restart to ready, s", "to embedding, s"),
        *("download MB", "download, s"),
    ]
    print_table("Upload and restart", header, map(measure_life_cycle, cases))


PARTS = {
    "rollout": partial(benchmark_rollout, SWISS_1000, SWISS_5000, DIGITS),
    "upload": partial(benchmark_life_cycle, SWISS_1000, SWISS_5000, SWISS_10000, MNIST),
    "large": partial(benchmark_life_cycle, LARGE),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
