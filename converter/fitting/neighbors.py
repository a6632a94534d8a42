"""Neighbor search among training points. It uses scikit-learn, so ties break as in Isomap."""

from typing import Any, Self, get_args

import numpy as np
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.metrics.pairwise import PAIRWISE_BOOLEAN_FUNCTIONS
from sklearn.neighbors import VALID_METRICS, NearestNeighbors

from converter.errors import PointsError
from converter.fitting.edges import EdgeList
from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap, Neighborhood
from converter.model.metric import Metric
from converter.model.search import MetricAlias, SearchSettings, choose_origin
from converter.system.cores import count_usable_cores, limit_to_one_thread, limit_to_usable_cores
from converter.system.execution import ExecutionContext, make_slices

_QUERIES_PER_CHUNK = 50_000  # Progress is reported after each chunk.
_MIN_QUERIES_PER_THREAD = 4 * 256  # Above this, scikit-learn splits the queries among threads.
_MIN_POINTS_FOR_THREADS = 2_000  # Below this, starting threads takes longer than the search.
_SAMPLE_SIZE = 200
_MAX_PAIRS_PER_COUNT = 10**7  # Bounds the memory of one radius query.
_MAX_EDGE_LENGTH = 1e150  # Its square must be finite too.


class NeighborIndex:
    """A search index over training points, which builds their neighborhood graph.

    Parameters
    ----------
    points : ndarray or csr_array of shape (M, F)
        The training points, or their precomputed distances.
    neighborhood : Neighborhood
        The neighbor count or radius of `find_all_edges`.
    context : ExecutionContext
        Sets the thread count.
    input_dtype : dtype, optional
        The data's dtype before conversion to float64. Isomap chooses its search by it.
    **search_params
        Parameters of scikit-learn's `NearestNeighbors`.

    Raises
    ------
    ModelError
        If the metric is unsupported or its parameters do not match the data.
    PointsError
        If scikit-learn cannot index the data with the metric.
    """

    def __init__(
        self,
        points: Floats | csr_array,
        neighborhood: Neighborhood,
        context: ExecutionContext,
        input_dtype: np.dtype[Any] | None = None,
        **search_params: Any,
    ) -> None:
        self.points = points
        self.neighborhood = neighborhood
        self.n_points: int = points.shape[0]
        self._input_dtype = points.dtype if input_dtype is None else input_dtype
        n_jobs = context.threads if self.n_points >= _MIN_POINTS_FOR_THREADS else None
        estimator = NearestNeighbors(n_neighbors=neighborhood.k, n_jobs=n_jobs, **search_params)
        self.estimator = estimator
        metric = Metric.from_sklearn(
            estimator.metric, {"p": estimator.p} | (estimator.metric_params or {})
        )
        metric.validate_parameters(points.shape[1])
        is_boolean = metric.name in PAIRWISE_BOOLEAN_FUNCTIONS
        self.indexed_points: Any = points != 0 if is_boolean else points
        try:
            estimator.fit(self.indexed_points)
        except ValueError as error:
            raise PointsError(f"metric={metric.name!r} cannot index this data: {error}") from error
        self.has_tree: bool = estimator._fit_method != "brute"
        origin = None if self.has_tree else choose_origin(metric, points)
        if origin is not None:
            self.indexed_points = points - origin
            estimator.fit(self.indexed_points)
        self.settings = SearchSettings(
            estimator._fit_method,
            uses_heap=bool(self._input_dtype == np.float64),
            alias=estimator.metric if estimator.metric in get_args(MetricAlias) else None,
            tree_order=estimator._tree.get_arrays()[1] if self.has_tree else None,
            origin=origin,
        )
        self.metric = self.settings.resolve_metric(metric)

    @classmethod
    def from_model(
        cls,
        model: FittedIsomap,
        neighborhood: Neighborhood,
        context: ExecutionContext,
        rows: Indices | None = None,
    ) -> Self | None:
        """Index the training points of `model`: those at `rows`, or all.

        Returns
        -------
        NeighborIndex or None
            None if the model keeps neither searchable points nor all pairwise geodesics.
        """
        metric, params = model.metric, dict(model.metric.params)
        algorithm = (model.search or SearchSettings.infer_default(metric, model.points)).algorithm
        if model.points is not None and metric.name in VALID_METRICS[algorithm]:
            points = model.points if rows is None else model.points[rows]
            return cls(
                points.astype(np.float64, copy=False),
                neighborhood,
                context,
                algorithm=algorithm,
                metric=metric.name,
                p=float(params.pop("p", 2)),
                metric_params=params,
            )
        # The nearest points by geodesic distance are the neighbors.
        if model.landmarks is None and rows is None:
            return cls(model.geodesics, neighborhood, context, metric="precomputed")
        return None

    def estimate_edge_count(self) -> int:
        """Return the size of `find_all_edges`: exact for k, and from a sample for a radius."""
        if self.neighborhood.k:
            return self.n_points * self.neighborhood.k
        rows, radius, match_count = self.sample_rows(), self.neighborhood.radius, 0
        for block in make_slices(len(rows), max(1, _MAX_PAIRS_PER_COUNT // self.n_points)):
            queries = self.indexed_points[rows[block]]
            match_count += sum(map(len, self.estimator.radius_neighbors(queries, radius, False)))
        return max(0, match_count - len(rows)) * self.n_points // len(rows)

    def sample_rows(self) -> Indices:
        """Return a small, deterministic random sample of row indices."""
        return np.random.default_rng(0).permutation(self.n_points)[:_SAMPLE_SIZE]

    def find_all_edges(self, context: ExecutionContext) -> EdgeList:
        """Return the edges from every point to its neighbors, reporting progress to `context`."""
        rows = np.arange(self.n_points)
        if self.has_tree:
            rows = self.estimator._tree.get_arrays()[1]  # Tree order improves cache locality.
        chunks = np.array_split(rows, -(-self.n_points // _QUERIES_PER_CHUNK))
        edge_lists = []
        for chunk in chunks:
            edge_lists.append(self.find_edges(chunk, self.neighborhood))
            context.report_progress(len(edge_lists) / len(chunks))
        return EdgeList.concatenate(edge_lists)

    def find_edges(self, rows: Indices, neighborhood: Neighborhood) -> EdgeList:
        """Find the neighbors of some training points. A point is not its own neighbor.

        Parameters
        ----------
        rows : ndarray of int
            The indices of the query points.
        neighborhood : Neighborhood
            The neighbor count or radius.

        Returns
        -------
        EdgeList
            The edges in the order of `rows`, and by rank within each row.

        Raises
        ------
        PointsError
            If a distance is NaN or overflows.
        """
        # With few queries, brute force splits the training points among threads instead, which
        # changes how ties break.
        has_few_queries = len(rows) <= _MIN_QUERIES_PER_THREAD * count_usable_cores()
        is_serial = has_few_queries and not self.has_tree
        config = config_context(
            assume_finite=True,
            working_memory=64,
            enable_cython_pairwise_dist=self._input_dtype in (np.float32, np.float64),
        )
        with config, limit_to_one_thread() if is_serial else limit_to_usable_cores():
            return self._query_edges(rows, neighborhood)

    def _query_edges(self, rows: Indices, neighborhood: Neighborhood) -> EdgeList:
        is_every_row = np.array_equal(rows, np.arange(self.n_points))
        queries = self.indexed_points if is_every_row else self.indexed_points[rows]
        if k := neighborhood.k:
            lengths, targets = self.estimator.kneighbors(queries, min(k + 1, self.n_points))
            is_edge = targets != rows[:, None]
            # A point with over k duplicates may be absent from its own result: drop one of those.
            is_edge[is_edge.all(axis=1), 0] = False
            degrees = is_edge.sum(axis=1)
        else:
            radius = neighborhood.radius
            result = self.estimator.radius_neighbors(queries, radius, sort_results=True)
            lengths, targets = map(np.concatenate, result)
            query_indices = np.repeat(np.arange(len(rows)), list(map(len, result[1])))
            is_edge = targets != rows[query_indices]
            degrees = np.bincount(query_indices[is_edge], minlength=len(rows))
        sources = np.repeat(rows, degrees)
        ranks = np.arange(len(sources)) - np.repeat(np.cumsum(degrees) - degrees, degrees)
        edges = EdgeList(
            self.n_points,
            sources.astype(np.int32),
            targets[is_edge].astype(np.int32),
            lengths[is_edge],
            ranks.astype(np.int32),
        )
        self.validate_edge_lengths(edges)
        return edges.restrict_to_neighborhood(neighborhood) if k else edges

    def validate_edge_lengths(self, edges: EdgeList) -> None:
        """Raise `PointsError` for the first edge whose length is NaN or overflows when squared."""
        for edge in np.flatnonzero(~(edges.length < _MAX_EDGE_LENGTH))[:1]:
            raise PointsError(
                f"is at a {self.metric.name} distance of {edges.length[edge]:g} from row "
                f"{edges.target[edge]}; remove the row, scale the data or choose another metric",
                int(edges.source[edge]),
            )
