"""The `.isomap` format: a zip of `isomap.json` and uncompressed `.npy` files, with no pickle.

The manifest is `{"format": 1, "value": ...}`. In it a list stands for a tuple, and an object has a
single key, its tag: "array", "float", "mapping", "sparse" or a key of `CLASSES_BY_TAG`. Converted
`.onnx` files and pickles of `FastIsomap` hold the same manifests.

The tags and the classes' field names are part of the format; class names are not. A new field needs
a default. Any other change needs a new `FORMAT`, and the old one must stay readable.
"""

import dataclasses
import json
import math
import os
import struct
import zipfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from scipy.sparse import csr_array

from converter.errors import ModelError
from converter.model import fitted, info, predictors, scores, steps
from converter.model.annotations import RowAnnotations
from converter.model.metric import Metric
from converter.model.search import SearchSettings
from converter.system.containers import (
    ZIP_HEADER,
    ZipReader,
    convert_read_errors,
    make_corruption_error,
)
from converter.system.files import write_atomically

FORMAT = 1
MANIFEST = "isomap.json"
# The only classes that a manifest can instantiate. Never change or remove a tag.
CLASSES_BY_TAG: dict[str, Any] = {
    # Models
    "FeatureJoin": fitted.FeatureJoin,
    "FittedIsomap": fitted.FittedIsomap,
    "Inputs": fitted.Inputs,
    "LearnedMap": fitted.LearnedMap,
    "Metric": Metric,
    "Neighbourhood": fitted.Neighborhood,
    "OutputSteps": fitted.OutputSteps,
    "RowAnnotations": RowAnnotations,
    "SearchSettings": SearchSettings,
    # Descriptions
    "Approximation": info.Approximation,
    "DiscreteFeature": info.DiscreteFeature,
    "Prediction": info.Prediction,
    "TextFeature": info.TextFeature,
    # Steps
    "Branch": steps.Branch,
    "Columns": steps.Columns,
    "Function": steps.Function,
    "Impute": steps.Impute,
    "Lookup": steps.Lookup,
    "Normalize": steps.Normalize,
    "OneHot": steps.OneHot,
    "Power": steps.Power,
    "Products": steps.Products,
    "Project": steps.Project,
    "Quantile": steps.Quantile,
    "Rescale": steps.Rescale,
    "RoundToFloat32": steps.RoundToFloat32,
    "Select": steps.Select,
    "Sparse": steps.Sparse,
    "Standardize": steps.Standardize,
    # Predictors
    "Gaussians": predictors.Gaussians,
    "NeighbourVote": predictors.NeighborVote,
    "Network": predictors.Network,
    "Predictor": predictors.Predictor,
    "SupportVectors": predictors.SupportVectors,
    "Trees": predictors.Trees,
    # Expressions
    "Activation": scores.Activation,
    "Affine": scores.Affine,
    "Chain": scores.Chain,
    "Concatenation": scores.Concatenation,
    "PairwiseMargins": scores.PairwiseMargins,
    "PiecewiseLinear": scores.PiecewiseLinear,
    "Transform": scores.Transform,
    "WeightedMedian": scores.WeightedMedian,
}
_TAGS_BY_CLASS = {cls: tag for tag, cls in CLASSES_BY_TAG.items()}

_ARRAY_ALIGNMENT_BYTES = 64
_PADDING_FIELD_ID = 0xCAFF  # A zip extra field that no reader interprets.
_PADDING_HEADER = struct.Struct("<HH")
_ZIP64_FIELD_BYTES = 20
_UNIX_SYSTEM_ID = 3


def save(value: object, path: str | os.PathLike[str]) -> None:
    """Write an `.isomap` file atomically. The same value always gives the same bytes.

    Parameters
    ----------
    value : object
        A model, as `read_model` returns it.
    path : str or path
        The file to write.

    Raises
    ------
    TypeError
        If `value` holds an instance of a class that has no tag.
    """
    manifest, arrays = serialize_value(value)
    with write_atomically(Path(path)) as file, zipfile.ZipFile(file, "w") as zip_file:
        zip_file.writestr(_create_zip_entry(MANIFEST, file.tell()), manifest)
        for index, array in enumerate(arrays):
            entry = _create_zip_entry(f"{index}.npy", file.tell())
            with zip_file.open(entry, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)


def read_archive(reader: ZipReader) -> Any:
    """Read and validate the value in an `.isomap` file.

    Parameters
    ----------
    reader : ZipReader
        The open zip file.

    Returns
    -------
    object
        The saved value. Its large arrays are read-only views of the file.

    Raises
    ------
    ModelError
        If the content is invalid, or comes from a later release.
    """
    return _decode_manifest(
        reader.read_json(MANIFEST), lambda index: reader.read_array(f"{index}.npy")
    )


