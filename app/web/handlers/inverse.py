"""The handlers of /inverse and /interpolate."""

from abc import abstractmethod

import numpy as np
from pydantic import Field

from app.container import Service
from app.errors import TooLargeError
from app.serving.batching import Batcher
from app.storage.store import Version
from app.web.handlers.base import BufferedRequest, ModelSelector, RequestHandler
from app.web.responses import JSON_CONTENT_TYPE, EncodedResponse, encode_json
from app.web.validation import merge_options
from converter import tables
from converter.embedder import Embedder
from converter.errors import PointsError
from converter.model.arrays import Floats
from converter.model.info import ModelInfo

type NamedMatrices = dict[str, Floats]

_MAX_STEPS = 10_000
_ENDPOINT_FIELDS = ("start", "end")


class InterpolateOptions(ModelSelector):
    steps: int = Field(default=10, ge=2, le=_MAX_STEPS, description="Points, both ends included.")


class _InputSpaceHandler(RequestHandler[NamedMatrices, EncodedResponse]):
    """Returns points in input space, which can be far wider than the request's rows."""

    encodes_in_thread = True

    def __init__(self, request: BufferedRequest) -> None:
        super().__init__(request, can_expand=True)

    def resolve_outputs(self, info: ModelInfo) -> int:
        return info.n_features + info.n_components

    async def run_model(
        self, service: Service, model: Batcher, batch: tables.Batch
    ) -> NamedMatrices:
        return await model.run_with_embedder(
            lambda embedder: self._compute_outputs(embedder, batch.points)
        )

    def encode_response(self, version: Version, result: NamedMatrices) -> EncodedResponse:
        document = {"model": version.name, "version": version.number, **result}
        return encode_json(document), [JSON_CONTENT_TYPE]

    @abstractmethod
    def _compute_outputs(self, embedder: Embedder, rows: Floats) -> NamedMatrices: ...


class InverseHandler(_InputSpaceHandler):
    """Maps embeddings back to input space."""

    def select_model(self) -> ModelSelector:
        sources = {"query": self.request.query, "body": self._parse_body().fields}
        return merge_options(ModelSelector, sources)

    def decode_rows(self, info: ModelInfo, limits: tables.Limits) -> tables.Batch:
        column_names = tuple(f"isomap{index}" for index in range(info.n_components))
        shape = tables.Shape(info.n_components, column_names)
        return self._parse_body().read_points(shape, limits, "embeddings")

    def _compute_outputs(self, embedder: Embedder, rows: Floats) -> NamedMatrices:
        return {"points": embedder.inverse_transform(rows)}

    def _parse_body(self) -> tables.JsonBody:
        return tables.JsonBody(self.request.body, ("embeddings",))


class InterpolateHandler(_InputSpaceHandler):
    """Interpolates between two points along the manifold."""

    def select_model(self) -> ModelSelector:
        fields = tables.JsonBody(self.request.body, ()).fields
        options = {name: value for name, value in fields.items() if name not in _ENDPOINT_FIELDS}
        sources = {"query": self.request.query, "body": options}
        self._options = merge_options(InterpolateOptions, sources)
        return self._options

    def decode_rows(self, info: ModelInfo, limits: tables.Limits) -> tables.Batch:
        if limits.rows is not None and (steps := self._options.steps) > limits.rows:
            raise TooLargeError(f"steps is {steps:,}; for this model the limit is {limits.rows:,}")
        document = tables.JsonBody(self.request.body, ())
        endpoints = [_decode_endpoint(document, name, info) for name in _ENDPOINT_FIELDS]
        return tables.Batch(np.vstack(endpoints))

    def _compute_outputs(self, embedder: Embedder, rows: Floats) -> NamedMatrices:
        return embedder.interpolate(rows[:1], rows[1:], self._options.steps)._asdict()


def _decode_endpoint(document: tables.JsonBody, name: str, info: ModelInfo) -> Floats:
    if not isinstance(value := document.fields.get(name), list | dict):
        description = "missing" if value is None else f"{value!r:.40}"
        raise PointsError(f"{name!r} is {description}; give a point, as a row or a record")
    try:
        points = document.read_points(info, key=name).points
        if len(points) != 1:
            raise PointsError(f"has {len(points)} rows; give one point")
    except PointsError as error:
        raise PointsError(f"{name!r} {error.problem}") from None
    return points
