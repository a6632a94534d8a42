"""Open Inference Protocol tensors, as JSON, raw bytes or repeated protobuf fields."""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from simdjson import Array

from app.errors import InvalidRequestError

Parameters = dict[str, Any] | None
type FlatValues = NDArray[Any]  # A null is NaN among floats, and None among objects.

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: datatype for datatype, dtype in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"BOOL": {bool, int}, "BYTES": {str}}  # Otherwise numbers.
_VALUES_PER_CHUNK = 2**14  # Bounds the number of Python objects that exist at once.
_MAX_EXACT_INTEGER = 2**53  # In float64.
_LENGTH_PREFIX = struct.Struct("<I")  # Precedes each element of a binary BYTES tensor.


class InferenceTensor(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    datatype: str = Field(json_schema_extra={"enum": list(_DTYPES)})
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=2)
    parameters: Parameters = None
    data: list[Any] | None = Field(default=None, description="Flat, or nested as the shape.")

    def make_error(self, problem: str) -> InvalidRequestError:
        """Return an error whose message is this input's name, followed by `problem`."""
        return InvalidRequestError(f"input {self.name!r:.40} {problem}")

    def check_datatype(self) -> None:
        """Raise `InvalidRequestError` unless `datatype` is one that the service reads."""
        if self.datatype not in _DTYPES:
            raise self.make_error(
                f"has the datatype {self.datatype!r:.40}; use one of {', '.join(_DTYPES)}"
            )


def decode_tensors(
    inputs: list[InferenceTensor], json_data: list[Any], binary_data: memoryview, max_lists: int
) -> list[FlatValues]:
    """Return the values of each input, checked against its shape and datatype.

    Parameters
    ----------
    inputs
        The metadata of each input.
    json_data
        Each input's `data` member as simdjson parsed it, or None.
    binary_data
        The bytes that follow the request's JSON.
    max_lists
        An upper bound on the number of JSON lists in `json_data`.

    Raises
    ------
    InvalidRequestError
        If an input contradicts its metadata, or bytes are left over.
    """
    expected_lists = sum(1 + len(d) * _is_nested(d) for d in json_data if isinstance(d, Array))
    arrays = []
    for tensor, data in zip(inputs, json_data, strict=True):
        tensor.check_datatype()
        if (size := (tensor.parameters or {}).get("binary_data_size")) is None:
            values = _decode_json(tensor, data, may_have_extra_lists=max_lists != expected_lists)
        elif data is None and type(size) is int and 0 <= size <= len(binary_data):
            values, binary_data = _decode_binary(tensor, binary_data[:size]), binary_data[size:]
        else:
            raise tensor.make_error(
                f"has binary_data_size {size!r:.40}; omit 'data', and send that many bytes "
                "after the JSON"
            )
        arrays.append(_finish_decoding(tensor, values))
    if len(binary_data):
        raise InvalidRequestError(
            f"{len(binary_data):,} bytes follow the last input; check binary_data_size"
        )
    return arrays


def decode_raw_tensor(tensor: InferenceTensor, content: bytes) -> FlatValues:
    """Return the values in `content`, the raw bytes of `tensor`, checked against its metadata."""
    tensor.check_datatype()
    return _finish_decoding(tensor, _decode_binary(tensor, memoryview(content)))


def decode_typed_tensor(tensor: InferenceTensor, values: Sequence[Any]) -> FlatValues:
    """Return the `values` of a repeated protobuf field, checked against `tensor`'s metadata."""
    _check_value_count(tensor, len(values))
    if tensor.datatype == "BYTES":
        try:
            return _finish_decoding(tensor, np.fromiter(map(bytes.decode, values), object))
        except UnicodeDecodeError:
            raise tensor.make_error("holds text that is not UTF-8") from None
    dtype = _DTYPES[tensor.datatype]
    if dtype.kind == "b" or dtype.itemsize >= 4:
        return np.array(values, dtype)
    numbers = np.array(values, np.int64)  # Narrow integers are sent in a 32-bit field.
    _check_range(tensor, numbers)
    return numbers


def convert_to_cells(tensor: InferenceTensor, values: FlatValues) -> list[object]:
    """Return `values` as Python objects of the type that `tensor`'s datatype declares."""
    cells: list[Any] = values.tolist()
    if tensor.datatype == "BOOL":
        return [None if math.isnan(cell) else bool(cell) for cell in cells]
    return cells


def get_datatype(array: NDArray[Any]) -> str:
    """Return the protocol's name for the dtype of `array`."""
    return _DATATYPES.get(array.dtype, "BYTES")


def encode_tensor(name: str, array: Any, is_binary: bool) -> tuple[dict[str, Any], bytes]:
    """Return an output's JSON object, and its raw bytes, which are empty unless `is_binary`."""
    output = {"name": name, "datatype": get_datatype(array), "shape": array.shape}
    if not is_binary:
        return output | {"data": array.ravel()}, b""
    content = encode_raw_tensor(array)
    return output | {"parameters": {"binary_data_size": len(content)}}, content