def serialize_value(value: object) -> tuple[str, list[NDArray[Any]]]:
    """Split a value into a manifest and arrays, for storage in any container.

    Parameters
    ----------
    value : object
        Scalars, arrays, sequences, mappings and tagged classes, nested to any depth.

    Returns
    -------
    manifest : str
        JSON that refers to the arrays by index.
    arrays : list of ndarray
        Not copied.

    Raises
    ------
    TypeError
        If `value` holds an instance of a class that has no tag.
    """
    arrays: list[NDArray[Any]] = []

    def encode_node(node: Any) -> object:
        match node:
            case np.generic():
                return encode_node(node.item())
            case float() if not math.isfinite(node):
                return {"float": str(node)}
            case None | int() | float() | str():
                return node
            case tuple() | list():
                return [encode_node(item) for item in node]
            case np.ndarray():
                arrays.append(node)
                return {"array": len(arrays) - 1}
            case csr_array():
                return {"sparse": encode_node((node.data, node.indices, node.indptr, node.shape))}
            case Mapping():
                return {"mapping": {key: encode_node(node[key]) for key in sorted(node)}}
        if (tag := _TAGS_BY_CLASS.get(type(node))) is None:
            raise TypeError(f"the class {type(node).__name__} has no tag in CLASSES_BY_TAG")
        return {tag: {name: encode_node(getattr(node, name)) for name in _get_field_types(tag)}}

    return json.dumps({"format": FORMAT, "value": encode_node(value)}, allow_nan=False), arrays


def deserialize_value(manifest: str, arrays: list[NDArray[Any]]) -> Any:
    """Rebuild and validate a value.

    Parameters
    ----------
    manifest, arrays
        The result of `serialize_value`.

    Returns
    -------
    object
        The value, with tuples in place of lists.

    Raises
    ------
    ModelError
        If the content is invalid, or comes from a later release.
    """
    with convert_read_errors():
        return _decode_manifest(json.loads(manifest), arrays.__getitem__)


def _decode_manifest(manifest: Any, load_array: Callable[[int], NDArray[Any]]) -> Any:
    if manifest["format"] != FORMAT:
        raise ModelError(
            f"the model is in format {manifest['format']!r:.20}, and this release reads format "
            f"{FORMAT}; upgrade isomap-service"
        )
    used_indices: set[int] = set()

    def decode_node(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(decode_node(item) for item in node)
        if not isinstance(node, dict):
            return node
        [(tag, content)] = node.items()
        match tag:
            case "float":
                return float(content)
            case "array":
                # By reusing an array, a small file could describe a huge model.
                if type(content) is not int or content < 0 or content in used_indices:
                    raise make_corruption_error(
                        f"the array index {content!r:.20} is invalid or used twice"
                    )
                used_indices.add(content)
                return load_array(content)
            case "sparse":
                data, indices, indptr, shape = decode_node(content)
                return csr_array((data, indices, indptr), shape=shape)
        fields = {name: decode_node(item) for name, item in content.items()}
        return fields if tag == "mapping" else _create_instance(tag, fields)

    return decode_node(manifest["value"])


def _create_instance(tag: str, fields: dict[str, Any]) -> object:
    """Check the type of each field. The class itself checks shapes and values."""
    if tag not in CLASSES_BY_TAG or not fields.keys() <= _get_field_types(tag).keys():
        raise ModelError(
            f"the model holds a {tag!r:.40} that this release does not know; upgrade isomap-service"
        )
    for name, value in fields.items():
        try:
            [fields[name]] = _create_field_validator(tag, name).validate_python((value,))
        except ValidationError as error:
            raise make_corruption_error(f"{tag}.{name}: {error.errors()[0]['msg']}") from error
    return CLASSES_BY_TAG[tag](**fields)


@cache
def _get_field_types(tag: str) -> dict[str, Any]:
    cls = CLASSES_BY_TAG[tag]
    hints = get_type_hints(cls)
    if issubclass(cls, BaseModel):
        return {name: hints[name] for name in cls.model_fields}
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@cache
def _create_field_validator(tag: str, name: str) -> TypeAdapter[Any]:
    # The value is wrapped in a tuple, as pydantic accepts no config for a bare dataclass.
    hint: Any = tuple[_get_field_types(tag)[name]]  # type: ignore[misc]
    return TypeAdapter(hint, config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def _create_zip_entry(name: str, offset: int) -> zipfile.ZipInfo:
    """Return a reproducible entry at `offset`, padded so that its data is aligned for mmap."""
    entry = zipfile.ZipInfo(name)
    entry.create_system = _UNIX_SYSTEM_ID
    entry.external_attr = 0o644 << 16
    header_bytes = ZIP_HEADER.size + len(name) + _PADDING_HEADER.size + _ZIP64_FIELD_BYTES
    padding_bytes = -(offset + header_bytes) % _ARRAY_ALIGNMENT_BYTES
    entry.extra = _PADDING_HEADER.pack(_PADDING_FIELD_ID, padding_bytes) + bytes(padding_bytes)
    return entry
