"""The flow of every request that runs a model on rows. It does not depend on the transport.

    select the model --> load it --> wait for a slot --> decode --> run --> encode

A small request does all of this on the event loop. A bulk request decodes and encodes in threads.
It waits for a slot before it is decoded, because its rows take more memory than its body. Slots are
per model and per size class, so no request waits behind another model's or far larger requests.
"""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import lru_cache
from time import perf_counter
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from app.container import Service
from app.request_records import current_request
from app.serving.batching import Batcher
from app.storage.store import Version
from app.web.auth import Role
from app.web.bodies import SMALL_BODY_BYTES
from converter.model.info import ModelInfo
from converter.tables import Batch, Limits

_UNPACKED_FACTOR = 4  # The limit on a decompressed request, in multiples of --max-body.
_SLOT_COUNT = 4  # One request can be decoded and one encoded while a batch of two runs.
_LARGE_SLOT_COUNT = 2  # For requests that may take hundreds of megabytes.
_LARGE_BODY_BYTES = 2**23


class ModelSelector(BaseModel):
    """The options that choose a model."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = Field(default=None, description="Optional if there is only one.")
    version: int | None = Field(default=None, ge=1, description="By default the active one.")


class BufferedRequest(NamedTuple):
    """An authorized request whose body has been received."""

    headers: dict[bytes, bytes]
    path_parameters: dict[str, str]
    query: dict[str, str]
    body: bytes
    role: Role


class RequestHandler[Result, Response](ABC):
    """The steps of the flow for one request. A subclass implements one kind of request.

    Parameters
    ----------
    request
        The request to handle.
    can_expand
        Whether a small body can decompress to, or ask for, a very large number of values.

    Attributes
    ----------
    is_bulk
        Whether the request waits for a slot. A transport should cancel it if its client leaves.
    decodes_in_thread, encodes_in_thread
        Whether that step is too slow for the event loop. The flow sets them for large requests.
    """

    encodes_in_thread = False

    def __init__(self, request: BufferedRequest, can_expand: bool = False) -> None:
        self.request = request
        self.can_expand = can_expand
        self.is_bulk = self.decodes_in_thread = can_expand or len(request.body) > SMALL_BODY_BYTES
        self.start_time = perf_counter()

    @abstractmethod
    def select_model(self) -> ModelSelector:
        """Parse and validate the options, and return those that choose the model."""

    def discard_parsed_body(self) -> None:  # noqa: B027
        """Free what `select_model` parsed, during a wait. `decode_rows` parses it again."""

    @abstractmethod
    def resolve_outputs(self, info: ModelInfo) -> int:
        """Check the requested outputs against the model, and return their value count per row."""

    @abstractmethod
    def decode_rows(self, info: ModelInfo, limits: Limits) -> Batch:
        """Return the request's rows as a matrix, within `limits`."""

    @abstractmethod
    async def run_model(self, service: Service, model: Batcher, batch: Batch) -> Result:
        """Compute the outputs for `batch`."""

    @abstractmethod
    def encode_response(self, version: Version, result: Result) -> Response:
        """Serialize the `result` that `version` of the model gave."""


async def handle_request[Result, Response](
    service: Service, handler: RequestHandler[Result, Response]
) -> Response:
    """Run the steps of `handler`, and return its encoded response.

    Raises
    ------
    ServiceError, IsomapError
        If the request is invalid, or the model cannot be found or loaded.
    """
    if handler.decodes_in_thread:
        selector = await service.run_in_thread(handler.select_model)
    else:
        selector = handler.select_model()
    if handler.is_bulk:
        return await _run_in_slot(service, handler, selector)
    version, model = await service.models.resolve_and_load(selector.model, selector.version)
    return await _run_steps(service, handler, version, model)


async def _run_in_slot[Result, Response](
    service: Service, handler: RequestHandler[Result, Response], selector: ModelSelector
) -> Response:
    version = await service.models.resolve_version(selector.model, selector.version)
    body_bytes = len(handler.request.body)
    size_class = body_bytes.bit_length() // 4  # Each class is 16 times the previous one.
    is_large = handler.can_expand or body_bytes >= _LARGE_BODY_BYTES
    slot = service.bulk_semaphores.get_semaphore(
        (version.name, type(handler), handler.can_expand, size_class),
        _LARGE_SLOT_COUNT if is_large else _SLOT_COUNT,
    )
    if slot.locked():
        handler.discard_parsed_body()
    wait_start_time = perf_counter()
    async with slot:
        # Another version may have been activated during the wait.
        version, model = await service.models.resolve_and_load(version.name, selector.version)
        async with service.expansion_semaphore if handler.can_expand else nullcontext():
            current_request.get().add_wait(wait_start_time)
            return await _run_steps(service, handler, version, model)


async def _run_steps[Result, Response](
    service: Service, handler: RequestHandler[Result, Response], version: Version, model: Batcher
) -> Response:
    info, settings = model.embedder.info, service.settings
    record = current_request.get()
    record.model, record.version = version.name, version.number
    output_width = handler.resolve_outputs(info)
    limits = _compute_limits(settings.max_rows, settings.max_body, output_width)
    if handler.decodes_in_thread:
        batch = await service.run_in_thread(handler.decode_rows, info, limits)
    else:
        batch = handler.decode_rows(info, limits)
    record.row_count = batch.row_count
    result = await handler.run_model(service, model, batch)
    handler.encodes_in_thread |= 8 * output_width * batch.row_count > SMALL_BODY_BYTES
    if handler.encodes_in_thread:
        response = await service.run_in_thread(handler.encode_response, version, result)
    else:
        response = handler.encode_response(version, result)
    model.metrics.observe_latency(perf_counter() - handler.start_time)
    return response


@lru_cache
def _compute_limits(max_rows: int, max_body: int, output_width: int) -> Limits:
    """Also limit the row count so that the outputs, as float64, fit in `max_body` bytes."""
    max_rows = min(max_rows, max_body // (8 * output_width))
    return Limits(rows=max_rows, unpacked_bytes=_UNPACKED_FACTOR * max_body)
