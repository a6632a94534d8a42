"""Reading request bodies from an ASGI `receive` callable."""

import asyncio
from collections.abc import AsyncIterator, Awaitable

from starlette.types import Receive

from app.errors import TooLargeError, UnsupportedFormatError
from app.web.errors import ClientDisconnectedError

JSON_MEDIA_TYPE = "application/json"
SMALL_BODY_BYTES = 2**16  # Up to this size, handing work to a thread costs more than the work.
# What curl and browsers send when the caller sets no Content-Type.
_DEFAULT_MEDIA_TYPES = ("", "application/x-www-form-urlencoded", "text/plain")


async def cancel_on_disconnect[T](work: Awaitable[T], receive: Receive) -> T:
    """Await `work`, and cancel it if the client disconnects. The body must have been read.

    Raises
    ------
    ClientDisconnectedError
        If the client disconnected first.
    """
    task, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if disconnect.done():
            raise ClientDisconnectedError from None
        raise
    finally:
        disconnect.cancel()


async def stream_body(receive: Receive, max_bytes: int, option_name: str) -> AsyncIterator[bytes]:
    """Yield the chunks of a body as they arrive.

    Raises
    ------
    TooLargeError
        Past `max_bytes`. The message names `option_name`, the option that sets that limit.
    ClientDisconnectedError
        If the client disconnects before the last chunk.
    """
    received_bytes, has_more = 0, True
    while has_more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnectedError
        received_bytes += len(message["body"])
        if received_bytes > max_bytes:
            raise _make_size_error("the body", max_bytes, option_name)
        has_more = message["more_body"]
        yield message["body"]


def parse_media_type(content_type: bytes) -> str:
    """Return the media type of a Content-Type header. A client's default counts as JSON."""
    media_type = content_type.decode("latin-1").partition(";")[0].strip().lower()
    return JSON_MEDIA_TYPE if media_type in _DEFAULT_MEDIA_TYPES else media_type


def get_content_length(headers: dict[bytes, bytes], max_bytes: int, option_name: str) -> int | None:
    """Return the declared length of the body, or None if it is chunked.

    Raises
    ------
    TooLargeError
        If it exceeds `max_bytes`. The message names `option_name`, the option that sets that limit.
    UnsupportedFormatError
        If the body has a Content-Encoding.
    """
    if (encoding := headers.get(b"content-encoding", b"identity")) != b"identity":
        raise UnsupportedFormatError(
            f"Content-Encoding {encoding.decode('latin-1')!r:.40} is not supported; "
            "send the body uncompressed"
        )
    if b"transfer-encoding" in headers:
        return None
    length = int(headers.get(b"content-length", 0))
    if length > max_bytes:
        raise _make_size_error(f"the body of {length:,} bytes", max_bytes, option_name)
    return length


def _make_size_error(subject: str, max_bytes: int, option_name: str) -> TooLargeError:
    return TooLargeError(
        f"{subject} is over the limit of {max_bytes:,} bytes; "
        f"send less at once, or raise {option_name}"
    )
