"""The parts of the Open Inference Protocol that REST and gRPC share: metadata, and the handler."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import Any, Literal, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from app.container import Service
from app.errors import InvalidRequestError
from app.storage.store import Version
from app.web.auth import Role
from app.web.bodies import SMALL_BODY_BYTES
from app.web.handlers import tensors
from app.web.handlers.points import NeighborCount, PointsHandler, get_cached_outputs
from app.web.handlers.tensors import FlatValues, InferenceTensor, Parameters
from app.web.validation import collect_unique_fields, validate_fields
from converter import tables
from converter.model.info import ModelInfo

# Each output's name in the protocol, and its field in `RequestedOutputs` and `Reply`.
_OUTPUT_FIELDS = {
    "embedding": "embeddings",
    "prediction": "predictions",
    "probabilities": "probabilities",
    "novelty": "novelty",
    "novel": "novel",
}
# These are fields of `Reply` too. They need a second search, and are returned only on request.
NeighborOutput = Literal[
    "neighbor_indices", "neighbor_distances", "neighbor_ids", "neighbor_labels"
]
_NEIGHBOR_OUTPUTS = frozenset(get_args(NeighborOutput))


class RequestedOutput(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Literal["embedding", "prediction", "probabilities", "novelty", "novel", NeighborOutput]
    parameters: Parameters = None


class InferenceRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str | None = None
    model_name: str | None = Field(default=None, description="If given, the name in the path.")
    parameters: Parameters = None
    inputs: list[InferenceTensor] = Field(
        min_length=1,
        examples=[[{"name": "points", "datatype": "FP64", "shape": [1, 3], "data": [6.3, 10, 0]}]],
    )
    outputs: list[RequestedOutput] | None = None


class InferenceReply(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferenceTensor]


class TensorMetadata(BaseModel):
    name: str
    datatype: str = "FP64"
    shape: list[int]


class ServerMetadata(BaseModel):
    name: str = "isomap-service"
    version: str
    extensions: list[str] = ["binary_tensor_data"]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str = "onnx_onnxv1"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


def describe_server() -> ServerMetadata:
    """Return the service's version, and the protocol extensions that it supports."""
    return ServerMetadata(version=metadata.version("isomap-service"))


async def describe_model(service: Service, version: Version, role: Role) -> ModelMetadata:
    """Load `version`, and return its inputs and the outputs that `role` may request."""
    info = (await service.models.load_model(version)).embedder.info
    return ModelMetadata(
        name=version.name,
        versions=[str(number) for number in service.store.list_version_numbers(version.name)],
        inputs=_describe_inputs(info),
        outputs=_describe_outputs(info, role),
    )


def _describe_inputs(info: ModelInfo) -> list[TensorMetadata]:
    """Return a model's inputs: one matrix, or one tensor per column if any column is text."""
    if not info.text_features:
        return [TensorMetadata(name="points", shape=[-1, info.n_features])]
    text_indices = {feature.position for feature in info.text_features}
    return [
        TensorMetadata(
            name=str(name), datatype="BYTES" if index in text_indices else "FP64", shape=[-1]
        )
        for index, name in enumerate(info.feature_names or range(info.n_features))
    ]


def _list_output_names(info: ModelInfo, role: Role) -> list[str]:
    """Return the outputs that `role` may request. The first is the pipeline's own result."""
    names = [*info.prediction.shapes, "embedding"] if info.prediction else ["embedding"]
    if info.spacing:
        names += ["novelty", "novel"] if role is Role.ADMIN else ["novel"]
    return names


def _describe_outputs(info: ModelInfo, role: Role) -> list[TensorMetadata]:
    row_shapes: dict[str, Iterable[int]] = {"embedding": [info.n_components]}
    datatypes = {"novel": "BOOL"}
    if prediction := info.prediction:
        row_shapes |= prediction.shapes
        datatypes["prediction"] = tensors.get_datatype(np.array(prediction.classes or 0.0))
    return [
        TensorMetadata(
            name=name, datatype=datatypes.get(name, "FP64"), shape=[-1, *row_shapes.get(name, ())]
        )
        for name in _list_output_names(info, role)
    ]


