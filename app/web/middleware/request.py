"""What surrounds every HTTP request: its record, and the error response."""

from starlette.types import Receive, Scope, Send

from app.errors import to_service_error
from app.web.errors import clear_tracebacks, encode_error, get_status
from app.web.middleware.dispatch import Dispatcher
from app.web.middleware.sender import ResponseSender
from app.web.observer import RequestObserver


class RequestMiddleware:
    """The ASGI application that runs `dispatcher`, and reports each request to `observer`."""

    def __init__(self, dispatcher: Dispatcher, observer: RequestObserver) -> None:
        self._dispatcher = dispatcher
        self._observer = observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._dispatcher.api(scope, receive, send)
            return
        path, headers = scope["path"], dict(scope["headers"])
        record = self._observer.start_request(scope["method"], path, headers)
        sender = ResponseSender(send, record.request_id.encode(), self._dispatcher.budget)
        try:
            await self._dispatcher.dispatch_request(scope, headers, receive, sender)
        except Exception as error:
            if sender.status:
                raise
            await _send_error(sender, error, path)
            clear_tracebacks(error)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._observer.finish_request(record, route, sender.status)


async def _send_error(sender: ResponseSender, error: Exception, path: str) -> None:
    service_error = to_service_error(error)
    await sender.send_response(get_status(service_error), encode_error(service_error, path))
