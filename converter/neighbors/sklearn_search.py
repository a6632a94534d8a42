"""scikit-learn's own neighbor search, rebuilt from a model's validated arrays.

It chooses the neighbors of the rows that the graph reports as tied, and is the reference of a
conversion. Only such work imports this module, and with it scikit-learn.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array
from sklearn import config_context
from sklearn.metrics import DistanceMetric
from sklearn.metrics.pairwise import PAIRWISE_BOOLEAN_FUNCTIONS
from sklearn.neighbors import VALID_METRICS, BallTree, KDTree, NearestNeighbors

from converter.kernels.signatures import MAX_COORDINATE
from converter.model.arrays import Floats, Indices, to_dense
from converter.model.fitted import FittedIsomap, Inputs, Neighborhood
from converter.model.info import UNREACHABLE
from converter.model.metric import Metric
from converter.model.search import SearchSettings
from converter.neighbors.discrete import create_distance_function
from converter.neighbors.sparse_search import SparseSearch
from converter.neighbors.ties import get_tie_tolerance
from converter.system.cores import limit_to_one_thread

# BLAS rounds the rows at the edge of a matrix differently, which can decide a tie. In a multiple of
# so many rows, each row is rounded as in a large batch.
_BLAS_ROWS = 64
_WORKING_MEBIBYTES = 32
_MAX_ROWS, _MAX_DISTANCES = 2048, 2**20


class NeighborResult(NamedTuple):
    """Each row's neighbors. After its first `counts` entries, a row repeats its nearest."""

    indices: Indices  # (n, k)
    distances: Floats  # (n, k)
    counts: Indices  # (n, 1)


def get_search_settings(model: FittedIsomap) -> SearchSettings:
    """Return the model's search settings, or the likely ones if it was saved without them."""
    return model.search or SearchSettings.infer_default(model.metric, model.points)


def get_search_arguments(model: FittedIsomap) -> tuple[Any, ...]:
    """Return the arguments of the model's `SklearnSearch`. Converted files store this tuple."""
    points = None if model.points is None else model.points.astype(np.float64, copy=False)
    inputs = replace(model.inputs, feature_names=None)
    return inputs, points, model.metric, model.neighbourhood, get_search_settings(model)


