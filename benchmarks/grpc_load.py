"""ModelInfer calls over gRPC: their messages, and load from h2load (Debian's `nghttp2-client`)."""

import re
import struct
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc import InferResult, service_pb2

INFER_PATH = "/inference.GRPCInferenceService/ModelInfer"
_FRAME_HEADER = struct.Struct(">?I")  # Precedes a message: whether it is compressed, its length.
_MAX_PROCESSES = 4  # h2load repeats one body, so different bodies take several processes.


def open_channel(server):
    """Return a channel with a connection of its own, so that channels spread over the workers."""
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", -1),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    return grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options)


def serialize_request(model_name, points, output_name):
    return service_pb2.ModelInferRequest(
        model_name=model_name,
        inputs=[{"name": "points", "datatype": "FP64", "shape": points.shape}],
        outputs=[{"name": output_name}],
        raw_input_contents=[points.tobytes()],
    ).SerializeToString()


def parse_response(body):
    """Return the model version of a serialized response, and its only output."""
    response = service_pb2.ModelInferResponse.FromString(body)
    [output] = response.outputs
    return response.model_version, InferResult(response).as_numpy(output.name)


def run_h2load(server, bodies, response_size, client_count, seconds, sample_memory):
    """Send `bodies` from `client_count` connections, each with one call in flight.

    Parameters
    ----------
    response_size
        The length of a successful response. h2load ignores gRPC's status, so successes are counted
        from the bytes received: a failed call has no message, or an empty one.
    sample_memory
        Called with the h2load processes; returns the server's peak megabytes once they exit.

    Returns
    -------
    tuple
        Successes per second, p50 and p99 in milliseconds, peak megabytes, and the failure count.
    """
    bodies = bodies[: min(client_count, _MAX_PROCESSES)]
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        processes = []
        for index, body in enumerate(bodies):
            body_path = Path(directory, str(index))
            body_path.write_bytes(_FRAME_HEADER.pack(False, len(body)) + body)
            command = ["h2load", f"-c{len(range(index, client_count, len(bodies)))}"]
            command += [f"-D{seconds}", "-d", body_path, f"--log-file={body_path}.log"]
            command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
            command += [f"http://127.0.0.1:{server.grpc_port}{INFER_PATH}"]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
        peak_mb = sample_memory(processes)
        data_bytes = sum(int(re.search(r"\((\d+)\) data", p.stdout.read())[1]) for p in processes)
        logs = "".join(path.read_text() for path in Path(directory).glob("*.log"))
    latencies_ms = [int(line.split()[2]) / 1e3 for line in logs.splitlines()]
    success_count = min(data_bytes // (_FRAME_HEADER.size + response_size), len(latencies_ms))
    percentiles = np.percentile(latencies_ms, [50, 99]).tolist()
    return success_count / seconds, *percentiles, peak_mb, len(latencies_ms) - success_count
