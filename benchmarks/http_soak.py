"""The service under stalled clients, unbalanced load and killed workers. Linux only.

    python -m benchmarks.http_soak [--seconds 120] [--parts unread slow fairness health soak]

The soak test runs two workers under mixed models and sizes over HTTP and gRPC, slow and
disconnecting clients, uploads, activations, a polled bucket with outages, and `kill -9`, all at
once. Every response is checked against scikit-learn. The bucket is a mock on loopback.
"""

import argparse
import json
import socket
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle

import grpc
import httpx
import numpy as np
import psutil

from benchmarks import grpc_load
from benchmarks.common import (
    NPY_MEDIA_TYPE,
    SWISS_1000,
    SWISS_5000,
    BenchmarkCase,
    compute_relative_error,
    print_table,
    serialize_npy,
)
from benchmarks.servers import prepare_models_directory, run_isomap_server
from tests.app.buckets import S3Bucket

NPY_HEADERS = {"Content-Type": NPY_MEDIA_TYPE, "Accept": NPY_MEDIA_TYPE}
COSINE = BenchmarkCase((10, 2), 5_000, settings={"metric": "cosine"})
TINY = BenchmarkCase("swiss", 100)  # With this model, I/O dominates the cost of a million rows.
HEAVY = BenchmarkCase("swiss", 3_000, k=30)
REFITS = [BenchmarkCase("swiss", n_samples) for n_samples in (300, 400, 500)]
KILL_INTERVAL_SECONDS = 20
OUTAGE_INTERVAL_SECONDS = 3  # The bucket's state is drawn again this often.
PUBLISH_TIMEOUT_SECONDS = 120  # For the last file written to the bucket, once it has recovered.


def open_connection(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))


def start_request(server, body, sent_bytes=None):
    """Send `body[:sent_bytes]` to the model "light", and return the socket without reading it."""
    connection = open_connection(server)
    head = "POST /embed?model=light HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: {NPY_MEDIA_TYPE}\r\nContent-Length: {len(body)}\r\n\r\n"
    with suppress(ConnectionError):
        connection.sendall(head.encode() + body[:sent_bytes])
    return connection


@contextmanager
def run_periodically(*tasks, interval):
    """Call each task in its own thread, with `interval` seconds between calls, until exit."""
    stop_event = threading.Event()

    def repeat_task(task):
        while not stop_event.wait(interval):
            task()

    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = [pool.submit(repeat_task, task) for task in tasks]
        try:
            yield
        finally:
            stop_event.set()
        for future in futures:
            future.result()


@contextmanager
def sample_memory(server):
    """Yield a list that receives the server's memory in megabytes ten times a second."""
    samples_mb = []

    def append_sample():
        with suppress(psutil.Error):  # A process has just exited.
            samples_mb.append(server.measure_memory_mb())

    with run_periodically(append_sample, interval=0.1):
        yield samples_mb


def time_request_ms(send_request, *arguments, **options):
    start = time.perf_counter()
    send_request(*arguments, **options).raise_for_status()
    return 1e3 * (time.perf_counter() - start)


def benchmark_unread_responses():
    """Measure memory while 40 clients each request a million embeddings as JSON, and never read."""
    body, rows = serialize_npy(TINY.make_queries(1_000_000).astype(np.float32)), []
    with prepare_models_directory(light=TINY) as directory:
        for schedule in "sequentially", "concurrently":
            with run_isomap_server(directory) as server, ExitStack() as connections:
                server.wait_until_idle()
                with sample_memory(server) as samples_mb:
                    for _ in range(40):
                        connections.enter_context(start_request(server, body))
                        if schedule == "sequentially":
                            server.wait_until_idle()
                    server.wait_until_idle()
            rows.append([schedule, samples_mb[0], max(samples_mb)])
    print_table("40 clients that never read", ["sent", "initial MB", "peak MB"], rows)


