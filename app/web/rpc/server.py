"""The gRPC server of one worker. It shares the event loop, keys, limits and metrics with HTTP."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

import grpc

from app.container import Service
from app.errors import NotFoundError, UnavailableError, to_service_error
from app.settings import Settings
from app.storage.store import Version
from app.web.auth import Authorizer, Role
from app.web.bodies import SMALL_BODY_BYTES
from app.web.errors import ClientDisconnectedError, clear_tracebacks, get_grpc_code, get_status
from app.web.handlers.base import BufferedRequest, handle_request
from app.web.handlers.open_inference import describe_model, describe_server
from app.web.middleware.budget import MemoryBudget
from app.web.observer import RequestObserver
from app.web.rpc.arrivals import ArrivalGroup
from app.web.rpc.handler import GrpcInferenceHandler, parse_selector
from app.web.rpc.messages import SERVICE_NAME, parse_request, serialize_response
from app.web.server import DRAIN_SECONDS, format_address

type _Method = Callable[[Service, BufferedRequest], Awaitable[bytes]]
type _Context = grpc.aio.ServicerContext[bytes, bytes]

_MAX_INT32 = 2**31 - 1  # gRPC's options are C ints.
_MAX_DETAIL_BYTES = 2048  # Percent-encoding can triple it, and clients accept 8 KiB of metadata.
_CANCELLED_STATUS = get_status(ClientDisconnectedError())


async def _check_liveness(service: Service, request: BufferedRequest) -> bytes:
    return serialize_response("ServerLive", live=True)


async def _check_readiness(service: Service, request: BufferedRequest) -> bytes:
    try:
        service.models.require_ready()
    except UnavailableError:
        return serialize_response("ServerReady", ready=False)
    return serialize_response("ServerReady", ready=True)


async def _get_server_metadata(service: Service, request: BufferedRequest) -> bytes:
    return serialize_response("ServerMetadata", **describe_server().model_dump())


async def _check_model_readiness(service: Service, request: BufferedRequest) -> bytes:
    try:
        await service.models.load_model(await _find_version(service, "ModelReady", request.body))
    except (NotFoundError, UnavailableError):
        return serialize_response("ModelReady", ready=False)
    return serialize_response("ModelReady", ready=True)


async def _get_model_metadata(service: Service, request: BufferedRequest) -> bytes:
    version = await _find_version(service, "ModelMetadata", request.body)
    metadata = await describe_model(service, version, request.role)
    return serialize_response("ModelMetadata", **metadata.model_dump())


def _run_inference(service: Service, request: BufferedRequest) -> Awaitable[bytes]:
    return handle_request(service, GrpcInferenceHandler(request))


async def _find_version(service: Service, method_name: str, body: bytes) -> Version:
    message = parse_request(method_name, body)
    selector = parse_selector(message.name, message.version)
    return await service.models.resolve_version(selector.model, selector.version)


# Each method needs the same role as its route under /v2.
_METHODS: dict[str, tuple[Role, _Method]] = {
    "ServerLive": (Role.PUBLIC, _check_liveness),
    "ServerReady": (Role.PUBLIC, _check_readiness),
    "ServerMetadata": (Role.EMBED, _get_server_metadata),
    "ModelReady": (Role.EMBED, _check_model_readiness),
    "ModelMetadata": (Role.EMBED, _get_model_metadata),
    "ModelInfer": (Role.EMBED, _run_inference),
}


class _CallDispatcher:
    """Authorizes each call, runs its method within the memory budget, and records the outcome."""

    def __init__(self, service: Service, budget: MemoryBudget, observer: RequestObserver) -> None:
        self._service, self._budget, self._observer = service, budget, observer
        self._authorizer = Authorizer(service.settings)
        self._arrivals = ArrivalGroup(service.settings.max_queue)

    async def dispatch_call(
        self, path: str, required_role: Role, method: _Method, _: object, context: _Context
    ) -> bytes:
        headers = {
            name.encode(): value.encode()
            for name, value in context.invocation_metadata() or ()
            if isinstance(value, str)
        }
        record = self._observer.start_request("gRPC", path, headers)
        context.set_trailing_metadata((("x-request-id", record.request_id),))
        status = _CANCELLED_STATUS
        try:
            role = self._authorizer.require_role(required_role, headers)
            # A health check's message is empty, so a caller without a key has nothing buffered.
            body = b"" if role is Role.PUBLIC else await self._receive_body(context)
            try:
                response = await method(self._service, BufferedRequest(headers, {}, {}, body, role))
            finally:
                self._budget.release_body(body)
            if len(response) > SMALL_BODY_BYTES:
                reservation = ExitStack()
                reservation.enter_context(self._budget.reserve_response(len(response)))
                context.add_done_callback(lambda _: reservation.close())  # type: ignore[arg-type]
            status = 200
            return response
        except Exception as error:
            service_error = to_service_error(error)
            status, code = get_status(service_error), get_grpc_code(service_error)
            detail = service_error.detail.encode()[:_MAX_DETAIL_BYTES].decode(errors="ignore")
            clear_tracebacks(error)
        finally:
            self._observer.finish_request(record, path, status)
        context.set_code(grpc.StatusCode[code])
        context.set_details(detail)
        return b""

    async def _receive_body(self, context: _Context) -> bytes:
        body: Any = await self._arrivals.receive_message(context.read)
        if not isinstance(body, bytes):  # The call was cancelled, or was over --max-body.
            raise ClientDisconnectedError
        self._budget.acquire_body(body)
        return body


@asynccontextmanager
async def run_grpc_server(
    service: Service, budget: MemoryBudget, observer: RequestObserver
) -> AsyncIterator[None]:
    """Serve on the settings' `grpc_port`. On exit, wait for the running calls to finish."""
    settings, dispatcher = service.settings, _CallDispatcher(service, budget, observer)
    # A unary call is a stream of one message on the wire. Declared as a stream, its handler starts
    # before the message is received, so the key is checked first.
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        name: grpc.stream_unary_rpc_method_handler(
            partial(dispatcher.dispatch_call, f"/{SERVICE_NAME}/{name}", role, method)
        )
        for name, (role, method) in _METHODS.items()
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)],
        options=_build_options(settings),
    )
    server.add_insecure_port(format_address(settings.host or "0.0.0.0", settings.grpc_port or 0))
    await server.start()
    try:
        yield
    finally:
        await server.stop(DRAIN_SECONDS)


def _build_options(settings: Settings) -> list[tuple[str, int]]:
    timeout_ms = min(int(1000 * settings.client_timeout), _MAX_INT32)
    return [
        ("grpc.so_reuseport", 1),  # Every worker listens on the same port.
        ("grpc.max_receive_message_length", min(settings.max_body, _MAX_INT32)),
        # Only the identity encoding, as in HTTP: a small message must not expand to a large one.
        ("grpc.compression_enabled_algorithms_bitset", 1),
        # Ping a silent client, and close its connection if it does not answer.
        ("grpc.keepalive_time_ms", timeout_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.server_handshake_timeout_ms", timeout_ms),
    ]
