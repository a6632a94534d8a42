"""Limits on the memory that buffered request bodies and unsent responses occupy."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import Receive

from app.limits import ConcurrencyLimiter
from app.settings import Settings
from app.web.bodies import SMALL_BODY_BYTES, get_content_length, stream_body
from app.web.errors import ClientDisconnectedError

# In multiples of --max-body: the limit for all bulk traffic, and the share of unsent responses.
_BULK_FACTOR = 4
_UNSENT_FACTOR = 2


class MemoryBudget:
    """One worker's limits. Small bodies have their own, so bulk traffic cannot starve them."""

    def __init__(self, settings: Settings) -> None:
        self._max_body = max_body = settings.max_body
        self._small = ConcurrencyLimiter(settings.max_queue, "waiting requests")
        self._bulk = ConcurrencyLimiter(
            _BULK_FACTOR * max_body, "bytes of waiting requests and replies"
        )
        self._unsent = ConcurrencyLimiter(_UNSENT_FACTOR * max_body, "bytes of unsent replies")

    async def read_body(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        """Return the whole body. It counts against the budget until `release_body` is called.

        Raises
        ------
        TooLargeError
            If the body exceeds --max-body.
        OverloadedError
            If the budget is exhausted.
        """
        length = get_content_length(headers, self._max_body, "--max-body")
        if length is None or length > SMALL_BODY_BYTES:
            body = await self._read_bulk_body(length, receive)
        else:
            body, has_more = b"", True
            while has_more:  # Cheaper than the async generator `stream_body`.
                message = await receive()
                if message["type"] != "http.request":
                    raise ClientDisconnectedError
                body, has_more = body + message["body"], message["more_body"]
        self.acquire_body(body)
        return body

    def acquire_body(self, body: bytes) -> None:
        """Count a received `body` against the budget, or raise `OverloadedError`."""
        limiter, cost = self._get_cost(body)
        limiter.acquire(cost)

    def release_body(self, body: bytes) -> None:
        """Stop counting a `body` from `read_body` or `acquire_body`."""
        limiter, cost = self._get_cost(body)
        limiter.release(cost)

    @contextmanager
    def reserve_response(self, size: int) -> Iterator[None]:
        """Count a response of `size` bytes while it is sent. It may exceed the remaining budget.

        Raises
        ------
        OverloadedError
            If unsent responses have already used up their share.
        """
        self._unsent.check_capacity()
        for limiter in self._unsent, self._bulk:
            limiter.used += size
        try:
            yield
        finally:
            for limiter in self._unsent, self._bulk:
                limiter.release(size)

    def _get_cost(self, body: bytes) -> tuple[ConcurrencyLimiter, int]:
        if len(body) > SMALL_BODY_BYTES:
            return self._bulk, len(body)
        return self._small, 1 if body else 0  # A health check has no body, and is never rejected.

    async def _read_bulk_body(self, length: int | None, receive: Receive) -> bytes:
        # Only received bytes count. Otherwise slow senders could reserve the whole budget.
        self._bulk.check_capacity(length or 0)
        buffer, received_bytes = io.BytesIO(), 0
        try:
            async for chunk in stream_body(receive, self._max_body, "--max-body"):
                self._bulk.acquire(len(chunk))
                received_bytes += buffer.write(chunk)
            return buffer.getvalue()
        finally:
            self._bulk.release(received_bytes)
