"""The kernel of `FindNeighbors`: inputs, filter coordinates, tie detection and outputs."""

import math

import numpy as np

from converter.kernels.signatures import (
    FIND_NEIGHBORS,
    LEAF_SIZE,
    MAX_COORDINATE,
    ROUNDING_TOLERANCE,
)
from converter.kernels.source.candidates import (
    QUERY_DTYPE,
    Query,
    add_tie_margin,
    collect_neighbors,
    count_minima,
    raise_to_power,
)
from converter.kernels.source.scores import TILE_ROWS, measure_pair, score_leaves
from converter.kernels.source.simd import LANES, fill_vector, load_vector
from converter.kernels.source.tensors import (
    Array,
    State,
    align_address,
    allocate_memory,
    compile_function,
    compile_inline,
    create_output,
    create_status,
    free_memory,
    read_input,
    view_array,
)
from converter.kernels.terms import Term
from converter.model.info import UNREACHABLE

_SQUARED, _PRODUCT = int(Term.SQUARED), int(Term.PRODUCT)
_CANBERRA, _UNEQUAL = int(Term.CANBERRA), int(Term.UNEQUAL)
_SUM_OF_MAGNITUDES = int(Term.SUM_OF_MAGNITUDES)
# Clipping moves a query toward the training points, so scores stay lower bounds, and finite.
_MAX_FILTER_COORDINATE = 1e15
_MAX_CHUNK_ROWS = 48  # So many queries share one pass over the leaves.
_CHUNK_SCORES = 2**17  # Their scores fill at most half of a second-level cache.
_QUICK_BUDGET = 1024  # Points and leaves per query, beyond `n_neighbors`, of a quick search.
_STATE_DTYPE = FIND_NEIGHBORS.state_dtype
_QUERY_BYTES = QUERY_DTYPE.itemsize


@compile_inline
def _sum_squares(values: Array) -> float:
    """Sum in float32. `values` is padded with zeros to a multiple of `LEAF_SIZE`."""
    total = fill_vector(np.float32(0), LANES)
    for start in range(0, len(values), LANES):
        block = load_vector(values, start, total)
        total = total + block * block
    return total.sum()  # type: ignore[no-any-return]


@compile_function
def _compute_filter_coordinates(
    state: State, queries: Array, centered: Array, projected: Array, norms: Array
) -> None:
    """Map `queries` to the space of the leaves, in `projected`, and write their `norms`.

    With a basis, that space has the leading principal components and the length of the remainder.
    """
    scale, bound = 1 / state.filter_unit, _MAX_FILTER_COORDINATE
    center = view_array(state.center, (state.feature_count,), np.float64)
    for row in range(len(centered)):
        x, z = queries[min(row, len(queries) - 1)], centered[row]
        for feature in range(len(x)):
            value = (x[feature] - center[feature]) * scale
            z[feature] = min(value, bound) if value > -bound else -bound
        for feature in range(len(x), len(z)):
            z[feature] = 0
        if state.filter_term == _SQUARED or state.filter_term == _PRODUCT:
            norms[row] = math.sqrt(_sum_squares(z))
        elif state.filter_term == _CANBERRA or state.filter_term == _UNEQUAL:
            norms[row] = len(x)
        else:
            norms[row] = math.sqrt(_sum_squares(z) * len(x))  # At least the Manhattan norm.
    coordinate_count = state.dimension_count - (state.filter_term == _PRODUCT)
    if state.basis_block_count:
        shape = state.basis_block_count, state.feature_count, LEAF_SIZE
        score_leaves(_PRODUCT, centered, view_array(state.basis, shape, np.float32), projected)
        for row in range(len(centered)):
            explained = _sum_squares(projected[row, : state.basis_block_count * LEAF_SIZE])
            remainder = norms[row] * norms[row] * (1 + state.filter_error) - explained
            projected[row, coordinate_count - 1] = math.sqrt(max(remainder, 0.0))
    if state.filter_term == _PRODUCT:  # The last row of a leaf holds its points' squared norms.
        for row in range(len(centered)):
            projected[row, coordinate_count] = 1


@compile_inline
def _convert_to_distance(state: State, reduced: float) -> float:
    distance: float = state.distance_scale * raise_to_power(reduced, state.distance_exponent)
    return 2 * math.asin(min(distance / 2, 1.0)) if state.is_arc else distance


