"""The neighbors of sparse rows, from one sparse product with the training points.

ONNX has no sparse operators, and making a row of text features dense costs more than its search.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.utils.extmath import safe_sparse_dot

from converter.model.arrays import Floats, Indices
from converter.model.metric import Metric


class SparseSearch:
    """A search for the `k` nearest `points`, under a metric with the trait `sparse_products`."""

    def __init__(self, points: csr_array, metric: Metric, k: int, tie_tolerance: float) -> None:
        self._k, self._is_angular, self._tie_tolerance = k, metric.traits.angular, tie_tolerance
        points, self._squared_norms = self._prepare_rows(points)
        self._factors = csr_array(-2 * points.T)

    def find_neighbors(self, queries: csr_array) -> tuple[Indices, Floats, NDArray[np.bool_]]:
        """Return each row's indices and distances, and whether the last ties with the next."""
        with np.errstate(all="ignore"):  # A row that overflows counts as tied.
            queries, query_norms = self._prepare_rows(queries)
            scores = safe_sparse_dot(queries, self._factors, dense_output=True)
            scores += self._squared_norms
            indices = scores.argpartition(self._k, axis=1)[:, : self._k + 1]
            squared = abs(np.take_along_axis(scores, indices, axis=1) + query_norms[:, None])
            squared, following = squared[:, :-1], squared[:, -1]
            margin = self._tie_tolerance * (query_norms + following)
            is_separated = following - squared.max(axis=1) > margin
        distances = squared / 2 if self._is_angular else np.sqrt(squared)
        return indices[:, :-1], distances, ~is_separated

    def _prepare_rows(self, x: csr_array) -> tuple[csr_array, Floats]:
        """Return the rows and their squared norms. For cosine distance, the rows are normalized."""
        counts = np.diff(x.indptr)
        rows = np.repeat(np.arange(len(counts)), counts)
        squared_norms = np.bincount(rows, x.data**2, len(counts)).astype(np.float64, copy=False)
        if not self._is_angular:
            return x, squared_norms
        normalized = x.data / np.sqrt(np.where(squared_norms > 0, squared_norms, 1))[rows]
        return csr_array((normalized, x.indices, x.indptr), x.shape), np.ones(len(counts))
