"""Run a graph on some rows, and break their ties as scikit-learn does.

    graph --unsettled rows--> scikit-learn's search --> graph, with the neighbors given

Sparse rows, and the rows of a model that mostly ties, skip the first run.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from converter.model.arrays import Floats, Indices
from converter.model.info import UNREACHABLE
from converter.runtime import protocol
from converter.runtime.sessions import LoadedSession

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from converter.neighbors.sklearn_search import SklearnSearch

Outputs = list[NDArray[Any]]

_SKIP_PREDICTOR = {protocol.PREDICT_BELOW: np.array(0)}
_QUICK_SEARCH = {protocol.ALLOWS_SLOW_SEARCH: np.array(False)}
_MAX_TIED_SHARE = 0.75  # Above this share of tied rows, the graph's own search is wasted.


class OutputRequest(NamedTuple):
    """The graph's outputs to compute. With `n_neighbors`, the geodesic ranking follows them."""

    names: Sequence[str]
    n_neighbors: int = 0


EMBEDDING = OutputRequest(("embedding",))


class Passes:
    """The runs that one batch needs.

    Parameters
    ----------
    loaded
        The model's session.
    tied_share
        The expected share of tied rows. It is 1 if every row needs scikit-learn's search.
    load_search, load_voter_search
        Build scikit-learn's search for the Isomap, and for a k-nearest neighbors predictor. Each
        is called at most once, and only if it is needed.
    """

    def __init__(
        self,
        loaded: LoadedSession,
        tied_share: float,
        load_search: Callable[[], "SklearnSearch"],
        load_voter_search: Callable[[], "SklearnSearch"] | None = None,
    ) -> None:
        input_names = [each.name for each in loaded.session.get_overridable_initializers()]
        self._loaded, self._get_search = loaded, cache(load_search)
        has_voters = protocol.VOTERS in input_names
        self._get_voter_search = (
            cache(load_voter_search) if load_voter_search and has_voters else None
        )
        self._has_predictor = protocol.PREDICT_BELOW in input_names
        self._needs_points = protocol.GIVEN_POINTS in input_names
        self._quick_feed = _QUICK_SEARCH if protocol.ALLOWS_SLOW_SEARCH in input_names else {}
        # A network has no neighbors, and a file of the first release does not report ties.
        self._reports_ties = protocol.GIVEN_NEIGHBORS[0] in input_names
        self._is_mostly_tied = tied_share > _MAX_TIED_SHARE
        self.can_rank = protocol.INITIAL_RANKING in input_names
        self.accepts_sparse = protocol.SPARSE_KEY in loaded.metadata

    def __call__(self, points: "Floats | csr_array", request: OutputRequest) -> Outputs:
        """Return the requested outputs for `points`."""
        if not points.shape[0]:  # In files of earlier releases, zero rows can crash onnxruntime.
            one_row = self._run(request, {"points": np.zeros((1, points.shape[1]))})
            return [output[:0] for output in one_row]
        if self._is_mostly_tied or not isinstance(points, np.ndarray):
            return self.embed_with_sklearn_neighbors(points, request)
        if not self._reports_ties:
            return self._run(request, {"points": points})
        *outputs, is_settled = self._run(request, {"points": points}, protocol.SETTLED)
        if 0 in is_settled.tobytes():  # For a few rows, any NumPy function is many times slower.
            rows = np.flatnonzero(~is_settled)
            corrections = self.embed_with_sklearn_neighbors(points[rows], request)
            for output, correction in zip(outputs, corrections, strict=True):
                output[rows] = correction
        return outputs

    def run_if_quick(self, points: Floats, request: OutputRequest) -> Outputs | None:
        """Return the outputs, or None if a row needs a long search or scikit-learn's."""
        if not self._reports_ties or not len(points):
            return self(points, request)
        if self._is_mostly_tied:
            return None
        feed = {"points": points, **self._quick_feed}
        *outputs, is_settled = self._run(request, feed, protocol.SETTLED)
        return None if 0 in is_settled.tobytes() else outputs

    def run_without_tie_breaking(self, points: Floats) -> tuple[Floats, NDArray[np.bool_]]:
        """Return the embedding that the graph gives by itself, and whether each row is tied."""
        embedding, is_settled = self._run(EMBEDDING, {"points": points}, protocol.SETTLED)
        return embedding, ~is_settled[:, 0]

    def embed_with_sklearn_neighbors(
        self, points: "Floats | csr_array", request: OutputRequest
    ) -> Outputs:
        """Return the requested outputs, for the neighbors that scikit-learn finds."""
        parts, no_points = [], np.empty((0, points.shape[1]))
        for start in range(0, points.shape[0], self._get_search().max_rows):
            rows = points[start : start + self._get_search().max_rows]
            neighbors = self._get_search()(rows)
            feed: dict[str, Any] = dict(zip(protocol.GIVEN_NEIGHBORS, neighbors, strict=True))
            feed["points"] = no_points
            if self._needs_points:
                feed[protocol.GIVEN_POINTS] = rows
            if self._get_voter_search and "prediction" in request.names:  # The voters may tie too.
                [embedding] = self._run(EMBEDDING, feed)
                feed[protocol.VOTERS] = self._get_voter_search()(embedding).indices
            parts.append(self._run(request, feed))
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

    def run_training_rows(self, rows: Indices, width: int, request: OutputRequest) -> Outputs:
        """Return the outputs for training `rows`, each given as its own neighbor at distance 0."""
        indices = rows.astype(np.int64)[:, None]
        neighbors = indices, np.zeros(indices.shape), np.ones_like(indices)
        feed: dict[str, Any] = dict(zip(protocol.GIVEN_NEIGHBORS, neighbors, strict=True))
        if self._needs_points:  # Only the predictor's input depends on their values.
            feed[protocol.GIVEN_POINTS] = np.zeros((len(rows), width))
        return self._run(request, {**feed, "points": np.empty((0, width))})

    def _run(self, request: OutputRequest, feed: Mapping[str, Any], *more_names: str) -> Outputs:
        names, n_neighbors = request
        # onnxruntime runs the whole graph, whichever outputs are requested.
        if self._has_predictor and "prediction" not in names:
            feed = {**feed, **_SKIP_PREDICTOR}
        if n_neighbors:
            feed = {**feed, protocol.INITIAL_RANKING: np.full((1, 2 * n_neighbors), UNREACHABLE)}
            names = (*names, protocol.RANKING)
        return self._loaded.run([*names, *more_names], feed)