@compile_function
def _select_neighbors(state: State, query: Query) -> bool:
    """Keep only the neighbors in `query`, and return whether another choice would tie."""
    indices = view_array(query.indices, (query.count,), np.int64)
    reduced = view_array(query.reduced, (query.count,), np.float64)
    k, radius = query.n_neighbors, query.reduced_radius
    is_tied: bool = query.count > k and reduced[k] <= add_tie_margin(query, reduced[k - 1])
    query.count = min(query.count, k)
    if radius < np.inf:
        count = 0
        for position in range(query.count):
            is_tied |= add_tie_margin(query, reduced[position]) >= radius
            if reduced[position] <= radius:
                indices[count], reduced[count] = indices[position], reduced[position]
                count += 1
        query.count = count
    elif query.count < k:  # The other distances overflow.
        query.count = 0
    return is_tied


@compile_function
def _search_query(state: State, query: Query) -> tuple[float, bool]:
    """Find the neighbors of one query. Returns its nearest distance, and whether it is settled."""
    if not query.manhattan_norm < MAX_COORDINATE:
        query.count = 0
        return UNREACHABLE, True
    reduced, is_tied = view_array(query.reduced, (1,), np.float64), False
    query.n_neighbors, query.reduced_radius = state.n_neighbors, state.reduced_radius
    # The float32 copy halves the memory traffic, and decides all rows that are not nearly tied.
    for uses_rounded_points in range(min(state.rounded_count, 1), -1, -1):
        query.uses_rounded_points = uses_rounded_points
        query.tie_tolerance = state.tie_tolerance + uses_rounded_points * ROUNDING_TOLERANCE
        query.tie_noise = state.tie_noise + uses_rounded_points * state.rounding_noise
        collect_neighbors(state, query)
        is_tied = _select_neighbors(state, query)
        if query.count and not is_tied and reduced[0] <= state.max_rounded_reduced:
            break
    neighbor_count = query.count
    if not neighbor_count:  # The nearest point is outside the radius.
        query.n_neighbors, query.reduced_radius = 1, np.inf
        collect_neighbors(state, query)
    nearest = _convert_to_distance(state, reduced[0]) if query.count else UNREACHABLE
    query.count = neighbor_count
    return nearest, not is_tied and query.budget >= 0


