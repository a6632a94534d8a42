"""The Open Inference Protocol over gRPC, through Triton's own client and message classes."""

import signal
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.resources import files

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.app.servers import (
    ADMIN_KEY,
    EMBED_KEY,
    METRICS_KEY,
    SERVE_COMMAND,
    list_mapped_files,
    wait_until,
)
from tests.support import assert_within_bound

SERVICE_PATH = "/inference.GRPCInferenceService"
ADMIN, EMBED = ({"authorization": f"Bearer {key}"} for key in (ADMIN_KEY, EMBED_KEY))
# Each channel gets its own connection, and ignores proxies in the environment.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
MATRIX = {"name": "points", "datatype": "FP64", "shape": [1, 3]}


def connect_client(server):
    return triton.InferenceServerClient(server.grpc_address, channel_args=CHANNEL_OPTIONS)


@pytest.fixture(scope="module")
def client(keyed_server):
    with connect_client(keyed_server) as client:
        yield client


@pytest.fixture(scope="module")
def channel(keyed_server):
    with grpc.insecure_channel(keyed_server.grpc_address, CHANNEL_OPTIONS) as channel:
        yield channel


def make_inputs(points):
    tensor = triton.InferInput("points", points.shape, np_to_triton_dtype(points.dtype))
    return [tensor.set_data_from_numpy(points)]


def serialize_request(*inputs, **fields):
    return service_pb2.ModelInferRequest(
        **{"model_name": "roll", "inputs": inputs} | fields
    ).SerializeToString()


def call_inference(channel, body, **options):
    call = channel.unary_unary(f"{SERVICE_PATH}/ModelInfer")
    response = call(body, metadata=[*ADMIN.items()], **options)
    return triton.InferResult(service_pb2.ModelInferResponse.FromString(response))


@contextmanager
def expect_status(code, match=None):
    with pytest.raises(InferenceServerException, match=match) as exception_info:
        yield
    assert exception_info.value.status() == f"StatusCode.{code}"


def test_descriptor_set_matches_proto_file(tmp_path):
    package, output_path = files("app.web.rpc"), tmp_path / "inference.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{package}"]
    subprocess.run([*protoc, f"--descriptor_set_out={output_path}", "inference.proto"], check=True)
    expected, actual = (
        FileDescriptorSet.FromString(directory.joinpath(output_path.name).read_bytes())
        for directory in (tmp_path, package)
    )
    assert actual == expected


def test_grpc_reports_health_and_same_metadata_as_http(client, keyed_server):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("roll", "1", EMBED)
    assert not client.is_model_ready("roll", "2", EMBED)
    assert client.get_server_metadata(EMBED, as_json=True) == keyed_server.http.get("/v2").json()
    for headers in ADMIN, EMBED:
        metadata = client.get_model_metadata("roll", headers=headers, as_json=True)
        for tensor in metadata["inputs"] + metadata["outputs"]:
            tensor["shape"] = list(map(int, tensor["shape"]))
        assert metadata == keyed_server.http.get("/v2/models/roll", headers=headers).json()


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int16])
@pytest.mark.parametrize("copies", [1, 200], ids=["small", "bulk"])
def test_grpc_inference_matches_sklearn(client, roll, roll_points, dtype, copies):
    points = np.tile(roll_points, (copies, 1)).astype(dtype)
    result = client.infer("roll", make_inputs(points), request_id="mine", headers=ADMIN)
    response = result.get_response()
    assert (response.model_name, response.model_version, response.id) == ("roll", "1", "mine")
    assert [output.name for output in response.outputs] == ["embedding", "novelty", "novel"]
    assert result.as_numpy("novel").tolist() == (result.as_numpy("novelty") > 1).tolist()
    expected = roll.transform(points[:50].astype(float))
    assert_within_bound(result.as_numpy("embedding")[-50:], expected, roll.embedding_)


@pytest.mark.parametrize(
    ("datatype", "field"),
    [
        ("BOOL", "bool_contents"),
        ("INT8", "int_contents"),
        ("INT64", "int64_contents"),
        ("UINT32", "uint_contents"),
        ("UINT64", "uint64_contents"),
        ("FP32", "fp32_contents"),
        ("FP64", "fp64_contents"),
    ],
)
def test_grpc_inference_accepts_typed_contents(channel, roll, datatype, field):
    body = serialize_request(MATRIX | {"datatype": datatype, "contents": {field: [1, 0, 1]}})
    actual = call_inference(channel, body).as_numpy("embedding")
    assert_within_bound(actual, roll.transform([[1.0, 0.0, 1.0]]), roll.embedding_)


