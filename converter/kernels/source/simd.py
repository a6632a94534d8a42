"""SIMD vectors for Numba, with arithmetic operators.

LLVM's auto-vectorizer keeps no block of a matrix product in registers, and avoids 512-bit
instructions. With explicit vectors, a kernel sets its own register blocking.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, overload_method, register_model

from converter.kernels.source.tensors import define_intrinsic

# The float32 lanes of two registers. Other processors have registers of half the size or less.
LANES = 32 if llvm.get_host_cpu_features().get("avx512f") else 16
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of `lane_count` floats."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lane_count))


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    indices = cgutils.unpack_tuple(builder, index) if array_type.ndim > 1 else [index]
    structure = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, structure, indices)


def _to_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Broadcast `value` if it is a scalar."""
    if isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first = builder.insert_element(context.get_value_type(vector)(None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector.lane_count)(None))


def _call_llvm(builder: Any, name: str, *values: Any) -> Any:
    vector = values[0].type
    function_type = ir.FunctionType(vector, [value.type for value in values])
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, values)


@define_intrinsic
def fill_vector(_: Any, value: Any, lane_count: Any) -> Any:
    """Return a vector whose `lane_count` lanes, a constant, hold the float `value`."""
    vector = Vector(value, lane_count.literal_value)

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _to_vector(context, builder, values[0], value, vector)

    return vector(value, lane_count), generate_code


@define_intrinsic
def load_vector(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Return consecutive elements from `array[index]` on, converted to the type of `like`."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = _get_pointer(context, builder, array, *values[:2])
        stored_type = ir.VectorType(context.get_data_type(array.dtype), like.lane_count)
        loaded = builder.load(builder.bitcast(pointer, stored_type.as_pointer()), align=1)
        if array.dtype == like.dtype:
            return loaded
        convert = builder.sitofp if isinstance(array.dtype, types.Integer) else builder.fpext
        return convert(loaded, values[2].type)

    return like(array, index, like), generate_code


@define_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to consecutive elements from `array[index]` on."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = _get_pointer(context, builder, array, *values[:2])
        builder.store(values[2], builder.bitcast(pointer, values[2].type.as_pointer()), align=1)

    return types.void(array, index, vector), generate_code


@define_intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Start to read the cache line of `array[index]` into the second-level cache."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = builder.bitcast(_get_pointer(context, builder, array, *values), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, index), generate_code


@define_intrinsic
def mask_at_most(_: Any, vector: Any, limit: Any) -> Any:
    """Return an integer whose bit `i` is set unless lane `i` of `vector` exceeds `limit`."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        limits = _to_vector(context, builder, values[1], limit, vector)
        flags = builder.fcmp_unordered("<=", values[0], limits)
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lane_count)), _INT64)

    return types.int64(vector, limit), generate_code


@define_intrinsic
def find_first_bit(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which is not zero."""
    return types.int64(mask), lambda _, builder, __, values: builder.cttz(*values, cgutils.true_bit)


def _compare_at_least(builder: Any, a: Any, b: Any) -> Any:
    return builder.uitofp(builder.fcmp_ordered(">=", a, b), a.type)


def _select(comparison: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=["contract"])  # The flag allows fused multiply-add.


def _define_binary(register: Any, generate: Callable[[Any, Any, Any], Any]) -> None:
    """Define a lane-wise operation on a vector and either a vector or a scalar."""

    @define_intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return generate(
                builder, values[0], _to_vector(context, builder, values[1], right, left)
            )

        return left(left, right), generate_code

    register(lambda a, b: (lambda a, b: apply_operation(a, b)) if isinstance(a, Vector) else None)


def _define_unary(register: Any, generate: Callable[[Any, Any], Any], is_reduction: bool) -> None:
    @define_intrinsic
    def apply_operation(_: Any, vector: Any) -> Any:
        result_type = vector.dtype if is_reduction else vector
        return result_type(vector), lambda _, builder, __, values: generate(builder, *values)

    register(lambda a: (lambda a: apply_operation(a)) if isinstance(a, Vector) else None)


def _reduce_halves(combine: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def generate_reduction(builder: Any, vector: Any) -> Any:
        while half := vector.type.count // 2:
            masks = (ir.VectorType(_INT32, half)(list(range(n, n + half))) for n in (0, half))
            vector = combine(builder, *(builder.shuffle_vector(vector, vector, m) for m in masks))
        return builder.extract_element(vector, _INT32(0))

    return generate_reduction


_OPTIONS: dict[str, Any] = {"jit_options": {"_nrt": False, "forceinline": True}}
_generate: Callable[[Any, Any, Any], Any]
for _operator, _generate in [
    (operator.add, _add),
    (operator.sub, lambda builder, a, b: builder.fsub(a, b)),
    (operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"])),
    (operator.truediv, lambda builder, a, b: builder.fdiv(a, b)),
    (operator.pow, lambda builder, a, b: _call_llvm(builder, "pow", a, b)),
]:
    _define_binary(overload(_operator, **_OPTIONS), _generate)
for _name, _generate in [
    ("minimum", _select("<")),
    ("maximum", _select(">")),
    ("is_at_least", _compare_at_least),
]:
    _define_binary(overload_method(Vector, _name, **_OPTIONS), _generate)
for _name, _generate in [("sum", _add), ("min", _select("<")), ("max", _select(">"))]:
    _define_unary(overload_method(Vector, _name, **_OPTIONS), _reduce_halves(_generate), True)
_define_unary(overload(abs, **_OPTIONS), lambda builder, a: _call_llvm(builder, "fabs", a), False)
