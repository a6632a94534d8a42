"""Split steps that have an Isomap in a branch of a union into the parts of the fitted type.

    features --+--> steps before --> Isomap --> steps after --> coordinates --+--> predictor's input
               +--------------------------> other branches -------------------+

The upper path becomes `Inputs` and `OutputSteps`, and everything else a `FeatureJoin`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from converter.errors import ModelError
from converter.model.fitted import FittedIsomap
from converter.model.steps import Branch, Columns, Step
from converter.model.steps.columns import build_selection


@dataclass(frozen=True, eq=False)
class IsomapPlaceholder(Step):
    """Marks the position of `model` among steps that are being read. It is never run or stored."""

    model: FittedIsomap

    def compute_output_width(self, width: int) -> int:
        if width != (n_features := self.model.inputs.n_features):
            raise ModelError(f"the Isomap takes {n_features} columns, and gets {width}")
        return self.model.n_components

    def _reject_call(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("an IsomapPlaceholder must be removed from the steps before they are used")

    to_sklearn = trace_transform = inverse_transform = _reject_call


def contains_placeholder(*steps: Step) -> bool:
    """Return whether one of `steps` is an `IsomapPlaceholder`, or has one in a branch."""
    return any(
        any(contains_placeholder(*branch.steps) for branch in step.branches)
        if isinstance(step, Columns)
        else isinstance(step, IsomapPlaceholder)
        for step in steps
    )


def extract_isomap_path(steps: Sequence[Step]) -> tuple[list[Step], FittedIsomap, list[Step]]:
    """Return the steps that lead to the Isomap, the Isomap, and the rest of its own branch."""
    prefix, step, suffix = _partition_steps(steps)
    if isinstance(step, IsomapPlaceholder):
        return prefix, step.model, suffix
    [branch] = (branch for branch in step.branches if contains_placeholder(*branch.steps))
    before, model, after = extract_isomap_path(branch.steps)
    return [*prefix, build_selection(step.width, branch.columns), *before], model, after


def build_join_steps(steps: Sequence[Step], width: int, n_components: int) -> tuple[Step, ...]:
    """Rewrite `steps` to read the output of the Isomap's branch from extra input columns.

    Parameters
    ----------
    steps
        They take `width` columns, and contain one placeholder.
    width, n_components
        The result takes `width` columns and then the `n_components` coordinates.
    """
    prefix, step, suffix = _partition_steps(steps)
    offsets = np.arange(n_components)
    if isinstance(step, IsomapPlaceholder):
        return (build_selection(width + n_components, width + offsets),)
    branches = tuple(
        Branch(
            np.append(branch.columns, step.width + offsets),
            build_join_steps(branch.steps, len(branch.columns), n_components),
        )
        if contains_placeholder(*branch.steps)
        else branch
        for branch in step.branches
    )
    if prefix:
        parts = Branch(np.arange(width), tuple(prefix)), Branch(width + offsets, ())
        prefix = [Columns(width + n_components, parts)]
    return *prefix, Columns(step.width + n_components, branches), *suffix


def _partition_steps(
    steps: Sequence[Step],
) -> tuple[list[Step], Columns | IsomapPlaceholder, list[Step]]:
    [index] = (index for index, step in enumerate(steps) if contains_placeholder(step))
    step = steps[index]
    assert isinstance(step, Columns | IsomapPlaceholder)
    return list(steps[:index]), step, list(steps[index + 1 :])
