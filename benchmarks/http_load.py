"""POST /embed and gRPC under load, compared with MLServer and a plain FastAPI route. Linux only.

    python -m benchmarks.http_load [--seconds 5] [--models swiss] [--servers ours] [--loads 1x64]

The load comes from wrk, or from h2load for gRPC, which share the machine's cores with the server.
Each load uses several different bodies, whose responses are first checked against scikit-learn.
"""

import argparse
import io
import json
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import grpc_load
from benchmarks.common import (
    MNIST,
    NPY_MEDIA_TYPE,
    SWISS_5000,
    compute_relative_error,
    print_table,
    serialize_npy,
)
from benchmarks.servers import FastApiTarget, IsomapTarget, MLServerTarget

CASES = {"swiss": SWISS_5000, "mnist": MNIST}
TARGETS = {"ours": IsomapTarget(), "plain": FastApiTarget(), "mlserver": MLServerTarget()}
# A load is written POINTSxCLIENTS[.npy|.grpc]: the points in a request, and concurrent clients.
LOADS_WITHOUT_BASELINE = ["1024x4.npy", "1x640", "1024x40"]
LOADS = ["1x1", "1x64", "1024x4", "1x64.grpc", "1024x4.grpc", *LOADS_WITHOUT_BASELINE]
CHECKED_REQUEST_COUNT = 16

_WRK_SCRIPT = """
local requests, index = {}, 0
function init(args)
    for n = 1, tonumber(args[2]) do
        local file = io.open(args[1] .. "/" .. n, "rb")
        local body = file:read("*a")
        file:close()
        requests[n] = wrk.format("POST", nil, {["Content-Type"] = args[3], Accept = args[3]}, body)
    end
end
function request()
    index = index % #requests + 1
    return requests[index]
end
function done(summary, latency)
    local e = summary.errors
    print(summary.duration, summary.requests, e.status, e.connect + e.read + e.write + e.timeout,
          latency:percentile(50), latency:percentile(99))
end
"""


class LoadResult(NamedTuple):
    successes_per_second: float
    p50_ms: float
    p99_ms: float
    peak_mb: float
    failure_count: int


def measure_peak_mb(server, load_processes):
    """Sample the server's memory until all `load_processes` have exited, and return the peak."""
    peak_mb = 0
    while any(process.poll() is None for process in load_processes):
        peak_mb = max(peak_mb, server.measure_memory_mb())
        time.sleep(0.5)
    return peak_mb


def run_wrk(server, path, bodies, media_type, client_count, seconds):
    """Post `bodies` in rotation from `client_count` connections, and return a `LoadResult`."""
    with tempfile.TemporaryDirectory() as directory:
        for number, body in enumerate(bodies, 1):
            Path(directory, str(number)).write_bytes(body)
        (script := Path(directory, "load.lua")).write_text(_WRK_SCRIPT)
        command = ["wrk", "-t1", f"-c{client_count}", f"-d{seconds}s", "--timeout", "60s"]
        command += ["-s", script, server.url + path, "--", directory, str(len(bodies)), media_type]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            peak_mb = measure_peak_mb(server, [process])
            summary = map(float, process.stdout.read().splitlines()[-1].split())
    microseconds, request_count, status_errors, socket_errors, p50_us, p99_us = summary
    rate = (request_count - status_errors) / microseconds * 1e6
    return LoadResult(rate, p50_us / 1e3, p99_us / 1e3, peak_mb, int(status_errors + socket_errors))


def parse_load(load):
    """Return the points per request, the client count and the format name of `load`."""
    counts, _, format_name = load.partition(".")
    return *map(int, counts.split("x")), format_name or "JSON"


