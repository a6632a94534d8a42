"""Where a pipeline's steps amplify a small error in their input.

A `QuantileTransformer` is discontinuous at each repeated quantile, and since scikit-learn 1.10 its
default repeats every value of a training set of under 1,000 rows. If its input is the rounded
result of an earlier step, the output at such a value is not reproducible, even in scikit-learn.
"""

from dataclasses import replace

import numpy as np

from converter.export.reference import allow_non_finite
from converter.model.arrays import Floats
from converter.model.fitted import FittedIsomap, Model, OutputSteps
from converter.model.info import FLOAT32_BOUND, NOISE
from converter.model.steps import Columns, Function, Normalize, Power, Project, Quantile, Step
from converter.model.steps.base import Mask

# Relative to a column's range. It is far above float64 rounding and the graph's snapping distance.
_DISCONTINUITY_MARGIN = 1e-9
_TYPICAL_FLOAT32_ERROR = 1e-6
_SIGN_PATTERN_COUNT = 2  # Each is also applied negated.
# Their last bits depend on the BLAS or the math library. Other steps are exact in IEEE arithmetic.
_INEXACT_STEPS = Function, Normalize, Power, Project, Quantile


def compute_relative_errors(actual: Floats, expected: Floats, std: Floats) -> Floats:
    """Return each row's largest `|actual - expected| / (std + |expected|)`, or inf for NaN.

    `std` is raised to the noise level of the widest column, so that a constant column has a scale.
    """
    scale = np.maximum(std, NOISE * std.max()) + abs(expected) + np.finfo(np.float64).tiny
    with np.errstate(all="ignore"):
        errors = (abs(actual - expected) / scale).max(axis=1)
    return np.asarray(np.where(np.isnan(errors), np.inf, errors))


def find_discontinuities(steps: tuple[Step, ...], points: Floats, is_inexact: bool) -> Mask:
    """Find the rows for which rounding decides the output of `steps`.

    Parameters
    ----------
    steps : tuple of Step
        The steps before or after the Isomap.
    points : ndarray of shape (N, F)
        The input of the first step.
    is_inexact : bool
        Whether `points` is itself a computed result, as an embedding is.

    Returns
    -------
    ndarray of bool, shape (N,)
    """
    if not len(points) or not _contains_step(steps, Quantile):
        return np.zeros(len(points), bool)
    with allow_non_finite():
        lower, upper = (
            OutputSteps(_shift_quantiles(steps, margin, is_inexact)).transform(points)
            for margin in (_DISCONTINUITY_MARGIN, -_DISCONTINUITY_MARGIN)
        )
    lower, upper = (
        np.nan_to_num(lower, posinf=0, neginf=0),
        np.nan_to_num(upper, posinf=0, neginf=0),
    )
    return compute_relative_errors(lower, upper, upper.std(axis=0)) > FLOAT32_BOUND


def _contains_step(steps: tuple[Step, ...], types: type | tuple[type, ...]) -> bool:
    return any(
        any(_contains_step(branch.steps, types) for branch in step.branches)
        if isinstance(step, Columns)
        else isinstance(step, types)
        for step in steps
    )


def _shift_quantiles(steps: tuple[Step, ...], margin: float, is_inexact: bool) -> tuple[Step, ...]:
    """Shift each `Quantile` step that has an inexact input by `margin` times its range."""
    shifted: list[Step] = []
    for step in steps:
        if isinstance(step, Columns):
            branches = (
                replace(branch, steps=_shift_quantiles(branch.steps, margin, is_inexact))
                for branch in step.branches
            )
            step = replace(step, branches=tuple(branches))
        elif isinstance(step, Quantile) and is_inexact:
            step = replace(step, quantiles=step.quantiles + margin * np.ptp(step.quantiles, axis=0))
        shifted.append(step)
        is_inexact = is_inexact or _contains_step((step,), _INEXACT_STEPS)
    return tuple(shifted)


def measure_output_gain(model: Model) -> float:
    """Return the factor by which the output steps can amplify an error beyond what probes show.

    The probes sample the steps' typical gain, but the bound must hold where the gain is largest.
    So every training row is perturbed by a typical float32 error.

    Parameters
    ----------
    model : FittedIsomap or LearnedMap

    Returns
    -------
    float
        At least 1. It is huge, or infinite, if a training row lies on a discontinuity.
    """
    outputs = model.outputs
    if not (outputs.steps and isinstance(model, FittedIsomap)):
        return 1.0
    embedding, rng = model.embedding.astype(np.float64), np.random.default_rng(0)
    offsets = _TYPICAL_FLOAT32_ERROR * (embedding.std(axis=0) + abs(embedding))
    signs = rng.choice([-1, 1], (_SIGN_PATTERN_COUNT, *embedding.shape))
    expected, std = model.coordinates, model.coordinates.std(axis=0)
    with allow_non_finite():
        errors = [
            compute_relative_errors(
                outputs.compute_coordinates(embedding + sign * offsets), expected, std
            )
            for sign in (*signs, *-signs)
        ]
    gains = np.max(errors, axis=0) / _TYPICAL_FLOAT32_ERROR
    return max(1.0, float(gains.max()) / float(np.clip(np.median(gains), NOISE, 1)))
