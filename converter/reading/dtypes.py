"""Reproduce the arithmetic that follows an encoder whose `dtype` is not float64.

Queries are float64, and so is every step of the graph. But scikit-learn keeps an encoder's float32
output in float32 through the later steps, and that rounding decides among equidistant neighbors.
Rounding the float64 result of one addition, multiplication or division gives the float32 result
exactly. Other steps are rounded once, which is accurate to float32 precision.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converter.errors import ModelError
from converter.model.steps import Function, Project, Rescale, Select, Sparse, Standardize, Step
from converter.model.steps.columns import RoundToFloat32
from converter.reading.stubs import ObjectStub, format_value

DType = np.dtype[Any]
FLOAT64: DType = np.dtype(np.float64)


def read_dtype(encoder: ObjectStub) -> DType:
    """Return the `dtype` parameter of `encoder`, which may be a dtype, a type or a string.

    Raises
    ------
    ModelError
        If it is not a boolean, integer, float or object dtype of up to 64 bits.
    """
    match value := encoder["dtype"]:
        case np.dtype():
            name = value.name
        case ObjectStub(package="dill", args=[name]):  # dill saves `int` as `_load_type("int")`.
            pass
        case ObjectStub(package="numpy" | "builtins" | "__builtin__"):
            name = value.class_name
        case _:
            name = "float64" if value is None else value
    # The pattern excludes structured and subarray specifications.
    if isinstance(name, str) and re.fullmatch(r"[<>=]?\w{1,20}", name):
        dtype = np.dtype(name)
        if dtype.kind in "biufO" and dtype.itemsize <= FLOAT64.itemsize:
            return FLOAT64 if dtype.kind == "O" else dtype
    raise ModelError(
        f"the {encoder.class_name} has dtype={format_value(name)}, which is not supported; "
        "fit it again with numpy.float64"
    )


def round_to_dtype(values: Any, dtype: DType) -> NDArray[np.float64]:
    """Return, as float64, what an array of `dtype` holds after `values` are assigned to it."""
    array = np.asarray(values)
    if dtype.kind in "iu":  # Overflow wraps around between integer types only.
        array = array.astype(np.int64)
    return array.astype(dtype).astype(np.float64)


def emulate_precision(step: Step, dtype: DType) -> tuple[list[Step], DType]:
    """Adapt `step` to the precision in which scikit-learn applies it to an array of `dtype`.

    Returns
    -------
    steps : list of Step
        The float64 steps that give the same values.
    dtype : dtype
        The dtype of scikit-learn's output.

    Raises
    ------
    ModelError
        If scikit-learn computes in fewer than 32 bits.
    """
    match step:
        case Select() | Sparse():
            return [step], dtype
        case Function(name=name):
            output_dtype = getattr(np, name)(np.empty(0, dtype)).dtype
        case Project(components=components):
            output_dtype = np.result_type(dtype, components.dtype)
        case _:
            output_dtype = dtype if dtype.kind == "f" else FLOAT64
    if output_dtype.itemsize < np.dtype(np.float32).itemsize:
        raise ModelError(
            f"a step after an encoder with dtype={dtype.name} computes in {output_dtype.name}, "
            "which is not supported; fit the encoder again with dtype=numpy.float64"
        )
    if output_dtype != np.float32:
        return [step], output_dtype
    operations = _split_operations(step)
    return [
        part for operation in operations for part in (operation, RoundToFloat32())
    ], output_dtype


def _split_operations(step: Step) -> list[Step]:
    """Split a scaler into steps of one arithmetic operation each."""
    match step:
        case Standardize(centre=centre, scale=scale):
            return [Standardize(centre, np.ones_like(scale)), Standardize(0 * centre, scale)]
        case Rescale(scale=scale, offset=offset):
            return [Rescale(scale, np.zeros_like(offset)), replace(step, scale=np.ones_like(scale))]
    return [step]
