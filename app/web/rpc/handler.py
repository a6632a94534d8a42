"""The handler of ModelInfer calls."""

from typing import Any

from app.errors import InvalidRequestError
from app.storage.store import Version
from app.web.handlers import tensors
from app.web.handlers.base import ModelSelector
from app.web.handlers.open_inference import InferenceHandler
from app.web.handlers.tensors import FlatValues, InferenceTensor, Parameters
from app.web.rpc.messages import parse_request, serialize_response
from app.web.validation import validate_fields
from converter import tables

# The field of InferTensorContents for each datatype. FP16 has none.
_CONTENT_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{
        datatype: f"{datatype.lower()}_contents"
        for datatype in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")
    },
}
# Enough entries of a repeated field for validation to reject it, without converting millions.
_MAX_ENTRIES = 16


def parse_selector(name: str, version: str) -> ModelSelector:
    """Validate a message's model `name` and `version`. An empty string selects the default."""
    return validate_fields(ModelSelector, {"model": name or None, "version": version or None})


class GrpcInferenceHandler(InferenceHandler[bytes]):
    """Handles a request whose body is a serialized ModelInferRequest."""

    _message: Any = None

    def select_model(self) -> ModelSelector:
        self._message = message = parse_request("ModelInfer", self.request.body)
        tables.DEFAULT_LIMITS.check_size(columns=len(message.inputs))
        inputs = [
            {
                "name": tensor.name,
                "datatype": tensor.datatype,
                "shape": tensor.shape[:_MAX_ENTRIES],
                "parameters": _convert_parameters(tensor.parameters),
            }
            for tensor in message.inputs
        ]
        outputs = [{"name": output.name} for output in message.outputs[:_MAX_ENTRIES]]
        parameters = _convert_parameters(message.parameters)
        self._validate_metadata(
            {"id": message.id, "parameters": parameters, "inputs": inputs, "outputs": outputs}
        )
        return parse_selector(message.model_name, message.model_version)

    def discard_parsed_body(self) -> None:
        self._message = None

    def encode_response(self, version: Version, result: tables.Reply) -> bytes:
        outputs, contents = [], []
        for name, _, array in self._iterate_outputs(result):
            outputs.append(
                {"name": name, "datatype": tensors.get_datatype(array), "shape": array.shape}
            )
            contents.append(tensors.encode_raw_tensor(array))
        return serialize_response(
            "ModelInfer",
            model_name=version.name,
            model_version=str(version.number),
            id=self._metadata.id,
            outputs=outputs,
            raw_output_contents=contents,
        )

    def _decode_tensors(self) -> list[FlatValues]:
        message = self._message or parse_request("ModelInfer", self.request.body)
        self._message = None
        inputs, raw_contents = self._metadata.inputs, message.raw_input_contents
        if not raw_contents:
            return list(map(_decode_contents, inputs, message.inputs))
        if len(raw_contents) != len(inputs):
            raise InvalidRequestError(
                f"raw_input_contents has {len(raw_contents):,} entries, and inputs has "
                f"{len(inputs):,}; send one for each input"
            )
        for tensor, tensor_message in zip(inputs, message.inputs, strict=True):
            if tensor_message.contents.ListFields():
                raise tensor.make_error("has both contents and raw_input_contents; keep one")
        return list(map(tensors.decode_raw_tensor, inputs, raw_contents))


def _convert_parameters(parameters: Any) -> Parameters:
    """Convert a map of InferParameter messages to a dict of their values."""
    if not parameters:
        return None
    return {name: value for name, choice in parameters.items() for _, value in choice.ListFields()}


def _decode_contents(tensor: InferenceTensor, tensor_message: Any) -> FlatValues:
    tensor.check_datatype()
    expected_field = _CONTENT_FIELDS.get(tensor.datatype, "raw_input_contents")
    values: Any = ()
    for field, field_values in tensor_message.contents.ListFields():
        if field.name != expected_field:
            raise tensor.make_error(
                f"is {tensor.datatype}, and has {field.name}; put its values in {expected_field}"
            )
        values = field_values
    return tensors.decode_typed_tensor(tensor, values)
