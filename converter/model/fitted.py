"""The fitted type, which describes every model: uploaded, fitted here, or approximated.

After the input steps, a point with neighbors `a` at distances `d[a]` has the embedding `y`:

    G[j] = min over a of (d[a] + geodesics[a, j])
    y    = G**2 @ weights + bias

The output steps and an optional predictor are then applied to `y`. If the Isomap is one branch of a
union, a `FeatureJoin` adds the other branches' columns before the predictor.

Each class validates its arrays on construction, so other code does not. The field names are part of
the `.isomap` format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, require_array, require_indices, to_dense
from converter.model.info import Approximation, DiscreteFeature, TextFeature
from converter.model.metric import Metric, get_metric_traits
from converter.model.predictors import Layers, Network, Predictor
from converter.model.search import SearchSettings
from converter.model.steps import Project, Step, Steps
from converter.model.steps.base import Mask

_MAX_TRAINING_VALUE = 1e100  # Sums of squares must not overflow.


@dataclass(frozen=True, eq=False)
class FeatureJoin(Steps):
    """The steps from a row's features, followed by its coordinates, to the predictor's input."""

    n_features: int
    n_components: int
    steps: tuple[Step, ...]

    @cached_property
    def width(self) -> int:
        """The number of columns after the last step."""
        return self.compute_output_width(self.n_features + self.n_components)

    def fill_features(self, value: float) -> Floats:
        """Return the features (F,) for which every output is about `value`; 0 for unused ones."""
        return self.inverse_transform(np.full((1, self.width), value))[0, : self.n_features]


@dataclass(frozen=True, eq=False)
class Inputs(Steps):
    """The features that callers send, and the steps that map them to the Isomap's input space."""

    n_features: int
    feature_names: tuple[str, ...] | None = None
    steps: tuple[Step, ...] = ()
    text_features: tuple[TextFeature, ...] = ()
    discrete_features: tuple[DiscreteFeature, ...] = ()
    join: FeatureJoin | None = None

    def __post_init__(self) -> None:
        if self.feature_names is not None and len(self.feature_names) != self.n_features:
            raise ModelError(
                f"the model has {len(self.feature_names)} names for {self.n_features} features"
            )
        if self.width < 1:
            raise ModelError(f"the model has no features: its width is {self.width}; fit it again")
        for features in self.text_features, self.discrete_features:
            indices = np.array([feature.position for feature in features], np.int64)
            require_indices("the list of encoded features", indices, self.n_features)

    @cached_property
    def width(self) -> int:
        """The number of columns after the last step."""
        return self.compute_output_width(self.n_features)

    def allows_missing(self, metric: str) -> Mask:
        """Return for each feature whether a step imputes or drops NaN, or `metric` accepts it."""
        mask = self.propagate_missing_mask(
            np.full(self.width, get_metric_traits(metric).allows_missing)
        )
        if self.join is None:
            return mask
        join_mask = self.join.propagate_missing_mask(np.zeros(self.join.width, bool))
        return mask & join_mask[: self.n_features]

    @cached_property
    def side_features(self) -> Indices:
        """The indices of the features that reach the predictor, and not the Isomap."""
        if self.join is None:
            return np.zeros(0, np.int64)
        is_embedded = np.isnan(super().inverse_transform(np.full((1, self.width), np.nan))[0])
        return np.flatnonzero(np.isnan(self.join.fill_features(np.nan)) & ~is_embedded)

    def inverse_transform(self, points: Floats) -> Floats:
        """Invert the steps. Each side feature gets one valid value, such as its scaler's mean."""
        restored = super().inverse_transform(points)
        if self.join and self.side_features.size:
            restored[:, self.side_features] = self.join.fill_features(0)[self.side_features]
        return restored

    def join_features(self, points: Floats, coordinates: Floats) -> Floats:
        """Return the predictor's input for `points` (N, F) and their `coordinates` (N, C)."""
        if self.join is None:
            return coordinates
        return self.join.transform(np.hstack([points, coordinates]))


