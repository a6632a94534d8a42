"""Assembly of the ASGI application: the routers, wrapped in the middleware."""

import gc
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import NoReturn

from fastapi import Depends, Request
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from app import logs
from app.container import Service
from app.errors import InvalidRequestError, NotFoundError
from app.settings import Settings
from app.web.errors import MethodNotAllowedError
from app.web.middleware.budget import MemoryBudget
from app.web.middleware.cors import add_cors
from app.web.middleware.dispatch import Dispatcher
from app.web.middleware.request import RequestMiddleware
from app.web.observer import RequestObserver
from app.web.openapi import build_description, describe_errors, get_operation_id
from app.web.routes import (
    approximation,
    embed,
    explorer,
    fitting,
    health,
    inverse,
    jobs,
    models,
    open_inference,
    training,
)
from app.web.routes.common import reject_undeclared_fields
from app.web.validation import make_validation_error

_ROUTERS = [
    models.router,
    fitting.router,
    approximation.router,
    embed.router,
    inverse.router,
    jobs.router,
    health.router,
    open_inference.router,
    training.router,
    explorer.router,
]


def create_app(settings: Settings) -> ASGIApp:
    """Build one worker's application from `settings`, and tune the interpreter for serving."""
    logs.configure_logging()
    service = Service(settings)
    observer = RequestObserver(access_log=settings.access_log)
    api = FastAPIOffline(
        title="isomap-service",
        summary="Serve, fit, diagnose and invert Isomap models.",
        version=version("isomap-service"),
        lifespan=lambda _: _run_worker(service, dispatcher.budget, observer),
        dependencies=[Depends(reject_undeclared_fields)],
        responses=describe_errors(401, 403, 422),
        generate_unique_id_function=get_operation_id,
        redirect_slashes=False,
        redoc_url=None,
        static_url="/docs/static",
        swagger_ui_parameters={"validatorUrl": None},
        # Inference bypasses FastAPI, so `observer` traces all requests instead.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.state.service = service
    for exception_type in (HTTPException, RequestValidationError, Exception):
        api.add_exception_handler(exception_type, _raise_as_service_error)
    for router in _ROUTERS:
        api.include_router(router)
    api.openapi = partial(build_description, api.openapi, settings.demo)  # type: ignore[method-assign]
    data_routes = [route for router in _ROUTERS for route in router.data_routes]
    dispatcher: Dispatcher = Dispatcher(api, data_routes, service)
    _tune_interpreter()
    return add_cors(RequestMiddleware(dispatcher, observer), settings.allow_origin)


@asynccontextmanager
async def _run_worker(
    service: Service, budget: MemoryBudget, observer: RequestObserver
) -> AsyncIterator[None]:
    """Run the background tasks and the gRPC server for as long as the HTTP server runs."""
    async with AsyncExitStack() as stack:
        stack.callback(observer.close)
        await stack.enter_async_context(service.run_background_tasks())
        if service.settings.grpc_port is not None:
            from app.web.rpc.server import run_grpc_server

            await stack.enter_async_context(run_grpc_server(service, budget, observer))
        yield


def _tune_interpreter() -> None:
    gc.freeze()  # A full collection would traverse every imported module while requests wait.
    gc.set_threshold(10_000)  # At the default, a few dozen concurrent requests trigger one.
    # The event loop waits this long for the GIL after each system call; the default is 5 ms.
    sys.setswitchinterval(0.001)


async def _raise_as_service_error(request: Request, error: Exception) -> NoReturn:
    """Replace FastAPI's error responses, so that `RequestMiddleware` writes all of them."""
    if isinstance(error, RequestValidationError):
        # FastAPI prefixes each location with the part of the request: "query" or "body".
        raise make_validation_error([item | {"loc": item["loc"][1:]} for item in error.errors()])
    if not isinstance(error, HTTPException):
        raise error
    if error.status_code == 400:  # FastAPI could not decode the body.
        raise InvalidRequestError("the body is not valid JSON; send it in UTF-8")
    request_line = f"{request.method} {request.scope['path']}"
    detail = f"{error.detail}: {request_line!r:.100}; /docs lists the routes"
    if error.status_code == 405:
        raise MethodNotAllowedError(detail, error.headers or {})
    raise NotFoundError(detail)
