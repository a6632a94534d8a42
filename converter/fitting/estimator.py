"""The scikit-learn estimator: parameters, validation and pickling around `fit_isomap`."""

import warnings
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.manifold import Isomap
from sklearn.utils import check_array, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted, validate_data

from converter import archive
from converter.errors import ModelError, PointsError
from converter.fitting import mds
from converter.fitting.edges import describe_components
from converter.fitting.isomap import FitPlan, fit_isomap
from converter.fitting.neighbors import NeighborIndex
from converter.model.arrays import Floats, Indices
from converter.model.finite import require_finite
from converter.model.fitted import FittedIsomap, Inputs, Neighborhood
from converter.model.metric import get_metric_traits
from converter.system.cores import resolve_thread_count
from converter.system.execution import ExecutionContext, ProgressCallback

if TYPE_CHECKING:
    from converter.embedder import Embedder, Interpolation


class FastIsomap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A faster, smaller Isomap, with landmark and conformal variants.

    It accepts all parameters of `sklearn.manifold.Isomap`, and ignores `path_method`. Only the
    parameters that are new or differ are listed here.

    Parameters
    ----------
    n_components : int or "auto", default=2
        "auto" uses the estimated intrinsic dimension.
    n_landmarks : int, optional
        Keep the geodesics to only this many random points: M x L values instead of M x M.
    conformal : bool, default=False
        Divide each edge by the local point spacing. Requires `n_neighbors`.
    random_state : int, RandomState or None, default=0
        Seeds the choice of landmarks.
    max_memory : float, optional
        A memory limit for the process in bytes, in addition to the machine's limits.
    n_jobs : int, optional
        The number of threads. None uses every available core.

    Attributes
    ----------
    model_ : FittedIsomap
        The fitted model, which `converter.archive.save` can write.
    n_iter_ : int
        The number of eigensolver iterations.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Isomap._parameter_constraints,
        "n_components": [Interval(Integral, 1, None, closed="left"), StrOptions({"auto"})],
        "n_landmarks": [Interval(Integral, 2, None, closed="left"), None],
        "conformal": ["boolean"],
        "random_state": ["random_state"],
        "max_memory": [Interval(Real, 0, None, closed="neither"), None],
    }
    # `progress` is not metadata for a Pipeline to route.
    __metadata_request__fit: ClassVar[dict[str, str]] = {"progress": UNUSED}

    def __init__(
        self,
        *,
        n_neighbors: int | None = 5,
        radius: float | None = None,
        n_components: int | Literal["auto"] = 2,
        n_landmarks: int | None = None,
        conformal: bool = False,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        path_method: str = "auto",
        neighbors_algorithm: str = "auto",
        n_jobs: int | None = None,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        random_state: Any = 0,
        max_memory: float | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.n_components = n_components
        self.n_landmarks = n_landmarks
        self.conformal = conformal
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.path_method = path_method
        self.neighbors_algorithm = neighbors_algorithm
        self.n_jobs = n_jobs
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.random_state = random_state
        self.max_memory = max_memory

    def fit(self, X: Any, y: object = None, *, progress: ProgressCallback | None = None) -> Self:
        """Compute the embedding of the training points.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (M, F)
            The training points, or their (M, M) distances if `metric="precomputed"`.
        y : ignored
        progress : callable, optional
            Called with the completed fraction and the name of the current stage.

        Returns
        -------
        FastIsomap
            This estimator.

        Raises
        ------
        IsomapError
            If the parameters or `X` are invalid, or the fit would exceed the available memory.
        """
        self.model_, self.n_iter_ = fit_isomap(self.create_plan(X, progress))
        # A cache for `transform`, which scikit-learn does not allow to set attributes.
        self._embedders: dict[FittedIsomap, Embedder] = {}
        if (sizes := self.model_.part_sizes) and len(sizes) > 1:
            warnings.warn(
                f"The number of connected components is over 1: {describe_components(sizes)}. "
                "They were joined at their closest points; increase n_neighbors or radius.",
                stacklevel=2,
            )
        return self

    def fit_transform(
        self, X: Any, y: object = None, *, progress: ProgressCallback | None = None
    ) -> Floats:
        """Call `fit`, and return the embedding of the training points, with shape (M, C)."""
        return self.fit(X, progress=progress).embedding_.astype(_select_output_dtype(X))

    def transform(self, X: Any) -> Floats:
        """Embed new points with onnxruntime. The first large call converts the model.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (N, F)
            The points.

        Returns
        -------
        ndarray of shape (N, C)
            float32 if `X` is float32, otherwise float64.

        Raises
        ------
        PointsError
            If a row is invalid or has no neighbor within `radius`.
        """
        from converter.graph.unconverted import embed_unconverted

        check_is_fitted(self)
        points = self._validate_points(X, reset=False)
        is_converted = self.model_ in self._embedders
        embedding = None if is_converted else embed_unconverted(self.model_, points)
        if embedding is None:
            embedding = self._get_embedder().transform(points)
        return embedding.astype(_select_output_dtype(X), copy=False)

    def inverse_transform(self, X: Any) -> Floats:
        """Map coordinates approximately back to input space.

        Parameters
        ----------
        X : array-like of shape (N, C)
            Coordinates in the embedding.

        Returns
        -------
        ndarray of shape (N, F)

        Raises
        ------
        IsomapError
            If a row is invalid, or `metric="precomputed"`.
        """
        return self._get_embedder().inverse_transform(X).astype(_select_output_dtype(X), copy=False)

    def interpolate(self, start: Any, end: Any, steps: int = 10) -> "Interpolation":
        """Interpolate between two points along the manifold.

        Parameters
        ----------
        start, end : array-like of shape (F,)
            The endpoints, in input space.
        steps : int, default=10
            The number of points, including both endpoints.

        Returns
        -------
        Interpolation
            The `points` along the path, and their `embeddings`.

        Raises
        ------
        IsomapError
            If an endpoint is invalid, `steps` is below 2, or `metric="precomputed"`.
        """
        return self._get_embedder().interpolate(start, end, steps)

    def reconstruction_error(self) -> float:
        """Return the reconstruction error as Isomap defines it, over the landmarks if any."""
        check_is_fitted(self)
        model = self.model_
        rows = slice(None) if model.landmarks is None else model.landmarks
        return mds.compute_reconstruction_error(model.geodesics[rows], model.embedding[rows])

    def create_plan(self, X: Any, progress: ProgressCallback | None = None) -> FitPlan:
        """Validate the parameters and the data, and index the data, without fitting.

        Parameters
        ----------
        X, progress
            As for `fit`.

        Returns
        -------
        FitPlan
            The input of `fit_isomap`. It can also estimate the fit's memory.

        Raises
        ------
        IsomapError
            If the parameters conflict with each other or with `X`.
        """
        self._validate_params()
        neighborhood = self._make_neighborhood()
        points = self._validate_points(X, reset=True)
        row_count, feature_count = points.shape
        _validate_row_count(row_count, neighborhood.k)
        feature_names = getattr(self, "feature_names_in_", None)
        threads = resolve_thread_count(self.n_jobs or -1)
        context = ExecutionContext(progress, threads, self.max_memory)
        index = NeighborIndex(
            points,
            neighborhood,
            context,
            check_array(X, accept_sparse=True, ensure_all_finite=False).dtype,
            algorithm=self.neighbors_algorithm,
            metric=self.metric,
            p=self.p,
            metric_params=self.metric_params,
        )
        return FitPlan(
            index,
            Inputs(feature_count, None if feature_names is None else tuple(feature_names)),
            "auto" if self.n_components == "auto" else min(int(self.n_components), row_count),
            self._choose_landmarks(row_count),
            self.conformal,
            mds.SolverSettings(self.eigen_solver, self.tol, self.max_iter),
            context,
        )

    @property
    def embedding_(self) -> Floats:
        """The coordinates of the training points, with shape (M, C)."""
        return self.model_.embedding

    @property
    def eigenvalues_(self) -> Floats:
        """The eigenvalue of each component, in descending order."""
        return self.model_.eigenvalues

    @property
    def dist_matrix_(self) -> Floats:
        """The geodesic distances, with shape (M, M), or (M, L) with landmarks."""
        return self.model_.geodesics

    @property
    def n_components_(self) -> int:
        """The fitted number of components."""
        return len(self.model_.bias)

    _n_features_out = n_components_

    def _get_embedder(self) -> "Embedder":
        """Return the model's `Embedder`, converting the model on the first call."""
        from converter.embedder import Embedder

        check_is_fitted(self)
        if self.model_ not in self._embedders:
            threads = self.n_jobs and resolve_thread_count(self.n_jobs)
            self._embedders[self.model_] = Embedder(self.model_, threads=threads)
        return self._embedders[self.model_]

    def _make_neighborhood(self) -> Neighborhood:
        k = None if self.n_neighbors is None else int(self.n_neighbors)
        radius = None if self.radius is None else float(self.radius)
        if k is not None and radius is not None:
            raise ModelError(
                f"n_neighbors={k} and radius={radius:g} are both given; set only one "
                "(in Python, pass n_neighbors=None with radius)"
            )
        neighborhood = Neighborhood(k, radius)
        if self.conformal and k is None:
            raise ModelError(f"conformal=True requires n_neighbors; got radius={radius:g}")
        return neighborhood

    def _choose_landmarks(self, row_count: int) -> Indices | None:
        """Return the sorted row indices of the landmarks, or None for an exact fit."""
        if self.n_landmarks is None or self.n_landmarks >= row_count:
            return None
        if self.n_components != "auto" and self.n_landmarks <= self.n_components:
            raise ModelError(
                f"n_landmarks={self.n_landmarks} cannot span n_components={self.n_components}; "
                "use several times as many landmarks as components"
            )
        permutation: Indices = check_random_state(self.random_state).permutation(row_count)
        return np.sort(permutation[: self.n_landmarks])

    def _validate_points(self, X: Any, *, reset: bool) -> Floats | csr_array:
        """Return `X` in float64. With `reset`, record its feature count and names."""
        validated = validate_data(
            self,
            X,
            reset=reset,
            accept_sparse="csr",
            dtype=np.float64,
            order="C",
            ensure_all_finite=False,
            ensure_min_samples=0 if reset else 1,
        )
        points = validated if isinstance(validated, np.ndarray) else csr_array(validated)
        require_finite(
            points,
            get_metric_traits(self.metric).allows_missing,
            remedy="impute it or remove the row",
        )
        return points

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags, traits = super().__sklearn_tags__(), get_metric_traits(self.metric)
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = traits.allows_missing
        tags.input_tags.pairwise = tags.input_tags.positive_only = traits.precomputed
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Store `model_` in the versioned archive format, so that no other class is pickled."""
        state = dict(super().__getstate__())
        state.pop("_embedders", None)
        if "model_" in state:
            state["model_"] = archive.serialize_value(self.model_)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            state = {
                **state,
                "model_": archive.deserialize_value(*state["model_"]),
                "_embedders": {},
            }
        super().__setstate__(state)


def _validate_row_count(row_count: int, k: int | None) -> None:
    if row_count <= (k or 1):
        requirement = f"n_neighbors={k} needs {k + 1}" if k else "a fit needs 2"
        remedy = "add rows or reduce n_neighbors" if row_count > 1 else "add rows"
        raise PointsError(
            f"the data has too few rows: n_samples={row_count}, and {requirement}; {remedy}"
        )


def _select_output_dtype(X: Any) -> type[np.floating]:
    return np.float32 if getattr(X, "dtype", None) == np.float32 else np.float64
