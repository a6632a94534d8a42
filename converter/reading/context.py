"""The state that is passed from step to step while a pipeline is read."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Indices
from converter.model.info import DiscreteFeature, TextFeature
from converter.model.steps.base import COMPUTED
from converter.reading.dtypes import FLOAT64, DType
from converter.reading.stubs import ObjectStub

# An imputer can write a string into a column of strings or of numbers. The graph represents that
# string as a multiple of this number, which is larger than any real value.
_FILL_CODE_UNIT = 2.0**900


@dataclass
class PipelineContext:
    """What the steps read so far imply about the input features, keyed by feature index.

    The graph receives a string as its index in the feature's categories.

    Attributes
    ----------
    category_codes
        For each text feature, the code of each string.
    allows_unknown
        For each encoded text feature, whether every encoder accepts an unknown category.
    allowed_numbers
        For each numeric feature whose encoder refuses unknown values, the known ones.
    sentinel_features
        The features in which a number marks a missing value.
    missing_is_none
        Whether a feature's missing values were None, as opposed to NaN, during the fit.
    fill_codes
        The number that represents each string that an imputer writes.
    step_count
        The number of estimators visited, including pipelines and wrappers.
    member_count, member_value_count
        The number of estimators inside wrappers, and of the entries in their arrays.
    isomap_count
        The number of Isomaps that were read as branches of a union.
    """

    category_codes: dict[int, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    allows_unknown: dict[int, bool] = field(default_factory=dict)
    allowed_numbers: dict[int, tuple[float, ...]] = field(default_factory=dict)
    sentinel_features: set[int] = field(default_factory=set)
    missing_is_none: dict[int, bool] = field(default_factory=dict)
    fill_codes: dict[str, float] = field(default_factory=dict)
    step_count: int = 0
    member_count: int = 0
    member_value_count: int = 0
    isomap_count: int = 0

    def register_category(self, feature: int, category: str) -> int:
        """Return the code of `category` in `feature`, and assign one if it is new.

        Raises
        ------
        ModelError
            If the column also holds numbers.
        """
        if feature == COMPUTED or feature in self.sentinel_features:
            raise make_mixed_types_error()
        codes = self.category_codes[feature]
        return codes.setdefault(str.encode(category).decode(), len(codes))

    def register_fill_value(self, value: str) -> float:
        """Return the number that represents the imputed string `value`."""
        return self.fill_codes.setdefault(value, _FILL_CODE_UNIT * (1 + len(self.fill_codes)))

    def register_missing_marker(self, feature: int, value: object) -> None:
        """Record whether `feature` uses None or NaN, if `value` is one of them.

        Raises
        ------
        ModelError
            If it uses both: scikit-learn distinguishes them, and a table format cannot.
        """
        if feature == COMPUTED or not (value is None or is_nan(value)):
            return
        if self.missing_is_none.setdefault(feature, value is None) != (value is None):
            raise ModelError(
                f"the missing values in column {feature} (counting from 0) are None to one step "
                "and NaN to another, or both, so scikit-learn treated some as a category; make "
                "them all NaN, as X.where(X.notna(), numpy.nan) does, and fit again"
            )

    def build_text_features(self) -> tuple[TextFeature, ...]:
        """Describe the features that hold strings.

        Raises
        ------
        ModelError
            If a string reaches no encoder.
        """
        if self.category_codes.keys() != self.allows_unknown.keys():
            raise make_mixed_types_error()
        return tuple(
            TextFeature(
                position=index,
                categories=tuple(self.category_codes[index]),
                allows_unknown=allows_unknown,
            )
            for index, allows_unknown in sorted(self.allows_unknown.items())
        )

    def build_discrete_features(self) -> tuple[DiscreteFeature, ...]:
        """Describe the numeric features that accept only the values seen in the fit."""
        indices = sorted(self.allowed_numbers.keys() - self.sentinel_features - {COMPUTED})
        return tuple(
            DiscreteFeature(position=index, values=self.allowed_numbers[index]) for index in indices
        )


@dataclass(frozen=True, eq=False)
class MatrixLayout:
    """The matrix that scikit-learn passes between two steps, for a float64 query.

    Attributes
    ----------
    sources
        For each column, the index of the input feature that it holds, or `COMPUTED`.
    dtype, is_sparse
        Its type, which determines how the next step rounds.
    """

    sources: Indices
    dtype: DType = FLOAT64
    is_sparse: bool = False


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class TransformerStub(ObjectStub):
    """The stub of an estimator, with its position in a pipeline.

    Attributes
    ----------
    layout
        The estimator's input.
    context
        The state that the whole pipeline shares.
    output_dtype
        Set by a reader whose steps already round as scikit-learn does. Otherwise
        `emulate_precision` adapts the steps to `layout.dtype`.
    """

    layout: MatrixLayout
    context: PipelineContext
    output_dtype: DType | None = None


def is_nan(value: object) -> bool:
    """Return whether `value` is a float NaN. None is not."""
    return isinstance(value, float) and np.isnan(value)


def make_mixed_types_error() -> ModelError:
    """Return the error for a column that holds both strings and numbers."""
    return ModelError(
        "a column mixes text and numbers, in its values or in a SimpleImputer's missing_values; "
        "use NaN for missing values, and fit again"
    )
