"""The handler of Open Inference Protocol requests over HTTP.

A binary body is JSON of `Inference-Header-Content-Length` bytes, followed by the raw tensors.
"""

from typing import Any

from app.errors import InvalidRequestError, MalformedRequestError
from app.storage.store import Version
from app.web.handlers import tensors
from app.web.handlers.base import BufferedRequest, ModelSelector
from app.web.handlers.inference_json import JSON_LENGTH_HEADER, extract_metadata, parse_json
from app.web.handlers.open_inference import InferenceHandler
from app.web.handlers.tensors import FlatValues
from app.web.responses import JSON_CONTENT_TYPE, EncodedResponse, encode_json
from app.web.validation import reject_unknown_fields, validate_fields
from converter import tables

_JSON_LENGTH_KEY = JSON_LENGTH_HEADER.lower().encode()
_MAX_LENGTH_DIGITS = 18


class RestInferenceHandler(InferenceHandler[EncodedResponse]):
    """Handles POST /v2/models/{name}[/versions/{version}]/infer."""

    def __init__(self, request: BufferedRequest) -> None:
        super().__init__(request)
        reject_unknown_fields(request.query)
        length = request.headers.get(_JSON_LENGTH_KEY, b"%d" % len(request.body))
        if not length.isdigit() or len(length) > _MAX_LENGTH_DIGITS:
            raise MalformedRequestError(
                f"{JSON_LENGTH_HEADER} is {length.decode('latin-1')!r:.40}, which is not a length; "
                "give the size of the JSON in bytes"
            )
        self._json_length = int(length)
        self._document: Any = None

    def select_model(self) -> ModelSelector:
        path = self.request.path_parameters
        selector = validate_fields(
            ModelSelector, {"model": path["name"], "version": path.get("version")}
        )
        self._document = self._parse_body()
        self._validate_metadata(extract_metadata(self._document))
        if (body_name := self._metadata.model_name) and body_name != selector.model:
            raise InvalidRequestError(
                f"the model is {selector.model!r:.80} in the path and {body_name!r:.80} "
                "in the body; keep one"
            )
        return selector

    def discard_parsed_body(self) -> None:
        self._document = None

    def encode_response(self, version: Version, result: tables.Reply) -> EncodedResponse:
        is_binary_default = (self._metadata.parameters or {}).get("binary_data_output", False)
        outputs, binary_parts = [], []
        for name, parameters, array in self._iterate_outputs(result):
            is_binary = bool((parameters or {}).get("binary_data", is_binary_default))
            output, content = tensors.encode_tensor(name, array, is_binary)
            outputs.append(output)
            if is_binary:
                binary_parts.append(content)
        document = {"model_name": version.name, "model_version": str(version.number)}
        if self._metadata.id is not None:
            document["id"] = self._metadata.id
        json_part = encode_json({**document, "outputs": outputs}, self.encodes_in_thread)
        if not binary_parts:
            return json_part, [JSON_CONTENT_TYPE]
        return b"".join([json_part, *binary_parts]), [
            (b"content-type", b"application/octet-stream"),
            (JSON_LENGTH_HEADER.encode(), b"%d" % len(json_part)),
        ]

    def _parse_body(self) -> Any:
        return parse_json(self.request.body[: self._json_length])

    def _decode_tensors(self) -> list[FlatValues]:
        document, self._document = self._document or self._parse_body(), None
        body, inputs = self.request.body, self._metadata.inputs
        # The lists that are not data: `inputs`, each `shape`, and `outputs`.
        metadata_lists = 1 + len(inputs) + (self._metadata.outputs is not None)
        return tensors.decode_tensors(
            inputs,
            [tensor.get("data") for tensor in document["inputs"]],
            memoryview(body)[self._json_length :],
            body.count(b"[", 0, self._json_length) - metadata_lists,
        )
