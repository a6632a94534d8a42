"""Read a `.skops` file into stubs, without skops, whose loader instantiates the real classes."""

import io
import json
from functools import partial
from typing import Any

import numpy as np

from converter.reading.stubs import build_csr, call_deferred, make_stub
from converter.system.containers import ZipReader

SCHEMA = "schema.json"
_OBJECT_LOADERS = ("ObjectNode", "TreeNode")


def read_skops(zip_reader: ZipReader, max_bytes: int) -> object:
    """Decode the object tree of a skops file. Arrays are read only when they are accessed.

    Parameters
    ----------
    zip_reader
        The zip file.
    max_bytes
        The maximum decompressed size of a sparse matrix, which is a nested zip file.
    """

    def read_array(name: str, is_scalar: bool) -> Any:
        values = zip_reader.read_array(name)
        return values.item() if is_scalar else values

    def read_sparse(name: str) -> Any:
        inner = ZipReader(io.BytesIO(zip_reader.read_member(name)), max_bytes)
        parts = ("data", "indices", "indptr", "shape")
        return build_csr(*(inner.read_array(f"{part}.npy") for part in parts))

    def read_dtype(name: str | None) -> Any:
        return zip_reader.read_array(name).dtype if name else np.dtype(object)

    def decode_node(node: dict[str, Any]) -> Any:
        content: Any = node.get("content")
        match node["__loader__"]:
            case "JsonNode":
                return json.loads(content)
            case "DictNode":
                return {key: decode_node(value) for key, value in content.items()}
            case "NdArrayNode" if node["type"] == "numpy":
                is_scalar = node["__class__"] not in ("ndarray", "memmap", "matrix")
                return partial(call_deferred, read_array, node["file"], is_scalar)
            case "ListNode" | "TupleNode" | "NdArrayNode":
                return [decode_node(item) for item in content]
            case "SparseMatrixNode":
                return partial(call_deferred, read_sparse, node["file"])
            case "BytesNode" | "BytearrayNode":
                return partial(call_deferred, zip_reader.read_member, node["file"])
            case "DTypeNode":
                return partial(call_deferred, read_dtype, content.get("file"))
        state = decode_node(content) if node["__loader__"] in _OBJECT_LOADERS and content else None
        return make_stub(node["__module__"], node["__class__"], state)

    return decode_node(zip_reader.read_json(SCHEMA))
