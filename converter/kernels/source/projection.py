"""The kernel of `ProjectGeodesics`: `partial_sums + min(d + D) ** 2 @ W` in one pass over `D`.

Rows are sorted so that consecutive ones share neighbors, and the table is read in blocks of columns
that keep those neighbors' geodesics in the cache.
"""

import math

import numpy as np

from converter.kernels.signatures import COLUMN_MULTIPLE, PROJECT_GEODESICS
from converter.kernels.source.simd import (
    LANES,
    fill_vector,
    find_first_bit,
    load_vector,
    mask_at_most,
    prefetch_element,
    store_vector,
)
from converter.kernels.source.tensors import (
    CACHE_LINE_BYTES,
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

_STATE_DTYPE = PROJECT_GEODESICS.state_dtype
_BLOCK_COLUMNS = 1024  # Shorter blocks defeat the hardware prefetcher, and longer ones the cache.
_TILE_ROWS = 4  # So many rows share each read of the weights.
_PATH_LANES = min(2 * LANES, COLUMN_MULTIPLE)
_FLOAT32_ROW, _FLOAT64_ROW, _UNDEFINED_ROW = range(3)


@compile_inline
def _count_neighbors(indices: Array) -> int:
    """Return the length of a row of `indices` without its padding, which repeats the first."""
    count = 1
    while count < len(indices) and indices[count] != indices[0]:
        count += 1
    return count


@compile_function
def _square_geodesics(
    state: State,
    table: Array,
    residuals: Array | None,
    indices: Array,
    next_indices: Array,
    lengths: Array,
    start: int,
    squares: Array,
) -> float:
    """Write one query's `G**2 - m**2` to `squares`, from column `start` on, and return `m`.

    In float64, `m` is the nearest distance, and otherwise 0. Each column of `W` sums to zero, so
    that constant has no effect, but it would magnify the rounding errors of a distant query.
    """
    zeros, neighbor_count = (
        fill_vector(squares.dtype.type(0), _PATH_LANES),
        _count_neighbors(indices),
    )
    is_float64, shift = squares.itemsize == 8, lengths[0]
    for neighbor in range(neighbor_count if is_float64 else 0):
        shift = min(shift, lengths[neighbor])
    for offset in range(0, len(squares), _PATH_LANES):
        shortest, column = zeros + np.inf, start + offset
        for neighbor in range(neighbor_count):
            for line in range(0, _PATH_LANES, CACHE_LINE_BYTES // 4):
                prefetch_element(table, (next_indices[neighbor], column + line))
            path = load_vector(table, (indices[neighbor], column), zeros)
            if residuals is not None and len(residuals):
                residual = load_vector(residuals, (indices[neighbor], column), zeros)
                path = path + residual * state.residual_step
            length = lengths[neighbor] - shift if is_float64 else lengths[neighbor]
            shortest = shortest.minimum(path + length)
        store_vector(squares, offset, shortest * (shortest + 2 * shift if is_float64 else shortest))
    return shift if is_float64 else 0.0


@compile_inline
def _bound_ranking(indices: Array, lengths: Array, count: int) -> float:
    """Return a length that `count` geodesics do not exceed: each neighbor is a column itself."""
    bound = 0.0 if count <= _count_neighbors(indices) else np.inf
    for length in lengths[:count]:
        bound = max(bound, length)
    return bound


@compile_function
def _rank_columns(
    state: State, squares: Array, shift: float, start: int, bound: float, ranking: Array
) -> None:
    """Insert the nearest columns of a block of `squares` into one row of the ranking."""
    count = len(ranking) // 2
    distances, columns = ranking[:count], ranking[count:]
    zeros = fill_vector(squares.dtype.type(0), LANES)
    for offset in range(0, len(squares), LANES):
        length = min(distances[count - 1] / state.unit, bound)
        limit = (length - shift) * (length + shift) + 1e-6 * length * length
        mask = mask_at_most(load_vector(squares, offset, zeros), limit)
        while mask:
            column = offset + find_first_bit(mask)
            mask &= mask - 1
            distance = math.sqrt(squares[column] + shift * shift) * state.unit
            if start + column < state.used_column_count and distance < distances[count - 1]:
                position = count - 1
                while position and distances[position - 1] > distance:
                    distances[position] = distances[position - 1]
                    columns[position] = columns[position - 1]
                    position -= 1
                distances[position] = distance
                columns[position] = state.first_column + start + column


@compile_function
def _project_rows(
    state: State,
    table: Array,
    residuals: Array | None,
    weights: Array,
    batch: tuple[Array, Array, Array],
    lengths: Array,
    rows: Array,
    squares: Array,
) -> None:
    """Project and rank each query in `rows`, in the precision of `squares`."""
    indices, sums, ranking = batch
    zeros = fill_vector(squares.dtype.type(0), LANES)
    for start in range(0, state.column_count, _BLOCK_COLUMNS):
        width = min(_BLOCK_COLUMNS, state.column_count - start)
        for first in range(0, len(rows), _TILE_ROWS):
            last = min(_TILE_ROWS, len(rows) - first) - 1
            for slot in range(last + 1):
                row, block = rows[first + slot], squares[slot, :width]
                upcoming = indices[rows[min(first + slot + 1, len(rows) - 1)]]
                shift = _square_geodesics(
                    state, table, residuals, indices[row], upcoming, lengths[row], start, block
                )
                if ranking.shape[1]:
                    bound = _bound_ranking(indices[row], lengths[row], ranking.shape[1] // 2)
                    _rank_columns(state, block, shift, start, bound, ranking[row])
            for component in range(state.component_count):
                a = b = c = d = zeros
                for offset in range(0, width, LANES):
                    weight = load_vector(weights, (component, start + offset), zeros)
                    a = a + weight * load_vector(squares, (0, offset), zeros)
                    if last:
                        b = b + weight * load_vector(squares, (1, offset), zeros)
                        c = c + weight * load_vector(squares, (min(2, last), offset), zeros)
                        d = d + weight * load_vector(squares, (last, offset), zeros)
                for slot in range(last + 1):
                    total = a if slot == 0 else b if slot == 1 else c if slot == 2 else d
                    sums[rows[first + slot], component] += total.sum() * state.unit


@compile_function
def _classify_row(state: State, distances: Array) -> int:
    nearest = np.inf
    for distance in distances:
        if not 0 <= distance < state.max_distance:
            return _UNDEFINED_ROW
        nearest = min(nearest, distance)
    is_near = nearest <= state.max_float32_distance and state.geodesics_itemsize == 4
    return _FLOAT32_ROW if is_near else _FLOAT64_ROW


@compile_function
def _sort_rows(
    state: State, indices: Array, distances: Array, keys: Array, ends: Array, order: Array
) -> None:
    """Counting sort of the rows into `order`, by class and then by their nearest neighbor's rank.

    The rows of class `c` end at `ends[(c + 1) * row_count - 1]`.
    """
    row_count = len(order)
    ranks = view_array(state.locality_ranks, (state.sample_count,), np.int32)
    for key in range(len(ends)):
        ends[key] = 0
    for row in range(row_count):
        bucket = ranks[indices[row, 0]] * row_count // state.sample_count
        keys[row] = _classify_row(state, distances[row]) * row_count + bucket
        ends[keys[row] + 1] += 1
    for key in range(1, len(ends)):
        ends[key] += ends[key - 1]
    for row in range(row_count):
        order[ends[keys[row]]] = row
        ends[keys[row]] += 1


@compile_function
def _project_batch(state: State, batch: tuple[Array, Array, Array], distances: Array) -> bool:
    """Update the sums and the ranking of `batch`. Returns false if memory cannot be allocated."""
    indices, sums, _ = batch
    row_count, tile_shape = len(sums), (_TILE_ROWS, _BLOCK_COLUMNS)
    tile_bytes = 8 * _TILE_ROWS * _BLOCK_COLUMNS
    memory = allocate_memory(tile_bytes + 40 * row_count + 12 * distances.size + 128)
    if not memory:
        return False
    tile = align_address(memory)
    words = view_array(tile + tile_bytes, (5 * row_count + 1,), np.int64)
    order, keys, ends = words[:row_count], words[row_count : 2 * row_count], words[2 * row_count :]
    _sort_rows(state, indices, distances, keys, ends, order)
    near_end, far_end = ends[row_count - 1], ends[2 * row_count - 1]

    address = tile + tile_bytes + 8 * len(words)
    lengths = view_array(address, distances.shape, np.float64)
    rounded_lengths = view_array(address + 8 * distances.size, distances.shape, np.float32)
    scale = 1 / state.unit
    for row in range(row_count):
        for column in range(distances.shape[1]):
            rounded_lengths[row, column] = lengths[row, column] = distances[row, column] * scale

    table_shape = state.sample_count, state.column_count
    weight_shape = state.component_count, state.column_count
    weights = view_array(state.weights, weight_shape, np.float64)
    squares, rows = view_array(tile, tile_shape, np.float64), order[near_end:far_end]
    if state.geodesics_itemsize == 8:
        table = view_array(state.geodesics, table_shape, np.float64)
        _project_rows(state, table, None, weights, batch, lengths, rows, squares)
    else:
        rounded = view_array(state.geodesics, table_shape, np.float32)
        residuals = view_array(state.residuals, (state.residual_count, table_shape[1]), np.int8)
        _project_rows(state, rounded, residuals, weights, batch, lengths, rows, squares)
        _project_rows(
            state,
            rounded,
            None,
            view_array(state.rounded_weights, weight_shape, np.float32),
            batch,
            rounded_lengths,
            order[:near_end],
            view_array(tile, tile_shape, np.float32),
        )
    for row in order[far_end:]:
        for component in range(state.component_count):
            sums[row, component] = np.nan
    free_memory(memory)
    return True


@compile_function
def _copy_to_output(state: State, context: int, index: int, row_count: int) -> tuple[int, int]:
    """Copy partial result `index`, of 1 or `row_count` rows, to the output of the same index.

    Returns the output's address and width. The address is -1 on failure.
    """
    source_address, (source_count, width) = read_input(state.api, context, 2 + index)
    if source_count != 1 and source_count != row_count:
        return -1, 0
    address = create_output(state.api, context, index, row_count, width)
    if address != -1:
        source = view_array(source_address, (source_count, width), np.float64)
        output = view_array(address, (row_count, width), np.float64)
        for row in range(row_count):
            for column in range(width):
                output[row, column] = source[min(row, source_count - 1), column]
    return address, width


@compile_function
def _validate_and_project(state: State, context: int) -> bool:
    index_address, shape = read_input(state.api, context, 0)
    distance_address, distance_shape = read_input(state.api, context, 1)
    row_count, neighbor_count = shape
    if neighbor_count < 1 or distance_shape != shape:
        return False
    for index in view_array(index_address, (row_count * neighbor_count,), np.int64):
        if not 0 <= index < state.sample_count:
            return False
    sum_address, component_count = _copy_to_output(state, context, 0, row_count)
    ranking_address, ranking_width = _copy_to_output(state, context, 1, row_count)
    if sum_address == -1 or component_count != state.component_count:
        return False
    if ranking_address == -1 or ranking_width % 2:
        return False
    batch = (
        view_array(index_address, shape, np.int64),
        view_array(sum_address, (row_count, component_count), np.float64),
        view_array(ranking_address, (row_count, ranking_width), np.float64),
    )
    distances = view_array(distance_address, shape, np.float64)
    return row_count == 0 or _project_batch(state, batch, distances)


def run_projection(state_address: int, context: int) -> int:
    """The `KernelComputeV2` callback."""
    state = view_array(state_address, (1,), _STATE_DTYPE)[0]
    return create_status(state, _validate_and_project(state, context))
