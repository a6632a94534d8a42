"""The reports of `diagnose` and `sweep`. This module imports only pydantic."""

from typing import Literal

from pydantic import BaseModel, Field

SuggestedOptions = dict[str, int | float | str | list[int]]


class Problem(BaseModel):
    """A warning that the data violates one of Isomap's assumptions."""

    code: Literal[
        "disconnected",
        "short_circuits",
        "outliers",
        "dominant_feature",
        "too_few_points",
        "not_flat",
        "holes",
        "more_components",
    ]
    message: str
    remedy: str
    rows: list[int] = Field(
        default=[],
        description="Zero-based indices of up to 100 affected training rows, the worst first. For "
        "short circuits, the two endpoints of each edge.",
    )
    ids: list[str] | None = Field(
        default=None, description="The ids of `rows`, if the model has ids."
    )
    feature: str | None = Field(default=None, description="The affected column's name or index.")
    options: SuggestedOptions = Field(
        default={},
        description="The refit options that apply the remedy, if any were found to help.",
    )
    needs_more_rows: bool = Field(
        default=False, description="Whether the remedy is a refit with additional rows."
    )


class Diagnostics(BaseModel):
    """How well a model's geodesics embed in few dimensions, with warnings about the fit."""

    explained_variance_ratio: list[float] = Field(
        description="Each dimension's eigenvalue, divided by the sum of the positive eigenvalues."
    )
    residual_variance: list[float] = Field(
        description="1 - R^2 of geodesic and embedded distances, in 1, 2, ... dimensions."
    )
    intrinsic_dimension: int = Field(description="The elbow of the residual variance.")
    n_components: int = Field(description="The number of dimensions that the Isomap keeps.")
    dimension_inflated: bool = Field(
        description="Whether graph defects or outliers may inflate the intrinsic dimension."
    )
    dimension_note: str = Field(description="A text summary of the three fields above.")
    negative_eigenvalue_ratio: float = Field(
        description="The magnitude of the most negative eigenvalue, divided by the largest "
        "eigenvalue. It is near 0 for a flat manifold."
    )
    sampled_points: int = Field(description="The sample size of the statistics above.")
    part_sizes: list[int] | None = Field(
        description="The sizes of the neighborhood graph's connected components; null if unknown."
    )
    short_circuits: int | None = Field(
        description="The number of short-circuit edges; null if the graph was not rebuilt."
    )
    warnings: list[Problem]


class Trial(BaseModel):
    """Statistics of the graph for one value of `n_neighbors` or `radius`."""

    value: int | float
    parts: int = Field(description="The number of connected components.")
    stranded_points: int = Field(description="The number of points outside the largest component.")
    short_circuits: int
    intrinsic_dimension: int
    residual_variance: float = Field(
        description="The largest component's residual variance in the sweep's `n_components`."
    )


class Sweep(BaseModel):
    """The trials of a sweep, and the recommended value."""

    over: Literal["n_neighbors", "radius"]
    n_components: int
    trials: list[Trial]
    recommended: int | float
    reason: str
    current: int | float | None = Field(default=None, description="A swept model's own value.")
    improves: bool | None = Field(
        default=None, description="Whether a value is better than `current`, if that is set."
    )


class AxisFeature(BaseModel):
    """An input feature that varies along an axis of the embedding."""

    position: int
    name: str | None
    correlation: float = Field(
        description="Pearson's correlation with the coordinate; for text, the correlation ratio."
    )
    is_text: bool
