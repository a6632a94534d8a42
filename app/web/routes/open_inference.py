"""The REST API of the Open Inference Protocol, which KServe's and Triton's clients use."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Path, Request
from pydantic import BaseModel

from app.storage.store import Version
from app.web.handlers.base import BufferedRequest
from app.web.handlers.inference_rest import RestInferenceHandler
from app.web.handlers.open_inference import (
    InferenceReply,
    InferenceRequest,
    ModelMetadata,
    ServerMetadata,
    describe_model,
    describe_server,
)
from app.web.openapi import describe_errors, describe_json
from app.web.routes.common import ServiceDependency
from app.web.routes.router import Router

router = Router(prefix="/v2", tags=["Open Inference Protocol"])
_MODEL_PATH = "/models/{name}"
_VERSION_PATH = "/models/{name}/versions/{version}"


class Liveness(BaseModel):
    live: bool


class Readiness(BaseModel):
    ready: bool


class ModelReadiness(BaseModel):
    name: str
    ready: bool


@router.get("")
async def get_server_metadata() -> ServerMetadata:
    """The service's version, and the protocol extensions that it supports."""
    return describe_server()


@router.get("/health/live")
async def check_server_liveness() -> Liveness:
    """The same check as /healthz."""
    return Liveness(live=True)


@router.get("/health/ready", responses=describe_errors(503))
async def check_server_readiness(service: ServiceDependency) -> Readiness:
    """The same check as /readyz."""
    service.models.require_ready()
    return Readiness(ready=True)


async def _store_version_number(version: Annotated[int, Path(ge=1)], request: Request) -> None:
    request.state.version_number = version


async def _find_version(name: str, request: Request, service: ServiceDependency) -> Version:
    return await service.models.resolve_version(
        name, getattr(request.state, "version_number", None)
    )


VersionDependency = Annotated[Version, Depends(_find_version)]


def _register_model_routes(path_suffix: str) -> Callable[[Callable[..., Any]], None]:
    """Register a GET endpoint for the active version, and for a version by number."""

    def register_routes(endpoint: Callable[..., Any]) -> None:
        add_route = partial(
            router.add_api_route, endpoint=endpoint, responses=describe_errors(404, 503)
        )
        add_route(_MODEL_PATH + path_suffix)
        add_route(_VERSION_PATH + path_suffix, dependencies=[Depends(_store_version_number)])

    return register_routes


@_register_model_routes("")
async def get_model_metadata(
    model_version: VersionDependency, request: Request, service: ServiceDependency
) -> ModelMetadata:
    """The model's input tensors, and the output tensors that this key may request."""
    return await describe_model(service, model_version, request.state.role)


@_register_model_routes("/ready")
async def check_model_readiness(
    model_version: VersionDependency, service: ServiceDependency
) -> ModelReadiness:
    """Load the model if it is not loaded."""
    await service.models.load_model(model_version)
    return ModelReadiness(name=model_version.name, ready=True)


_post_infer = partial(
    router.post_inference,
    content=describe_json(InferenceRequest),
    response_model=InferenceReply,
    response_description="JSON. Raw tensors follow it if the request asks for binary outputs.",
    responses=describe_errors(400, 404, 413, 415, 429, 503),
)


@_post_infer(_VERSION_PATH + "/infer")
@_post_infer(_MODEL_PATH + "/infer")
async def run_inference(request: BufferedRequest) -> RestInferenceHandler:
    """Run the model on one matrix of any name, or on one input for each column.

    Without `outputs`, the response holds every output in the model's metadata, in that order.
    """
    return RestInferenceHandler(request)
