"""Steps that shift, scale, project and normalize."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, require_array, to_dense
from converter.model.steps.base import (
    Mask,
    Step,
    Traced,
    create_dense_transformer,
    set_fitted_attributes,
)

_NEGLIGIBLE_NORM = 10 * float(np.finfo(np.float64).eps)  # as in scikit-learn


@dataclass(frozen=True, eq=False)
class Standardize(Step):
    """Compute `(x - centre) / scale`."""

    centre: Floats
    scale: Floats

    def compute_output_width(self, width: int) -> int:
        require_array("a scaler's centre", self.centre, width)
        require_array("a scaler's scale", self.scale, width)
        if not self.scale.all():
            raise ModelError(
                f"a scaler's scale holds a zero, in column {abs(self.scale).argmin()}; "
                "fit the pipeline again"
            )
        return width

    def to_sklearn(self) -> Any:
        from sklearn.preprocessing import StandardScaler

        scaler = StandardScaler(with_mean=bool(self.centre.any()))
        return set_fitted_attributes(scaler, mean_=self.centre, scale_=self.scale)

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        return (x - to_dense(self.centre)) / to_dense(self.scale)

    def inverse_transform(self, points: Floats) -> Floats:
        return points * self.scale + self.centre


@dataclass(frozen=True, eq=False)
class Rescale(Step):
    """Compute `x * scale + offset`, clipped to the range `clip` if that is given."""

    scale: Floats
    offset: Floats
    clip: tuple[float, float] | None = None

    def compute_output_width(self, width: int) -> int:
        require_array("a scaler's offset", self.offset, width)
        require_array("a scaler's scale", self.scale, width)
        if self.clip is not None:
            require_array("a scaler's range", np.array(self.clip), 2)
        return width

    def to_sklearn(self) -> Any:
        from sklearn.preprocessing import MinMaxScaler

        scaler = MinMaxScaler(self.clip or (0, 1), clip=self.clip is not None)
        return create_dense_transformer(
            set_fitted_attributes(scaler, scale_=self.scale, min_=self.offset).transform
        )

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        x = x * to_dense(self.scale) + to_dense(self.offset)
        if self.clip is None:
            return x
        low, high = map(float, self.clip)
        return op.Where(x < low, low, op.Where(x > high, high, x))  # Clip may replace NaN.

    def inverse_transform(self, points: Floats) -> Floats:
        # A ColumnTransformer's weight can make the scale 0. The inverse is then 0 too.
        return (points - self.offset) / np.where(self.scale, self.scale, np.inf)


@dataclass(frozen=True, eq=False)
class Project(Step):
    """Compute `x @ components.T - mean @ components.T`, the second term in the arrays' dtype."""

    components: Floats  # (K, F), orthonormal rows
    mean: Floats

    def compute_output_width(self, width: int) -> int:
        require_array("a projection's components", self.components, None, width)
        require_array("a projection's mean", self.mean, width)
        return len(self.components)

    def to_sklearn(self) -> Any:
        from sklearn.decomposition import PCA

        unused_variances = np.ones(len(self.components))
        return set_fitted_attributes(
            PCA(),
            components_=self.components,
            mean_=self.mean,
            explained_variance_=unused_variances,
        )

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        shift = self.mean.reshape(1, -1) @ self.components.T
        return op.Gemm(x, to_dense(self.components), transB=1) - to_dense(shift)

    def inverse_transform(self, points: Floats) -> Floats:
        return points @ self.components + self.mean

    def create_inverse(self) -> "Project":
        """Return the inverse projection. `components` must be square."""
        return Project(self.components.T.copy(), -self.mean @ self.components.T)

    def propagate_missing_mask(self, output_mask: Mask) -> Mask:
        return np.zeros(len(self.mean), bool)


@dataclass(frozen=True, eq=False)
class Normalize(Step):
    """Divide each row by its norm, unless that is negligible. The inverse cannot restore it."""

    norm: Literal["l1", "l2", "max"]

    def compute_output_width(self, width: int) -> int:
        if self.norm not in ("l1", "l2", "max"):
            raise ModelError(f"a Normalizer's norm is {self.norm!r}, not 'l1', 'l2' or 'max'")
        return width

    def to_sklearn(self) -> Any:
        from sklearn.preprocessing import Normalizer

        return Normalizer(self.norm)

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        if self.norm == "l2":
            norm = op.Sqrt((x * x).sum(1, keepdims=True))
        elif self.norm == "l1":
            norm = op.Abs(x).sum(1, keepdims=True)
        else:
            norm = op.Abs(x).max(1, keepdims=True)
        overflow = norm * 0  # NaN if the norm is infinite, where the division would give zeros.
        return x / (op.Where(norm < _NEGLIGIBLE_NORM, 1, norm) + overflow)

    def inverse_transform(self, points: Floats) -> Floats:
        return points

    def propagate_missing_mask(self, output_mask: Mask) -> Mask:
        return np.zeros_like(output_mask)
