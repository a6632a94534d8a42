"""Sums of a metric's terms: exact ones in float64, and the filter's scores in float32.

Each public function is compiled once per term, and its first argument selects the version.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from converter.kernels.signatures import LEAF_SIZE
from converter.kernels.source.simd import LANES, fill_vector, load_vector, store_vector
from converter.kernels.source.tensors import Array, compile_function, compile_inline
from converter.kernels.terms import FILTER_TERMS, TERM_FUNCTIONS, Term

TILE_ROWS = 4  # So many queries share each load from a leaf, in `score_leaves`.
_FLOAT64_LANES = LANES // 2
_MIN_DENOMINATOR = np.float32(1e-30)


def _define_accumulator(term: Term) -> Any:
    compute_term = compile_inline(TERM_FUNCTIONS[term])
    if term == Term.MAXIMUM:
        return compile_inline(lambda total, p, x, value: total.maximum(compute_term(p, x, value)))
    return compile_inline(lambda total, p, x, value: total + compute_term(p, x, value))


_ACCUMULATORS = {term: _define_accumulator(term) for term in Term}


def _define_measure(term: Term) -> Callable[..., float]:
    accumulate, is_maximum = _ACCUMULATORS[term], term == Term.MAXIMUM

    def measure_pair(point: Array, query: Array, parameter: float) -> float:
        """Return the sum of the terms of one training point and one query."""
        totals, total = fill_vector(0.0, _FLOAT64_LANES), fill_vector(0.0, 1)
        vector_end = len(query) & -_FLOAT64_LANES
        for feature in range(0, vector_end, _FLOAT64_LANES):
            p, x = load_vector(point, feature, totals), load_vector(query, feature, totals)
            totals = accumulate(totals, p, x, parameter)
        if vector_end:
            total = total + (totals.max() if is_maximum else totals.sum())
        for feature in range(vector_end, len(query)):
            p1, x1 = load_vector(point, feature, total), load_vector(query, feature, total)
            total = accumulate(total, p1, x1, parameter)
        return total.sum()  # type: ignore[no-any-return]

    return measure_pair


def _define_box_scores(term: Term) -> Callable[..., None]:
    accumulate = _ACCUMULATORS[term]

    def score_boxes(query: Array, lows: Array, highs: Array, scores: Array) -> None:
        """Score the point nearest to `query` in each of `LEAF_SIZE` boxes.

        A leaf of points is a block of boxes whose `lows` equal their `highs`.
        """
        zeros = fill_vector(np.float32(0), LANES)
        for lane in range(0, LEAF_SIZE, LANES):
            total = zeros
            for dimension in range(len(lows)):
                x = fill_vector(query[dimension], LANES)
                p = x.maximum(load_vector(lows, (dimension, lane), zeros))
                p = p.minimum(load_vector(highs, (dimension, lane), zeros))
                total = accumulate(total, p, x, _MIN_DENOMINATOR)
            store_vector(scores, lane, total)

    return score_boxes


def _define_leaf_scores(term: Term) -> Callable[..., None]:
    accumulate = _ACCUMULATORS[term]

    def score_leaves(queries: Array, leaves: Array, scores: Array) -> None:
        """Score every query against every point. The row count is a multiple of `TILE_ROWS`."""
        zeros, floor = fill_vector(np.float32(0), LANES), _MIN_DENOMINATOR
        for column in range(0, len(leaves) * LEAF_SIZE, LANES):
            leaf, lane = leaves[column // LEAF_SIZE], column % LEAF_SIZE
            for row in range(0, len(queries), TILE_ROWS):
                a = b = c = d = zeros
                for dimension in range(len(leaf)):
                    p = load_vector(leaf, (dimension, lane), zeros)
                    a = accumulate(a, p, fill_vector(queries[row, dimension], LANES), floor)
                    b = accumulate(b, p, fill_vector(queries[row + 1, dimension], LANES), floor)
                    c = accumulate(c, p, fill_vector(queries[row + 2, dimension], LANES), floor)
                    d = accumulate(d, p, fill_vector(queries[row + 3, dimension], LANES), floor)
                store_vector(scores, (row, column), a)
                store_vector(scores, (row + 1, column), b)
                store_vector(scores, (row + 2, column), c)
                store_vector(scores, (row + 3, column), d)

    return score_leaves


def _dispatch_by_term(define: Callable[[Term], Any], terms: Sequence[Term]) -> Any:
    """Return a function `(term, *arguments)` that calls `define(term)(*arguments)`."""
    first_term, call_first = int(terms[0]), compile_function(define(terms[0]))
    if len(terms) == 1:
        return compile_inline(lambda term, *arguments: call_first(*arguments))
    call_other = _dispatch_by_term(define, terms[1:])
    return compile_inline(
        lambda term, *arguments: (
            call_first(*arguments) if term == first_term else call_other(term, *arguments)
        )
    )


measure_pair = _dispatch_by_term(_define_measure, [t for t in Term if t != Term.PRODUCT])
measure_squared_distance = compile_function(_define_measure(Term.SQUARED))
score_boxes = _dispatch_by_term(_define_box_scores, [t for t in FILTER_TERMS if t != Term.PRODUCT])
score_leaves = _dispatch_by_term(_define_leaf_scores, FILTER_TERMS)
