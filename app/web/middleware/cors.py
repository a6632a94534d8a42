"""Cross-origin access for the sites that --allow-origin lists."""

from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from app.web.observer import HTTP_METHODS

_EXPOSED_HEADERS = (
    "Content-Disposition",
    "Inference-Header-Content-Length",
    "Retry-After",
    "X-Model-Version",
    "X-Request-ID",
)


def add_cors(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """Wrap `app` so that pages from `origins` can read its responses, errors included.

    Requests from any other origin, preflights included, go to `app` unchanged.
    """
    cors_app = CORSMiddleware(
        app,
        origins,
        HTTP_METHODS,
        ["*"],
        allow_private_network=True,
        expose_headers=_EXPOSED_HEADERS,
    )
    origin_headers = {(b"origin", origin.encode()) for origin in origins}

    async def dispatch_by_origin(scope: Scope, receive: Receive, send: Send) -> None:
        is_listed = not origin_headers.isdisjoint(scope.get("headers", ()))
        await (cors_app if is_listed else app)(scope, receive, send)

    return dispatch_by_origin if origins else app
