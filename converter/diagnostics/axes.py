"""Find the input features that vary most along each axis of an embedding."""

import numpy as np

from converter.diagnostics.schema import AxisFeature
from converter.fitting.spectrum import sample_indices
from converter.model.arrays import Floats
from converter.model.fitted import FittedIsomap
from converter.model.info import NOISE

_MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS, _MAX_SAMPLED_VALUES = 200, 5_000, 2**22
_MAX_FEATURES_PER_AXIS = 3
_MIN_CORRELATION = 0.2  # A weaker trend cannot be seen in a plot.
_CONSTANT_TOLERANCE = 1e-12  # of a column's magnitude; the rounding error of inverting its steps


def find_axis_features(model: FittedIsomap, axis_count: int) -> list[list[AxisFeature]]:
    """Rank the input features by their correlation with each coordinate, on a sample of rows.

    Parameters
    ----------
    model : FittedIsomap
        Its training points are mapped back through its input steps.
    axis_count : int
        The number of leading axes to describe.

    Returns
    -------
    list of list of AxisFeature
        For each axis its strongest features, in descending order. A precomputed model has none.
    """
    inputs = model.inputs
    row_count = _MAX_SAMPLED_VALUES // max(inputs.n_features, inputs.width)
    rows = sample_indices(model.n_samples, np.clip(row_count, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS))
    coordinates = model.coordinates[rows, :axis_count]
    if model.points is None:
        return [[] for _ in coordinates.T]
    std = coordinates.std(axis=0)
    axes = _normalize_columns(coordinates) * (std > NOISE * std.max())
    features = inputs.inverse_transform(model.get_training_points(rows))
    correlations = _normalize_columns(features).T @ axes
    text_positions = {feature.position for feature in inputs.text_features}
    for position in text_positions:
        correlations[position] = _compute_correlation_ratio(features[:, position], axes)
    return [
        [
            AxisFeature(
                position=position,
                name=inputs.feature_names[position] if inputs.feature_names else None,
                correlation=round(float(column[position]), 3),
                is_text=position in text_positions,
            )
            for position in np.argsort(-abs(column), kind="stable")[
                :_MAX_FEATURES_PER_AXIS
            ].tolist()
            if abs(column[position]) >= _MIN_CORRELATION
        ]
        for column in correlations.T
    ]


def center_columns(points: Floats) -> Floats:
    """Subtract the column means. Missing values and constant columns become exactly 0."""
    is_present = ~np.isnan(points)
    points = np.where(is_present, points - np.fmin.reduce(points), 0)
    return np.where(is_present, points - points.sum(axis=0) / is_present.sum(axis=0).clip(1), 0)


def _normalize_columns(points: Floats) -> Floats:
    """Center each column and give it a norm of 1, or of 0 if it is constant."""
    points = np.where(np.isfinite(points), points, np.nan)
    centered = center_columns(points)
    varies = abs(centered).max(axis=0) > _CONSTANT_TOLERANCE * np.fmax.reduce(abs(points))
    return np.asarray(centered / np.where(varies, np.linalg.norm(centered, axis=0), np.inf))


def _compute_correlation_ratio(codes: Floats, axes: Floats) -> Floats:
    """Return the root of the fraction of each normalized axis's variance that `codes` explain.

    It is adjusted for the number of categories, which would otherwise inflate it.
    """
    _, groups, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), axes.shape[1]))
    np.add.at(sums, groups, axes)
    explained = (np.square(sums) / sizes[:, None]).sum(axis=0)
    by_chance = (len(sizes) - 1) / (len(codes) - 1)
    return np.asarray(np.sqrt(np.clip(explained - by_chance, 0, None) / (1 - by_chance or np.inf)))
