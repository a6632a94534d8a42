"""Values that a converted file carries for the inverse and for scikit-learn's search.

Each is stored in the archive's form, with its arrays as initializers. An array that the graph
already holds, such as the training points, is not stored again.
"""

import json
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from converter import archive
from converter.errors import ModelError
from converter.runtime.onnx_files import MappedFiles, parse_graph, read_array

INVERSE_KEY, SEARCH_KEY = "isomap.attachment", "isomap.search"  # keys in the metadata
_TRANSPOSED = ".T"  # After an initializer's name, it stands for the transposed array.


def write_attachment(model: ir.Model, key: str, value: object) -> None:
    """Store `value`, which the archive must support, in `model` under the metadata `key`."""
    manifest, arrays = archive.serialize_value(value)
    names = [_store_array(model.graph, array) for array in arrays]
    model.metadata_props[key] = json.dumps([manifest, names])


def read_attachment(files: MappedFiles, key: str) -> Any:
    """Return the value that is stored under `key`. External arrays stay memory-mapped.

    Raises
    ------
    ModelError
        If the graph has no such metadata.
    """
    proto = parse_graph(files)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if key not in metadata:
        raise ModelError(f"the file has lost part of its metadata ({key}); convert the model again")
    manifest, names = json.loads(metadata[key])
    tensors = {tensor.name: tensor for tensor in proto.graph.initializer}
    arrays = [read_array(tensors[name.removesuffix(_TRANSPOSED)], files) for name in names]
    arrays = [
        a.T if name.endswith(_TRANSPOSED) else a for name, a in zip(names, arrays, strict=True)
    ]
    return archive.deserialize_value(manifest, arrays)


def _store_array(graph: ir.Graph, array: NDArray[Any]) -> str:
    if np.isfortran(array):  # BLAS rounds a product by its memory order, which can decide a tie.
        return _store_array(graph, array.T) + _TRANSPOSED
    return _find_initializer(graph, array) or _add_initializer(graph, array)


def _find_initializer(graph: ir.Graph, array: NDArray[Any]) -> str | None:
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if (
            isinstance(tensor, ir.Tensor)  # A lazy one would be computed just to be compared.
            and tensor.dtype.numpy() == array.dtype
            and np.array_equal(tensor.numpy(), array)
        ):
            return name
    return None


def _add_initializer(graph: ir.Graph, array: NDArray[Any]) -> str:
    name = f"attached_{len(graph.initializers)}"
    value = ir.val(name, const_value=ir.Tensor(np.asarray(array, order="C")))
    graph.register_initializer(value)
    # onnxruntime warns of an initializer that no node uses. It folds this node without a warning.
    graph.append(ir.node("Shape", [value], outputs=[ir.val(f"{name}_shape")], name=name))
    return name
