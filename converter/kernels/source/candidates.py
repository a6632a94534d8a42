"""The exact search for one query.

A float32 *score* is a lower bound on a distance, up to a known rounding error. Each training point
whose score is within the query's current limit is measured in float64, so no neighbor is missed.
"""

import math
from typing import Any

import numpy as np

from converter.kernels.signatures import LEAF_SIZE, NO_DENOMINATOR
from converter.kernels.source.scores import measure_pair, measure_squared_distance, score_boxes
from converter.kernels.source.simd import (
    LANES,
    fill_vector,
    find_first_bit,
    load_vector,
    mask_at_most,
    store_vector,
)
from converter.kernels.source.tensors import (
    Array,
    State,
    compile_function,
    compile_inline,
    view_array,
)
from converter.kernels.terms import Term

# The state of one query's search. Fields named like arrays hold addresses.
QUERY_DTYPE = np.dtype(
    [
        ("coordinates", np.int64),  # float64, (feature_count,)
        ("filter_coordinates", np.int64),  # float32, (dimension_count,)
        ("scores", np.int64),  # float32: of all points, or of the boxes and the leaf being visited
        ("minima", np.int64),  # float32 workspace of `_estimate_limit`
        ("indices", np.int64),  # int64: the nearest points so far
        ("reduced", np.int64),  # float64: their reduced distances
        ("count", np.int64),
        ("n_neighbors", np.int64),
        ("reduced_radius", np.float64),
        ("tie_tolerance", np.float64),
        ("tie_noise", np.float64),
        ("uses_rounded_points", np.int64),
        ("filter_norm", np.float64),  # It scales the rounding error of a score.
        ("score_offset", np.float64),  # The query's own part, which a `PRODUCT` score omits.
        ("manhattan_norm", np.float64),
        ("reduced_limit", np.float64),  # No further point is a neighbor or ties with one.
        ("score_limit", np.float32),  # The same limit, for scores.
        ("budget", np.int64),  # The search stops after so many more points and leaves.
    ],
    align=True,
)
Query = Any  # a record of `QUERY_DTYPE`
_SQUARED, _PRODUCT = int(Term.SQUARED), int(Term.PRODUCT)


@compile_inline
def raise_to_power(value: float, exponent: float) -> float:
    """Return `value ** exponent`, with shortcuts for the common exponents."""
    return value if exponent == 1 else math.sqrt(value) if exponent == 0.5 else value**exponent


@compile_inline
def add_tie_margin(query: Query, reduced: float) -> float:
    """Return the largest reduced distance that ties with `reduced`."""
    return reduced + reduced * query.tie_tolerance + query.tie_noise  # type: ignore[no-any-return]


@compile_inline
def count_minima(n_neighbors: int) -> int:
    """Return the number of groups in `_estimate_limit`. Few neighbors then share a group."""
    return (2 * n_neighbors + LEAF_SIZE - 1) & -LEAF_SIZE


@compile_function
def _update_score_limit(state: State, query: Query) -> None:
    norm = query.reduced_limit
    if state.denominator_term != NO_DENOMINATOR:
        # Bray-Curtis: the denominator is at most the numerator plus twice the query's norm.
        norm = 2 * query.manhattan_norm * norm / (1 - norm) if norm < 1 else np.inf
    norm = state.filter_scale * raise_to_power(norm, state.filter_exponent)
    magnitude = 2 * query.filter_norm + norm
    if state.filter_term == _SQUARED or state.filter_term == _PRODUCT:
        norm, magnitude = norm * norm, magnitude * magnitude
    query.score_limit = norm + state.filter_error * magnitude - query.score_offset + 1e-30


@compile_inline
def _measure_point(state: State, query: Query, index: int) -> float:
    x = view_array(query.coordinates, (state.feature_count,), np.float64)
    if query.uses_rounded_points:
        rounded = view_array(state.rounded_points + 4 * index * len(x), x.shape, np.float32)
        return measure_squared_distance(rounded, x, 0.0)
    point = view_array(state.points + 8 * index * len(x), x.shape, np.float64)
    reduced: float = measure_pair(state.term, point, x, state.term_parameter)
    if state.denominator_term != NO_DENOMINATOR:
        denominator = measure_pair(state.denominator_term, point, x, state.term_parameter)
        reduced /= max(denominator, state.term_parameter)
    return reduced


@compile_inline
def _insert_neighbor(state: State, query: Query, index: int, value: float) -> None:
    """Keep the `n_neighbors + 1` nearest points in order. Without `n_neighbors`, only append."""
    k = query.n_neighbors
    indices = view_array(query.indices, (k + 2,), np.uint64)
    reduced = view_array(query.reduced, (k + 2,), np.float64)
    position, one = np.uint64(query.count), np.uint64(1)  # Unsigned indices need no wraparound.
    if k < state.sample_count:
        while position and reduced[position - one] > value:
            reduced[position], indices[position] = reduced[position - one], indices[position - one]
            position -= one
    elif position and reduced[0] > value:
        reduced[position], indices[position], position = reduced[0], indices[0], np.uint64(0)
    reduced[position], indices[position] = value, index
    query.count = min(query.count + 1, k + 1)
    if k <= query.count and k < state.sample_count:
        limit = add_tie_margin(query, reduced[k - 1])
        query.reduced_limit = min(query.reduced_limit, limit)