@dataclass(frozen=True, eq=False)
class OutputSteps(Steps):
    """The steps after the Isomap.

    Their output is the input of `predictor`. Callers receive it after `alignment`, a rigid motion.
    """

    steps: tuple[Step, ...] = ()
    predictor: Predictor | None = None
    alignment: Project | None = None

    def validate_width(self, n_components: int, inputs: Inputs) -> None:
        """Raise `ModelError` unless the steps and the predictor accept `n_components` columns."""
        width = self.compute_output_width(n_components)
        if width < 1 or (self.alignment and self.alignment.compute_output_width(width) != width):
            raise ModelError(
                "the steps after the Isomap leave no coordinates, or the alignment does not match "
                f"their {width} columns; fit them again"
            )
        if join := inputs.join:
            if (join.n_features, join.n_components) != (inputs.n_features, width):
                raise ModelError(
                    f"a union takes {join.n_features} features and {join.n_components} "
                    f"coordinates, and gets {inputs.n_features} and {width}; fit it again"
                )
            width = join.width
        if self.predictor is not None:
            self.predictor.validate_width(width)

    def compute_coordinates(self, embedding: Floats) -> Floats:
        """Apply the steps and the alignment to the Isomap's `embedding`, with scikit-learn."""
        output = self.transform(to_dense(embedding))
        return output if self.alignment is None else self.alignment.transformer.transform(output)


@dataclass(frozen=True)
class Neighborhood:
    """The `k` nearest training points, all within `radius`, or the `k` nearest within it."""

    k: int | None = None
    radius: float | None = None

    def __post_init__(self) -> None:
        if self.k is None and self.radius is None:
            raise ModelError("the model has neither n_neighbors nor radius; set one and fit again")
        if self.k is not None and self.k < 1:
            raise ModelError(f"n_neighbors is {self.k}; it must be at least 1")
        if self.radius is not None and not self.radius >= 0:
            raise ModelError(f"radius is {self.radius}; it must not be negative")


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedIsomap:
    """An Isomap of M training points and C components, with the steps around it.

    The geodesic matrix has L columns, where L = M unless there are landmarks. Every column of
    `weights` sums to zero. With `local_scale` the model is conformal: `d[a]` is divided by
    `sqrt(mean(d) * local_scale[a])`, and is 0 where that is 0/0.

    Raises
    ------
    ModelError
        If an array is not finite, or the shapes do not match.
    """

    inputs: Inputs
    points: Floats | csr_array | None  # (M, inputs.width); None where distances are precomputed
    metric: Metric
    neighbourhood: Neighborhood
    geodesics: Floats  # (M, L), float32 or float64, perhaps memory-mapped
    weights: Floats  # (L, C)
    bias: Floats  # (C,)
    embedding: Floats  # (M, C)
    eigenvalues: Floats  # (C,)
    landmarks: Indices | None = None  # (L,), the training row of each column
    local_scale: Floats | None = None  # (M,)
    labels: np.typing.NDArray[np.str_] | None = None  # (M,), for plots
    label_name: str | None = None
    ids: np.typing.NDArray[np.str_] | None = None  # (M,), the user's row identifiers
    id_name: str | None = None
    part_sizes: tuple[int, ...] | None = None  # of the neighbor graph's connected components
    approximation: Approximation | None = None
    search: SearchSettings | None = None  # None if the file did not record them
    fit_options: Mapping[str, str] | None = None  # "scale" and "impute", which no array determines
    outputs: OutputSteps = OutputSteps()

    def __post_init__(self) -> None:
        require_array("the embedding", self.embedding, None, None)
        n_samples, n_components = self.embedding.shape
        if n_samples < 2 or n_components < 1:
            raise ModelError(
                f"the embedding has shape {self.embedding.shape}, under the minimum of (2, 1)"
            )
        if self.landmarks is not None:
            require_indices("the list of landmarks", self.landmarks, n_samples)
        column_count = n_samples if self.landmarks is None else len(self.landmarks)
        require_array("the geodesic matrix", self.geodesics, n_samples, column_count)
        require_array("the matrix of weights", self.weights, column_count, n_components)
        require_array("the bias", self.bias, n_components)
        require_array("the list of eigenvalues", self.eigenvalues, n_components)
        if self.local_scale is not None:
            require_array("the local scale", self.local_scale, n_samples)
        if self.labels is not None:
            require_array("the list of labels", self.labels, n_samples, kinds="U")
        if self.ids is not None:
            require_array("the list of ids", self.ids, n_samples, kinds="U")
        if (self.neighbourhood.k or 0) > n_samples:
            raise ModelError(
                f"n_neighbors is {self.neighbourhood.k}, for {n_samples} training points"
            )
        self.metric.validate_parameters(self.inputs.width)
        self.outputs.validate_width(n_components, self.inputs)
        self._validate_points()
        if self.search is not None:
            self.search.validate_shape(n_samples, self.inputs.width)

    @property
    def n_samples(self) -> int:
        return len(self.embedding)

    @property
    def n_components(self) -> int:
        """The number of coordinates after the output steps."""
        return self.outputs.compute_output_width(len(self.bias))

    @cached_property
    def coordinates(self) -> Floats:
        """The training points' embedding after the output steps and the alignment."""
        return self.outputs.compute_coordinates(self.embedding)

    def get_training_points(self, rows: Indices) -> Floats:
        """Return training points in the Isomap's input space.

        Parameters
        ----------
        rows : ndarray of shape (N,)
            Indices of training rows.

        Returns
        -------
        ndarray of shape (N, inputs.width)
            Dense float64. A precomputed model stores no points, so for it these are plausible
            distances: geodesics or, with landmarks, distances in the embedding.
        """
        if self.points is not None:
            return to_dense(self.points[rows])
        if self.landmarks is None:
            return np.asarray(self.geodesics[rows], np.float64)
        return np.array([np.linalg.norm(self.embedding - y, axis=1) for y in self.embedding[rows]])

    def _validate_points(self) -> None:
        shape = self.n_samples, self.inputs.width
        allows_missing = self.metric.traits.allows_missing
        if self.metric.traits.precomputed:
            if self.points is not None or shape[0] != shape[1]:
                raise ModelError(f"a precomputed model takes {shape[0]} distances, not {shape[1]}")
        elif isinstance(self.points, csr_array):
            require_array("the training data", self.points.data, None, missing=allows_missing)
            if self.points.shape != shape:
                raise ModelError(f"the training data has shape {self.points.shape}, not {shape}")
            try:
                self.points.check_format(full_check=True)
            except ValueError as error:
                raise ModelError(f"the sparse training data is damaged: {error}") from error
        else:
            require_array("the training data", self.points, *shape, missing=allows_missing)
        if self.points is not None:
            values = self.points.data if isinstance(self.points, csr_array) else self.points
            extremes = (ufunc.reduce(values, axis=None, initial=0) for ufunc in (np.fmin, np.fmax))
            if (largest := float(max(map(abs, extremes)))) > _MAX_TRAINING_VALUE:
                raise ModelError(
                    f"the training data holds {largest:.3g}, over the limit of "
                    f"{_MAX_TRAINING_VALUE:g}; rescale it and fit again"
                )