@compile_function
def _search_batch(
    state: State,
    queries: Array,
    budget: int,
    indices: Array,
    reduced: Array,
    ends: Array,
    nearest: Array,
    is_settled: Array,
) -> bool:
    """Append each query's neighbors to `indices` and `reduced`, up to position `ends[row]`."""
    score_count = LEAF_SIZE * (state.root_count + 2 if state.group_count else state.leaf_count)
    chunk_size = min(len(queries), _MAX_CHUNK_ROWS, _CHUNK_SCORES // score_count + 1)
    chunk_size = (chunk_size + TILE_ROWS - 1) & -TILE_ROWS
    centered_width = (state.feature_count + LEAF_SIZE) & -LEAF_SIZE
    projected_width = (state.basis_block_count + 1) * LEAF_SIZE
    minimum_count = count_minima(state.n_neighbors)
    float_count = chunk_size * (score_count + centered_width + projected_width) + minimum_count
    memory = allocate_memory(4 * float_count + 8 * chunk_size + _QUERY_BYTES + 64)
    if not memory:
        return False
    score_address = align_address(memory)
    centered_address = score_address + 4 * chunk_size * score_count
    projected_address = centered_address + 4 * chunk_size * centered_width
    norms = view_array(score_address + 4 * float_count, (chunk_size,), np.float64)
    query = view_array(score_address + 4 * float_count + 8 * chunk_size, (1,), QUERY_DTYPE)[0]
    query.minima = projected_address + 4 * chunk_size * projected_width
    if not state.basis_block_count:
        projected_address, projected_width = centered_address, centered_width
    leaf_shape = state.leaf_count, state.dimension_count, LEAF_SIZE

    end = 0
    for first in range(0, len(queries), max(chunk_size, 1)):
        chunk = queries[first : first + chunk_size]
        padded_size = (len(chunk) + TILE_ROWS - 1) & -TILE_ROWS
        centered = view_array(centered_address, (padded_size, centered_width), np.float32)
        projected = view_array(projected_address, (padded_size, projected_width), np.float32)
        _compute_filter_coordinates(state, chunk, centered, projected, norms)
        if not state.group_count:
            scores = view_array(score_address, (padded_size, score_count), np.float32)
            leaves = view_array(state.leaves, leaf_shape, np.float32)
            score_leaves(state.filter_term, projected, leaves, scores)
        for slot in range(len(chunk)):
            row, x = first + slot, chunk[slot]
            query.coordinates = x.ctypes.data
            query.filter_coordinates = projected_address + 4 * slot * projected_width
            query.scores = score_address + (0 if state.group_count else 4 * slot * score_count)
            query.indices, query.reduced = indices[end:].ctypes.data, reduced[end:].ctypes.data
            query.filter_norm, query.budget = norms[slot], budget
            query.score_offset = norms[slot] * norms[slot] if state.filter_term == _PRODUCT else 0.0
            query.manhattan_norm = measure_pair(_SUM_OF_MAGNITUDES, x, x, 0.0) / 2
            nearest[row], is_settled[row] = _search_query(state, query)
            end += query.count
            ends[row] = end
    free_memory(memory)
    return True


@compile_function
def _search_and_write(state: State, context: int, queries: Array, budget: int) -> bool:
    api, row_count = state.api, len(queries)
    nearest_address = create_output(api, context, 2, row_count, -1)
    settled_address = create_output(api, context, 3, row_count, 1)
    if nearest_address == -1 or settled_address == -1:
        return False
    # With a radius most of this capacity is never written, and so occupies no memory.
    capacity = row_count * state.n_neighbors + 3
    memory = allocate_memory(16 * capacity + 8 * row_count + 8)
    if not memory:
        return False
    ragged_indices = view_array(memory, (capacity,), np.int64)
    reduced = view_array(memory + 8 * capacity, (capacity,), np.float64)
    bounds = view_array(memory + 16 * capacity, (row_count + 1,), np.int64)
    nearest = view_array(nearest_address, (row_count,), np.float64)
    is_settled = view_array(settled_address, (row_count,), np.bool_)
    is_success = _search_batch(
        state, queries, budget, ragged_indices, reduced, bounds[1:], nearest, is_settled
    )
    bounds[0], width = 0, 1
    for row in range(row_count if is_success else 0):
        width = max(width, bounds[row + 1] - bounds[row])
    index_address = create_output(api, context, 0, row_count, width)
    distance_address = create_output(api, context, 1, row_count, width)
    is_success &= index_address != -1 and distance_address != -1
    indices = view_array(index_address, (row_count, width), np.int64)
    distances = view_array(distance_address, (row_count, width), np.float64)
    for row in range(row_count if is_success else 0):
        start, count = bounds[row], bounds[row + 1] - bounds[row]
        for column in range(count):
            indices[row, column] = ragged_indices[start + column]
            distances[row, column] = _convert_to_distance(state, reduced[start + column])
        for column in range(count, width):  # A short row repeats its nearest neighbor.
            indices[row, column] = indices[row, 0] if count else 0
            distances[row, column] = distances[row, 0] if count else UNREACHABLE
    free_memory(memory)
    return is_success


@compile_function
def _copy_given_neighbors(state: State, context: int) -> bool:
    index_address, shape = read_input(state.api, context, 1)
    distance_address, distance_shape = read_input(state.api, context, 2)
    count_address, count_shape = read_input(state.api, context, 3)
    row_count, width = shape
    if width < 1 or distance_shape != shape or count_shape != (row_count, 1):
        return False
    addresses = (
        create_output(state.api, context, 0, row_count, width),
        create_output(state.api, context, 1, row_count, width),
        create_output(state.api, context, 2, row_count, -1),
        create_output(state.api, context, 3, row_count, 1),
    )
    if min(addresses) == -1:
        return False
    given_indices = view_array(index_address, shape, np.int64)
    given_distances = view_array(distance_address, shape, np.float64)
    counts = view_array(count_address, (row_count,), np.int64)
    indices = view_array(addresses[0], shape, np.int64)
    distances = view_array(addresses[1], shape, np.float64)
    nearest = view_array(addresses[2], (row_count,), np.float64)
    is_settled = view_array(addresses[3], (row_count,), np.bool_)
    for row in range(row_count):
        nearest[row], is_settled[row] = np.inf, True
        for column in range(width):
            indices[row, column] = given_indices[row, column]
            distances[row, column] = given_distances[row, column] if counts[row] else UNREACHABLE
            nearest[row] = min(nearest[row], given_distances[row, column])
    return True


@compile_function
def _validate_and_search(state: State, context: int) -> bool:
    address, shape = read_input(state.api, context, 0)
    if shape[0] == 0:
        return _copy_given_neighbors(state, context)
    flag_address, flag_shape = read_input(state.api, context, 4)
    if shape[1] != state.feature_count or flag_shape != (1, 1):
        return False
    allows_slow_search = view_array(flag_address, (1,), np.uint8)[0]
    budget = 2**62 if allows_slow_search else _QUICK_BUDGET
    return _search_and_write(state, context, view_array(address, shape, np.float64), budget)


def run_search(state_address: int, context: int) -> int:
    """The `KernelComputeV2` callback."""
    state = view_array(state_address, (1,), _STATE_DTYPE)[0]
    return create_status(state, _validate_and_search(state, context))
