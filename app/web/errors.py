"""The one mapping from domain errors to HTTP and gRPC statuses, and the JSON of an error."""

from collections.abc import Mapping

import orjson

from app import errors
from app.errors import ServiceError
from app.web.responses import JSON_CONTENT_TYPE, EncodedResponse


class MethodNotAllowedError(ServiceError):
    """The path exists, but not for this method. `headers` holds the response's `Allow` header."""

    def __init__(self, detail: str, headers: Mapping[str, str]) -> None:
        super().__init__(detail)
        self.headers = headers


class RequestTimeoutError(ServiceError):
    """The client sent its request too slowly."""


class ClientDisconnectedError(ServiceError):
    """The client closed the connection. The status appears only in logs and metrics."""

    def __init__(self) -> None:
        super().__init__("the client closed the connection")


_STATUSES: dict[type[ServiceError], int] = {
    errors.MalformedRequestError: 400,
    errors.AuthenticationError: 401,
    errors.AuthorizationError: 403,
    errors.NotFoundError: 404,
    MethodNotAllowedError: 405,
    RequestTimeoutError: 408,
    errors.ConflictError: 409,
    errors.TooLargeError: 413,
    errors.UnsupportedFormatError: 415,
    errors.InvalidRequestError: 422,
    errors.OverloadedError: 429,
    ClientDisconnectedError: 499,
    errors.UnavailableError: 503,
    errors.DiskFullError: 507,
    ServiceError: 500,
}
_GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    413: "RESOURCE_EXHAUSTED",
    422: "INVALID_ARGUMENT",
    429: "UNAVAILABLE",  # The code that gRPC clients retry.
    499: "CANCELLED",
    503: "UNAVAILABLE",
    507: "RESOURCE_EXHAUSTED",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def get_status(error: ServiceError) -> int:
    """Return the HTTP status of `error`'s class, or of its nearest base class that has one."""
    return next(_STATUSES[base] for base in type(error).__mro__ if base in _STATUSES)


def get_grpc_code(error: ServiceError) -> str:
    """Return the name of the gRPC status code that reports `error`."""
    return _GRPC_CODES.get(get_status(error), "INTERNAL")


def clear_tracebacks(error: BaseException | None) -> None:
    """Break the traceback-future cycle that would keep the body alive until the next GC run."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def encode_error(error: ServiceError, path: str = "") -> EncodedResponse:
    """Return the body and headers of the response that reports `error` for a request to `path`."""
    document: dict[str, object] = {"detail": error.detail}
    if error.row is not None:
        document["row"] = error.row
    if path.startswith("/v2"):  # The field that Open Inference Protocol clients read.
        document["error"] = error.detail
    if isinstance(error, MethodNotAllowedError):
        text_headers = error.headers
    else:
        text_headers = _HEADERS.get(get_status(error), {})
    headers = [(name.encode(), value.encode()) for name, value in text_headers.items()]
    return orjson.dumps(document), [*headers, JSON_CONTENT_TYPE]
