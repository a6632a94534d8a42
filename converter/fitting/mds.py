"""Classical multidimensional scaling (MDS): the eigenvectors of the double-centered `-D**2 / 2`.

Landmark MDS solves this for the landmarks only, and projects every point by its distances to them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import eigh
from scipy.sparse.linalg import LinearOperator, eigsh

from converter.model.arrays import Floats, Indices
from converter.model.fitted import fold_projection
from converter.system.cores import limit_to_one_thread
from converter.system.execution import ExecutionContext, make_slices

# Up to this many values, a geodesic matrix stays in float64 and may be copied.
MAX_SMALL_MATRIX_SIZE = 2_000**2
_MIN_RELATIVE_EIGENVALUE = 1e-12  # Below this fraction of the largest, it is rounding error.
_BLOCK_VALUES = 2**18  # 2 MiB of squared distances at a time


@dataclass(frozen=True)
class SolverSettings:
    """Isomap's `eigen_solver` (as `name`), `tol` and `max_iter`."""

    name: str = "auto"
    tol: float = 0
    max_iter: int | None = None

    def uses_dense_solver(self, point_count: int, n_components: int) -> bool:
        """Return whether a problem of this size is solved by LAPACK instead of ARPACK."""
        return self.name == "dense" or point_count <= max(300, 12 * n_components)


@dataclass(frozen=True, eq=False)
class MdsResult:
    """An embedding, and the projection `geodesics**2 @ weights + bias` that produces it."""

    embedding: Floats
    weights: Floats
    bias: Floats
    eigenvalues: Floats
    iteration_count: int  # The dense solver counts as 1.
    float32_error: float  # The estimated error from float32 geodesics, in standard deviations.

    def normalize_signs(self) -> Self:
        """Return a copy with each component's largest coordinate positive, as in scikit-learn."""
        largest = self.embedding[abs(self.embedding).argmax(axis=0), np.arange(len(self.bias))]
        signs = np.where(largest < 0, -1, 1)
        return replace(
            self,
            embedding=self.embedding * signs,
            weights=self.weights * signs,
            bias=self.bias * signs,
        )


def fit_classical_mds(
    geodesics: Floats, n_components: int, solver: SolverSettings, context: ExecutionContext
) -> MdsResult:
    """Embed points from all their pairwise distances.

    Parameters
    ----------
    geodesics : ndarray of shape (M, M)
        The distances.
    n_components : int
        The dimension of the embedding.
    solver : SolverSettings
        The eigensolver and its stopping criteria.
    context : ExecutionContext
        Sets the thread count.

    Returns
    -------
    MdsResult
        A component whose eigenvalue is negative or negligible is zero.
    """
    point_count = len(geodesics)
    multiply_squared = _make_squared_product(geodesics, context)
    mean_squares = multiply_squared(np.full(point_count, 1 / point_count))
    scale = mean_squares.mean() or 1.0  # ARPACK's convergence test is not scale invariant.
    eigenpair_count = min(n_components + 1, point_count)  # One more gives the last eigengap.
    iteration_count = 0

    def multiply_gram(vector: Floats) -> Floats:
        nonlocal iteration_count
        iteration_count += 1
        product = multiply_squared(vector - vector.mean())
        product -= product.mean()
        return product * float(-0.5 / scale)

    if solver.uses_dense_solver(point_count, n_components) or not mean_squares.any():
        spectrum, eigenvectors = eigh(
            compute_gram_matrix(geodesics).T,
            subset_by_index=(point_count - eigenpair_count, point_count - 1),
            overwrite_a=True,
        )
    else:
        operator = LinearOperator(shape=geodesics.shape, matvec=multiply_gram, dtype=np.float64)
        with limit_to_one_thread():  # Idle BLAS threads spin on the cores that the product needs.
            spectrum, eigenvectors = eigsh(
                operator,
                eigenpair_count,
                which="LA",
                v0=np.random.default_rng(0).uniform(-1, 1, point_count),
                tol=solver.tol,
                maxiter=solver.max_iter,
            )
        spectrum *= scale
    spectrum, eigenvectors = spectrum[::-1], eigenvectors[:, ::-1][:, :n_components]
    eigenvalues = clip_eigenvalues(spectrum)[:n_components]
    weights, bias = compute_projection(eigenvalues, eigenvectors, mean_squares)
    max_square = np.float64(mean_squares.max())
    return MdsResult(
        eigenvectors * np.sqrt(eigenvalues),
        weights,
        bias,
        eigenvalues,
        iteration_count or 1,
        _estimate_float32_error(spectrum, n_components, point_count, max_square),
    ).normalize_signs()


