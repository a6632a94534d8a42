"""Detect one feature whose scale dominates the distances, such as grams beside millimeters."""

from collections.abc import Iterator

import numpy as np

from converter.diagnostics.axes import center_columns
from converter.diagnostics.schema import Problem
from converter.fitting.spectrum import sample_indices
from converter.model.arrays import Indices
from converter.model.fitted import FittedIsomap
from converter.model.steps import Project

_MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS, _MAX_SAMPLED_VALUES = 50, 2_000, 2**22
# A regression on the feature explains this fraction of the total variance of all features.
_MIN_EXPLAINED_FRACTION = 0.9
# Features in one unit, such as pixels, can be equally correlated. So the feature must also have
# this fraction of the total variance itself, and this multiple of the median standard deviation.
_MIN_VARIANCE_FRACTION, _MIN_STD_RATIO = 0.25, 5


def check_dominant_feature(model: FittedIsomap, outlier_rows: Indices) -> Iterator[Problem]:
    """Check whether one feature determines the distances.

    Parameters
    ----------
    model : FittedIsomap
        The model to check.
    outlier_rows : ndarray of int
        Training rows to ignore, because one outlier can inflate a feature's variance.

    Yields
    ------
    Problem
        At most one `dominant_feature` warning.
    """
    traits = model.metric.traits
    is_unitless = traits.precomputed or traits.discrete or traits.scale_free or traits.spherical
    if is_unitless or model.metric.params.keys() - {"p"}:  # Other parameters weight the features.
        return
    row_count = _MAX_SAMPLED_VALUES // model.inputs.width
    rows = sample_indices(model.n_samples, np.clip(row_count, _MIN_SAMPLED_ROWS, _MAX_SAMPLED_ROWS))
    points = model.get_training_points(np.setdiff1d(rows, outlier_rows))
    features = points
    for step in reversed(model.inputs.steps):  # PCA is a rotation, which preserves the scales.
        if not isinstance(step, Project):
            break
        features = step.inverse_transform(features)
    features = center_columns(features)
    variances = np.square(features).sum(axis=0)
    column = features[:, largest := variances.argmax()]
    other_variances = np.delete(variances, largest)
    if not other_variances.any() or variances[largest] < _MIN_VARIANCE_FRACTION * variances.sum():
        return
    explained_variance = np.square(column @ features / np.linalg.norm(column)).sum()
    explained_fraction = explained_variance / variances.sum()
    std_ratio = np.sqrt(variances[largest] / np.median(other_variances[other_variances > 0]))
    if explained_fraction < _MIN_EXPLAINED_FRACTION or std_ratio < _MIN_STD_RATIO:
        return

    # Steps may drop and reorder columns, so report the input that correlates most with this one.
    inputs = center_columns(model.inputs.inverse_transform(points))
    position = int((abs(column @ inputs) / np.linalg.norm(inputs, axis=0).clip(1e-300)).argmax())
    names = model.inputs.feature_names
    subject = f"Column {names[position]!r}" if names else f"Column {position} (counting from 0)"
    yield Problem(
        code="dominant_feature",
        message=f"{subject} decides the distances: its standard deviation is {std_ratio:,.0f} "
        f"times a typical column's, and it explains {explained_fraction:.1%} of the variance. The "
        "embedding shows little else.",
        remedy="If the columns have different units, fit with scale=standard (--scale standard), "
        "or put a StandardScaler before the Isomap.",
        feature=names[position] if names else str(position),
        options={"scale": "standard"},
    )
