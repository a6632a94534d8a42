"""The handler of /embed, /predict and /neighbors: points and results in any table format."""

import io
from collections.abc import AsyncIterator
from functools import lru_cache
from typing import Self, cast

from pydantic import Field
from python_multipart.multipart import parse_options_header

from app.errors import UnsupportedFormatError
from app.storage.store import Version
from app.web.bodies import parse_media_type
from app.web.handlers.base import BufferedRequest, ModelSelector
from app.web.handlers.points import NeighborCount, PointsHandler, get_cached_outputs
from app.web.multipart import parse_form
from app.web.responses import JSON_CONTENT_TYPE, EncodedResponse, encode_json
from app.web.validation import collect_unique_fields, merge_options
from converter import tables
from converter.model.info import ModelInfo
from converter.responses import RequestedOutputs

_MAX_UNQUEUED_NEIGHBORS = 32  # With more, a small body can request tens of megabytes.


class EmbedOptions(ModelSelector):
    """These options go in the query, the JSON body or the form."""

    novel: bool = Field(
        default=False, description="Whether to flag the points that are unlike the training data."
    )
    novelty: bool = Field(
        default=False, description="Whether to return each point's novelty. Needs the API key."
    )
    partial: bool = Field(
        default=False,
        description="Whether a point that has no embedding gets nulls, instead of an error.",
    )
    header: bool | None = Field(
        default=None, description="Whether a text table has a header row. By default, detected."
    )

    def to_outputs(self) -> RequestedOutputs:
        """Return the outputs that these options request."""
        return get_cached_outputs(novelty=self.novelty, novel=self.novel, partial=self.partial)


class PredictOptions(EmbedOptions):
    """These options go in the query, the JSON body or the form."""

    probabilities: bool = Field(default=False, description="Whether to return class probabilities.")
    embeddings: bool = Field(default=False, description="Whether to return the coordinates too.")

    def to_outputs(self) -> RequestedOutputs:
        return get_cached_outputs(
            embeddings=self.embeddings,
            predictions=True,
            probabilities=self.probabilities,
            novelty=self.novelty,
            novel=self.novel,
            partial=self.partial,
        )


class NeighborsOptions(NeighborCount, EmbedOptions):
    """These options go in the query, the JSON body or the form."""

    def to_outputs(self) -> RequestedOutputs:
        return get_cached_outputs(
            embeddings=False,
            n_neighbors=self.n_neighbors,
            novelty=self.novelty,
            novel=self.novel,
            partial=self.partial,
        )


class TableHandler(PointsHandler[EncodedResponse]):
    """Handles a table that is the request's body, or the file of its form."""

    def __init__(
        self,
        request: BufferedRequest,
        schema: type[EmbedOptions],
        input_format: tables.Format,
        form_fields: dict[str, str],
    ) -> None:
        super().__init__(request, input_format.is_compressed)
        self._schema, self._input_format, self._form_fields = schema, input_format, form_fields
        self._output_format = _negotiate_output_format(request.headers.get(b"accept", b""))
        self._document: tables.JsonBody | None = None
        self.decodes_in_thread |= input_format.needs_pyarrow
        self.encodes_in_thread = self._output_format.needs_pyarrow

    @classmethod
    async def from_request(cls, request: BufferedRequest, schema: type[EmbedOptions]) -> Self:
        """Create the handler of `request`, whose options `schema` defines.

        Raises
        ------
        ServiceError
            If the Content-Type is not supported, or the form is invalid.
        """
        content_type = request.headers.get(b"content-type", b"")
        if input_format := _get_input_format(content_type):
            return cls(request, schema, input_format, {})
        fields, [file] = await parse_form(_stream_once(request.body), content_type)
        input_format = tables.format_of_path(file.filename)
        # Browsers send the fields that were left blank.
        form_fields = collect_unique_fields(
            (name, text) for name, text in fields if text or name not in schema.model_fields
        )
        content = cast(io.BytesIO, file.content).getvalue()
        return cls(request._replace(body=content), schema, input_format, form_fields)

    def select_model(self) -> ModelSelector:
        json_fields = {}
        if self._input_format is tables.JSON:
            self._document = tables.JsonBody(self.request.body)
            json_fields = self._document.fields
        sources = {"query": self.request.query, "form": self._form_fields, "body": json_fields}
        options = merge_options(self._schema, sources)
        self.outputs, self._has_header = options.to_outputs(), options.header
        if self.outputs.n_neighbors > _MAX_UNQUEUED_NEIGHBORS:
            self.is_bulk = True
        return options

    def discard_parsed_body(self) -> None:
        self._document = None

    def decode_rows(self, info: ModelInfo, limits: tables.Limits) -> tables.Batch:
        document, self._document = self._document, None
        if document:
            return document.read_points(info, limits)
        body = self.request.body
        return tables.read_points(body, self._input_format, info, limits, self._has_header)

    def encode_response(self, version: Version, result: tables.Reply) -> EncodedResponse:
        if self._output_format is tables.JSON:
            document = {
                "model": version.name,
                "version": version.number,
                **result.build_json_document(),
            }
            return encode_json(document, self.encodes_in_thread), [JSON_CONTENT_TYPE]
        return tables.encode_reply(self._output_format, result), [
            (b"content-type", self._output_format.media_types[0].encode()),
            (b"x-model-version", b"%d" % version.number),
        ]


async def _stream_once(body: bytes) -> AsyncIterator[bytes]:
    yield body


@lru_cache(maxsize=64)
def _get_input_format(content_type: bytes) -> tables.Format | None:
    """Return the table format for a Content-Type header, or None for a multipart form."""
    if (media_type := parse_media_type(content_type)) == "multipart/form-data":
        return None
    if table_format := tables.find_format_by_media_type(media_type):
        return table_format
    supported = ", ".join(table_format.media_types[0] for table_format in tables.FORMATS)
    raise UnsupportedFormatError(
        f"Content-Type {media_type!r:.80} is not supported; use one of {supported}"
    )


@lru_cache(maxsize=64)
def _negotiate_output_format(accept: bytes) -> tables.Format:
    """Return the writable format with the highest weight in an Accept header, or else JSON."""
    offers = [parse_options_header(offer) for offer in accept.split(b",")]
    # Weights are decimals from 0 to 1, so they sort as their text does.
    offers.sort(key=lambda offer: offer[1].get(b"q", b"1").rstrip(b"0."), reverse=True)
    formats = (
        tables.find_format_by_media_type(media_type.decode("latin-1"))
        for media_type, parameters in offers
        if parameters.get(b"q", b"1").rstrip(b"0.")
    )
    return next((format for format in formats if format and format.writer_name), tables.JSON)