def fit_landmark_mds(
    geodesics: Floats,
    landmarks: Indices,
    n_components: int,
    solver: SolverSettings,
    context: ExecutionContext,
) -> MdsResult:
    """Embed points from their distances to landmarks.

    Parameters
    ----------
    geodesics : ndarray of shape (M, L)
        The distances.
    landmarks : ndarray of shape (L,)
        The row index of each column's landmark.
    n_components, solver, context
        As for `fit_classical_mds`.

    Returns
    -------
    MdsResult
        Centered on all points and rotated to their principal axes, not those of the landmarks.
    """
    landmark_result = fit_classical_mds(geodesics[landmarks], n_components, solver, context)
    projected = project_geodesics(geodesics, landmark_result.weights, landmark_result.bias)
    center, rank = projected.mean(axis=0), np.count_nonzero(landmark_result.eigenvalues)
    projected -= center
    rotation = np.eye(len(center))
    rotation[:rank, :rank] = np.linalg.eigh(projected[:, :rank].T @ projected[:, :rank])[1][:, ::-1]
    embedding = projected @ rotation
    return MdsResult(
        embedding,
        landmark_result.weights @ rotation,
        (landmark_result.bias - center) @ rotation,
        np.square(embedding).sum(axis=0),
        landmark_result.iteration_count,
        landmark_result.float32_error,
    ).normalize_signs()


def compute_reconstruction_error(geodesics: Floats, embedding: Floats) -> float:
    """Return the Frobenius distance between the Gram matrices of both arguments, divided by M."""
    point_count = len(geodesics)
    embedding = embedding - embedding.mean(axis=0)
    means = project_geodesics(geodesics, np.full((point_count, 1), 1 / point_count), np.zeros(1))
    squared_norm = 0.0
    for rows in make_slices(point_count, 64):
        squares = np.square(geodesics[rows], dtype=np.float64)
        centered = squares - means[rows] - means.T + means.mean()
        squared_norm += np.square(-0.5 * centered - embedding[rows] @ embedding.T).sum()
    return float(np.sqrt(squared_norm) / point_count)


def compute_gram_matrix(geodesics: Floats) -> Floats:
    """Return `-geodesics**2 / 2` with its rows and columns centered, in float64."""
    gram = np.square(geodesics, dtype=np.float64)
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1, keepdims=True)
    gram *= -0.5
    return gram


def clip_eigenvalues(eigenvalues: Floats) -> Floats:
    """Return `eigenvalues` with the negative and the negligible ones set to zero."""
    threshold = _MIN_RELATIVE_EIGENVALUE * abs(eigenvalues.max())
    return np.where(eigenvalues > threshold, eigenvalues, 0)


def compute_projection(
    eigenvalues: Floats, eigenvectors: Floats, mean_squares: Floats
) -> tuple[Floats, Floats]:
    """Compute the affine map from squared geodesics to coordinates.

    Parameters
    ----------
    eigenvalues : ndarray of shape (C,)
        The clipped eigenvalues of the Gram matrix.
    eigenvectors : ndarray of shape (L, C)
        Its eigenvectors.
    mean_squares : ndarray of shape (L,)
        The column means of the squared geodesics.

    Returns
    -------
    weights : ndarray of shape (L, C)
    bias : ndarray of shape (C,)
    """
    axes = np.zeros(eigenvectors.shape)
    np.divide(eigenvectors, np.sqrt(eigenvalues), out=axes, where=eigenvalues > 0)
    return fold_projection(axes, -0.5 * mean_squares)


def project_geodesics(geodesics: Floats, weights: Floats, bias: Floats) -> Floats:
    """Return `geodesics**2 @ weights + bias` in float64, computed in blocks of rows."""
    blocks = make_slices(len(geodesics), max(1, _BLOCK_VALUES // geodesics.shape[1]))
    return np.vstack(
        [np.square(geodesics[rows], dtype=np.float64) @ weights + bias for rows in blocks]
    )


def _make_squared_product(
    geodesics: Floats, context: ExecutionContext
) -> Callable[[Floats], Floats]:
    """Return a function that computes `geodesics**2 @ vector` without copying a large matrix."""
    if geodesics.size <= MAX_SMALL_MATRIX_SIZE:
        return np.square(geodesics, dtype=np.float64).dot
    from converter.fitting import kernels

    silent_context = replace(context, progress=None)
    blocks = make_slices(len(geodesics), -(-len(geodesics) // context.threads))

    def multiply_squared(vector: Floats) -> Floats:
        product = np.empty(len(geodesics))
        silent_context.run_tasks(
            lambda rows: kernels.multiply_squared(geodesics[rows], vector, product[rows]), blocks
        )
        return product

    return multiply_squared


def _estimate_float32_error(
    spectrum: Floats, n_components: int, point_count: int, max_square: float
) -> float:
    """Estimate the embedding's error from rounding the geodesics, in standard deviations.

    Rounding acts as independent noise on each squared distance. To first order, it mixes an
    eigenvector with the many whose eigenvalues are near zero, and with the adjacent ones.
    """
    min_eigenvalue = spectrum[:n_components].min()
    min_gap = -np.diff(spectrum).max()
    if min(min_eigenvalue, min_gap) <= 0:
        return np.inf
    sensitivity = np.sqrt(point_count) / min_eigenvalue + 4 / min_gap
    return float(np.finfo(np.float32).eps * max_square * sensitivity)
