"""Encoding of JSON responses that contain NumPy arrays."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

type Headers = list[tuple[bytes, bytes]]
type EncodedResponse = tuple[bytes, Headers]

JSON_CONTENT_TYPE = (b"content-type", b"application/json")
_VALUES_PER_CHUNK = 2**15  # About a millisecond of encoding, during which orjson holds the GIL.


def encode_json(document: dict[str, Any], may_be_large: bool = True) -> bytes:
    """Serialize `document`. Large arrays are encoded in chunks, so that other threads can run.

    `may_be_large=False` skips the search for such arrays, which costs more than a small encoding.
    """
    if not (may_be_large and _contains_large_array(document)):
        return _encode_value(document)
    buffer = io.BytesIO()
    for chunk in _encode_in_chunks(document):
        buffer.write(chunk)
    return buffer.getvalue()


def _encode_value(value: object) -> bytes:
    return orjson.dumps(value, _convert_unsupported_array, orjson.OPT_SERIALIZE_NUMPY)


def _convert_unsupported_array(array: Any) -> Any:
    """orjson cannot serialize strided arrays, ndarray subclasses or string dtypes."""
    return np.array(array, order="C") if array.dtype.kind in "biuf" else array.tolist()


def _contains_large_array(value: Any) -> bool:
    if type(value) is dict:
        return any(map(_contains_large_array, value.values()))
    if type(value) is list:
        return any(map(_contains_large_array, value))
    return isinstance(value, np.ndarray) and value.size > _VALUES_PER_CHUNK


def _encode_in_chunks(value: Any) -> Iterator[bytes]:
    if not _contains_large_array(value):
        yield _encode_value(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + _encode_value(key) + b":"
            yield from _encode_in_chunks(item)
        yield b"}"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _encode_in_chunks(item)
        yield b"]"
    else:
        row_count = -(-_VALUES_PER_CHUNK * len(value) // value.size)
        for start in range(0, len(value), row_count):
            yield (b"," if start else b"[") + _encode_value(value[start : start + row_count])[1:-1]
        yield b"]"
