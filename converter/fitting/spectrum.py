"""The MDS spectrum, residual variance and intrinsic dimension, estimated from a sample."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from converter.fitting import mds
from converter.model.arrays import Floats, Indices

MAX_DIMENSION = 20  # No sample of a practical size resolves a manifold of a higher dimension.
_SAMPLE_SIZE = 1_200  # A full eigendecomposition of this size takes a fraction of a second.
# The residual variance is on its plateau if it exceeds its minimum by at most: a fraction of its
# total decrease, the graph's noise (twice the minimum, capped), or an amount invisible in a plot.
_PLATEAU_FRACTION, _MAX_GRAPH_NOISE, _NEGLIGIBLE_RESIDUAL = 0.05, 0.01, 1e-3
# Curvature and graph discretization leave a long tail of small gains. In it, no dimension gains
# this fraction of the largest gain, nor this fraction of the remaining residual variance.
_TAIL_GAIN_FRACTION, _TAIL_RESIDUAL_FRACTION = 0.18, 0.4


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Classical MDS of a sample of the geodesic matrix, in every dimension up to a limit."""

    columns: Indices  # the sampled columns
    eigenvalues: Floats  # all of them, in descending order
    residual_variance: Floats  # 1 - R**2 of geodesic and embedded distances in 1, 2, ... dimensions
    weights: Floats
    bias: Floats

    @classmethod
    def from_geodesics(
        cls, geodesics: Floats, landmarks: Indices | None, max_dimension: int = MAX_DIMENSION
    ) -> Self:
        """Compute the spectrum of a geodesic matrix.

        Parameters
        ----------
        geodesics : ndarray of shape (M, M) or (M, L)
            The distances from each point to each point or landmark.
        landmarks : ndarray of shape (L,) or None
            The row index of each column's landmark.
        max_dimension : int
            The last dimension for which the residual variance is computed.

        Returns
        -------
        Spectrum
        """
        columns = sample_indices(geodesics.shape[1], _SAMPLE_SIZE)
        target_rows = columns if landmarks is None else landmarks[columns]
        submatrix = geodesics[np.ix_(target_rows, columns)].astype(np.float64)
        eigenvalues, eigenvectors = eigh(mds.compute_gram_matrix(submatrix), driver="evd")
        eigenvalues, eigenvectors = eigenvalues[::-1], eigenvectors[:, ::-1][:, :max_dimension]
        clipped_eigenvalues = mds.clip_eigenvalues(eigenvalues)[:max_dimension]
        mean_squares = np.square(submatrix).mean(axis=0)
        weights, bias = mds.compute_projection(clipped_eigenvalues, eigenvectors, mean_squares)
        # MDS overfits a few landmarks, so the evaluated paths start at any training point.
        source_rows = sample_indices(len(geodesics), _SAMPLE_SIZE)
        sampled_geodesics = geodesics[np.ix_(source_rows, columns)].astype(np.float64)
        compare_rows = np.less if landmarks is None else np.not_equal
        residual_variance = _compute_residual_variance(
            sampled_geodesics,
            mds.project_geodesics(sampled_geodesics, weights, bias),
            eigenvectors * np.sqrt(clipped_eigenvalues),
            compare_rows(source_rows[:, None], target_rows),
        )
        return cls(columns, eigenvalues, residual_variance, weights, bias)

    @property
    def explained_variance_ratio(self) -> Floats:
        """Each dimension's eigenvalue, divided by the sum of the positive eigenvalues."""
        positive = mds.clip_eigenvalues(self.eigenvalues)
        return positive[: len(self.bias)] / (positive.sum() or 1.0)

    @property
    def negative_eigenvalue_ratio(self) -> float:
        """The magnitude of the most negative eigenvalue over the largest; 0 for a flat manifold."""
        return max(0.0, float(-self.eigenvalues[-1] / (self.eigenvalues[0] or 1.0)))

    @property
    def intrinsic_dimension(self) -> int:
        """The elbow of the residual variance: the start of its plateau or of its slow tail."""
        residuals = self.residual_variance[:MAX_DIMENSION]
        minimum, gains = float(residuals.min()), np.append(-np.diff(residuals), 0)
        tolerance = max(
            _PLATEAU_FRACTION * (residuals[0] - minimum),
            min(2 * minimum, _MAX_GRAPH_NOISE),
            _NEGLIGIBLE_RESIDUAL,
        )
        max_remaining_gain = np.maximum.accumulate(gains[::-1])[::-1]
        is_tail = max_remaining_gain < np.minimum(
            _TAIL_GAIN_FRACTION * gains.max(), _TAIL_RESIDUAL_FRACTION * residuals
        )
        return int(np.argmax((residuals - minimum <= tolerance) | is_tail)) + 1

    def get_residual_variance(self, dimension: int) -> float:
        """Return the residual variance in `dimension`, or in the highest one that was computed."""
        return float(self.residual_variance[:dimension][-1])


def sample_indices(length: int, max_count: int) -> Indices:
    """Return a sorted, deterministic sample of at most `max_count` indices of `range(length)`."""
    return np.sort(np.random.default_rng(0).choice(length, min(length, max_count), replace=False))


def _compute_residual_variance(
    geodesics: Floats, sources: Floats, targets: Floats, pair_mask: NDArray[np.bool_]
) -> Floats:
    """Return 1 - R**2 of `geodesics` and the embedded distances, for each number of dimensions.

    `sources` and `targets` are the coordinates of the rows and columns of `geodesics`. Only the
    pairs in `pair_mask` count.
    """
    if not geodesics.any():
        return np.zeros(sources.shape[1])
    scale, (rows, columns) = geodesics.max(), np.nonzero(pair_mask)
    expected = geodesics[pair_mask] / scale
    expected -= expected.mean()
    squared_distances, residuals = np.zeros(len(expected)), []
    for source_axis, target_axis in zip(sources.T / scale, targets.T / scale, strict=True):
        squared_distances += np.square(source_axis[rows] - target_axis[columns])
        embedded = np.sqrt(squared_distances)
        embedded -= embedded.mean()
        denominator = (expected @ expected) * (embedded @ embedded)
        residuals.append(1 - (expected @ embedded) ** 2 / denominator if denominator else 0.0)
    return np.maximum(residuals, 0.0)