def benchmark_stalled_clients():
    """Time a large request behind idle connections, and clients that declare 64 MiB and stall."""
    stalled_body, body = bytes(2**26), serialize_npy(TINY.make_queries(100_000))
    with (
        prepare_models_directory(light=TINY) as directory,
        run_isomap_server(directory) as server,
        server.create_client() as client,
        ExitStack() as stack,
    ):
        time_embed = partial(
            time_request_ms, client.post, "/embed?model=light", content=body, headers=NPY_HEADERS
        )
        baseline_ms, start = min(time_embed(), time_embed()), time.perf_counter()
        stalled = [stack.enter_context(start_request(server, stalled_body, 100)) for _ in range(4)]
        idle = [stack.enter_context(open_connection(server)) for _ in range(150)]
        contended_ms = time_embed()
        [status] = {connection.recv(12)[-3:].decode() for connection in stalled + idle}
        row = [baseline_ms, contended_ms, status, time.perf_counter() - start]
    header = ["baseline, ms", "behind them, ms", "their status", "timed out after, s"]
    print_table("4 stalled senders and 150 idle connections", header, [row])


def benchmark_fairness():
    """Time 5,000 rows on a light model, with and without ten large requests to a heavy one."""
    bodies = {
        "light": serialize_npy(SWISS_1000.make_queries(5_000)),
        "heavy": serialize_npy(HEAVY.make_queries(8_000)),
    }
    with (
        prepare_models_directory(light=SWISS_1000, heavy=HEAVY) as directory,
        run_isomap_server(directory) as server,
        server.create_client() as client,
        ThreadPoolExecutor(10) as pool,
    ):

        def time_embed(model):
            path = f"/embed?model={model}"
            return time_request_ms(client.post, path, content=bodies[model], headers=NPY_HEADERS)

        rounds = []
        for _ in range(3):
            baseline_ms = time_embed("light")
            futures = [pool.submit(time_embed, "heavy") for _ in range(10)]
            time.sleep(0.1)
            contended_ms = time_embed("light")
            rounds.append([baseline_ms, contended_ms, max(future.result() for future in futures)])
    header = ["light only, ms", "light behind heavy, ms", "last heavy, ms"]
    print_table("Fairness between models", header, [np.median(rounds, axis=0).tolist()])


def benchmark_health_checks():
    """Measure the highest latency of /healthz during one expensive request."""
    points = TINY.make_queries(1_000_000)
    requests = {
        "128 rows of zeros, cosine": ("cosine", serialize_npy(np.zeros((128, 10))), NPY_HEADERS),
        "a million rows of .npy, as JSON": (
            "light",
            serialize_npy(points),
            NPY_HEADERS | {"Accept": "*/*"},
        ),
        "6 MB of JSON": ("light", json.dumps(points[:100_000].tolist()), {}),
        "60 MB of JSON": ("light", json.dumps(points.tolist()), {}),
    }
    with (
        prepare_models_directory(light=TINY, cosine=COSINE) as directory,
        run_isomap_server(directory) as server,
        server.create_client() as client,
        server.create_client() as health_client,
    ):
        warmup_body = serialize_npy(COSINE.make_queries(128))
        for _ in range(20):  # Lowers the server's estimate of this model's cost per row.
            client.post("/embed?model=cosine", content=warmup_body, headers=NPY_HEADERS)
        rows, latencies_ms = [], []

        def check_health():
            latencies_ms.append(time_request_ms(health_client.get, "/healthz"))

        for name, (model, body, headers) in requests.items():
            latencies_ms.clear()
            check_health()
            with run_periodically(check_health, interval=0.002):
                path = f"/embed?model={model}"
                request_ms = time_request_ms(client.post, path, content=body, headers=headers)
            rows.append([name, request_ms, max(latencies_ms)])
    print_table("Health checks", ["request", "its ms", "longest /healthz, ms"], rows)


