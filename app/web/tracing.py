"""OpenTelemetry tracing, configured by the standard OTEL_* variables.

Spans are created when a request ends, from the times in its record. The request flow therefore
imports nothing from OpenTelemetry, and one batch's run can appear in each of its requests' traces.
"""

import logging
import os
import re
import time
from importlib.metadata import entry_points, version

from app.request_records import RequestRecord

_DISTRIBUTION_NAME = "isomap-service"
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
# Probes and scrapes would outnumber the traces of a lightly used service.
_UNTRACED_ROUTES = re.compile(r"/(healthz|readyz|metrics|v2/health/\w+|.*/Server(Live|Ready))")
_log = logging.getLogger(__name__)


class RequestTracer:
    """Turns request records into spans, which a background thread exports.

    Parameters
    ----------
    exporter_names
        Entry points in the group `opentelemetry_traces_exporter`.

    Raises
    ------
    ImportError, KeyError
        If the SDK, or one of the exporters, is not installed.
    """

    def __init__(self, exporter_names: list[str]) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        installed = entry_points(group="opentelemetry_traces_exporter")
        exporters = [installed[name].load()() for name in exporter_names]
        defaults = {
            "service.name": _DISTRIBUTION_NAME,
            "service.version": version(_DISTRIBUTION_NAME),
        }
        resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer(_DISTRIBUTION_NAME)

    def emit_spans(self, record: RequestRecord, method: str, route: str, status: int) -> str | None:
        """Emit a server span that ends now, and a child for each of `record.stages`.

        Returns
        -------
        str or None
            The trace id in hexadecimal; None if the request is not sampled.
        """
        from opentelemetry import propagate, trace

        if _UNTRACED_ROUTES.fullmatch(route):
            return None
        end_ns = time.time_ns()
        epoch_offset_ns = end_ns - time.perf_counter_ns()

        def to_epoch_ns(seconds: float) -> int:
            return epoch_offset_ns + int(seconds * 1e9)

        carrier = {k.decode("latin-1"): v.decode("latin-1") for k, v in record.headers.items()}
        name = route.removeprefix("/") if method == "gRPC" else f"{method} {route}"
        span = self._tracer.start_span(
            name,
            propagate.extract(carrier),
            trace.SpanKind.SERVER,
            _build_attributes(record, method, route, status),
            start_time=to_epoch_ns(record.start_time),
        )
        if not span.is_recording():
            return None
        parent = trace.set_span_in_context(span)
        for stage_name, start_time, end_time in record.stages or ():
            child = self._tracer.start_span(stage_name, parent, start_time=to_epoch_ns(start_time))
            child.end(to_epoch_ns(end_time))
        if status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end(end_ns)
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Export the buffered spans, and stop the background thread."""
        self._provider.shutdown()


def create_tracer() -> RequestTracer | None:
    """Return a tracer if the environment names an exporter or an OTLP endpoint, otherwise None.

    A missing package is logged and leaves tracing off, because clusters often set these variables
    for every container.
    """
    if not (exporter_names := _list_exporter_names()):
        return None
    try:
        return RequestTracer(exporter_names)
    except (ImportError, KeyError) as error:
        _log.warning(
            "tracing is off, because the exporters %s are not all installed (%s); "
            "install 'isomap-service[otel]', and check the OTEL_* variables",
            exporter_names,
            error,
        )
        return None


def _list_exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    default = "otlp" if _get_otlp_setting("ENDPOINT") else "none"
    text = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or default
    protocol = _get_otlp_setting("PROTOCOL") or "http/protobuf"
    otlp_name = _OTLP_EXPORTERS.get(protocol, f"otlp over {protocol}")
    names = map(str.strip, text.split(","))
    return [otlp_name if name == "otlp" else name for name in names if name != "none"]


def _get_otlp_setting(name: str) -> str:
    general_value = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general_value).strip()


def _build_attributes(
    record: RequestRecord, method: str, route: str, status: int
) -> dict[str, str | int]:
    attributes: dict[str, str | int | None] = {
        "isomap.request_id": record.request_id,
        "isomap.key": record.key_kind,
        "isomap.model": record.model,
        "isomap.version": record.version,
        "isomap.rows": record.row_count,
    }
    if method == "gRPC":
        attributes |= {"rpc.system.name": "grpc", "rpc.method": route.removeprefix("/")}
        attributes["isomap.status"] = status
    else:
        attributes |= {"http.request.method": method, "http.route": route}
        attributes["http.response.status_code"] = status
    return {name: value for name, value in attributes.items() if value is not None}
