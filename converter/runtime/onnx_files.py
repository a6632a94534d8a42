"""Read a converted model's files, and prepare its graph for a session."""

import mmap
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from converter.runtime import protocol

MappedFiles = Mapping[str, mmap.mmap | bytes]  # by file name, the graph first

_VERSION_FIELDS = re.compile(rb"isomap-service\x28([\x01-\x7f])")  # producer_name, model_version
_MAX_COPIED_BYTES = 2**24  # A graph file up to this size may be in memory twice.


def get_data_path(path: Path) -> Path:
    """Return the path of the external data of the graph at `path`."""
    return path.with_name(f"{path.name}.data")


def list_files(path: Path) -> list[Path]:
    """Return the graph's `path`, and that of its external data if it has any."""
    return [path, get_data_path(path)] if get_data_path(path).exists() else [path]


def map_files(path: Path) -> MappedFiles:
    """Memory-map the graph at `path` and its external data."""

    def map_file(file_path: Path) -> mmap.mmap | bytes:
        with file_path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""

    return {file_path.name: map_file(file_path) for file_path in list_files(path)}


def parse_graph(files: MappedFiles) -> onnx.ModelProto:
    """Parse the graph file, without loading external data."""
    model = onnx.ModelProto()
    model.ParseFromString(memoryview(next(iter(files.values()))))  # type: ignore[arg-type]
    return model


def read_array(tensor: TensorProto, files: MappedFiles) -> NDArray[Any]:
    """Return an initializer's value. An external one stays memory-mapped."""
    if not external_data_helper.uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    location = external_data_helper.ExternalDataInfo(tensor)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    view = np.ndarray(tuple(tensor.dims), dtype, files[location.location], location.offset or 0)
    return np.require(view, requirements="A")


@contextmanager
def declare_private_names(path: Path) -> Iterator[str | bytes]:
    """Yield the graph with the inputs and the output of `protocol`, as bytes or as a path.

    Protobuf merges concatenated messages, so the file is not parsed.
    """
    with path.open("rb") as file:
        match = _VERSION_FIELDS.search(file.read(32))
    if not match:
        yield str(path)
        return
    declarations = _encode_declarations(ord(match[1]))
    if get_data_path(path).exists() or path.stat().st_size <= _MAX_COPIED_BYTES:
        yield path.read_bytes() + declarations
        return
    # onnxruntime would keep the bytes beside its own copy of the arrays.
    with tempfile.TemporaryDirectory(prefix="isomap-") as directory:
        with shutil.copyfile(path, Path(directory, path.name)).open("ab") as copy:
            copy.write(declarations)
        yield copy.name


def _encode_declarations(version: int) -> bytes:
    def declare_tensor(name: str, dtype: np.typing.DTypeLike) -> onnx.ValueInfoProto:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element_type, None)

    optional_names = protocol.OPTIONAL_INPUTS[
        version % protocol.RANKING_VERSION - protocol.BASE_VERSION
    ]
    inputs = [declare_tensor(name, value.dtype) for name, value in protocol.INPUT_DEFAULTS.items()]
    inputs += [declare_tensor(name, protocol.OPTIONAL_INPUT_TYPES[name]) for name in optional_names]
    outputs = [declare_tensor(protocol.SETTLED, bool)]
    if version > protocol.RANKING_VERSION:
        inputs.append(declare_tensor(protocol.INITIAL_RANKING, np.float64))
        outputs.append(declare_tensor(protocol.RANKING, np.float64))
    graph = onnx.GraphProto(input=inputs, output=outputs)
    return bytes(onnx.ModelProto(graph=graph).SerializeToString())
