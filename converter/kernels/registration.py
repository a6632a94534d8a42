"""Register the kernels as custom operators of onnxruntime, without a C compiler.

onnxruntime runs a registered operator in place of a model-local function of the same name. Its
Python binding takes only the path of a shared library, so this module writes a library without
code: its one symbol, `RegisterCustomOps`, is the absolute address of a Python callback.
"""

import ctypes
import math
import os
import struct
import sys
import tempfile
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from converter.kernels.c_api import API_VERSION, INVALID_ARGUMENT, ApiFunction, OrtCustomOp
from converter.kernels.signatures import DOMAIN, SIGNATURES, Signature

_RUN_ERROR = ctypes.create_string_buffer(b"an input has an invalid shape or index, or is too large")
_referenced_objects: list[object] = []  # onnxruntime holds raw pointers to these.


@cache
def create_operator_library() -> str:
    """Return a path for `SessionOptions.register_custom_ops_library`.

    A session can be created with it at once, but fails to run before `bind_kernels`.

    Raises
    ------
    OSError
        If this system cannot load such a library.
    """
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise OSError(f"the kernels require 64-bit Linux; got {sys.platform}")
    callback = _create_callback(_register_operators, c_void_p, c_void_p)
    with tempfile.TemporaryFile() as file:
        file.write(_encode_library(callback))
        path = f"/proc/self/fd/{os.dup(file.fileno())}"  # It stays open until the process ends.
    _referenced_objects.append(library := ctypes.CDLL(path))
    if ctypes.cast(library.RegisterCustomOps, c_void_p).value != callback:
        raise OSError("the C library relocates absolute symbols; glibc 2.28 or later does not")
    return path


def bind_kernels(addresses: Mapping[str, int]) -> None:
    """Make all sessions run the machine code at `addresses`, which are keyed by function name."""
    for name, operator in _create_operators().items():
        operator.KernelComputeV2 = addresses[name]


def _register_operators(options: int, api_base: int) -> int | None:
    get_api = CFUNCTYPE(c_void_p, ctypes.c_uint32)(c_void_p.from_address(api_base).value or 0)
    api = get_api(API_VERSION)
    return _call_api(api, ApiFunction.AddCustomOpDomain, options, _create_domain(api))


@cache
def _create_domain(api: int) -> c_void_p:
    domain = c_void_p()
    _call_api(api, ApiFunction.CreateCustomOpDomain, DOMAIN.encode(), byref(domain))
    for operator in _create_operators().values():
        _call_api(api, ApiFunction.CustomOpDomain_Add, domain, byref(operator))
    return domain


@cache
def _create_operators() -> dict[str, OrtCustomOp]:
    return {signature.name: _create_operator(signature) for signature in SIGNATURES}


def _create_operator(signature: Signature) -> OrtCustomOp:
    def list_element_types(dtypes: Mapping[str, type[np.generic]]) -> list[int]:
        return [helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in dtypes.values()]

    def create_getter(value: int) -> int:
        return _create_callback(lambda operator: value, c_void_p)

    def create_item_getter(values: list[int]) -> int:
        return _create_callback(lambda operator, index: values[index], c_void_p, c_size_t)

    # onnxruntime enforces the types of the variables. `create_state` checks those of the constants.
    input_types = list_element_types(signature.variables)
    input_types += [TensorProto.UNDEFINED] * (len(signature.input_names) - len(input_types))
    output_types = list_element_types(signature.outputs)
    _referenced_objects.append(name := ctypes.create_string_buffer(signature.name.encode()))
    operator = OrtCustomOp(
        version=API_VERSION,
        GetName=create_getter(ctypes.addressof(name)),
        GetInputType=create_item_getter(input_types),
        GetInputTypeCount=create_getter(len(input_types)),
        GetOutputType=create_item_getter(output_types),
        GetOutputTypeCount=create_getter(len(output_types)),
        KernelDestroy=ctypes.cast(ctypes.CDLL(None).free, c_void_p),
        CreateKernelV2=_create_callback(partial(_create_kernel, signature), *[c_void_p] * 4),
        KernelComputeV2=_create_callback(_refuse_run, c_void_p, c_void_p),
    )
    # Zero selects the CPU provider, required inputs and outputs, and the default memory type.
    for field, *_ in OrtCustomOp._fields_:
        if field.startswith("Get") and not getattr(operator, field):
            setattr(operator, field, create_getter(0))
    return operator


