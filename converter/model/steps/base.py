"""The interface of a step, and of a sequence of steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from converter.model.arrays import Floats, Indices, to_dense

Mask = np.typing.NDArray[np.bool_]
# A `Tensor` or the `op` of `graph.tracing`. They are passed in, so that serving never imports it.
Traced = Any
COMPUTED = -1  # The source index of a column that is not an input feature.


class Step(ABC):
    """A fitted transformation, as a frozen dataclass of arrays.

    Each subclass has a tag in `archive.CLASSES_BY_TAG`, and its field names are part of the
    `.isomap` format.
    """

    @abstractmethod
    def compute_output_width(self, width: int) -> int:
        """Validate the step's arrays for `width` input columns, and count its output columns.

        Raises
        ------
        ModelError
            If an array is invalid, or does not match `width`.
        """

    @abstractmethod
    def to_sklearn(self) -> Any:
        """Build a transformer from the validated arrays. It must round as the user's does."""

    @abstractmethod
    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        """Add the step to the ONNX graph that is being traced.

        Parameters
        ----------
        op
            The operator namespace of `graph.tracing`.
        x : Tensor
            The float64 input, of shape (N, width).

        Returns
        -------
        Tensor
            The float64 output. NaN must propagate, unless the step imputes it.
        """

    @abstractmethod
    def inverse_transform(self, points: Floats) -> Floats:
        """Return an input whose output is `points` or, for a lossy step, approximates it."""

    def propagate_missing_mask(self, output_mask: Mask) -> Mask:
        """Return which input columns may hold NaN, if those in `output_mask` may after the step."""
        return output_mask

    def map_source_features(self, input_sources: Indices) -> Indices:
        """Return the model feature that each output column passes through, or `COMPUTED`.

        `input_sources` has the same for the input columns.
        """
        return np.full(self.compute_output_width(len(input_sources)), COMPUTED)

    @cached_property
    def transformer(self) -> Any:
        """The cached result of `to_sklearn`."""
        return self.to_sklearn()


class Steps:
    """The base of a dataclass with the field `steps`. Each method chains that of `Step`."""

    steps: tuple[Step, ...]

    def compute_output_width(self, width: int) -> int:
        for step in self.steps:
            width = step.compute_output_width(width)
        return width

    def transform(self, points: Floats) -> Floats:
        """Apply the steps with scikit-learn's own code, and return a dense float64 array."""
        for step in self.steps:
            points = step.transformer.transform(points)
        return to_dense(points)

    def trace_transform(self, op: Traced, x: Traced) -> Traced:
        for step in self.steps:
            x = step.trace_transform(op, x)
        return x

    def inverse_transform(self, points: Floats) -> Floats:
        for step in reversed(self.steps):
            points = step.inverse_transform(points)
        return points

    def propagate_missing_mask(self, output_mask: Mask) -> Mask:
        mask = output_mask
        for step in reversed(self.steps):
            mask = step.propagate_missing_mask(mask)
        return mask

    def map_source_features(self, input_sources: Indices) -> Indices:
        sources = input_sources
        for step in self.steps:
            sources = step.map_source_features(sources)
        return sources


def set_fitted_attributes(estimator: Any, **attributes: object) -> Any:
    """Set `attributes` on a scikit-learn estimator in place of a fit, and return the estimator."""
    vars(estimator).update(attributes)
    return estimator


def create_dense_transformer(function: Callable[[Floats], Any]) -> Any:
    """Return a transformer that calls `function` on its input as a dense float64 array."""
    from sklearn.preprocessing import FunctionTransformer

    return FunctionTransformer(lambda points: function(to_dense(points)))


def search_sorted(op: Traced, table: Floats, sizes: Indices, x: Traced) -> Traced:
    """Trace a binary search of each column of `x` in its own segment of `table`.

    Parameters
    ----------
    op
        The operator namespace of `graph.tracing`.
    table : ndarray
        One ascending segment per column, concatenated.
    sizes : ndarray of shape (F,)
        The length of each segment.
    x : Tensor of shape (N, F)

    Returns
    -------
    Tensor of shape (N, F)
        The index in `table` of the segment's first entry that is at least `x`, or of its last.
    """
    last_indices = np.cumsum(sizes, dtype=np.int64) - 1
    index = op.Expand(last_indices + 1 - sizes.astype(np.int64), op.Shape(x))
    for bit in reversed(range(int(sizes.max() - 1).bit_length())):
        candidate = op.Min(index + 2**bit, last_indices)
        index = op.Where(op.Gather(table, candidate - 1) < x, candidate, index)
    return index