@pytest.mark.parametrize(
    ("changes", "fields", "cause"),
    [
        ({}, {}, "has 0 values, and its shape is [1, 3]"),
        ({"contents": {"fp32_contents": [1, 2, 3]}}, {}, "put its values in fp64_contents"),
        ({"datatype": "INT8", "contents": {"int_contents": [1, 2, 300]}}, {}, "holds 300"),
        ({"datatype": "BYTES", "contents": {"bytes_contents": [b"\xff"] * 3}}, {}, "not UTF-8"),
        ({"contents": {"fp64_contents": [1, 2, np.nan]}}, {}, "row 0 has a missing value"),
        ({"contents": {"fp64_contents": [1]}}, {"raw_input_contents": [b""]}, "keep one"),
        ({}, {"raw_input_contents": [bytes(23)]}, "not whole FP64 values"),
        ({}, {"raw_input_contents": [bytes(24)] * 2}, "send one for each input"),
        ({"datatype": "BF16"}, {}, "has the datatype 'BF16'"),
        ({"shape": [-1, 3]}, {}, "'inputs.0.shape.0' is -1"),
        ({"shape": [1] * 100}, {}, "'inputs.0.shape'"),
        ({}, {"inputs": []}, "'inputs' is []"),
        ({}, {"outputs": [{"name": "other"}]}, "'outputs.0.name' is 'other'"),
        ({}, {"outputs": [{"name": "novel"}] * 100}, "'novel' is given twice"),
        ({}, {"model_version": "latest"}, "'version' is 'latest'"),
    ],
)
def test_grpc_inference_rejects_inconsistent_message(channel, changes, fields, cause):
    with pytest.raises(grpc.RpcError) as exception_info:
        call_inference(channel, serialize_request(MATRIX | changes, **fields))
    assert exception_info.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in exception_info.value.details()


def test_both_transports_return_same_neighbors_as_their_route(
    client, server, keyed_server, roll_file, roll_points
):
    labels = "id,label\n" + "".join(f"row {index},é\n" for index in range(400))
    files = [("labels", ("rows.csv", labels)), ("file", ("labelled.joblib", roll_file))]
    server.http.post("/models", files=files).raise_for_status()
    keyed_server.copy_model("labelled", source=server)
    server.http.delete("/models/labelled")
    fields = "indices", "distances", "ids", "labels"
    expected = keyed_server.http.post(
        "/neighbors?model=labelled&n_neighbors=3", json=roll_points.tolist()
    ).json()
    outputs = [triton.InferRequestedOutput(f"neighbor_{field}") for field in fields]
    options = {"outputs": outputs, "parameters": {"n_neighbors": 3}}
    result = client.infer("labelled", make_inputs(roll_points), headers=ADMIN, **options)
    tensor = MATRIX | {"shape": roll_points.shape, "data": roll_points.tolist()}
    body = options | {"inputs": [tensor], "outputs": [{"name": item.name()} for item in outputs]}
    rest_outputs = keyed_server.http.post("/v2/models/labelled/infer", json=body).json()["outputs"]
    keyed_server.http.delete("/models/labelled")
    for field, rest_output in zip(fields, rest_outputs, strict=True):
        actual = result.as_numpy(f"neighbor_{field}")
        actual = np.char.decode(actual.astype(bytes)) if actual.dtype == object else actual
        assert actual.tolist() == expected[field]
        assert np.reshape(rest_output["data"], rest_output["shape"]).tolist() == expected[field]
    with expect_status("INVALID_ARGUMENT", "has no 'neighbor_ids'"):
        client.infer("roll", make_inputs(roll_points), headers=ADMIN, **options)
    with expect_status("PERMISSION_DENIED"):
        client.infer("roll", make_inputs(roll_points), headers=EMBED, **options)


def test_grpc_rejects_malformed_and_compressed_messages(channel):
    with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
        call_inference(channel, b"\xff\xff")
    body = serialize_request(MATRIX | {"shape": [100, 3]}, raw_input_contents=[bytes(2400)])
    with pytest.raises(grpc.RpcError, match="gzip"):
        call_inference(channel, body, compression=grpc.Compression.Gzip)


def test_grpc_enforces_same_keys_as_http(client):
    inputs, novelty = make_inputs(np.ones((1, 3))), [triton.InferRequestedOutput("novelty")]
    for call in (
        client.get_server_metadata,
        lambda headers: client.is_model_ready("roll", headers=headers),
        lambda headers: client.get_model_metadata("roll", headers=headers),
        lambda headers: client.infer("roll", inputs, headers=headers),
    ):
        for headers in {}, {"authorization": "Bearer wrong"}:
            with expect_status("UNAUTHENTICATED"):
                call(headers)
        with expect_status("PERMISSION_DENIED", "metrics key"):
            call({"authorization": f"Bearer {METRICS_KEY}"})
    assert client.infer("roll", inputs, headers=EMBED).as_numpy("novelty") is None
    with expect_status("PERMISSION_DENIED", "needs the API key"):
        client.infer("roll", inputs, outputs=novelty, headers=EMBED)


