"""The routes that embed, predict and search. The pydantic models only describe their bodies."""

from functools import partial
from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import BaseModel, Field

from app.web.handlers.base import BufferedRequest
from app.web.handlers.points import NeighborCount
from app.web.handlers.tables import EmbedOptions, NeighborsOptions, PredictOptions, TableHandler
from app.web.openapi import describe_errors, describe_form, describe_json
from app.web.responses import encode_json
from app.web.routes.common import ServiceDependency, VersionQuery
from app.web.routes.router import Router
from converter import tables
from converter.responses import find_training_row_neighbors

router = Router(tags=["embedding"])

Cell = bool | float | str | None
Row = list[Cell]
Label = bool | int | float | str
type JsonRecord = dict[str, Any]
_TABLE_FORMATS = [format for format in tables.FORMATS if format is not tables.JSON]
# Listed as text: generators skip such alternative schemas, or type the response as a union.
_INPUT_TYPES = ", ".join(f"`{format.media_types[0]}`" for format in _TABLE_FORMATS)
_OUTPUT_TYPES = ", ".join(f"`{f.media_types[0]}`" for f in _TABLE_FORMATS if f.writer_name)
_post_points = partial(
    router.post_inference,
    body_description=f"JSON, a form, or a table with one of these media types: {_INPUT_TYPES}.",
    response_description=f"JSON, unless `Accept` names one of {_OUTPUT_TYPES}.",
    responses=describe_errors(400, 404, 413, 415, 429, 503),
)


class EmbedRequest(EmbedOptions):
    # One list type, because a generated Python client treats any list as the first in a union.
    points: list[Row | JsonRecord | Cell] | JsonRecord = Field(
        description="Rows, or records by feature name. One point needs no list around it.",
        examples=[[[6.3, 10.0, 0.0]]],
    )


class PredictRequest(PredictOptions, EmbedRequest):
    pass


class NeighborsRequest(NeighborsOptions, EmbedRequest):
    pass


class _BaseReply(BaseModel):
    # A list's item is null only under `partial`, for a point that has no embedding.
    model: str
    version: int
    novelty: list[float | None] | None = Field(
        default=None, description="Distance to the nearest training point, divided by `spacing`."
    )
    novel: list[bool | None] | None = Field(
        default=None, description="Whether the novelty is above 1."
    )


class EmbedReply(_BaseReply):
    embeddings: list[list[float] | None]


class PredictReply(_BaseReply):
    predictions: list[Label | None] | list[list[float] | None]
    classes: list[Label] | None = Field(default=None, description="The order of `probabilities`.")
    probabilities: list[list[float] | None] | None = None
    embeddings: list[list[float] | None] | None = None


class NeighborsReply(_BaseReply):
    indices: list[list[int] | None] = Field(
        description="For each point, training rows, nearest first."
    )
    distances: list[list[float] | None] = Field(
        description="Their geodesic distances from the point."
    )
    ids: list[list[str] | None] | None = Field(default=None, description="If the model has ids.")
    labels: list[list[str] | None] | None = Field(
        default=None, description="If the model has labels."
    )


@_post_points(
    "/embed",
    describe_json(EmbedRequest) | describe_form(EmbedOptions),
    EmbedOptions,
    response_model=EmbedReply,
)
async def embed_points(request: BufferedRequest) -> TableHandler:
    """Embed points. The response is JSON, unless `Accept` names another format."""
    return await TableHandler.from_request(request, EmbedOptions)


@_post_points(
    "/predict",
    describe_json(PredictRequest) | describe_form(PredictOptions),
    PredictOptions,
    response_model=PredictReply,
)
async def predict_targets(request: BufferedRequest) -> TableHandler:
    """Run the pipeline's `predict` on points. The formats are those of /embed."""
    return await TableHandler.from_request(request, PredictOptions)


@_post_points(
    "/neighbors",
    describe_json(NeighborsRequest) | describe_form(NeighborsOptions),
    NeighborsOptions,
    response_model=NeighborsReply,
)
async def find_neighbors(request: BufferedRequest) -> TableHandler:
    """Find the training rows nearest along the manifold. The formats are those of /embed."""
    return await TableHandler.from_request(request, NeighborsOptions)


@router.get(
    "/models/{name}/neighbors", response_model=NeighborsReply, responses=describe_errors(404, 503)
)
async def find_row_neighbors(
    name: str,
    service: ServiceDependency,
    row: Annotated[int, Query(ge=0, description="The zero-based index of a training row.")],
    n_neighbors: Annotated[int, Query(ge=1)] = NeighborCount().n_neighbors,
    version: VersionQuery = None,
) -> Response:
    """Like POST /neighbors, for one training row, which is not counted as its own neighbor."""
    model_version, model = await service.models.resolve_and_load(name, version)
    reply = await model.run_with_embedder(
        lambda embedder: find_training_row_neighbors(embedder, row, n_neighbors)
    )
    document = {"model": name, "version": model_version.number, **reply.build_json_document()}
    return Response(encode_json(document), media_type="application/json")
