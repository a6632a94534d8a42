"""Steps that select, impute, encode and concatenate columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, require_array, require_indices, to_dense
from converter.model.info import UNKNOWN_CATEGORY
from converter.model.steps.base import (
    COMPUTED,
    Mask,
    Step,
    Steps,
    Traced,
    create_dense_transformer,
    search_sorted,
    set_fitted_attributes,
)

MAX_FEATURES = 2**24


@dataclass(frozen=True, eq=False)
class Select(Step):
    """Keep the columns where `keep` is true. The preimage has zeros in the others."""

    keep: Mask

    def compute_output_width(self, width: int) -> int:
        require_array("a selector's mask", self.keep, width, kinds="b")
        return int(self.keep.sum())

    def to_sklearn(self) -> Any:
        from sklearn.feature_selection import VarianceThreshold

        return set_fitted_attributes(VarianceThreshold(), variances_=self.keep.astype(float))

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        return op.Gather(x, np.flatnonzero(self.keep), axis=1)

    def inverse_transform(self, points: Floats) -> Floats:
        restored = np.zeros((len(points), len(self.keep)))
        restored[:, self.keep] = points
        return restored

    def propagate_missing_mask(self, after: Mask) -> Mask:
        before = np.full(len(self.keep), after.any())
        before[self.keep] = after
        return before

    def map_source_features(self, before: Indices) -> Indices:
        return before[self.keep]


@dataclass(frozen=True, eq=False)
class Impute(Step):
    """Replace `missing` with `fill`, and append a 0/1 indicator for each `flagged` column."""

    missing: float
    fill: Floats
    flagged: Indices
    aliases: tuple[float, ...] = ()  # `missing` as other dtypes round it

    def compute_output_width(self, width: int) -> int:
        require_array("an imputer's statistics", self.fill, width)
        require_array(
            "an imputer's missing_values", np.array(self.aliases), min(len(self.aliases), 2)
        )
        require_indices("an imputer's indicator", self.flagged, width)
        return width + len(self.flagged)

    def to_sklearn(self) -> Any:
        from sklearn.impute import SimpleImputer

        example = np.full((2, len(self.fill)), 0.0 if self.missing else 1.0)
        example[1, self.flagged] = self.missing
        imputer = SimpleImputer(missing_values=self.missing, add_indicator=True).fit(example)
        set_fitted_attributes(imputer, statistics_=self.fill)
        if not self.aliases:
            return imputer
        return create_dense_transformer(
            lambda x: imputer.transform(np.where(np.isin(x, self.aliases), self.missing, x))
        )

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        is_missing = op.IsNaN(x) if np.isnan(self.missing) else op.Equal(x, self.missing)
        for alias in self.aliases:
            is_missing |= op.Equal(x, alias)
        filled = op.Where(is_missing, to_dense(self.fill), x)
        if not self.flagged.size:
            return filled
        flags = op.Gather(is_missing.astype(x.dtype), self.flagged.astype(np.int64), axis=1)
        return op.Concat(filled, flags, axis=1)

    def inverse_transform(self, points: Floats) -> Floats:
        return points[:, : len(self.fill)]

    def propagate_missing_mask(self, after: Mask) -> Mask:
        return np.full(len(self.fill), np.isnan(self.missing))

    def map_source_features(self, before: Indices) -> Indices:
        return np.append(before, np.full(len(self.flagged), COMPUTED))


@dataclass(frozen=True, eq=False)
class Lookup(Step):
    """Map each category to its code. A value that the encoder refuses maps to NaN."""

    sizes: Indices  # (F,), the number of categories of each column
    categories: Floats  # concatenated by column, ascending within each
    codes: Floats  # one for each category
    missing: Floats  # (F,), the code of NaN
    unknown: Floats  # (F,), the code of any other value
    allows_missing: Mask  # (F,)

    def compute_output_width(self, width: int) -> int:
        require_array("an encoder's categories", self.categories, None)
        require_array("an encoder's codes", self.codes, len(self.categories), missing=True)
        require_array("an encoder's sizes", self.sizes, width, kinds="i")
        require_array("an encoder's mask", self.allows_missing, width, kinds="b")
        for codes in self.missing, self.unknown:
            require_array("an encoder's codes", codes, width, missing=True)
        require_indices("an encoder's sizes", self.sizes - 1, len(self.codes))
        if self.sizes.sum() != len(self.codes) or any(
            (np.diff(categories) <= 0).any() for categories, _ in self._column_tables
        ):
            raise ModelError("an encoder's categories are out of order; fit it again")
        return width

    @cached_property
    def _column_tables(self) -> list[tuple[Floats, Floats]]:
        ends = np.cumsum(self.sizes)[:-1]
        return list(zip(np.split(self.categories, ends), np.split(self.codes, ends), strict=True))

    def to_sklearn(self) -> Any:
        def encode_categories(x: Floats) -> Floats:
            encoded = np.where(np.isnan(x), self.missing, self.unknown)
            for column, (categories, codes) in enumerate(self._column_tables):
                index = categories[:-1].searchsorted(x[:, column])
                is_known = categories[index] == x[:, column]
                encoded[is_known, column] = codes[index[is_known]]
            return encoded

        return create_dense_transformer(encode_categories)

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        categories = to_dense(self.categories)
        index = search_sorted(op, categories, self.sizes, x)
        other = op.Where(op.IsNaN(x), to_dense(self.missing), to_dense(self.unknown))
        is_known = op.Equal(op.Gather(categories, index), x)
        return op.Where(is_known, op.Gather(to_dense(self.codes), index), other)

    def inverse_transform(self, points: Floats) -> Floats:
        """Return the category with the nearest code, or NaN if the code of NaN is nearer."""
        values = np.empty_like(points)
        for column, (categories, codes) in enumerate(self._column_tables):
            if self.allows_missing[column] and not np.isnan(self.missing[column]):
                categories = np.append(categories, np.nan)
                codes = np.append(codes, self.missing[column])
            levels, first = np.unique(codes, return_index=True)
            nearest = ((levels[1:] + levels[:-1]) / 2).searchsorted(points[:, column])
            values[:, column] = categories[first[nearest]]
        return np.where(np.isnan(points), np.nan, values)

    def propagate_missing_mask(self, after: Mask) -> Mask:
        return self.allows_missing & (after | ~np.isnan(self.missing))


@dataclass(frozen=True, eq=False)
class OneHot(Step):
    """Expand column `i` into `sizes[i]` indicators of the codes 0, 1, and so on."""

    sizes: Indices

    def compute_output_width(self, width: int) -> int:
        require_array("an encoder's sizes", self.sizes, width, kinds="i")
        require_indices("an encoder's sizes", self.sizes, MAX_FEATURES)
        require_indices("an encoder's width", self.sizes.sum(keepdims=True), MAX_FEATURES)
        return int(self.sizes.sum())

    @cached_property
    def _levels(self) -> tuple[Indices, Floats]:
        """For each output column, the input column and the code that it indicates."""
        columns = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return columns, to_dense(np.arange(len(columns)) - columns.searchsorted(columns))

    def to_sklearn(self) -> Any:
        columns, levels = self._levels
        return create_dense_transformer(lambda x: (x[:, columns] == levels) + 0 * x[:, columns])

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        columns, levels = self._levels
        repeated = op.Gather(x, columns, axis=1)
        return op.Where(op.IsNaN(repeated), np.nan, op.Equal(repeated, levels).astype(x.dtype))

    def inverse_transform(self, points: Floats) -> Floats:
        codes = []
        for block in np.split(points, np.cumsum(self.sizes)[:-1], axis=1):
            dropped = 1 - block.sum(axis=1, keepdims=True)  # the indicator of a dropped category
            best = np.hstack([dropped, block]).argmax(axis=1) + UNKNOWN_CATEGORY
            codes.append(best + 0 * dropped.T)  # The product propagates NaN.
        return np.vstack(codes).T

    def propagate_missing_mask(self, after: Mask) -> Mask:
        return np.zeros(len(self.sizes), bool)


@dataclass(frozen=True, eq=False)
class Sparse(Step):
    """Mark where scikit-learn switches to a sparse matrix, which scalers round differently."""

    def compute_output_width(self, width: int) -> int:
        return width

    def to_sklearn(self) -> Any:
        return create_dense_transformer(csr_array)

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        return x

    def inverse_transform(self, points: Floats) -> Floats:
        return points

    def map_source_features(self, before: Indices) -> Indices:
        return before


@dataclass(frozen=True, eq=False)
class RoundToFloat32(Step):
    """Round each value to float32, where scikit-learn computes the previous step in float32."""

    def compute_output_width(self, width: int) -> int:
        return width

    def to_sklearn(self) -> Any:
        from sklearn.preprocessing import FunctionTransformer

        return FunctionTransformer(lambda x: x.astype(np.float32).astype(np.float64))

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        from onnx_ir import DataType

        return x.astype(DataType.FLOAT).astype(DataType.DOUBLE)

    def inverse_transform(self, points: Floats) -> Floats:
        return points


@dataclass(frozen=True, eq=False)
class Branch(Steps):
    """One transformer of a ColumnTransformer or a FeatureUnion: `steps` applied to `columns`."""

    columns: Indices
    steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Columns(Step):
    """Concatenate the outputs of `branches`. The preimage has zeros in unused columns."""

    width: int
    branches: tuple[Branch, ...]

    def compute_output_width(self, width: int) -> int:
        if width != self.width or not self.branches:
            raise ModelError(f"a ColumnTransformer takes {self.width} columns, and gets {width}")
        for branch in self.branches:
            require_indices("a ColumnTransformer's columns", branch.columns, width)
        return int(self._branch_offsets[-1])

    @cached_property
    def _branch_offsets(self) -> Indices:
        return np.cumsum(
            [branch.compute_output_width(len(branch.columns)) for branch in self.branches]
        )

    def _split_by_branch(self, array: Any) -> list[tuple[Branch, Any]]:
        return list(
            zip(self.branches, np.split(array, self._branch_offsets[:-1], axis=-1), strict=True)
        )

    def to_sklearn(self) -> Any:
        return create_dense_transformer(
            lambda x: np.hstack(
                [branch.transform(x[:, branch.columns]) for branch in self.branches]
            )
        )

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        parts = [
            branch.trace_transform(op, op.Gather(x, branch.columns.astype(np.int64), axis=1))
            for branch in self.branches
        ]
        return op.Concat(*parts, axis=1)

    def inverse_transform(self, points: Floats) -> Floats:
        restored = np.zeros((len(points), self.width))
        for branch, part in reversed(self._split_by_branch(points)):
            restored[:, branch.columns] = branch.inverse_transform(part)
        return restored

    def propagate_missing_mask(self, after: Mask) -> Mask:
        before = np.ones(self.width, bool)
        for branch, part in self._split_by_branch(after):
            before[branch.columns] &= branch.propagate_missing_mask(part)
        return before

    def map_source_features(self, before: Indices) -> Indices:
        return np.concatenate(
            [branch.map_source_features(before[branch.columns]) for branch in self.branches]
        )


def build_selection(width: int, columns: Indices) -> Columns:
    """Return the step that takes `columns` of `width`, in any order and with repeats."""
    return Columns(width, (Branch(columns, ()),))
