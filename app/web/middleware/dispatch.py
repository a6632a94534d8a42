"""Routing. This is the one place that decides how a request's body is read, and who handles it.

| Route | Body | Handled by |
|---|---|---|
| Inference | Buffered, up to --max-body | A `RequestHandler` |
| Upload | Streamed to disk by the route | FastAPI |
| Any other | Buffered, up to 64 KiB | FastAPI |

Inference bypasses FastAPI, whose routing and middleware take longer than embedding a point.
"""

from collections.abc import Sequence

from starlette.datastructures import MutableHeaders
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.container import Service
from app.errors import TooLargeError
from app.web.auth import Authorizer
from app.web.bodies import JSON_MEDIA_TYPE, SMALL_BODY_BYTES, cancel_on_disconnect, parse_media_type
from app.web.handlers.base import BufferedRequest, handle_request
from app.web.middleware.budget import MemoryBudget
from app.web.middleware.sender import ResponseSender
from app.web.routes.router import DataRoute
from app.web.validation import parse_query


class Dispatcher:
    """Authorizes each request, and passes it to its handler.

    Parameters
    ----------
    api
        The FastAPI application.
    data_routes
        The inference and upload routes.
    service
        The worker's models and settings.
    """

    def __init__(self, api: ASGIApp, data_routes: Sequence[DataRoute], service: Service) -> None:
        self.api = api
        self.budget = MemoryBudget(service.settings)
        self._service = service
        self._authorizer = Authorizer(service.settings)
        self._static_routes = {route.path: route for route in data_routes if "{" not in route.path}
        self._templated_routes = [
            (compile_path(route.path)[0], route) for route in data_routes if "{" in route.path
        ]

    async def dispatch_request(
        self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, sender: ResponseSender
    ) -> None:
        """Handle one HTTP request, and send its response. The caller reports exceptions."""
        method, path = scope["method"], scope["path"]
        route, path_parameters = self._match_route(path) if method == "POST" else (None, {})
        scope["route"] = route  # For the metrics. FastAPI sets it for the routes that it serves.
        scope["state"]["role"] = role = self._authorizer.authorize_request(method, path, headers)
        if route and not route.create_handler:
            await self.api(scope, receive, sender)
            return
        body = await self.budget.read_body(headers, receive)
        try:
            if route and route.create_handler:
                query = parse_query(scope["query_string"])
                request = BufferedRequest(headers, path_parameters, query, body, role)
                handler = await route.create_handler(request)
                work = handle_request(self._service, handler)
                response = await (cancel_on_disconnect(work, receive) if handler.is_bulk else work)
                await sender.send_response(200, response)
            else:
                await self._forward_to_api(scope, body, receive, sender)
        finally:
            self.budget.release_body(body)

    def _match_route(self, path: str) -> tuple[DataRoute | None, dict[str, str]]:
        if static_route := self._static_routes.get(path):
            return static_route, {}
        for pattern, route in self._templated_routes:
            if match := pattern.fullmatch(path):
                return route, match.groupdict()
        return None, {}

    async def _forward_to_api(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        if len(body) > SMALL_BODY_BYTES:  # FastAPI would parse it on the event loop.
            raise TooLargeError(
                f"the body has {len(body):,} bytes, but {scope['path']!r:.100} takes no points "
                f"and at most {SMALL_BODY_BYTES:,} bytes; see /docs"
            )
        headers = MutableHeaders(scope=scope)
        if parse_media_type(headers.get("content-type", "").encode("latin-1")) == JSON_MEDIA_TYPE:
            headers["content-type"] = JSON_MEDIA_TYPE
        pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

        async def replay_body() -> Message:
            return pending.pop() if pending else await receive()

        await self.api(scope, replay_body, send)