class InferenceHandler[Response](PointsHandler[Response]):
    """Handles an inference request. A subclass parses and serializes one transport's messages."""

    _requested_outputs: dict[str, Parameters]
    _n_neighbors = 0

    def resolve_outputs(self, info: ModelInfo) -> int:
        if not self._requested_outputs:
            self._requested_outputs = dict.fromkeys(_list_output_names(info, self.request.role))
        self.outputs = get_cached_outputs(
            n_neighbors=self._n_neighbors,
            **{field: name in self._requested_outputs for name, field in _OUTPUT_FIELDS.items()},
        )
        return super().resolve_outputs(info)

    def decode_rows(self, info: ModelInfo, limits: tables.Limits) -> tables.Batch:
        inputs = self._metadata.inputs
        first = inputs[0]
        if len(inputs) > 1 or first.name in (info.feature_names or ()):
            _check_column_shapes(inputs)
            limits.check_size(first.shape[0], len(inputs))
            return _select_features(inputs, self._decode_tensors(), info)
        is_single_row = len(first.shape) == 1 and info.n_features > 1
        row_count, width = (1, *first.shape) if is_single_row else [*first.shape, 1][:2]
        limits.check_size(row_count, width)
        matrix = self._decode_tensors()[0].reshape(row_count, width)
        if first.datatype == "BYTES":
            raise first.make_error("is a matrix of BYTES; send text as one input for each column")
        if info.text_features and width == info.n_features:
            return _encode_features(((first, column) for column in matrix.T), row_count, info)
        # A read-only matrix is a view of the body, and may be misaligned.
        return tables.Batch(matrix.astype(np.float64, copy=not matrix.flags.writeable))

    def _validate_metadata(self, fields: object) -> None:
        """Keep the request's `fields`, without the tensors' data. `select_model` calls this."""
        self._metadata = validate_fields(InferenceRequest, fields)
        self._requested_outputs = collect_unique_fields(
            (output.name, output.parameters) for output in self._metadata.outputs or ()
        )
        if not _NEIGHBOR_OUTPUTS.isdisjoint(self._requested_outputs):
            parameters = self._metadata.parameters or {}
            self._n_neighbors = validate_fields(NeighborCount, parameters).n_neighbors
            # A small body can request a large response.
            row_count = self._metadata.inputs[0].shape[0]
            self.is_bulk |= 8 * self._n_neighbors * row_count > SMALL_BODY_BYTES

    def _iterate_outputs(self, result: tables.Reply) -> Iterator[tuple[str, Parameters, Any]]:
        """Yield the name, the parameters and the array of each requested output."""
        for name, parameters in self._requested_outputs.items():
            if (array := getattr(result, _OUTPUT_FIELDS.get(name, name))) is None:
                raise InvalidRequestError(
                    f"this model has no {name!r}, because it stores none for its training rows; "
                    "request 'neighbor_indices'"
                )
            yield name, parameters, array

    @abstractmethod
    def _decode_tensors(self) -> list[FlatValues]:
        """Return the values of each input, checked against its shape and datatype."""


def _check_column_shapes(inputs: list[InferenceTensor]) -> None:
    row_count = inputs[0].shape[0]
    for tensor in inputs:
        if tensor.shape not in ([row_count], [row_count, 1]):
            raise tensor.make_error(
                f"has shape {tensor.shape}, not [{row_count}] or [{row_count}, 1]; "
                "send one matrix, or one input for each column, all of one length"
            )


def _select_features(
    inputs: list[InferenceTensor], columns: list[FlatValues], info: ModelInfo
) -> tables.Batch:
    """Match one tensor per column to the model's features, by the rules for a file's columns."""
    names = list(collect_unique_fields((tensor.name, tensor) for tensor in inputs))
    text_indices = {index for index, tensor in enumerate(inputs) if tensor.datatype == "BYTES"}
    indices = tables.select_columns(tables.Shape.from_model(info), names, text_indices).features
    return _encode_features(((inputs[i], columns[i]) for i in indices), len(columns[0]), info)


def _encode_features(
    features: Iterable[tuple[InferenceTensor, FlatValues]], row_count: int, info: ModelInfo
) -> tables.Batch:
    """Build the point matrix from each feature's tensor and values, in the model's order."""
    text_features = {feature.position: feature for feature in info.text_features}
    points = np.empty((row_count, info.n_features))
    for index, (tensor, values) in enumerate(features):
        if text_feature := text_features.get(index):
            cells = tensors.convert_to_cells(tensor, values)
            points[:, index] = tables.encode_categories(cells, text_feature, info.feature_names)
        elif tensor.datatype == "BYTES":
            raise tensor.make_error("is BYTES; the model takes numbers there")
        else:
            points[:, index] = values
    return tables.Batch(tables.mark_encoded(points, info.text_features))