def prepare_http_load(target, server, batches, is_npy):
    """Return the embeddings of the first batches, and a function that runs the load."""
    media_type = NPY_MEDIA_TYPE if is_npy else "application/json"
    bodies = [
        serialize_npy(batch) if is_npy else json.dumps(target.build_body(batch)).encode()
        for batch in batches
    ]
    headers, embeddings = {"Content-Type": media_type, "Accept": media_type}, []
    with server.create_client() as client:
        for body in bodies[:CHECKED_REQUEST_COUNT]:
            response = client.post(target.path, content=body, headers=headers).raise_for_status()
            if is_npy:
                embeddings.append(np.load(io.BytesIO(response.content)))
            else:
                embeddings.append(target.parse_embeddings(response.json()))
    return embeddings, partial(run_wrk, server, target.path, bodies, media_type)


def prepare_grpc_load(target, server, batches):
    """Like `prepare_http_load`, for ModelInfer calls with raw tensors."""
    bodies = [
        grpc_load.serialize_request("model", batch, target.grpc_output_name)
        for batch in batches[:CHECKED_REQUEST_COUNT]
    ]
    with grpc_load.open_channel(server) as channel:
        call = channel.unary_unary(grpc_load.INFER_PATH)
        responses = [call(body, wait_for_ready=True, timeout=60) for body in bodies]
    [response_size] = set(map(len, responses))
    embeddings = [grpc_load.parse_response(response)[1] for response in responses]
    sample_memory = partial(measure_peak_mb, server)
    return embeddings, partial(
        grpc_load.run_h2load, server, bodies, response_size, sample_memory=sample_memory
    )


def measure_load(target, server, case, estimator, load, seconds):
    """Return the `LoadResult` of one load, and the relative error of the first responses."""
    point_count, client_count, format_name = parse_load(load)
    points = case.make_queries(256 if point_count == 1 else 2 * point_count)
    if case is MNIST:
        points = points.round()  # Real pixels are integers, which are short in JSON.
    batches = points.reshape(-1, point_count, estimator.n_features_in_)
    if format_name == "grpc":
        embeddings, run_load = prepare_grpc_load(target, server, batches)
    else:
        embeddings, run_load = prepare_http_load(target, server, batches, format_name == "npy")
    expected = estimator.transform(np.vstack(batches[:CHECKED_REQUEST_COUNT]))
    error = compute_relative_error(np.vstack(embeddings), expected, estimator.embedding_)
    assert error <= 1e-4 or isinstance(target, FastApiTarget), f"{target.name}: error={error:.2g}"
    server.wait_until_idle()
    result = LoadResult(*run_load(client_count, seconds))
    server.wait_until_idle()
    return result, error


def supports_load(key, load):
    """Return whether the server `key` is measured under `load`."""
    if load.endswith(".grpc"):
        return TARGETS[key].grpc_output_name is not None
    return key == "ours" or load not in LOADS_WITHOUT_BASELINE


def build_rows(measurements):
    """Yield table rows from a mapping of load, then server key, to a result and an error."""
    for load, by_server in measurements.items():
        our_rate = by_server["ours"][0].successes_per_second if "ours" in by_server else None
        for key, ((rate, *other_values), error) in by_server.items():
            speedup = f"{our_rate / rate:.1f}x" if our_rate and rate and key != "ours" else ""
            yield *parse_load(load), TARGETS[key].name, rate, speedup, *other_values, error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=10, help="duration of each load")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--servers", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--loads", nargs="+", default=LOADS, metavar="POINTSxCLIENTS[.FORMAT]")
    options = parser.parse_args()
    for case in map(CASES.get, options.models):
        estimator, measurements = case.load_estimator(), {load: {} for load in options.loads}
        for key in options.servers:
            with (target := TARGETS[key]).serve_model(case) as server:
                for load in options.loads:
                    if supports_load(key, load):
                        measurements[load][key] = measure_load(
                            target, server, case, estimator, load, options.seconds
                        )
        header = ["points", "clients", "format", "server", "requests/s", "our speed-up"]
        header += ["p50 ms", "p99 ms", "peak MB", "failed", "error"]
        print_table(f"Load, {case.name}", header, build_rows(measurements))


if __name__ == "__main__":
    main()
