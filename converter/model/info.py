"""The description of a converted model, which is stored in the ONNX file's metadata."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from converter.errors import ModelError
from converter.model.fit_options import ModelFitOptions

# Raise this when the graph changes, so that stores convert their models again.
GRAPH_REVISION = 4
METADATA_KEY = "isomap"
PROBES_KEY = "isomap.probes"
# Stands for a distance that is undefined or not given. Infinity is not safe in CUDA's TopK.
UNREACHABLE = 1e300
UNKNOWN_CATEGORY = -1
BOUND = 1e-4
FLOAT32_BOUND = BOUND / 5  # The error allowed on the probes, as other points may have more.
NOISE = 1e-5  # A component with under this share of the largest std is rounding noise.

Method = Literal["landmarks", "mlp"]


class Approximation(BaseModel):
    """How far a compact model is from the exact one, on points that it did not learn from.

    A row's error is its largest over the components, each in units of its standard deviation.
    """

    model_config = ConfigDict(frozen=True)

    method: Method
    tolerance: float
    median_error: float
    p99_error: float
    max_error: float
    changed_labels: float | None = Field(
        default=None,
        description="The share of test points that get another class or cluster than from the "
        "exact model.",
    )


class TextFeature(BaseModel):
    """A feature that callers give as text. The graph takes the text's position in `categories`.

    Any other text is `UNKNOWN_CATEGORY`, and a missing value is NaN.
    """

    model_config = ConfigDict(frozen=True)

    position: int
    categories: tuple[str, ...]
    allows_unknown: bool


class DiscreteFeature(BaseModel):
    """A feature whose encoder refuses all numbers but these."""

    model_config = ConfigDict(frozen=True)

    position: int
    values: tuple[float, ...]


class Prediction(BaseModel):
    """What the last step of a pipeline predicts."""

    model_config = ConfigDict(frozen=True)

    task: Literal["classification", "regression", "clustering"]
    estimator: str = Field(description="scikit-learn's name for the predictor.")
    classes: tuple[bool | int | float | str, ...] | None = None
    n_targets: int | None = Field(default=None, description="If a prediction is a list of numbers.")
    has_probabilities: bool = False

    @property
    def shapes(self) -> dict[str, list[int]]:
        """The names of the graph's prediction outputs, each with the shape of one row."""
        shapes = {"prediction": [] if self.n_targets is None else [self.n_targets]}
        if self.has_probabilities and self.classes:
            shapes["probabilities"] = [len(self.classes)]
        return shapes


class ModelInfo(BaseModel):
    """A converted model's shape, settings and measured accuracy."""

    model_config = ConfigDict(frozen=True)

    n_samples: int
    n_features: int
    n_components: int
    feature_names: tuple[str, ...] | None
    allows_missing: bool = Field(description="Whether a point may hold null or NaN.")
    metric: str
    n_neighbors: int | None = None
    radius: float | None = None
    n_landmarks: int | None = None
    precision: Literal["float32", "float64"] = Field(description="Of the geodesic table.")
    verified_error: float = Field(
        description="The largest |ours - ref| / (std + |ref|) on the probe points; at most 1e-4."
    )
    spacing: float | None = Field(
        default=None,
        description="The unit of novelty: 99% of training points have another one this near.",
    )
    approximation: Approximation | None = None
    tied_share: float | None = Field(
        default=None,
        description="The share of sample points whose neighbours only scikit-learn's search can "
        "name. For such points the graph, run alone, may differ from scikit-learn.",
    )
    required_features: tuple[int, ...] = Field(
        default=(), description="The positions that must have a value, where others need not."
    )
    side_features: tuple[int, ...] = Field(
        default=(), description="The positions that reach the predictor, and not the Isomap."
    )
    text_features: tuple[TextFeature, ...] = ()
    discrete_features: tuple[DiscreteFeature, ...] = ()
    prediction: Prediction | None = None
    fit_options: ModelFitOptions | None = None
    refit_refusal: str | None = Field(
        default=None, description="Why the model cannot be refitted; null if it can be."
    )

    @property
    def is_learned(self) -> bool:
        """Whether the model is a network, which holds no training points."""
        return self.approximation is not None and self.approximation.method == "mlp"

    def require_predictor(self, probabilities: bool = False) -> Prediction:
        """Return the prediction's description, or raise `ModelError` if the model lacks one."""
        if (prediction := self.prediction) is None:
            raise ModelError(
                "the model has no predictor; embed with it, or give a Pipeline that ends in a "
                "classifier, a regressor or a clusterer"
            )
        if probabilities and not prediction.has_probabilities:
            raise ModelError(
                f"the model's {prediction.estimator} gives no probabilities; "
                "ask for its predictions"
            )
        return prediction
