"""Access to onnxruntime's tensors and to raw memory from Numba functions."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from converter.kernels.c_api import INVALID_ARGUMENT, ApiFunction

Array = Any  # NumPy's stubs do not describe Numba's typing of array elements.
State = Any  # a record of `Signature.state_dtype`

allocate_memory = types.ExternalFunction("malloc", types.int64(types.int64))
free_memory = types.ExternalFunction("free", types.void(types.int64))
CACHE_LINE_BYTES = 64
_INT64 = ir.IntType(64)


def define_intrinsic(definition: Callable[..., Any]) -> Any:
    """Define a Numba function by its typing function, which returns a generator of LLVM code."""
    return intrinsic(prefer_literal=True)(definition)


def compile_function[F: Callable[..., object]](function: F, is_inline: bool = False) -> F:
    """Compile `function` with Numba, without its runtime."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(error_model="numpy", forceinline=is_inline, **options)(function))


def compile_inline[F: Callable[..., object]](function: F) -> F:
    """Like `compile_function`, and LLVM inlines every call."""
    return compile_function(function, is_inline=True)


@define_intrinsic
def view_array(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """Return the memory at `address` as a C-contiguous array."""
    array_type = types.Array(dtype.dtype, len(shape), "C")

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        sizes = cgutils.unpack_tuple(builder, values[1])
        strides = [_INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(values[0], array.data.type)
        return populate_array(array, data, sizes, strides, strides[-1], None)._getvalue()

    return array_type(types.int64, types.UniTuple(types.int64, len(shape)), dtype), generate_code


@define_intrinsic
def _reserve_words(_: Any) -> Any:
    """Return the address of four words on the stack, for the output parameters of the C API."""
    return types.int64(), lambda _, builder, *__: builder.ptrtoint(
        cgutils.alloca_once(builder, _INT64, 4), _INT64
    )


@define_intrinsic
def _call_api(_: Any, api: Any, function: Any, arguments: Any) -> Any:
    def generate_code(_: Any, builder: Any, __: Any, values: Any) -> Any:
        entry = builder.gep(builder.inttoptr(values[0], _INT64.as_pointer()), [values[1]])
        function_type = ir.FunctionType(_INT64, [_INT64] * len(arguments))
        callee = builder.inttoptr(builder.load(entry), function_type.as_pointer())
        return builder.call(callee, cgutils.unpack_tuple(builder, values[2]))

    words = types.UniTuple(types.int64, len(arguments))
    return types.int64(types.int64, function, words), generate_code


@compile_function
def _try_api(api: int, function: ApiFunction, arguments: tuple[int, ...]) -> bool:
    """Call a function that returns an `OrtStatus`, and return whether it succeeded."""
    status = _call_api(api, function, arguments)
    if status:
        _call_api(api, ApiFunction.ReleaseStatus, (status,))
    return not status


@compile_function
def read_input(api: int, context: int, index: int) -> tuple[int, tuple[int, int]]:
    """Return the address and the shape of an input. The shape is (-1, -1) if it is not a matrix.

    A scalar has the shape (1, 1).
    """
    output = _reserve_words()
    words = view_array(output, (4,), np.int64)
    if not (
        _try_api(api, ApiFunction.KernelContext_GetInput, (context, index, output)) and words[0]
    ):
        return 0, (-1, -1)
    value, words[2], words[3] = words[0], 1, 1
    if not _try_api(api, ApiFunction.GetTensorTypeAndShape, (value, output)):
        return 0, (-1, -1)
    description = words[0]
    is_valid = (
        _try_api(api, ApiFunction.GetDimensionsCount, (description, output + 8))
        and (words[1] == 0 or words[1] == 2)
        and _try_api(api, ApiFunction.GetDimensions, (description, output + 16, words[1]))
        and _try_api(api, ApiFunction.GetTensorMutableData, (value, output))
    )
    _call_api(api, ApiFunction.ReleaseTensorTypeAndShapeInfo, (description,))
    return (words[0], (words[2], words[3])) if is_valid else (0, (-1, -1))


@compile_function
def create_output(api: int, context: int, index: int, row_count: int, column_count: int) -> int:
    """Allocate an output, which is a vector if `column_count` is -1, and return its address.

    Returns -1 if the allocation fails.
    """
    output = _reserve_words()
    words = view_array(output, (4,), np.int64)
    words[2], words[3] = row_count, column_count
    arguments = context, index, output + 16, 1 if column_count < 0 else 2, output
    if (
        _try_api(api, ApiFunction.KernelContext_GetOutput, arguments)
        and words[0]
        and _try_api(api, ApiFunction.GetTensorMutableData, (words[0], output))
    ):
        return int(words[0])
    return -1


@compile_inline
def create_status(state: State, is_success: bool) -> int:
    """Return the `OrtStatus` of a run, which is null for success."""
    if is_success:
        return 0
    arguments = INVALID_ARGUMENT, state.error_message
    return _call_api(state.api, ApiFunction.CreateStatus, arguments)  # type: ignore[no-any-return]


@compile_inline
def align_address(address: int) -> int:
    """Round `address` up to the start of a cache line."""
    return (address + CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