@compile_function
def _measure_candidates(
    state: State, query: Query, scores: Array, first: int, low: np.float32, high: np.float32
) -> None:
    """Measure the points from position `first` on whose `scores` are in (low, high]."""
    members = view_array(state.members, (state.leaf_count * LEAF_SIZE,), np.int32)
    zeros, limit = fill_vector(np.float32(0), LANES), min(high, query.score_limit)
    for start in range(0, len(scores), LANES):
        block = load_vector(scores, start, zeros)
        mask = mask_at_most(block, limit) & ~mask_at_most(block, low)
        if not mask:
            continue
        if query.budget < 0:
            return
        previous_limit = query.reduced_limit
        while mask:
            index = members[np.uint64(first + start + find_first_bit(mask))]
            mask &= mask - 1
            query.budget -= 1
            value = _measure_point(state, query, index) if index >= 0 else np.inf
            if value <= query.reduced_limit and value < np.inf:
                _insert_neighbor(state, query, index, value)
        if query.reduced_limit < previous_limit:
            _update_score_limit(state, query)
            limit = min(high, query.score_limit)


@compile_function
def _estimate_limit(query: Query, scores: Array) -> np.float32:
    """Return a low value that at least `n_neighbors` scores do not exceed.

    It is the k-th smallest of the minima of interleaved groups, which takes no sorting.
    """
    group_count, estimate = count_minima(query.n_neighbors), np.float32(np.inf)
    if group_count > len(scores):
        return estimate
    minima = view_array(query.minima, (group_count,), np.float32)
    infinities = fill_vector(estimate, LANES)
    for lane in range(0, group_count, LANES):
        least = infinities
        for start in range(lane, len(scores), max(group_count, 1)):
            least = least.minimum(load_vector(scores, start, infinities))
        store_vector(minima, lane, least)
    for lane in range(0, group_count, LANES):
        block, ranks = load_vector(minima, lane, infinities), fill_vector(np.float32(0), LANES)
        for minimum in minima:
            ranks = ranks + block.is_at_least(minimum)
        # A rank below `n_neighbors` adds a penalty that excludes the minimum.
        penalties = (ranks - query.n_neighbors).minimum(0) * -1e35
        estimate = min(estimate, (block + penalties).min())
    return estimate


@compile_function
def _measure_best_first(state: State, query: Query, scores: Array, first: int) -> None:
    """Measure the points with the lowest scores first, so that the limit excludes most others."""
    infinity, estimate = np.float32(np.inf), _estimate_limit(query, scores)
    _measure_candidates(state, query, scores, first, -infinity, estimate)
    if estimate < query.score_limit:
        _measure_candidates(state, query, scores, first, estimate, infinity)


@compile_inline
def _pop_nearest_box(query: Query, bounds: Array) -> int:
    """Remove the lowest of `bounds` and return its index, or -1 if it is beyond the limit."""
    least = infinities = fill_vector(np.float32(np.inf), LANES)
    for start in range(0, len(bounds), LANES):
        least = least.minimum(load_vector(bounds, start, infinities))
    lowest = least.min()
    query.budget -= 1
    if lowest <= query.score_limit and lowest < np.inf and query.budget >= 0:
        for start in range(0, len(bounds), LANES):
            mask = mask_at_most(load_vector(bounds, start, infinities), lowest)
            if mask:
                index: int = start + find_first_bit(mask)
                bounds[index] = np.inf
                return index
    return -1


@compile_function
def _search_group(state: State, query: Query, group: int, scores: Array) -> None:
    """Visit the leaves of `group` that are within the limit, nearest first."""
    shape = state.dimension_count, LEAF_SIZE
    z = view_array(query.filter_coordinates, shape[:1], np.float32)
    boxes = view_array(state.leaf_boxes, (state.group_count, 2, *shape), np.float32)
    leaves = view_array(state.leaves, (state.leaf_count, *shape), np.float32)
    bounds, point_scores = scores[:LEAF_SIZE], scores[LEAF_SIZE : 2 * LEAF_SIZE]
    score_boxes(state.filter_term, z, boxes[group, 0], boxes[group, 1], bounds)
    while True:
        lane = _pop_nearest_box(query, bounds)
        if lane < 0:
            return
        leaf, infinity = group * LEAF_SIZE + lane, np.float32(np.inf)
        if leaf < state.leaf_count:
            score_boxes(state.filter_term, z, leaves[leaf], leaves[leaf], point_scores)
            if query.count:
                _measure_candidates(
                    state, query, point_scores, leaf * LEAF_SIZE, -infinity, infinity
                )
            else:
                _measure_best_first(state, query, point_scores, leaf * LEAF_SIZE)


@compile_function
def _search_tree(state: State, query: Query) -> None:
    """Search the two levels of bounding boxes: groups of leaves, and then leaves."""
    shape = state.root_count, 2, state.dimension_count, LEAF_SIZE
    boxes = view_array(state.group_boxes, shape, np.float32)
    z = view_array(query.filter_coordinates, (state.dimension_count,), np.float32)
    scores = view_array(query.scores, ((state.root_count + 2) * LEAF_SIZE,), np.float32)
    bounds = scores[2 * LEAF_SIZE :]
    for root in range(state.root_count):
        score_boxes(
            state.filter_term, z, boxes[root, 0], boxes[root, 1], bounds[root * LEAF_SIZE :]
        )
    while True:
        group = _pop_nearest_box(query, bounds)
        if group < 0:
            return
        if group < state.group_count:
            _search_group(state, query, group, scores)


@compile_function
def collect_neighbors(state: State, query: Query) -> None:
    """Fill `query.indices` and `query.reduced` with the neighbors and the points that may tie."""
    query.count, query.reduced_limit = 0, add_tie_margin(query, query.reduced_radius)
    _update_score_limit(state, query)
    if state.group_count:
        _search_tree(state, query)
    else:
        scores = view_array(query.scores, (state.leaf_count * LEAF_SIZE,), np.float32)
        _measure_best_first(state, query, scores, 0)