def test_grpc_call_appears_in_metrics_and_access_log(client, keyed_server):
    labels = {"method": "gRPC", "route": f"{SERVICE_PATH}/ModelInfer", "status": "404"}
    before = keyed_server.read_metric("isomap_request_seconds_count", **labels)
    inputs = make_inputs(np.ones((2, 3)))
    with expect_status("NOT_FOUND", "no model 'absent'"):
        client.infer("absent", inputs, headers=EMBED)
    assert keyed_server.read_metric("isomap_request_seconds_count", **labels) == before + 1
    client.infer("roll", inputs, headers=EMBED | {"x-request-id": "grpc-call"})
    expected = {"method": "gRPC", "status": 200, "key": "embed", "model": "roll", "rows": 2}
    assert keyed_server.wait_for_access_log("grpc-call").items() >= expected.items()


def test_grpc_batches_concurrent_calls_and_isolates_errors(channel, keyed_server, roll_points):
    def count_batches():
        return keyed_server.read_metric("isomap_batch_rows_count", model="roll")

    points = np.vstack([roll_points, [0, 0, np.nan]])
    expected = keyed_server.embed_points("roll", roll_points).json()["embeddings"]
    call, before = channel.unary_unary(f"{SERVICE_PATH}/ModelInfer"), count_batches()
    grpc.channel_ready_future(channel).result()
    keyed_server.process.send_signal(signal.SIGSTOP)
    try:
        *futures, invalid_future = (
            call.future(
                serialize_request(MATRIX, raw_input_contents=[point.tobytes()]),
                metadata=[*EMBED.items()],
            )
            for point in points
        )
    finally:
        keyed_server.process.send_signal(signal.SIGCONT)
    responses = [service_pb2.ModelInferResponse.FromString(future.result()) for future in futures]
    actual = [np.frombuffer(response.raw_output_contents[0]) for response in responses]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert invalid_future.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert count_batches() - before < len(futures)


def test_grpc_serves_from_several_workers_within_limits(start_server, roll, roll_points):
    options = "--grpc-port", 0, "--workers", 2, "--max-body", "1MiB", "--max-rows", 20_000
    server = start_server(*options, with_roll=True)
    port = int(server.grpc_address.rpartition(":")[2])

    def count_workers_with_connection():
        with connect_client(server) as client:
            actual = client.infer("roll", make_inputs(roll_points)).as_numpy("embedding")
            assert_within_bound(actual, roll.transform(roll_points), roll.embedding_)
            connected_pids.update(
                process.pid
                for process in server.list_processes()
                for connection in process.net_connections()
                if connection.laddr.port == port and connection.status == "ESTABLISHED"
            )
        return len(connected_pids)

    connected_pids = set()
    wait_until(lambda: count_workers_with_connection() == 2)
    with connect_client(server) as client:
        with expect_status("RESOURCE_EXHAUSTED", "20,001 rows"):
            client.infer("roll", make_inputs(np.ones((20_001, 3))))
        with expect_status("RESOURCE_EXHAUSTED", "1048576"):
            client.infer("roll", make_inputs(np.ones((50_000, 3))))
        # Together these exceed the memory budget, so each must have been released.
        for _ in range(12):
            client.infer("roll", make_inputs(np.tile(roll_points, (400, 1))))
    second_instance = subprocess.run(
        [*SERVE_COMMAND, "--port=0", f"--grpc-port={port}", f"--models={server.models_directory}"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert f"--grpc-port {port} cannot be used" in second_instance.stderr
    assert server.stop() == 0
    assert {record["level"] for record in server.read_log_records()} == {"info"}


def test_grpc_closes_connection_of_unresponsive_client(start_server):
    def encode_frame(frame_type, flags, stream_id, payload=b""):
        return struct.pack(">IBBI", len(payload), frame_type, flags, stream_id)[1:] + payload

    server = start_server("--grpc-port", 0, "--client-timeout", 1)
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "localhost",
        ":path": f"{SERVICE_PATH}/ModelInfer",
        "content-type": "application/grpc",
        "te": "trailers",
        "x-request-id": "stalled-call",
    }
    # HPACK literals: a zero byte, then the name and the value, each after its length.
    block = "".join(f"\0{len(name):c}{name}{len(text):c}{text}" for name, text in headers.items())
    host, _, port = server.grpc_address.rpartition(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        settings, settings_ack = encode_frame(4, 0, 0), encode_frame(4, 1, 0)
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings)
        connection.recv(4096)
        connection.sendall(settings_ack + encode_frame(1, 4, 1, block.encode()))
        with suppress(ConnectionResetError):
            while connection.recv(4096):  # Pings, which are never answered.
                pass
    assert server.wait_for_access_log("stalled-call")["status"] == 499
    assert {record["level"] for record in server.read_log_records()} == {"info"}


def test_default_server_does_not_load_grpc(server, keyed_server):
    assert not list_mapped_files(server.process.pid, "cygrpc")
    assert list_mapped_files(keyed_server.process.pid, "cygrpc") or sys.platform != "linux"
