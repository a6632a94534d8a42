"""Map coordinates back to input space by moving least squares.

The training points that are nearest in the embedding are fitted as a linear function of their
coordinates. The fitted value is a weighted sum of those points, so one sparse product gives every
feature, for dense and sparse data alike.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from converter.errors import PointsError
from converter.model.arrays import Floats, Indices, to_dense
from converter.model.fitted import FittedIsomap, Inputs
from converter.model.metric import get_metric_traits
from converter.model.steps import Impute, Normalize, Sparse
from converter.runtime.points import InputPoints
from converter.system.cores import run_in_threads

_EXTRA_NEIGHBORS = 12  # In addition to two for each coefficient, to average out noise.
_RIDGE = 0.02  # Relative to the neighbors' variance. It stabilizes fits to collinear neighbors.
_CHUNK_VALUES = 2**19  # 4 MiB, which bounds the memory of each thread.
_MAX_COORDINATE = 1e12  # In standard deviations. Beyond it, float64 cannot rank the neighbors.
_MIN_ROWS_PER_THREAD = 256
_DUPLICATE_DECIMALS = 7  # Coordinates that agree this far, in standard deviations, are duplicates.


def get_inverse_arguments(model: FittedIsomap) -> tuple[object, ...]:
    """Return the arguments of `InverseMap` for `model`, which must have training points."""
    assert model.points is not None
    points = model.points.astype(np.float64, copy=False)
    return replace(model.inputs, feature_names=None), points, model.coordinates, model.metric.name


class InverseMap:
    """An approximate inverse of a model's embedding.

    Parameters
    ----------
    inputs : Inputs
        The steps before the Isomap, which are inverted too.
    points : ndarray or csr_array
        The M training points, after those steps.
    embedding : ndarray of shape (M, C)
        Their coordinates, after any steps that follow the Isomap.
    metric : str
        The name of the model's metric.
    """

    def __init__(
        self, inputs: Inputs, points: Floats | csr_array, embedding: Floats, metric: str
    ) -> None:
        self._inputs, self._traits = inputs, get_metric_traits(metric)
        self._scale = float(embedding.std(axis=0, dtype=np.float64).max()) or 1.0
        coordinates = embedding.astype(np.float64) / self._scale
        # Duplicates of one point would displace the neighbors that determine the gradient.
        rounded = coordinates.round(_DUPLICATE_DECIMALS)
        self._unique_rows = np.unique(rounded, axis=0, return_index=True)[1]
        self._tree = KDTree(coordinates[self._unique_rows])
        neighbor_count = 1 if self._traits.discrete else 2 * embedding.shape[1] + _EXTRA_NEIGHBORS
        self._neighbor_count = min(neighbor_count, len(self._unique_rows))
        self._points: Any = points
        if self._traits.allows_missing:
            self._points = self._impute_missing_values(to_dense(points), coordinates)
        self._bounds = to_dense(self._points.min(axis=0)), to_dense(self._points.max(axis=0))
        # The input features that a selector drops, which the coordinates do not depend on.
        self._is_dropped = ~np.isnan(
            inputs.inverse_transform(np.full((1, inputs.width), np.nan))[0]
        )

    def __call__(self, embeddings: InputPoints, threads: int = 1) -> Floats:
        """Map coordinates to input space.

        Parameters
        ----------
        embeddings : InputPoints
            N rows of C coordinates.
        threads : int
            The maximum number of threads.

        Returns
        -------
        ndarray of shape (N, F)
            With text features as category codes.

        Raises
        ------
        PointsError
            If a row is invalid, or too far from the embedding.
        """
        row_count, inputs = embeddings.row_count, self._inputs
        max_width = max(inputs.n_features, inputs.width, self._neighbor_count * self._tree.m)
        rows_per_thread = max(_MIN_ROWS_PER_THREAD, -(-row_count // threads))
        chunk_size = max(1, min(_CHUNK_VALUES // max_width, rows_per_thread))
        result = np.empty((row_count, inputs.n_features))

        def invert_chunk(start: int) -> None:
            stop = start + chunk_size
            distances, rows, offsets = self._find_neighbors(
                embeddings.read_rows(start, stop), start
            )
            weights = _compute_regression_weights(distances, offsets)
            result[start:stop] = self._reconstruct_inputs(rows, weights)

        starts = range(0, row_count, chunk_size)
        run_in_threads(invert_chunk, starts, min(threads, len(starts)))
        return result

    def pin_endpoints(self, path: Floats, endpoints: Floats) -> Floats:
        """Make an interpolated path start and end at the given points.

        What the steps discard, namely dropped features and the norm before a `Normalizer`, is
        interpolated linearly between the endpoints.

        Parameters
        ----------
        path : ndarray of shape (steps, F)
            The inverse of a line in the embedding. It is modified in place.
        endpoints : ndarray of shape (2, F)
            The start and the end. Their missing values are taken from `path`.

        Returns
        -------
        ndarray of shape (steps, F)
            `path`.
        """
        endpoints = np.where(np.isnan(endpoints), path[[0, -1]], endpoints)
        line = np.linspace(endpoints[0], endpoints[1], len(path))
        path[:, self._is_dropped] = line[:, self._is_dropped]
        match [step for step in self._inputs.steps if not isinstance(step, Impute | Sparse)]:
            case [Normalize(norm), *_]:
                norms = np.linalg.norm(endpoints, {"l1": 1, "l2": 2, "max": np.inf}[norm], axis=1)
                path[:, ~self._is_dropped] *= np.linspace(norms[:1], norms[1:], len(path))
        path[[0, -1]] = endpoints
        return path

    def _find_neighbors(self, embeddings: Floats, first_row: int) -> tuple[Floats, Indices, Floats]:
        """Return the neighbors' distances (n, k), training rows (n, k) and offsets (n, k, C)."""
        if (is_too_far := abs(embeddings).max(axis=1) > _MAX_COORDINATE * self._scale).any():
            raise PointsError(
                f"is too far from the embedding, whose std is {self._scale:.3g}; check its units",
                first_row + int(is_too_far.argmax()),
            )
        coordinates = embeddings / self._scale
        distances, indices = self._tree.query(coordinates, list(range(1, self._neighbor_count + 1)))
        offsets = self._tree.data[indices] - coordinates[:, None]
        return np.asarray(distances), self._unique_rows[np.asarray(indices)], offsets

    def _reconstruct_inputs(self, rows: Indices, weights: Floats) -> Floats:
        """Sum the training `rows` (n, k) with `weights`, and invert the steps before the Isomap."""
        points = to_dense(self._make_weight_matrix(rows, weights) @ self._points)
        if self._traits.spherical:  # Longitudes wrap around at the date line.
            longitudes = np.unwrap(to_dense(self._points[rows.ravel(), 1]).reshape(rows.shape))
            points[:, 1] = (weights * longitudes).sum(axis=1)
        points = self._inputs.inverse_transform(points.clip(*self._bounds, out=points))
        match self._inputs.steps:
            case [Impute() as imputer, *_]:  # It stores a typical value of every column.
                points[:, self._is_dropped] = imputer.fill[self._is_dropped]
        return points

    def _make_weight_matrix(self, rows: Indices, weights: Floats) -> csr_array:
        """Return the sparse (n, M) matrix that has `weights` in the columns `rows`."""
        indptr = np.arange(0, rows.size + 1, rows.shape[1])
        shape = len(rows), self._points.shape[0]
        return csr_array((weights.ravel(), rows.ravel(), indptr), shape=shape)

    def _impute_missing_values(self, points: Floats, coordinates: Floats) -> Floats:
        """Replace each NaN with the mean over the point's neighbors, or else the column mean."""
        rows = self._find_neighbors(coordinates * self._scale, 0)[1]
        adjacency = self._make_weight_matrix(rows, np.ones(rows.shape))
        is_present, values = ~np.isnan(points), np.nan_to_num(points)
        column_means = values.sum(axis=0) / is_present.sum(axis=0).clip(1)
        counts = adjacency @ is_present
        fill_values = np.where(counts, adjacency @ values / counts.clip(1), column_means)
        return np.where(is_present, points, fill_values)


def _compute_regression_weights(distances: Floats, offsets: Floats) -> Floats:
    """Return each neighbor's weight (n, k) in the value of the local linear fit at offset zero."""
    bandwidth = distances[:, -1:] + 1e-30
    distances, offsets = distances / bandwidth, offsets / bandwidth[..., None]
    # The kernel is zero at the bandwidth and singular at the center. So the map is continuous, and
    # a training point's coordinates give exactly that point.
    kernel = (1 + 1e-6 - distances) / (distances + 1e-12)
    kernel /= kernel.sum(axis=1, keepdims=True)
    mean = kernel[:, None] @ offsets  # (n, 1, C)
    centered = offsets - mean
    covariance = (kernel[..., None] * centered).mT @ centered  # (n, C, C)
    # The ridge grows with the distance from the neighbors, which limits extrapolation.
    n_components = offsets.shape[2]
    variance = np.einsum("ncc->n", covariance) / n_components + np.square(mean).sum(axis=(1, 2))
    covariance += (_RIDGE * variance + 1e-30)[:, None, None] * np.eye(n_components)
    weights: Floats = kernel * (1 - centered @ np.linalg.solve(covariance, mean.mT))[..., 0]
    return weights