class SklearnSearch:
    """The search that the model's own `transform` runs, on one thread.

    Parameters
    ----------
    inputs
        The steps that lead to the space of `points`.
    points
        The training points, or None for precomputed distances.
    metric, neighborhood, settings
        As in the fitted model.
    is_reference
        If false, discrete distances come from a faster formula of ours, which gives equal values.

    Attributes
    ----------
    max_rows
        The most rows that one call should get, to bound its memory.
    """

    def __init__(
        self,
        inputs: Inputs,
        points: Floats | csr_array | None,
        metric: Metric,
        neighborhood: Neighborhood,
        settings: SearchSettings,
        *,
        is_reference: bool = True,
    ) -> None:
        self._inputs, self._points = inputs, points
        self._metric, self._neighborhood, self._settings = metric, neighborhood, settings
        self._is_sparse = isinstance(points, csr_array)
        self._tree: Any = None
        self._brute_force = self._compute_distances = None
        self.max_rows = _MAX_ROWS
        name = settings.alias or metric.name
        params = {
            key: value if value.ndim else float(value) for key, value in metric.params.items()
        }
        # SciPy has dropped some boolean metrics, which only the ball tree still implements.
        if points is not None and (
            settings.algorithm != "brute" or name not in VALID_METRICS["brute"]
        ):
            self._tree = _build_tree(self._prepare_rows(to_dense(points)), name, params, settings)
            return
        if not is_reference and isinstance(points, np.ndarray):
            self._compute_distances = create_distance_function(metric, points)
        if points is not None and self._compute_distances:
            name, self.max_rows = (
                "precomputed",
                min(_MAX_ROWS, _MAX_DISTANCES // points.shape[0] + 1),
            )
        search = NearestNeighbors(
            algorithm="brute", metric=name, p=params.pop("p", 2), metric_params=params or None
        )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about p < 1
            # For precomputed distances, the search needs only the number of training points.
            identity = eye_array(inputs.width if points is None else points.shape[0], format="csr")
            self._brute_force = search.fit(
                identity if name == "precomputed" else self._prepare_rows(points)
            )
        self._has_integer_points = points is None or _holds_small_integers(points)

    def __call__(self, points: Floats | csr_array) -> NeighborResult:
        """Find the neighbors of `points`, before the input steps.

        A row that has no defined distance gets the distance `UNREACHABLE`.
        """
        if not isinstance(points, np.ndarray):
            return self._search_sparse_rows(points)
        with self._configure_sklearn():
            x = self._inputs.transform(_pad_rows(points)) if self._inputs.steps else points
            x, markers = self._replace_invalid_rows(x[: len(points)])
            result = self._search(_pad_rows(x) if self._depends_on_blas_rounding(x) else x)
        rows = slice(len(points))
        distances = np.where(markers != 0, markers, np.fmin(result.distances[rows], UNREACHABLE))
        return NeighborResult(result.indices[rows], distances, result.counts[rows])

    def find_nearest_distances(self, x: Floats, k: int) -> Floats:
        """Return the distances (n, k) to the `k` nearest points from `x`, after the steps."""
        with self._configure_sklearn():
            distances: Floats = self._query_nearest(self._prepare_rows(x), k)[0]
        return np.fmin(distances, UNREACHABLE)

    def _search_sparse_rows(self, x: csr_array) -> NeighborResult:
        indices, distances, is_tied = self._sparse_search.find_neighbors(x)
        if is_tied.any():
            with self._configure_sklearn():
                indices[is_tied], distances[is_tied], _ = self._search(x[is_tied])
        counts = np.full((len(indices), 1), indices.shape[1])
        return NeighborResult(indices, np.fmin(distances, UNREACHABLE), counts)

    @cached_property
    def _sparse_search(self) -> SparseSearch:
        assert isinstance(self._points, csr_array)
        tolerance = get_tie_tolerance(self._settings)
        return SparseSearch(self._points, self._metric, self._neighborhood.k or 0, tolerance)

    @contextmanager
    def _configure_sklearn(self) -> Iterator[None]:
        config = config_context(
            assume_finite=True,
            enable_cython_pairwise_dist=self._settings.uses_heap,
            working_memory=_WORKING_MEBIBYTES,
            transform_output="default",
        )
        uses_threads = self._inputs.steps or self._brute_force is not None
        with (
            config,
            limit_to_one_thread() if uses_threads else nullcontext(),
            np.errstate(all="ignore"),
        ):
            yield

    def _replace_invalid_rows(self, x: Floats) -> tuple[Floats, Floats]:
        """Zero the rows that scikit-learn refuses. Also returns their distances (n, 1), or 0."""
        if self._metric.traits.precomputed:
            markers = np.minimum(x.min(axis=1, keepdims=True), 0)
        else:
            is_valid = abs(x) < min(
                MAX_COORDINATE, float(np.finfo(self._settings.dtype).max) ** 0.5
            )
            if self._metric.traits.allows_missing:
                is_valid |= np.isnan(x)
            markers = np.where(is_valid.all(axis=1, keepdims=True), 0, UNREACHABLE)
        return np.where(markers != 0, 0, x) if markers.any() else x, markers

    def _depends_on_blas_rounding(self, x: Floats) -> bool:
        if self._brute_force is None or self._is_sparse:
            return False
        traits = self._metric.traits
        if traits.by_products:
            return not (self._has_integer_points and _holds_small_integers(x))
        return traits.angular

    def _prepare_rows(self, x: Any) -> Any:
        if self._compute_distances:
            return self._compute_distances(x)
        if self._settings.origin is not None:
            x = x - self._settings.origin
        x = x.astype(self._settings.dtype, copy=False)
        if self._is_sparse:
            return csr_array(x)
        return x != 0 if self._metric.name in PAIRWISE_BOOLEAN_FUNCTIONS else x

    def _search(self, x: Floats | csr_array) -> NeighborResult:
        settings, neighborhood, queries = self._settings, self._neighborhood, self._prepare_rows(x)
        k = settings.n_neighbors or (neighborhood.k if settings.radius is None else None)
        if k:
            distances, indices = self._query_nearest(queries, k)
            counts = np.full((len(indices), 1), k)
        else:
            radius = neighborhood.radius if settings.radius is None else settings.radius
            indices, distances, counts = self._query_radius(queries, radius)
        indices, distances = indices[:, : neighborhood.k], distances[:, : neighborhood.k]
        if neighborhood.radius is not None:
            if k or settings.radius is not None:  # The Isomap's radius cuts a transformer's result.
                is_within = distances <= neighborhood.radius
                counts = np.minimum(counts, is_within.sum(axis=1, keepdims=True))
            is_padding = np.arange(indices.shape[1]) >= counts
            indices, distances = (np.where(is_padding, a[:, :1], a) for a in (indices, distances))
        return NeighborResult(indices, distances, counts)

    def _query_nearest(self, queries: Any, k: int) -> tuple[Floats, Indices]:
        query = self._tree.query if self._brute_force is None else self._brute_force.kneighbors
        distances, indices = query(queries, k)
        return distances.astype(np.float64, copy=False), indices

    def _query_radius(self, queries: Any, radius: float | None) -> NeighborResult:
        if self._brute_force is None:
            index_rows, distance_rows = self._tree.query_radius(
                queries, radius, True, sort_results=True
            )
        else:
            distance_rows, index_rows = self._brute_force.radius_neighbors(
                queries, radius, sort_results=True
            )
        counts = np.array([[len(row)] for row in index_rows])
        is_filled = np.arange(max(1, counts.max())) < counts
        indices, distances = np.zeros(is_filled.shape, np.int64), np.full(is_filled.shape, np.inf)
        indices[is_filled] = np.concatenate(index_rows)
        distances[is_filled] = np.concatenate(distance_rows)
        if (empty := np.flatnonzero(counts == 0)).size:  # Their nearest distance is an output too.
            distances[empty, :1], indices[empty, :1] = self._query_nearest(queries[empty], 1)
        return NeighborResult(indices, distances, counts)


def _build_tree(
    points: Floats, metric: str, params: dict[str, Any], settings: SearchSettings
) -> Any:
    """Build a new tree, and give it the saved tree's order of points."""
    is_kd_tree = settings.algorithm == "kd_tree"
    tree = (KDTree if is_kd_tree else BallTree)(points, settings.leaf_size, metric, **params)
    data, order, nodes, bounds = tree.get_arrays()
    if settings.tree_order is None or np.array_equal(order, settings.tree_order):
        return tree
    order[:] = settings.tree_order
    compute_distances = DistanceMetric.get_metric(metric, **params).pairwise
    for index, node in enumerate(nodes):
        members = data[order[node["idx_start"] : node["idx_end"]]]
        if is_kd_tree:
            bounds[:, index] = members.min(axis=0), members.max(axis=0)
        else:
            bounds[0, index] = members.sum(axis=0) / len(members)
            node["radius"] = compute_distances(bounds[:, index], members).max()
    return tree


def _pad_rows(x: Floats) -> Floats:
    return np.concatenate([x, np.repeat(x[:1], -len(x) % _BLAS_ROWS, axis=0)])


def _holds_small_integers(x: Any) -> bool:
    """Return whether sums of products of the values of `x` are exact."""
    return isinstance(x, np.ndarray) and bool((x == np.rint(x).clip(-(2**16), 2**16)).all())
