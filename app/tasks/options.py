"""The options of a fit, a refit and a sweep. Each is a form field and a command option.

A field with the name of a `FastIsomap` parameter sets it. The others are passed to `fit_table`.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from converter.model.fit_options import Imputation, Scaling

# scikit-learn's default of 5 often gives a disconnected graph, even on a simple surface.
DEFAULT_N_NEIGHBORS = 10


class DataOptions(BaseModel):
    """How a training table is read and preprocessed."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    columns: list[str] = Field(
        default=[],
        description="The features. By default, all numeric columns except ids and labels.",
    )
    exclude: list[str] = Field(default=[], description="Columns to leave out.")
    label: str | None = Field(default=None, description="The column to colour plots by.")
    id: str | None = Field(default=None, description="The column that names the rows.")
    header: bool | None = Field(
        default=None,
        description="Whether the first row holds column names. By default it is detected.",
    )
    impute: Imputation = Field(
        default="none", description="How to fill missing values, in new points too."
    )
    scale: Scaling = Field(
        default="none", description="Give the features a common scale, in new points too."
    )
    metric: str = Field(
        default="euclidean", max_length=40, description="A metric that takes no parameters."
    )


class FitOptions(DataOptions):
    """The options of a fit."""

    n_neighbors: int | None = Field(
        default=None, ge=1, description=f"By default {DEFAULT_N_NEIGHBORS}."
    )
    radius: float | None = Field(
        default=None, ge=0, description="The neighbourhood radius, instead of a neighbour count."
    )
    n_components: Annotated[int, Field(ge=1)] | Literal["auto"] = Field(
        default=2, description="A number, or auto for the intrinsic dimension."
    )
    n_landmarks: int | None = Field(
        default=None, ge=2, description="Store geodesics to only this many points."
    )
    conformal: bool = Field(default=False, description="Scale edges by the local density.")


class RefitOptions(BaseModel):
    """The options of a refit: those of a fit, each of which defaults to the model's value."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    columns: list[str] = Field(default=[], description="The features to keep. By default all.")
    exclude: list[str] = Field(default=[], description="Features to remove.")
    drop_rows: list[int] = Field(
        default=[], description="The zero-based indices of training rows to remove."
    )
    label: str | None = Field(default=None, description="The label column of the new rows.")
    id: str | None = Field(default=None, description="The id column of the new rows.")
    header: bool | None = Field(
        default=None, description="Whether the new rows have a header. By default it is detected."
    )
    impute: Imputation | None = Field(
        default=None, description="Start to fill missing values, in new points too."
    )
    scale: Scaling | None = Field(
        default=None, description="Replace the scaling with one computed from the resulting rows."
    )
    metric: str | None = Field(
        default=None, max_length=40, description="A metric that takes no parameters."
    )
    n_neighbors: int | None = Field(default=None, ge=1, description="The neighbour count.")
    radius: float | None = Field(
        default=None, ge=0, description="The neighbourhood radius, instead of a neighbour count."
    )
    n_components: Annotated[int, Field(ge=1)] | Literal["auto"] | None = Field(
        default=None, description="A number, or auto for the intrinsic dimension."
    )
    n_landmarks: Annotated[int, Field(ge=2)] | Literal["none"] | None = Field(
        default=None, description="A number, or none for an exact fit."
    )
    conformal: bool | None = Field(default=None, description="Scale edges by the local density.")

    def to_changes(self) -> dict[str, Any]:
        """Return the options that were given, as keyword arguments of `refit_model`."""
        changes = self.model_dump(include=set(RefitOptions.model_fields), exclude_none=True)
        return changes | ({"n_landmarks": None} if self.n_landmarks == "none" else {})


class SweepOptions(DataOptions):
    """The options of a sweep. For a stored model, those that are omitted keep its values."""

    over: Literal["n_neighbors", "radius"] = Field(
        default="n_neighbors", description="The parameter to vary. For a model, by default its own."
    )
    values: list[float] = Field(
        default=[], description="The values to try. By default a typical range."
    )
