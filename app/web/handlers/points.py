"""The base of the handlers that embed or predict through a model's dynamic batches."""

from functools import lru_cache
from typing import Annotated, NoReturn

from pydantic import BaseModel, Field

from app.container import Service
from app.errors import AuthorizationError
from app.serving.batching import Batcher
from app.web.auth import Role
from app.web.bodies import SMALL_BODY_BYTES
from app.web.handlers.base import RequestHandler
from converter import tables
from converter.embedder import MAX_RANKED_NEIGHBORS
from converter.errors import PointsError
from converter.model.info import ModelInfo
from converter.responses import RequestedOutputs

get_cached_outputs = lru_cache(RequestedOutputs)  # Constructing a frozen dataclass is slow.
_NEIGHBOR_BYTES = 16  # An index and a distance.


class NeighborCount(BaseModel):
    """The option of a neighbor search, in every interface."""

    n_neighbors: Annotated[int, Field(ge=1, le=MAX_RANKED_NEIGHBORS)] = Field(
        default=10, description="The number of training rows to return for each point."
    )


class PointsHandler[Response](RequestHandler[tables.Reply, Response]):
    """Computes `outputs`, which a subclass sets before this class's `resolve_outputs` runs."""

    outputs: RequestedOutputs

    def resolve_outputs(self, info: ModelInfo) -> int:
        # A novelty score is a distance to a training row, and n_features + 1 of them locate it.
        if self.outputs.novelty and self.request.role is not Role.ADMIN:
            raise AuthorizationError(
                "'novelty' needs the API key, because its scores reveal training rows; "
                "with the embed key, ask for 'novel', which is true or false for each point"
            )
        if self.outputs.n_neighbors and self.request.role is not Role.ADMIN:
            raise AuthorizationError("neighbors need the API key, because they are training rows")
        self.outputs.check_supported(info)
        return self.outputs.count_values_per_row(info)

    async def run_model(
        self, service: Service, model: Batcher, batch: tables.Batch
    ) -> tables.Reply:
        outputs = self.outputs
        if outputs.n_neighbors:
            await self._check_neighbor_search(service, model, batch)
        try:
            if outputs.partial or batch.is_sparse:
                embedded = await model.embed_unbatched(outputs.embed_points, batch.points)
            else:
                embedded = await model.embed_points(
                    batch.points, outputs.needs_predictor, outputs.n_neighbors
                )
        except PointsError as error:
            await service.run_in_thread_if(
                batch.line_finder is not None, _raise_with_location, error, batch
            )
        if outputs.n_neighbors and self.encodes_in_thread:  # It copies the ids and labels.
            return await service.run_in_thread(outputs.build_reply, model.embedder, embedded, batch)
        return outputs.build_reply(model.embedder, embedded, batch)

    async def _check_neighbor_search(
        self, service: Service, model: Batcher, batch: tables.Batch
    ) -> None:
        """Also count the ids and labels toward the limit on the size of the outputs."""
        n_neighbors = self.outputs.n_neighbors
        model.embedder.require_neighbor_search(n_neighbors)
        row_bytes = n_neighbors * (_NEIGHBOR_BYTES + await model.load_annotation_bytes())
        tables.Limits(rows=service.settings.max_body // row_bytes).check_size(batch.row_count)
        self.encodes_in_thread |= row_bytes * batch.row_count > SMALL_BODY_BYTES


def _raise_with_location(error: PointsError, batch: tables.Batch) -> NoReturn:
    """For CSV, this scans the body again to find the row's line number."""
    with batch.locate_row_errors():
        raise error