@dataclass(frozen=True, eq=False, kw_only=True)
class LearnedMap:
    """A multilayer perceptron that approximates an Isomap, and stores no training rows.

    After the input steps, each layer is `x @ weights + bias`, with ReLU between the layers.
    """

    inputs: Inputs
    layers: Layers
    spread: Floats  # (C,), each component's standard deviation over the training set
    n_samples: int
    metric: str
    approximation: Approximation
    outputs: OutputSteps = OutputSteps()

    def __post_init__(self) -> None:
        require_array(
            "the list of stds",
            self.std,
            Network(self.layers).compute_output_width(self.inputs.width),
        )
        self.outputs.validate_width(len(self.std), self.inputs)

    @property
    def std(self) -> Floats:
        """Each component's standard deviation, which the format stores as `spread`."""
        return self.spread

    @property
    def n_components(self) -> int:
        """The number of coordinates after the output steps."""
        return self.outputs.compute_output_width(len(self.std))


Model = FittedIsomap | LearnedMap


def align_model(model: Model, rotation: Floats, shift: Floats) -> Model:
    """Return a model whose coordinates are `y @ rotation + shift`, with the same predictions.

    Parameters
    ----------
    model : FittedIsomap or LearnedMap
        Gives the coordinates `y`.
    rotation : ndarray of shape (C, C)
        An orthogonal matrix.
    shift : ndarray of shape (C,)

    Returns
    -------
    FittedIsomap or LearnedMap
        An Isomap with no output steps or predictor has the alignment folded into its weights.
    """
    outputs = model.outputs
    if previous := outputs.alignment:
        rotation = previous.components.T @ rotation
        shift = shift - previous.mean @ rotation
    if isinstance(model, FittedIsomap) and not (outputs.steps or outputs.predictor or previous):
        return replace(
            model,
            weights=model.weights @ rotation,
            bias=model.bias @ rotation + shift,
            embedding=model.embedding @ rotation + shift,
        )
    alignment = Project(rotation, shift).create_inverse()
    return replace(model, outputs=replace(outputs, alignment=alignment))


def fold_projection(axes: Floats, kernel_means: Floats) -> tuple[Floats, Floats]:
    """Fold classical MDS, which centers `K = -G**2 / 2` and projects it, into one affine map.

    Parameters
    ----------
    axes : ndarray of shape (L, C)
        The eigenvectors, divided by the square roots of their eigenvalues.
    kernel_means : ndarray of shape (L,)
        The column means of `K` over the points that MDS was fitted on.

    Returns
    -------
    weights : ndarray of shape (L, C)
    bias : ndarray of shape (C,)
    """
    centered_axes = axes - axes.mean(axis=0)
    return -0.5 * centered_axes, -kernel_means @ centered_axes
