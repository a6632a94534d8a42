"""The id, metrics, access log and trace of each request, over HTTP or gRPC."""

import itertools
import re
import secrets
from time import perf_counter

from app import logs, metrics
from app.request_records import RequestRecord, current_request
from app.web.tracing import create_tracer

HTTP_METHODS = ("GET", "HEAD", "POST", "DELETE")
_METHOD_LABELS = {*HTTP_METHODS, "gRPC"}
_VALID_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
# W3C Trace Context: version, trace id, parent id and flags. A later version may add fields.
_TRACEPARENT = re.compile(rb"(?!ff)[\da-f]{2}-(?!0{32})([\da-f]{32})-[\da-f]{16}-[\da-f]{2}(-.*)?")


class RequestObserver:
    """Records the requests of one worker. It writes the access log only if `access_log`."""

    def __init__(self, *, access_log: bool) -> None:
        self._access_log = logs.AccessLog() if access_log else None
        self._tracer = create_tracer()
        prefix = secrets.token_hex(6)
        self._request_ids = (f"{prefix}-{number:x}" for number in itertools.count())

    def start_request(self, method: str, path: str, headers: dict[bytes, bytes]) -> RequestRecord:
        """Return a new request's record, and make it the current one in this task."""
        raw_id = headers.get(b"x-request-id")
        if raw_id and _VALID_REQUEST_ID.fullmatch(raw_id):
            request_id = raw_id.decode()
        else:
            request_id = next(self._request_ids)
        stages: list[tuple[str, float, float]] | None = [] if self._tracer else None
        record = RequestRecord(request_id, method, path, headers, perf_counter(), stages)
        logs.request_id.set(request_id)
        current_request.set(record)
        return record

    def finish_request(self, record: RequestRecord, route: str, status: int) -> None:
        """Record the outcome of a request.

        Parameters
        ----------
        record
            From `start_request`.
        route
            The path's template. Its values are bounded, so a client cannot create time series.
        status
            The HTTP status, or its equivalent for a gRPC call.
        """
        seconds = perf_counter() - record.start_time
        method = record.method if record.method in _METHOD_LABELS else "other"
        metrics.get_request_histogram(method, route, status).observe(seconds)
        trace_id = self._tracer.emit_spans(record, method, route, status) if self._tracer else None
        if self._access_log:
            if not trace_id and (traceparent := record.headers.get(b"traceparent")):
                trace_id = (match := _TRACEPARENT.fullmatch(traceparent)) and match[1].decode()
            self._access_log.log_request(record, status, seconds, trace_id)

    def close(self) -> None:
        """Write the buffered log lines, and export the buffered spans."""
        if self._access_log:
            self._access_log.flush()
        if self._tracer:
            self._tracer.close()
