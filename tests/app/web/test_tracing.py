"""Trace ids in the access log, and spans as a stand-in for an OTLP collector receives them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from app.request_records import RequestRecord
from app.web.tracing import create_tracer
from tests.app.servers import EMBED_KEY, METRICS_KEY, make_auth_header

PARENT_ID = "00f067aa0ba902b7"


def make_trace_header(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{PARENT_ID}-{flags}"}


def get_attributes(message):
    return {item.key: item.value.ListFields()[0][1] for item in message.attributes}


@pytest.fixture
def collector():
    """Accepts OTLP over HTTP and gRPC on loopback, and keeps the spans and the service names."""
    spans, service_names = [], set()

    def export_spans(request, _context=None):
        for group in request.resource_spans:
            service_names.add(get_attributes(group.resource)["service.name"])
            spans.extend(span for scope in group.scope_spans for span in scope.spans)
        return trace_service_pb2.ExportTraceServiceResponse()

    class ExportHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            export_spans(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), ExportHandler) as http_server, ThreadPoolExecutor(1) as pool:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        grpc_server = grpc.server(pool)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(
            SimpleNamespace(Export=export_spans), grpc_server
        )
        ports = {
            "http/protobuf": http_server.server_port,
            "grpc": grpc_server.add_insecure_port("127.0.0.1:0"),
        }
        grpc_server.start()
        endpoints = {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}
        yield SimpleNamespace(endpoints=endpoints, spans=spans, service_names=service_names)
        grpc_server.stop(None).wait()
        http_server.shutdown()


def test_server_exports_request_wait_and_run_spans(start_server, collector, roll_points):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoints["http/protobuf"],
        "no_proxy": "127.0.0.1",
    }
    server = start_server("--grpc-port", 0, env=env, with_roll=True)
    small_id, bulk_id, inverse_id, grpc_id, unsampled_id = (digit * 32 for digit in "12345")
    for path, body, headers in [
        ("/embed", roll_points.tolist(), make_trace_header(small_id)),
        ("/embed", roll_points.tolist() * 100, make_trace_header(bulk_id)),
        ("/inverse", {"embeddings": [[0, 0]]}, make_trace_header(inverse_id)),
        ("/embed", roll_points.tolist(), make_trace_header(unsampled_id, flags="00")),
    ]:
        server.http.post(path, json=body, headers=headers).raise_for_status()
    with triton.InferenceServerClient(server.grpc_address) as client:
        tensor = triton.InferInput("points", [1, 3], "FP64").set_data_from_numpy(np.ones((1, 3)))
        client.infer("roll", [tensor], headers=make_trace_header(grpc_id))
    response = server.http.get("/models/absent")
    root_id = server.wait_for_access_log(response.headers["x-request-id"])["trace_id"]
    assert server.stop() == 0  # This exports the buffered spans.

    traces = {}
    for span in sorted(collector.spans, key=lambda span: span.start_time_unix_nano):
        traces.setdefault(span.trace_id.hex(), []).append(span)
    assert {trace_id: [span.name for span in spans] for trace_id, spans in traces.items()} == {
        small_id: ["POST /embed", "wait", "run"],
        bulk_id: ["POST /embed", "wait", "wait", "run"],
        inverse_id: ["POST /inverse", "wait", "wait", "run"],
        grpc_id: ["inference.GRPCInferenceService/ModelInfer", "wait", "run"],
        root_id: ["GET /models/{name}"],
    }
    request, wait, run = traces[small_id]
    assert request.parent_span_id.hex() == PARENT_ID
    assert wait.parent_span_id == run.parent_span_id == request.span_id
    assert wait.end_time_unix_nano == run.start_time_unix_nano
    assert run.start_time_unix_nano < run.end_time_unix_nano < request.end_time_unix_nano
    expected = {"isomap.model": "roll", "isomap.version": 1, "isomap.rows": len(roll_points)}
    assert get_attributes(request).items() >= expected.items()
    assert get_attributes(traces[root_id][0])["http.response.status_code"] == 404
    assert collector.service_names == {"isomap-service"}


def test_tracer_follows_protocol_and_service_name_variables(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.endpoints["grpc"])
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "embeddings")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tracer = create_tracer()
    tracer.emit_spans(RequestRecord("id", "POST", "/embed", {}, 0.0), "POST", "/embed", 503)
    tracer.close()
    [span] = collector.spans
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert collector.service_names == {"embeddings"}


@pytest.mark.parametrize(
    ("name", "value", "warns"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", False),
        ("OTEL_SDK_DISABLED", "true", False),
        ("OTEL_TRACES_EXPORTER", "none", False),
        ("OTEL_TRACES_EXPORTER", "absent", True),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "absent", True),
    ],
)
def test_create_tracer_returns_none_without_usable_exporter(
    collector, monkeypatch, caplog, name, value, warns
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoints["http/protobuf"])
    monkeypatch.setenv(name, value)
    assert create_tracer() is None
    assert ("tracing is off" in caplog.text) == warns


@pytest.mark.parametrize(
    ("trace_id", "is_valid"), [("4b" * 16, True), ("0" * 32, False), ('"' * 32, False)]
)
def test_access_log_names_model_rows_key_and_trace(keyed_server, trace_id, is_valid):
    headers = make_auth_header(EMBED_KEY) | make_trace_header(trace_id)
    response = keyed_server.http.post("/embed?model=roll", json=[[1, 2, 3]] * 2, headers=headers)
    record = keyed_server.wait_for_access_log(response.headers["x-request-id"])
    assert record.items() >= {"model": "roll", "version": 1, "rows": 2, "key": "embed"}.items()
    assert record.get("trace_id") == (trace_id if is_valid else None)


@pytest.mark.parametrize(("key", "kind"), [(METRICS_KEY, "metrics"), ("wrong", "none")])
def test_access_log_names_kind_of_rejected_key(keyed_server, key, kind):
    response = keyed_server.http.get("/models", headers=make_auth_header(key))
    assert keyed_server.wait_for_access_log(response.headers["x-request-id"])["key"] == kind
