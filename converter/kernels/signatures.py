"""The inputs and outputs of the two ONNX functions, and the validation of their constants.

A converted file may have been edited, so a kernel trusts nothing in it. Constant inputs are checked
here, once per session. The kernels check the other inputs on each run.

Stored files depend on these signatures. A changed signature needs a new function name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from converter.kernels.terms import FILTER_TERMS, Term

DOMAIN = "ai.isomap"
LEAF_SIZE = 32  # Points in a leaf, and boxes in a group: two AVX-512 registers of float32.
COLUMN_MULTIPLE = 64  # The width of a panel of geodesics is a multiple of this.
NO_DENOMINATOR = -1
MAX_COORDINATE = 1e150  # A query of a larger norm has no neighbors: its squares would overflow.
# Rounding the training points to float32 counts as a tie within this relative tolerance.
ROUNDING_TOLERANCE = 1e-6


class SearchParameters(NamedTuple):
    """The scalars of `FindNeighbors`. A *reduced distance* is the sum of the metric's terms."""

    term: int = Term.SQUARED
    term_parameter: float = float(np.finfo(np.float64).tiny)
    denominator_term: int = NO_DENOMINATOR  # The sum of this term divides the reduced distance.
    distance_scale: float = 1  # distance = distance_scale * reduced ** distance_exponent
    distance_exponent: float = 1
    is_arc: int = False  # If set, that value is a chord of the unit circle, and its arc counts.
    n_neighbors: int = 0  # The number of training points, if there is only a radius.
    reduced_radius: float = np.inf
    # Reduced distances tie within `tie_tolerance * reduced + tie_noise`.
    tie_tolerance: float = 0
    tie_noise: float = 0
    # The filter's norm of a difference is at most `filter_scale * reduced ** filter_exponent`.
    filter_term: int = Term.SQUARED
    filter_scale: float = 1
    filter_exponent: float = 1
    filter_error: float = 0  # The relative rounding error of a float32 score.
    filter_unit: float = 1  # Coordinates are divided by this before they are cast to float32.
    rounding_noise: float = 0  # What `rounded_points` adds to `tie_noise`.
    max_rounded_reduced: float = (
        0  # Beyond this reduced distance, `rounded_points` is not precise enough.
    )


class ProjectionParameters(NamedTuple):
    """The scalars of `ProjectGeodesics`."""

    unit: float  # The geodesics are stored divided by this.
    residual_step: float  # The value of one step of `residuals`, in units.
    max_float32_distance: float  # A row whose nearest neighbor is further is projected in float64.
    max_distance: float  # A row with a neighbor this far has no embedding.
    first_column: int = 0  # This panel's offset in the geodesic matrix.
    used_column_count: int = 0  # Its width without padding.


class ArraySpec(NamedTuple):
    """The allowed dtypes and shape of a constant. Equal dimension names must have equal sizes."""

    dtypes: str  # NumPy's character codes
    shape: tuple[str | int, ...]


@dataclass(frozen=True)
class Signature:
    """A function's inputs are `variables`, then `constants`, the parameters and `unused`."""

    name: str
    variables: Mapping[str, type[np.generic]]
    constants: Mapping[str, ArraySpec]
    parameter_type: Any
    unused: tuple[str, ...]  # Only the function's body reads these.
    outputs: Mapping[str, type[np.generic]]
    is_consistent: Callable[[Any, Mapping[str, NDArray[Any]]], bool]

    @property
    def input_names(self) -> list[str]:
        return [*self.variables, *self.constants, "parameters", *self.unused]

    @cached_property
    def state_dtype(self) -> np.dtype[np.void]:
        """The record that a kernel receives. It holds each constant's address and item size."""
        dimensions = [d for spec in self.constants.values() for d in spec.shape if type(d) is str]
        integers = ["api", "error_message", *dict.fromkeys(dimensions)]
        integers += [name + suffix for name in self.constants for suffix in ("", "_itemsize")]
        fields = {**dict.fromkeys(integers, int), **self.parameter_type.__annotations__}
        return np.dtype(list(fields.items()), align=True)

    def create_state(self, arrays: Sequence[NDArray[Any]]) -> np.record:
        """Validate a node's constant inputs, and describe them in a record of `state_dtype`.

        Parameters
        ----------
        arrays
            The values of `constants`, followed by the vector of parameters.

        Raises
        ------
        ValueError
            If a dtype, a shape, an index or a parameter would make the kernel unsafe.
        """
        *values, parameters = arrays
        constants = dict(zip(self.constants, values, strict=True))
        fields: dict[str, float] = {}
        for name, array in constants.items():
            dtypes, shape = self.constants[name]
            sizes = zip(shape, array.shape, strict=False)
            expected = tuple(fields.setdefault(d, n) if type(d) is str else d for d, n in sizes)
            if (
                array.dtype.char not in dtypes
                or array.ndim != len(shape)
                or array.shape != expected
            ):
                raise ValueError(f"{name} must have shape {shape}; got {array.dtype} {array.shape}")
            fields |= {name: array.ctypes.data, f"{name}_itemsize": array.itemsize}
        state: np.record = np.zeros(1, self.state_dtype).view(np.recarray)[0]
        fields |= self.parameter_type._make(parameters.tolist())._asdict()
        for name, value in fields.items():
            state[name] = value
        if not self.is_consistent(state, constants):
            raise ValueError("the constant inputs are inconsistent with each other")
        return state


