"""The reports of `compare_models` and `find_alignment`. This module imports only pydantic."""

from typing import Literal

from pydantic import BaseModel, Field

AxisVerdict = Literal["kept", "flipped", "swapped", "changed"]


class Alignment(BaseModel):
    """A rigid transform: each row `y` of the original embedding becomes `y @ rotation + shift`."""

    onto: int = Field(description="The version that this embedding was aligned with.")
    rotation: list[list[float]] = Field(description="An orthogonal matrix, which may reflect.")
    shift: list[float]


class FeatureChanges(BaseModel):
    """How the input features differ between two versions."""

    count_before: int
    count_after: int
    added: list[str] = []
    removed: list[str] = []
    reordered: bool = False


class ComponentChanges(BaseModel):
    """The number of components in two versions."""

    before: int
    after: int


class AxisChange(BaseModel):
    """How one axis of the new embedding relates to the old embedding."""

    axis: int
    verdict: AxisVerdict
    matches: int | None = Field(description="The index of the matching old axis, if any.")
    correlation: float = Field(description="The correlation with the old axis of the same index.")
    difference: float = Field(
        description="The RMS difference from that old axis, in its standard deviations."
    )


class Changes(BaseModel):
    """The differences between two versions, on a sample of the new version's training points."""

    compared_with: int = Field(description="The version that was active at the time.")
    summary: str = ""
    features: FeatureChanges | None = None
    components: ComponentChanges | None = None
    n_points: int = Field(
        default=0, description="The sample size; 0 if the versions cannot be compared."
    )
    axes: list[AxisChange] = []
    difference: float | None = Field(
        default=None,
        description="The points' RMS displacement, divided by their RMS distance from the center "
        "of the old embedding.",
    )
    aligned_difference: float | None = Field(
        default=None, description="`difference` after the best rotation, reflection and shift."
    )
    neighbours_kept: float | None = Field(
        default=None,
        description="The fraction of each point's 10 nearest neighbors in the old embedding that "
        "are also among them in the new one.",
    )
    predictions_changed: float | None = Field(
        default=None,
        description="The fraction of points whose label changed, or whose predicted value changed "
        "by more than 0.1 standard deviations of the predictions.",
    )