class SoakTest:
    """The concurrent actions of the soak test, and the record of their outcomes."""

    def __init__(self, server, bucket):
        self.server, self.client, self.bucket = server, server.create_client(), bucket
        self.channels = [grpc_load.open_channel(server) for _ in range(4)]
        self.rng = np.random.default_rng(0)
        self.points = SWISS_1000.make_queries(2_000)
        self.references = {}
        for case in SWISS_1000, SWISS_5000, *REFITS:
            estimator = case.load_estimator()
            self.references[case.name] = estimator.transform(self.points), estimator.embedding_
        # By model name and version, for each upload that was acknowledged.
        self.cases_by_version = {("light", 1): SWISS_1000, ("heavy", 1): SWISS_5000}
        self.cases_by_version["refit", 1] = self.cases_by_version["polled", 1] = REFITS[0]
        self.polled_cases, self.polled_version = cycle(reversed(REFITS)), 1
        self.unpublished_case = None  # Written to the bucket, and not yet seen as a version.
        self.responses, self.single_point_ms, self.outcomes = [], [], Counter()
        self.idle_connections, self.refit_cases = deque(), cycle(reversed(REFITS))
        self.large_body = serialize_npy(SWISS_1000.make_queries(100_000))

    def close_connections(self):
        for connection in self.client, *self.channels, *self.idle_connections:
            connection.close()

    def send_request(self, method, path, **options):
        """Count the request's outcome, and return its JSON, or None if it failed."""
        try:
            response = self.client.request(method, path, **options)
        except httpx.TransportError:
            self.outcomes["connection errors"] += 1
            return None
        self.outcomes[f"status {response.status_code}"] += 1
        return response.json() if response.is_success else None

    def embed_over_http(self, model, points):
        """Return the version that answered and the embeddings, or None if the request failed."""
        result = self.send_request(
            "POST", "/embed", json={"model": model, "points": points.tolist()}
        )
        return result and (result["version"], np.array(result["embeddings"]))

    def embed_over_grpc(self, model, points, timeout=None):
        """Like `embed_over_http`. The client cancels the call after `timeout` seconds."""
        call = self.channels[self.rng.integers(len(self.channels))].unary_unary(
            grpc_load.INFER_PATH
        )
        try:
            response = call(grpc_load.serialize_request(model, points, "embedding"), timeout)
        except grpc.RpcError as error:
            self.outcomes[f"gRPC {error.code().name}"] += 1
            return None
        self.outcomes["gRPC OK"] += 1
        version, embeddings = grpc_load.parse_response(response)
        return int(version), embeddings

    def embed_random_points(self, embed_points, point_count):
        model = str(self.rng.choice(["light", "heavy", "refit", "polled"]))
        rows, start = self.rng.choice(len(self.points), point_count), time.perf_counter()
        if result := embed_points(model, self.points[rows]):
            if point_count == 1:
                self.single_point_ms.append(1e3 * (time.perf_counter() - start))
            version, embeddings = result
            self.responses.append((model, version, self.find_matching_cases(embeddings, rows)))

    def embed_random_batch(self):
        embed_points = self.rng.choice([self.embed_over_http, self.embed_over_grpc])
        self.embed_random_points(embed_points, self.rng.choice([64, 1_000, 10_000]))

    def abandon_call(self):
        """Start a large gRPC call, with a deadline that usually expires while it runs."""
        embed_points = partial(self.embed_over_grpc, timeout=self.rng.uniform(0.001, 0.05))
        self.embed_random_points(embed_points, 50_000)

    def find_matching_cases(self, actual, rows):
        """Return the names of the cases whose embedding of `rows` matches `actual`."""
        return {
            name
            for name, (expected, training_embedding) in self.references.items()
            if compute_relative_error(actual, expected[rows], training_embedding) <= 1e-4
        }

    def abandon_request(self):
        """Send part or all of a request, and then disconnect or stay idle."""
        sent_bytes = self.rng.choice([0, 1_000, 500_000, None])
        self.idle_connections.append(start_request(self.server, self.large_body, sent_bytes))
        if self.rng.random() < 0.5:
            self.idle_connections.pop().close()
        elif len(self.idle_connections) > 100:
            self.idle_connections.popleft().close()

    def upload_version(self):
        case, fields = next(self.refit_cases), {"name": "refit", "activate": "false"}
        files = {"file": case.model_path.read_bytes()}
        if result := self.send_request("POST", "/models", files=files, data=fields):
            self.cases_by_version["refit", result["version"]] = case

    def activate_random_version(self):
        versions = [version for model, version in list(self.cases_by_version) if model == "refit"]
        body = {"version": int(self.rng.choice(versions))}
        if self.send_request("POST", "/models/refit/activate", json=body):
            self.outcomes["activations"] += 1

    def is_bucket_published(self):
        """Return whether the last file written to the bucket has become a version."""
        description = self.unpublished_case and self.send_request("GET", "/models/polled")
        if description and description["version"] > self.polled_version:
            self.polled_version = description["version"]
            self.cases_by_version["polled", self.polled_version] = self.unpublished_case
            self.unpublished_case = None
            self.outcomes["versions from the bucket"] += 1
        return self.unpublished_case is None

    def update_bucket(self):
        """Overwrite the polled file, unless its current content is still to be published."""
        if self.is_bucket_published():
            self.unpublished_case = next(self.polled_cases)
            self.bucket.write_file("polled.joblib", self.unpublished_case.model_path.read_bytes())

    def draw_bucket_state(self):
        """Make the bucket fail all reads, fail only downloads, or work. Writes always succeed."""
        status = [403, 503, None, None][self.rng.integers(4)]
        failing_path = self.rng.choice(["", "polled.joblib"])

        def fail_read(request):
            if status and request.method != "PUT" and request.path.endswith(failing_path):
                self.outcomes["failed bucket requests"] += 1
                return status
            return None

        self.bucket.intercept = fail_read

    def wait_for_bucket_recovery(self):
        self.bucket.intercept = lambda request: None
        deadline = time.monotonic() + PUBLISH_TIMEOUT_SECONDS
        while not self.is_bucket_published() and time.monotonic() < deadline:
            time.sleep(0.5)

    def kill_random_worker(self):
        children = self.server.process.children()
        workers = [child for child in children if "spawn_main" in str(child.as_dict(["cmdline"]))]
        workers[self.rng.integers(len(workers))].kill()
        self.outcomes["kills"] += 1

    def count_wrong_responses(self):
        """A version whose upload was interrupted may match any of `REFITS`."""
        count = 0
        for model, version, matching_names in self.responses:
            known_case = self.cases_by_version.get((model, version))
            candidates = [known_case] if known_case else REFITS
            count += matching_names.isdisjoint(case.name for case in candidates)
        return count

    def count_lost_versions(self, restarted_server):
        """A file that stayed in the bucket without becoming a version counts too."""
        count = int(self.unpublished_case is not None)
        with restarted_server.create_client() as client:
            for (model, version), case in self.cases_by_version.items():
                body = {"model": model, "version": version, "points": self.points[:8].tolist()}
                response = client.post("/embed", json=body)
                count += response.is_error or case.name not in self.find_matching_cases(
                    np.array(response.json()["embeddings"]), slice(8)
                )
        return count


