"""Sending a response: the common headers, and the budget for large bodies."""

from starlette.types import Message, Send

from app.web.bodies import SMALL_BODY_BYTES
from app.web.middleware.budget import MemoryBudget
from app.web.protocol import write_response_directly
from app.web.responses import EncodedResponse, Headers

_NO_SNIFF = (b"x-content-type-options", b"nosniff")
# Responses contain training data, and the same URL means another model in another store.
_NO_STORE = (b"cache-control", b"no-store")


class ResponseSender:
    """The ASGI `send` callable of one request.

    Attributes
    ----------
    status
        The status that was sent, or 0 while the response has not started.
    """

    __slots__ = ("_budget", "_request_id_header", "_send", "_start_message", "status")

    def __init__(self, send: Send, request_id: bytes, budget: MemoryBudget) -> None:
        self._send = send
        self._budget = budget
        self._request_id_header = (b"x-request-id", request_id)
        self.status = 0

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start_message = message  # Deferred: the budget may still reject the body.
        elif self.status:
            await self._send(message)
        else:
            headers = [*self._start_message["headers"], self._request_id_header, _NO_SNIFF]
            if all(name != _NO_STORE[0] for name, _ in headers):
                headers.append(_NO_STORE)
            await self._start_response(self._start_message["status"], headers, message)

    async def send_response(self, status: int, response: EncodedResponse) -> None:
        """Send a complete `response` with `status`.

        Raises
        ------
        OverloadedError
            If the body is large, and too many large responses are still unsent.
        """
        body, headers = response
        content_length = (b"content-length", b"%d" % len(body))
        headers += content_length, _NO_STORE, self._request_id_header, _NO_SNIFF
        is_small_success = status == 200 and len(body) <= SMALL_BODY_BYTES
        if is_small_success and write_response_directly(self._send, headers, body):
            self.status = status
            return
        await self._start_response(status, headers, {"type": "http.response.body", "body": body})

    async def _start_response(self, status: int, headers: Headers, body_message: Message) -> None:
        start_message = {"type": "http.response.start", "status": status, "headers": headers}
        size = len(body_message.get("body", b""))
        if size <= SMALL_BODY_BYTES or body_message.get("more_body"):
            self.status = status
            await self._send(start_message)
            await self._send(body_message)
            return
        with self._budget.reserve_response(size):
            self.status = status
            await self._send(start_message)
            await self._send({**body_message, "more_body": True})
            # uvicorn blocks this empty message until the write buffer has nearly drained.
            await self._send({"type": "http.response.body"})
