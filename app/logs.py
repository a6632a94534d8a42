"""JSON Lines logging to standard error. No line contains a body, a query string or a key."""

import asyncio
import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime

import orjson

from app.request_records import RequestRecord

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_FLUSH_INTERVAL_SECONDS = 0.05
_ATOMIC_WRITE_BYTES = 4096  # PIPE_BUF: a longer write can interleave with another worker's.
_MAX_PATH_LENGTH = 200


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({key: value for key, value in fields.items() if value})


def configure_logging() -> None:
    """Send this process's log records and warnings to standard error, as JSON."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("app").setLevel(logging.INFO)
    # This logger quotes the bytes of a malformed upload.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    logging.captureWarnings(True)


class AccessLog:
    """A buffered log of requests. It bypasses `logging`, which costs as much as an embedding."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def log_request(
        self, record: RequestRecord, status: int, seconds: float, trace_id: str | None
    ) -> None:
        """Buffer one line, and schedule a flush on the running event loop.

        Parameters
        ----------
        record
            The request. Its unknown fields are omitted.
        status
            The status code that was sent.
        seconds
            The request's duration.
        trace_id
            The trace that the request belongs to, if any.
        """
        fields: dict[str, object] = {
            "time": datetime.now(UTC),
            "level": "info",
            "message": "request",
            "request_id": record.request_id,
            "method": record.method,
            "path": record.path[:_MAX_PATH_LENGTH],
            "status": status,
            "ms": int(seconds * 1e6) / 1e3,
            "key": record.key_kind or "none",
        }
        if record.model is not None:
            fields["model"], fields["version"] = record.model, record.version
        if record.row_count is not None:
            fields["rows"] = record.row_count
        if trace_id:
            fields["trace_id"] = trace_id
        line = orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)
        if not self._buffer:
            asyncio.get_running_loop().call_later(_FLUSH_INTERVAL_SECONDS, self.flush)
        elif len(self._buffer) + len(line) > _ATOMIC_WRITE_BYTES:
            self.flush()
        self._buffer += line

    def flush(self) -> None:
        """Write the buffered lines to standard error."""
        lines, self._buffer = self._buffer, bytearray()
        try:
            sys.stderr.buffer.write(lines)
            sys.stderr.buffer.flush()
        except OSError:
            return  # A log on a full disk must not fail requests.
