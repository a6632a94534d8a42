"""The neighbor search in standard operators, which is the body of `FindNeighbors`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from converter.graph.metrics import TensorMap, convert_to_distance, sum_terms
from converter.graph.tiling import Tiling
from converter.graph.tracing import BOOL, F32, F64, INT, Count, Tensor, add_constant, op, trace_if
from converter.kernels.signatures import MAX_COORDINATE, SearchParameters
from converter.kernels.terms import Term
from converter.model.arrays import Floats
from converter.model.info import UNREACHABLE

_SPARE_CANDIDATES = 1  # With so many, rounding seldom leaves a row unproven.
_FEATURES_PER_ROW = 4  # A tile of the product has enough rows to amortize reading the points.
_MAX_FLOAT32_COORDINATE = 1e15  # Products of such values stay finite.


class Neighbors(NamedTuple):
    """The outputs of `FindNeighbors`.

    A row with fewer than K neighbors repeats its nearest one. A row with none has the distance
    `UNREACHABLE`.
    """

    indices: Tensor  # (n, K)
    distances: Tensor  # (n, K)
    nearest_distance: Tensor  # (n,), also if that point is outside the radius
    is_settled: Tensor  # (n, 1), false if scikit-learn might choose other neighbors


def search_unless_given(
    queries: Tensor, given: Sequence[Tensor], search: Callable[[], Neighbors]
) -> Neighbors:
    """Trace `search`, or the `given` indices, distances and counts if `queries` has no rows."""
    indices, distances, counts = given

    def copy_given() -> Neighbors:
        usable = op.Where(counts > 0, distances, UNREACHABLE)
        return Neighbors(indices, usable, distances.min(1), op.Equal(counts, counts))

    return Neighbors(*trace_if(op.Size(queries).astype(BOOL), search, copy_given))


class ExhaustiveSearch(NamedTuple):
    """A search that computes the reduced distance to every training point."""

    parameters: SearchParameters
    sample_count: int
    compute_lower_bounds: TensorMap  # From (n, F) to (n, M). These are the reduced distances.
    tiling: Tiling

    def find_neighbors(self, queries: Tensor) -> Neighbors:
        """Trace the search for `queries`, which has at least one row."""
        count = self.count_candidates(queries, self.compute_lower_bounds, self.tiling)
        return self.select_neighbors(*self.find_nearest(queries, count))

    def count_candidates(self, queries: Tensor, compute_bounds: TensorMap, tiling: Tiling) -> Count:
        """Trace one more than the largest number of neighbors, so that a tie is visible."""
        if self.parameters.n_neighbors < self.sample_count:
            return self.parameters.n_neighbors + 1
        limit = self.add_tie_margin(add_constant(self.parameters.reduced_radius))

        def count_within_radius(tile: Tensor) -> list[Tensor]:
            return [(compute_bounds(tile) <= limit).astype(F64).sum(1, keepdims=True)]

        [counts] = tiling.map(count_within_radius, queries)
        return op.Min(counts.max(0).astype(INT) + 1, self.sample_count)

    def find_nearest(self, queries: Tensor, count: Count) -> Sequence[Tensor]:
        """Trace the sorted reduced distances of the `count` nearest points, and their indices."""

        def search_tile(tile: Tensor) -> Sequence[Tensor]:
            return _replace_undefined(self.compute_lower_bounds(tile)).find_smallest(count)

        return self.tiling.map(search_tile, queries)

    def select_neighbors(self, reduced: Tensor, indices: Tensor) -> Neighbors:
        """Trace the neighbors among the sorted candidates, and the test for ties."""
        k, radius = self.parameters.n_neighbors, self.parameters.reduced_radius
        nearest = reduced.get_column(0)
        is_tied = nearest < nearest
        if k < self.sample_count:
            last, following = reduced.get_column(k - 1), reduced.get_column(k)
            is_tied = following <= self.add_tie_margin(op.Min(last, min(radius, UNREACHABLE / 2)))
            reduced, indices = reduced.slice_axis(0, k, axis=1), indices.slice_axis(0, k, axis=1)
        if radius < np.inf:
            gap = op.Abs(reduced - radius).min(1, keepdims=True)
            is_tied |= gap + radius <= self.add_tie_margin(add_constant(radius))
            indices = op.Where(reduced <= radius, indices, indices.get_column(0))
            reduced = op.Where(
                reduced <= radius, reduced, op.Where(nearest <= radius, nearest, UNREACHABLE)
            )
        distances, nearest = (
            op.Where(
                part < UNREACHABLE / 2, convert_to_distance(self.parameters, part), UNREACHABLE
            )
            for part in (reduced, nearest)
        )
        return Neighbors(indices, distances, nearest.reshape(-1), ~is_tied)

    def add_tie_margin(self, reduced: Tensor) -> Tensor:
        """Trace the largest reduced distance that ties with `reduced`."""
        # onnxruntime would drop the addition of a tiny constant, but not a maximum.
        margin = reduced * self.parameters.tie_tolerance
        return reduced + 2 * margin.maximum(self.parameters.tie_noise)


def trace_search(
    parameters: SearchParameters, arrays: dict[str, Floats], inputs: dict[str, Tensor]
) -> Neighbors:
    """Trace the body of `FindNeighbors`.

    Parameters
    ----------
    parameters, arrays
        The values of the function's constant inputs, of which only shapes and scalars are read.
    inputs
        The function's inputs, by name.
    """
    points, (sample_count, feature_count) = inputs["points"], arrays["points"].shape
    exhaustive = ExhaustiveSearch(
        parameters,
        sample_count,
        lambda tile: sum_terms(parameters, points, tile.expand_dims(1)),
        Tiling(8 * sample_count * feature_count),
    )

    search: ExhaustiveSearch | _ProductSearch = exhaustive
    if parameters.term == Term.SQUARED:
        search = _ProductSearch(exhaustive, search, arrays, inputs, inputs["points"])
        if len(arrays["rounded_points"]):
            search = _ProductSearch(exhaustive, search, arrays, inputs, inputs["rounded_points"])

    def find_neighbors() -> Neighbors:
        is_valid = op.ReduceL2(inputs["queries"], axes=[1]) < MAX_COORDINATE
        queries = op.Where(is_valid, inputs["queries"], inputs["center"])
        count = exhaustive.count_candidates(queries, search.compute_lower_bounds, search.tiling)
        reduced, indices = search.find_nearest(queries, count)
        return exhaustive.select_neighbors(op.Where(is_valid, reduced, UNREACHABLE), indices)

    given = [inputs[f"given_{name}"] for name in ("indices", "distances", "counts")]
    return search_unless_given(inputs["queries"], given, find_neighbors)


@dataclass(frozen=True)
class _ProductSearch:
    """A search for squared distances that takes its candidates from a matrix product.

    For `z = x - c`, `|x - p|**2 = (|p - c|**2 - 2 z.p) + z.(x + c)`. Less its rounding error, that
    is a lower bound on the points that are not candidates. A row whose result the bound does not
    prove goes to the more precise `fallback`.
    """

    exhaustive: ExhaustiveSearch
    fallback: "ExhaustiveSearch | _ProductSearch"
    arrays: dict[str, Floats]
    inputs: dict[str, Tensor]
    factors: Tensor  # The training points, in the precision of the product.

    @property
    def tiling(self) -> Tiling:
        sample_count, feature_count = self.arrays["points"].shape
        row_bytes = int(self.factors.dtype.itemsize) * sample_count
        return Tiling(row_bytes, feature_count // _FEATURES_PER_ROW + 1)

    def compute_lower_bounds(self, tile: Tensor) -> Tensor:
        scores, offsets = self._compute_scores(tile)
        return scores.astype(F64) + offsets

    def find_nearest(self, queries: Tensor, count: Count) -> Sequence[Tensor]:
        sample_count, feature_count = self.arrays["points"].shape
        shortlist_size = op.Min(add_constant([_SPARE_CANDIDATES]) + count, sample_count)

        def shortlist_tile(tile: Tensor) -> list[Tensor]:
            scores, offsets = self._compute_scores(tile)
            scores, indices = scores.find_smallest(shortlist_size)
            return [indices, scores.max(1, keepdims=True).astype(F64) + offsets]

        def rerank_tile(tile: Tensor, indices: Tensor) -> list[Tensor]:
            differences = op.Gather(self.inputs["points"], indices) - tile.expand_dims(1)
            reduced, order = (differences * differences).sum(2).find_smallest(count)
            return [reduced, op.GatherElements(indices, order, axis=1)]

        shortlist, bound = self.tiling.map(shortlist_tile, queries)
        results = Tiling(shortlist_size * (8 * feature_count)).map(rerank_tile, queries, shortlist)
        # A point that ties with the last candidate may be left out, as any such choice is valid.
        radius = min(self.exhaustive.parameters.reduced_radius, UNREACHABLE)
        last = op.Max(op.Min(results[0].max(1, keepdims=True), radius), results[0].get_column(0))
        is_complete = op.Equal(shortlist_size, sample_count)
        unproven_rows = (
            ~(is_complete | (self.exhaustive.add_tie_margin(bound) > last))
        ).find_true_rows()

        def search_unproven_rows() -> list[Tensor]:
            exact = self.fallback.find_nearest(op.Gather(queries, unproven_rows), count)
            pairs = zip(results, exact, strict=True)
            return [op.ScatterND(old, unproven_rows.expand_dims(1), new) for old, new in pairs]

        return trace_if(op.Size(unproven_rows).astype(BOOL), search_unproven_rows, lambda: results)

    def _compute_scores(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """Return scores (n, M) and offsets (n, 1), whose sums are the lower bounds."""
        dtype, center = self.factors.dtype, self.inputs["center"]
        z = tile - center
        clipped = z
        if dtype == F32:
            clipped = op.Clip(z, -_MAX_FLOAT32_COORDINATE, _MAX_FLOAT32_COORDINATE).astype(F32)
        squared_norms = self.inputs["squared_norms"].astype(dtype)
        scores = op.Gemm(clipped, self.factors, squared_norms, alpha=-2.0, transB=1)

        relative_error = (len(self.arrays["center"]) + 8) * float(np.finfo(dtype.numpy()).eps)
        extent = float(np.sqrt(self.arrays["squared_norms"].max()))
        max_norm = extent + float(np.linalg.norm(self.arrays["center"]))
        squared = (z * z).sum(1, keepdims=True)
        magnitude = (squared + op.Sqrt(squared) * (2 * max_norm)).maximum(extent**2)
        cross_term = (z * center).sum(1, keepdims=True)
        return scores, squared + 2 * cross_term - magnitude * (2 * relative_error)


def _replace_undefined(reduced: Tensor) -> Tensor:
    """TopK has no defined order for NaN, and on CUDA none for infinity."""
    return op.Where(reduced < UNREACHABLE, reduced, UNREACHABLE)