def _create_kernel(signature: Signature, _: int, api: int, info: int, kernel: int) -> int | None:
    """Store the address of a node's state at `kernel`, or return an `OrtStatus`."""
    try:
        first = len(signature.variables)
        indices = range(first, first + len(signature.constants) + 1)
        state = signature.create_state([_read_constant(api, info, index) for index in indices])
        state["api"], state["error_message"] = api, ctypes.addressof(_RUN_ERROR)
        allocate = CFUNCTYPE(c_void_p, c_size_t)(("malloc", ctypes.CDLL(None)))
        address = allocate(state.nbytes)
        ctypes.memmove(address, state.tobytes(), state.nbytes)
        c_void_p.from_address(kernel).value = address
    except BaseException as error:  # ctypes would discard it, and return an undefined status.
        message = f"{signature.name}: {error}".encode()
        return _call_api(api, ApiFunction.CreateStatus, INVALID_ARGUMENT, message)
    return None


def _refuse_run(state: int, _: int) -> int | None:
    api = c_int64.from_address(state).value
    return _call_api(api, ApiFunction.CreateStatus, INVALID_ARGUMENT, b"the kernel is not loaded")


def _read_constant(api: int, info: int, index: int) -> NDArray[Any]:
    """Return a view of a node's constant input, which lives as long as its session."""

    def call_checked(function: ApiFunction, *arguments: Any) -> None:
        if status := _call_api(api, function, *arguments):
            _call_api(api, ApiFunction.ReleaseStatus, status)
            raise ValueError(f"input {index} is not a dense tensor")

    is_constant, element_type, rank = c_int(), c_int(), c_size_t()
    value, description, data = c_void_p(), c_void_p(), c_void_p()
    function = ApiFunction.KernelInfoGetConstantInput_tensor
    call_checked(function, info, index, byref(is_constant), byref(value))
    if not is_constant:
        raise ValueError(f"input {index} is not a constant")
    call_checked(ApiFunction.GetTensorTypeAndShape, value, byref(description))
    call_checked(ApiFunction.GetTensorElementType, description, byref(element_type))
    call_checked(ApiFunction.GetDimensionsCount, description, byref(rank))
    call_checked(
        ApiFunction.GetDimensions, description, shape := (c_int64 * rank.value)(), rank.value
    )
    _call_api(api, ApiFunction.ReleaseTensorTypeAndShapeInfo, description)
    call_checked(ApiFunction.GetTensorMutableData, value, byref(data))
    dtype = helper.tensor_dtype_to_np_dtype(element_type.value)
    if dtype.kind not in "if":
        raise ValueError(f"input {index} must be numeric; got {dtype}")
    buffer = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(data.value or 0)
    return np.frombuffer(buffer, dtype).reshape(tuple(shape))


def _call_api(api: int, function: ApiFunction, *arguments: Any) -> int | None:
    address = ctypes.cast(api, POINTER(c_void_p))[function]
    status: int | None = CFUNCTYPE(c_void_p, *[c_void_p] * len(arguments))(address)(*arguments)
    return status


def _create_callback(function: Callable[..., int | None], *argument_types: Any) -> int:
    _referenced_objects.append(callback := CFUNCTYPE(c_void_p, *argument_types)(function))
    return ctypes.cast(callback, c_void_p).value or 0


def _encode_library(address: int) -> bytes:
    """Return an ELF shared object whose only symbol, `RegisterCustomOps`, equals `address`."""
    with Path("/proc/self/exe").open("rb") as interpreter:
        identity, machine, flags = struct.unpack("=16s2xH28xI", interpreter.read(52))
    strings = b"\0RegisterCustomOps\0"
    header_size, segment_size, dynamic_size, symbol_size, hash_size = 64, 56, 96, 24, 24
    dynamic = header_size + 3 * segment_size
    symbols = dynamic + dynamic_size
    hash_table = symbols + 2 * symbol_size
    string_table = hash_table + hash_size
    size = string_table + len(strings)
    records: list[tuple[Any, ...]] = [
        ("16sHHI3QI", identity, 3, machine, 1, 0, header_size, 0, flags),  # ET_DYN
        ("6H", header_size, segment_size, 3, 0, 0, 0),
        ("II6Q", 1, 6, 0, 0, 0, size, size, 2**16),  # PT_LOAD, readable and writable
        ("II6Q", 2, 6, dynamic, dynamic, dynamic, dynamic_size, dynamic_size, 8),  # PT_DYNAMIC
        ("II6Q", 0x6474E551, 6, 0, 0, 0, 0, 0, 16),  # PT_GNU_STACK
        ("6Q", 4, hash_table, 5, string_table, 6, symbols),  # DT_HASH, DT_STRTAB, DT_SYMTAB
        ("6Q", 10, len(strings), 11, symbol_size, 0, 0),  # DT_STRSZ, DT_SYMENT, DT_NULL
        ("24xIBBHQQ", 1, 0x12, 0, 0xFFF1, address, 0),  # a global function in SHN_ABS
        ("6I", 1, 2, 1, 0, 0, 0),  # one hash bucket
    ]
    return b"".join(struct.pack(f"={layout}", *values) for layout, *values in records) + strings