def count_blocks(size: int) -> int:
    """Return the number of blocks of `LEAF_SIZE` that hold `size` items."""
    return -(-size // LEAF_SIZE)


def _is_search_consistent(state: Any, constants: Mapping[str, NDArray[Any]]) -> bool:
    members, is_product = constants["members"], state.filter_term == Term.PRODUCT
    coordinate_count = state.dimension_count - is_product
    if state.basis_block_count:
        is_filter_valid = 1 <= coordinate_count <= state.basis_block_count * LEAF_SIZE
    else:
        is_filter_valid = 1 <= coordinate_count == state.feature_count
    group_count = 0 if is_product or not state.group_count else count_blocks(state.leaf_count)
    return bool(
        is_filter_valid
        and 1 <= state.n_neighbors <= state.sample_count
        and state.leaf_count == count_blocks(state.sample_count)
        and state.rounded_count in (0, state.sample_count)
        and (state.group_count, state.root_count) == (group_count, count_blocks(group_count))
        and members.max() < state.sample_count == np.count_nonzero(members >= 0)
        and state.term in Term
        and state.denominator_term in (NO_DENOMINATOR, *Term)
        and state.filter_term in FILTER_TERMS
    )


def _is_projection_consistent(state: Any, constants: Mapping[str, NDArray[Any]]) -> bool:
    ranks = constants["locality_ranks"]
    return bool(
        state.sample_count > 0
        and state.component_count > 0
        and state.column_count > 0
        and state.column_count % COLUMN_MULTIPLE == 0
        and state.residual_count in (0, state.sample_count)
        and 0 <= ranks.min() <= ranks.max() < state.sample_count
    )


FIND_NEIGHBORS = Signature(
    "FindNeighbors",
    variables={
        "queries": np.float64,
        "given_indices": np.int64,
        "given_distances": np.float64,
        "given_counts": np.int64,
        "allows_slow_search": np.bool_,
    },
    constants={
        "points": ArraySpec("d", ("sample_count", "feature_count")),
        "rounded_points": ArraySpec("f", ("rounded_count", "feature_count")),
        "center": ArraySpec("d", ("feature_count",)),
        "basis": ArraySpec("f", ("basis_block_count", "feature_count", LEAF_SIZE)),
        "leaves": ArraySpec("f", ("leaf_count", "dimension_count", LEAF_SIZE)),
        "members": ArraySpec("i", ("leaf_count", LEAF_SIZE)),
        "leaf_boxes": ArraySpec("f", ("group_count", 2, "dimension_count", LEAF_SIZE)),
        "group_boxes": ArraySpec("f", ("root_count", 2, "dimension_count", LEAF_SIZE)),
    },
    parameter_type=SearchParameters,
    unused=("squared_norms", "tile_bytes"),
    outputs={
        "indices": np.int64,
        "distances": np.float64,
        "nearest_distance": np.float64,
        "is_settled": np.bool_,
    },
    is_consistent=_is_search_consistent,
)
# A ranking (n, 2m) holds the distances of the m nearest columns, ascending, and then their indices.
# For a plain embedding, m is 0. Each panel's call continues the results of the previous one.
PROJECT_GEODESICS = Signature(
    "ProjectGeodesics",
    variables={
        "indices": np.int64,
        "distances": np.float64,
        "partial_sums": np.float64,
        "partial_ranking": np.float64,
    },
    constants={
        "geodesics": ArraySpec("fd", ("sample_count", "column_count")),
        "residuals": ArraySpec("b", ("residual_count", "column_count")),
        "weights": ArraySpec("d", ("component_count", "column_count")),
        "rounded_weights": ArraySpec("f", ("component_count", "column_count")),
        "locality_ranks": ArraySpec("i", ("sample_count",)),
    },
    parameter_type=ProjectionParameters,
    unused=("tile_bytes",),
    outputs={"sums": np.float64, "ranking": np.float64},
    is_consistent=_is_projection_consistent,
)
SIGNATURES = FIND_NEIGHBORS, PROJECT_GEODESICS