def encode_raw_tensor(array: NDArray[Any]) -> bytes:
    """Return the values of `array` in row-major order. Each string follows its length."""
    if get_datatype(array) != "BYTES":
        return array.tobytes()
    strings = map(str.encode, array.ravel().tolist())
    return b"".join(_LENGTH_PREFIX.pack(len(string)) + string for string in strings)


def _finish_decoding(tensor: InferenceTensor, values: FlatValues) -> FlatValues:
    """Check the number of `values`, and apply the tensor's `content_type` parameter."""
    _check_value_count(tensor, len(values))
    if tensor.datatype == "BYTES" and (tensor.parameters or {}).get("content_type") == "pd_json":
        return _decode_json_cells(tensor, values)
    return values


def _is_nested(data: Array) -> bool:
    return len(data) > 0 and isinstance(data[0], Array)


def _check_value_count(tensor: InferenceTensor, count: int) -> None:
    if count != math.prod(tensor.shape):
        raise tensor.make_error(f"has {count:,} values, and its shape is {tensor.shape}")


def _decode_json(tensor: InferenceTensor, data: Any, may_have_extra_lists: bool) -> FlatValues:
    """simdjson's fast copy would flatten extra lists among the values, so it is skipped then."""
    if not isinstance(data, Array):
        raise tensor.make_error("has no list as its 'data'; give its values there")
    if _is_nested(data):
        widths = {len(row) if isinstance(row, Array) else None for row in data}
        if [len(data), *widths] != tensor.shape:
            raise tensor.make_error(
                f"is not nested as its shape {tensor.shape} is; correct one, or send a flat list"
            )
    else:
        _check_value_count(tensor, len(data))
    if tensor.datatype == "BYTES":
        return _convert_values(tensor, data, object)
    try:
        numbers = None if may_have_extra_lists else np.frombuffer(data.as_buffer(of_type="d"))
    except (TypeError, ValueError):  # Some value is not a number.
        numbers = None
    if numbers is None:
        numbers = _convert_values(tensor, data, float)
    _check_range(tensor, numbers)
    if tensor.datatype.endswith("INT64") and (abs(numbers) >= _MAX_EXACT_INTEGER).any():
        return _convert_values(tensor, data, object)  # They may be categories, so keep each digit.
    return numbers


def _convert_values(tensor: InferenceTensor, data: Any, dtype: type) -> FlatValues:
    """Check the JSON type of each value, and collect the values in an array of `dtype`."""
    allowed_types = {type(None), *_JSON_TYPES.get(tensor.datatype, (int, float))}
    iterator = chain.from_iterable(data) if _is_nested(data) else iter(data)
    arrays: list[FlatValues] = [np.empty(0, dtype)]
    while chunk := list(islice(iterator, _VALUES_PER_CHUNK)):
        if not allowed_types.issuperset(map(type, chunk)):
            invalid = next(value for value in chunk if type(value) not in allowed_types)
            text = invalid.mini.decode() if hasattr(invalid, "mini") else json.dumps(invalid)
            raise _make_value_error(tensor, text)
        arrays.append(np.array(chunk, dtype))
    return np.concatenate(arrays)


def _check_range(tensor: InferenceTensor, numbers: FlatValues) -> None:
    dtype = _DTYPES[tensor.datatype]
    if dtype == np.float64:
        return
    if dtype.kind == "f":
        is_invalid = abs(numbers) > float(np.finfo(dtype).max)
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        is_fraction = numbers > np.floor(numbers)
        is_invalid = (numbers < float(low)) | (numbers > float(high)) | is_fraction
    if is_invalid.any():
        raise _make_value_error(tensor, f"{numbers[is_invalid.argmax()]:.15g}")


def _make_value_error(tensor: InferenceTensor, value_text: str) -> InvalidRequestError:
    return tensor.make_error(
        f"holds {value_text:.40}, which is not {tensor.datatype}; correct the value or the datatype"
    )


def _decode_binary(tensor: InferenceTensor, content: memoryview) -> FlatValues:
    try:
        if tensor.datatype == "BYTES":
            max_count = math.prod(tensor.shape) + 1  # One extra is enough to report a mismatch.
            return np.fromiter(islice(_iterate_strings(content), max_count), object)
        return np.frombuffer(content, _DTYPES[tensor.datatype])
    except (ValueError, struct.error):
        raise tensor.make_error(f"has bytes that are not whole {tensor.datatype} values") from None


def _iterate_strings(content: memoryview) -> Iterator[str]:
    end = 0
    while end < len(content):
        start = end + _LENGTH_PREFIX.size
        end = start + _LENGTH_PREFIX.unpack_from(content, end)[0]
        if end > len(content):
            raise ValueError("the last string is truncated")
        yield str(content[start:end], "utf-8")


def _decode_json_cells(tensor: InferenceTensor, values: FlatValues) -> FlatValues:
    """MLServer JSON-encodes each cell of a text column that has missing values."""
    try:
        parsed = {cell: json.loads(cell) for cell in set(values)}
    except (TypeError, ValueError, RecursionError):
        raise tensor.make_error(
            "has the content_type pd_json, and a value that is not JSON"
        ) from None
    texts = {cell: v if v is None or isinstance(v, str) else cell for cell, v in parsed.items()}
    return np.fromiter(map(texts.get, values), object, len(values))
