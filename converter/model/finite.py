"""Check that points are finite, for embedding and for fitting."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from converter.errors import PointsError

FLOAT64 = np.dtype(np.float64)
_MAX_BYTE_SCAN_VALUES = 1000  # For larger arrays, `np.isfinite` is faster than scanning bytes.
_HIGH_BYTES = slice(7 if sys.byteorder == "little" else 0, None, 8)


def all_finite(values: np.typing.NDArray[Any]) -> bool:
    """Return `np.isfinite(values).all()`, with a fast path for small float64 arrays.

    For one row, NumPy's call overhead is a tenth of the time of embedding it.
    """
    if values.size <= _MAX_BYTE_SCAN_VALUES and values.dtype == FLOAT64:
        high_bytes = values.tobytes()[_HIGH_BYTES]  # the sign, and 7 bits of the exponent
        if 0x7F not in high_bytes and 0xFF not in high_bytes:
            return True
    return bool(np.isfinite(values).all())


def require_finite(
    points: Any,
    allows_missing: bool | np.typing.NDArray[np.bool_],
    names: Sequence[str] | None = None,
    *,
    remedy: str = "fill it in, remove the row, or leave the column out",
    first_row: int = 0,
) -> None:
    """Reject infinity, and NaN where it is not allowed.

    Parameters
    ----------
    points : ndarray or CSR matrix of shape (N, F)
    allows_missing : bool, or ndarray of bool of shape (F,)
        Whether NaN is allowed. A value per column requires dense `points`.
    names : sequence of str, optional
        The column names for the error message.
    remedy : str
        The end of the error message.
    first_row : int
        The index of the first row of `points` in the caller's batch.

    Raises
    ------
    PointsError
        With the row and the column of the first invalid value.
    """
    values = points if isinstance(points, np.ndarray) else points.data
    if all_finite(values):
        return
    is_invalid = np.isinf(values) | (np.isnan(values) & np.logical_not(allows_missing))
    if is_invalid.any():
        index = int(is_invalid.argmax())
        row, column = divmod(index, points.shape[1])
        if values is not points:
            row, column = (int(axis[index]) for axis in points.tocoo().coords)
        value = "a missing value (null or NaN)" if np.isnan(values.flat[index]) else "infinity"
        name = repr(names[column][:40]) if names else column
        raise PointsError(f"has {value} in column {name}; {remedy}", first_row + row)
