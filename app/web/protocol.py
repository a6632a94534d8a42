"""uvicorn's HTTP/1.1 protocol, with client timeouts, connection limits and ignored upgrades.

While the server waits for the client to send a request or read a response, the client has a time
budget of `timeout` seconds. Each byte transferred refills part of it, so only a stalled or very
slow connection times out.

This module uses uvicorn's internals, which is why pyproject.toml has an upper bound on uvicorn.
"""

import asyncio
import logging
from typing import Any, ClassVar

import httptools
from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from app.errors import MalformedRequestError, ServiceError, make_file_limit_error
from app.web.errors import RequestTimeoutError, encode_error, get_status
from app.web.responses import Headers

_MAX_HEADER_BYTES = 2**20
_MIN_BYTES_PER_SECOND = 4096  # Below the slowest mobile link.
_CHECKS_PER_TIMEOUT = 10
_RESERVED_FILES = 1024  # Descriptors for models, uploads and child processes; at most half of all.
_log = logging.getLogger(__name__)


def write_response_directly(send: Send, headers: Headers, body: bytes) -> bool:
    """Write a 200 response to the transport, bypassing the checks in uvicorn's `send`.

    Those checks take a tenth of a small request's time.

    Returns
    -------
    bool
        False, with nothing written, if a middleware wraps `send`, or if the connection is
        closing or under backpressure.
    """
    cycle = getattr(send, "__self__", None)
    if not isinstance(cycle, RequestResponseCycle) or not cycle.keep_alive:
        return False
    if cycle.flow.write_paused or cycle.transport.is_closing():
        return False
    header_lines = b"\r\n".join(map(b": ".join, cycle.default_headers + headers))
    cycle.transport.write(b"%s%s\r\n\r\n%s" % (STATUS_LINE[200], header_lines, body))
    cycle.response_started = cycle.response_complete = True
    cycle.on_response()
    return True


class HttpProtocol(HttpToolsProtocol):
    """One client connection.

    Parameters
    ----------
    timeout
        The client's time budget, in seconds.
    max_open_files
        The process's limit of file descriptors, from which the connection limit is derived.
    """

    # Connections that have not sent a byte, oldest first.
    _silent_connections: ClassVar[dict["HttpProtocol", None]] = {}

    def __init__(self, *, timeout: float, max_open_files: int, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._timeout = self._remaining_seconds = timeout
        self._max_connections = max_open_files - min(max_open_files // 2, _RESERVED_FILES)
        self._header_bytes = 0
        self._received_bytes = 0  # Since the last progress check.
        self._unsent_bytes = 0  # At the last progress check.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_progress_check()
        self._silent_connections[self] = None
        if len(self.connections) > self._max_connections:
            next(iter(self._silent_connections))._close_with_error(make_file_limit_error())

    def connection_lost(self, exc: Exception | None) -> None:
        self._progress_check.cancel()
        self._silent_connections.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        previous_cycle = self.cycle
        self._unset_keepalive_if_required()
        try:
            self._parse_data(data)
        except httptools.HttpParserError as error:
            self._close_with_error(
                MalformedRequestError(f"the request is not valid HTTP/1.1 ({error!s:.100})")
            )
        if previous_cycle is None:
            self._silent_connections.pop(self, None)
        self._received_bytes += len(data)
        if self.cycle is not previous_cycle:  # A request's headers are complete.
            self._header_bytes, self._remaining_seconds = 0, self._timeout
        elif previous_cycle is None or previous_cycle.scope is not self.scope:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                detail = f"the headers are over the limit of {_MAX_HEADER_BYTES:,} bytes"
                self._close_with_error(MalformedRequestError(detail))

    def resume_writing(self) -> None:
        self._remaining_seconds = self._timeout  # The client has drained the write buffer.
        super().resume_writing()

    def _parse_data(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                self._reparse_without_upgrade()
                data = memoryview(data)[upgrade.args[0] :]

    def _should_upgrade(self) -> bool:
        """Keep uvicorn from starting an upgrade request, which is parsed a second time."""
        return True

    def _reparse_without_upgrade(self) -> None:
        """Ignore an `Upgrade` header, as RFC 9110 section 7.8 permits.

        Java's HttpClient and `curl --http2` send `Upgrade: h2c`. httptools stops at the end of
        such a request's headers and never parses its body, so a new parser gets the same headers
        without that one.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":  # An upgrade with or without the header.
            raise httptools.HttpParserError("CONNECT is not supported")
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        lines += (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.
        self.parser.feed_data(b"\r\n".join(lines) + b"\r\n\r\n")

    def _schedule_progress_check(self) -> None:
        interval = self._timeout / _CHECKS_PER_TIMEOUT
        self._progress_check = self.loop.call_later(interval, self._check_progress)

    def _check_progress(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        transferred_bytes = self._received_bytes + max(self._unsent_bytes - unsent_bytes, 0)
        self._received_bytes, self._unsent_bytes = 0, unsent_bytes
        if unsent_bytes or self._is_waiting_for_request():
            change = transferred_bytes / _MIN_BYTES_PER_SECOND - self._timeout / _CHECKS_PER_TIMEOUT
            self._remaining_seconds = min(self._remaining_seconds + change, self._timeout)
        else:
            self._remaining_seconds = self._timeout
        if self._remaining_seconds >= 0:
            self._schedule_progress_check()
        elif unsent_bytes:
            _log.warning("dropped a client that stopped reading; %d bytes unsent", unsent_bytes)
            self.transport.abort()
        else:
            self._close_with_error(
                RequestTimeoutError(
                    f"the request stalled, or arrived at under {_MIN_BYTES_PER_SECOND:,} bytes/s; "
                    "send it again, or raise --client-timeout"
                )
            )

    def _is_waiting_for_request(self) -> bool:
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return self.timeout_keep_alive_task is None  # Otherwise uvicorn's idle timer applies.
        return cycle.more_body and not (self.flow.read_paused or cycle.waiting_for_100_continue)

    def _close_with_error(self, error: ServiceError) -> None:
        """Respond from outside the application, which sees a disconnect."""
        self._silent_connections.pop(self, None)
        cycle = self.cycle
        has_responded = cycle and cycle.scope is self.scope and cycle.response_started
        if not has_responded and not self.transport.is_closing():
            body, _ = encode_error(error)
            self.transport.write(
                b"%scontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%s" % (STATUS_LINE[get_status(error)], len(body), body)
            )
        self.transport.close()
