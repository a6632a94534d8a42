"""Array types, and the validation that every stored array passes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from converter.errors import ModelError

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]

_KIND_NAMES = {"b": "bool", "f": "float", "i": "int", "u": "unsigned int", "U": "str"}


def to_dense(matrix: Any) -> Floats:
    """Return an array or a sparse matrix as a float64 array, copied only if necessary."""
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, np.float64)


def choose_float32_unit(length: float) -> float:
    """Return a power of two to divide `length` by, so that its square is well within float32.

    The result is 1 for lengths between 2**-10 and 2**20.
    """
    return 1.0 if length == 0 or 2**-10 < length < 2**20 else 2.0 ** round(np.log2(length))


def require_array(
    name: str, array: object, *shape: int | None, kinds: str = "f", missing: bool = False
) -> None:
    """Check an array's dtype and shape, and that it is finite.

    Parameters
    ----------
    name : str
        The subject of the error message.
    array : object
        The value to check.
    *shape : int or None
        The expected length of each axis, or None for any length.
    kinds : str
        The allowed values of `dtype.kind`.
    missing : bool
        Whether NaN is allowed.

    Raises
    ------
    ModelError
        If a check fails.
    """
    if not isinstance(array, np.ndarray) or array.dtype.kind not in kinds:
        actual_type = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
        raise ModelError(
            f"{name} holds {actual_type}, which is the wrong type: expected an array of "
            f"{' or '.join(_KIND_NAMES.get(kind, kind) for kind in kinds)}; save the model again"
        )
    if array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        lengths = ", ".join("any" if length is None else str(length) for length in shape)
        raise ModelError(f"{name} has shape {array.shape}, not ({lengths}); fit the model again")
    if array.dtype.kind == "f" and array.size:
        # Two reductions need no mask, and a geodesic matrix may fill most of the memory.
        ufuncs = (np.fmin, np.fmax) if missing else (np.minimum, np.maximum)
        if not np.isfinite([ufunc.reduce(array, axis=None, initial=0) for ufunc in ufuncs]).all():
            raise ModelError(f"{name} holds NaN or infinity; fit the model again on finite data")


def require_indices(name: str, array: Indices, limit: int) -> None:
    """Check that `array` is a vector of integers in `range(limit)`.

    Raises
    ------
    ModelError
        If it is not. `name` is the subject of the message.
    """
    require_array(name, array, None, kinds="iu")
    if array.size and not 0 <= array.min() <= array.max() < limit:
        raise ModelError(
            f"{name} points outside 0..{limit - 1}: got {array.min()}..{array.max()}; "
            "save the model again"
        )


def is_permutation(array: object, length: int) -> bool:
    """Return whether `array` is an integer vector that holds each of `range(length)` once."""
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in "iu"
        or array.shape != (length,)
    ):
        return False
    return np.array_equal(np.sort(array), np.arange(length))