def run_soak_test(seconds):
    with (
        prepare_models_directory(light=SWISS_1000, heavy=SWISS_5000, refit=REFITS[0]) as directory,
        S3Bucket() as bucket,
    ):
        bucket.write_file("polled.joblib", REFITS[0].model_path.read_bytes())
        options = "--store", f"{directory}/.store", "--poll-interval", 1, "--workers", 2
        with run_isomap_server(bucket.uri, *options, env=bucket.env, with_grpc=True) as server:
            test = SoakTest(server, bucket)
            test.upload_version()  # The first activation needs a second version.
            single_point_tasks = [
                partial(test.embed_random_points, embed_points, 1)
                for embed_points in (test.embed_over_http, test.embed_over_grpc)
            ]
            slow_tasks = test.upload_version, test.activate_random_version, test.update_bucket
            with (
                sample_memory(server) as samples_mb,
                run_periodically(*single_point_tasks, interval=0.005),
                run_periodically(test.embed_random_batch, interval=0.05),
                run_periodically(test.abandon_request, test.abandon_call, interval=0.5),
                run_periodically(*slow_tasks, interval=0.5),
                run_periodically(test.draw_bucket_state, interval=OUTAGE_INTERVAL_SECONDS),
                run_periodically(test.kill_random_worker, interval=KILL_INTERVAL_SECONDS),
            ):
                time.sleep(seconds)
            test.wait_for_bucket_recovery()
            test.close_connections()
        with run_isomap_server(directory) as server:
            lost_version_count = test.count_lost_versions(server)
    results = {
        "responses checked": len(test.responses),
        "wrong responses": test.count_wrong_responses(),
        "versions acknowledged": len(test.cases_by_version),
        "lost versions": lost_version_count,
        "peak MB": max(samples_mb),
        "one point, p50 ms": np.percentile(test.single_point_ms, 50),
        "one point, p99 ms": np.percentile(test.single_point_ms, 99),
    }
    print_table(f"Soak of {seconds} s", ["", "value"], [*results.items(), *test.outcomes.items()])


def main():
    parts = {
        "unread": benchmark_unread_responses,
        "slow": benchmark_stalled_clients,
        "fairness": benchmark_fairness,
        "health": benchmark_health_checks,
        "soak": lambda: run_soak_test(options.seconds),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=120, help="duration of the soak test")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        parts[name]()


if __name__ == "__main__":
    main()
