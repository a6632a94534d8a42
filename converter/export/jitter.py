"""Generate synthetic points near real ones, to verify a model or to train an approximation."""

from collections.abc import Sequence

import numpy as np

from converter.model.arrays import Floats


def jitter_points(
    points: Floats,
    moves: Sequence[tuple[Floats, Floats]],
    rng: np.random.Generator,
    *,
    discrete: bool = False,
) -> Floats:
    """Move points part of the way toward other points.

    Parameters
    ----------
    points : ndarray
        The start points.
    moves : sequence of (targets, fractions)
        Each adds `fractions * (targets - points)`, so a negative fraction moves away from the
        target. A missing value contributes nothing.
    rng : Generator
        Used only if `discrete`.
    discrete : bool
        Do not interpolate: replace each value by the target's, with a probability of
        `abs(fractions) / len(moves)`.

    Returns
    -------
    ndarray
        With the shape of `points`.
    """
    result = points
    for targets, fractions in moves:
        if discrete:
            is_replaced = rng.random(points.shape) < abs(fractions) / len(moves)
            result = np.where(is_replaced, targets, result)
        else:
            result = result + fractions * np.nan_to_num(targets - points)
    return result
