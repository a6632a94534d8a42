"""The options that a model was fitted with. This module imports only pydantic."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Scaling = Literal["none", "standard", "robust"]
Imputation = Literal["none", "mean", "median"]
LINE_ID_NAME = "line"  # The `id_name` of a model whose ids are a text file's line numbers.


class ModelFitOptions(BaseModel):
    """A model's fit options, by their form fields' names. A refit keeps those that it omits."""

    model_config = ConfigDict(frozen=True)

    columns: tuple[str, ...] | None
    label: str | None
    id: str | None
    impute: Imputation = Field(description="`none` also where a pipeline imputes in another way.")
    scale: Scaling = Field(description="Of the last step before the Isomap.")
    metric: str
    n_neighbors: int | None
    radius: float | None
    n_components: int
    n_landmarks: int | None
    conformal: bool
