"""The per-feature terms of the metrics.

Each function runs on `Tensor`s when the graph is traced, and on SIMD vectors when the kernels are
compiled. `p` is a training point and `x` a query. `parameter` is the exponent of `POWER`, and
otherwise the smallest allowed denominator.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any


class Term(IntEnum):
    """Converted files store these values. Terms are summed over the features, except `MAXIMUM`."""

    SQUARED = 0
    ABSOLUTE = 1
    MAXIMUM = 2
    CANBERRA = 3
    UNEQUAL = 4
    PRODUCT = 5
    POWER = 6
    SUM_OF_MAGNITUDES = 7
    MAGNITUDE_OF_SUM = 8


TERM_FUNCTIONS: dict[Term, Callable[[Any, Any, Any], Any]] = {
    Term.SQUARED: lambda p, x, parameter: (p - x) * (p - x),
    Term.ABSOLUTE: lambda p, x, parameter: abs(p - x),
    Term.MAXIMUM: lambda p, x, parameter: abs(p - x),
    Term.CANBERRA: lambda p, x, parameter: abs(p - x) / (abs(p) + abs(x).maximum(parameter)),
    Term.UNEQUAL: lambda p, x, parameter: abs(p - x) / abs(p - x).maximum(parameter),
    Term.PRODUCT: lambda p, x, parameter: p * x,
    Term.POWER: lambda p, x, parameter: abs(p - x) ** parameter,
    Term.SUM_OF_MAGNITUDES: lambda p, x, parameter: abs(p) + abs(x),
    Term.MAGNITUDE_OF_SUM: lambda p, x, parameter: abs(p + x),
}
# The terms that the float32 filter of the search kernel can compute.
FILTER_TERMS = tuple(term for term in Term if term <= Term.PRODUCT)
