"""From the embedding back to input space. Responses reveal training data, so they need the key."""

from pydantic import BaseModel, Field

from app.web.handlers.base import BufferedRequest, ModelSelector
from app.web.handlers.inverse import InterpolateHandler, InterpolateOptions, InverseHandler
from app.web.openapi import describe_errors, describe_json
from app.web.routes.embed import JsonRecord, Row
from app.web.routes.router import Router

router = Router(tags=["inverse"], responses=describe_errors(404, 413, 429, 503))


class InverseRequest(ModelSelector):
    embeddings: list[list[float] | JsonRecord | float] | JsonRecord = Field(
        description="Rows of coordinates, or records with `isomap0`, `isomap1` and so on.",
        examples=[[[10.0, 2.0]]],
    )


class InverseReply(BaseModel):
    model: str
    version: int
    points: list[Row]


class InterpolateRequest(InterpolateOptions):
    start: Row | JsonRecord = Field(examples=[[6.3, 10.0, 0.0]])
    end: Row | JsonRecord = Field(examples=[[-9.4, 5.0, 0.0]])


class InterpolateReply(InverseReply):
    embeddings: list[list[float]]


@router.post_inference(
    "/inverse", describe_json(InverseRequest), ModelSelector, response_model=InverseReply
)
async def invert_embeddings(request: BufferedRequest) -> InverseHandler:
    """Return points in input space that embed at approximately these coordinates."""
    return InverseHandler(request)


@router.post_inference(
    "/interpolate",
    describe_json(InterpolateRequest),
    InterpolateOptions,
    response_model=InterpolateReply,
)
async def interpolate_points(request: BufferedRequest) -> InterpolateHandler:
    """Return a straight line between two points' embeddings, and its curve in input space."""
    return InterpolateHandler(request)
