"""Detect a few distant rows that dominate a component.

Classical MDS is a least-squares fit, so a row's influence grows with the square of its distance.
"""

import numpy as np

from converter.diagnostics.rows import format_rows, make_row_fields, suggest_dropping_rows
from converter.diagnostics.schema import Problem
from converter.fitting.spectrum import sample_indices
from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap
from converter.model.info import NOISE
from converter.model.introspection import infer_fit_options

_INLIER_QUANTILE = 0.9  # Outliers are measured against this quantile of all rows.
_MAX_OUTLIER_FRACTION = 0.05  # More rows than this are a cluster or a long tail.
# An outlier exceeds the inlier quantile by these factors, on some component (six standard
# deviations of a Gaussian) and in median geodesic distance. The second test excludes small clusters
# that a minor component happens to separate.
_MIN_COORDINATE_RATIO, _MIN_GEODESIC_RATIO = 3.6, 1.5
_MIN_VARIANCE_FRACTION = 0.15  # With this much of its variance, outliers visibly rotate an axis.
_SAMPLE_SIZE = 200  # rows and columns of the geodesic matrix


def find_outliers(model: FittedIsomap, columns: Indices) -> Indices:
    """Find the training rows that are far from the rest and distort the embedding.

    Parameters
    ----------
    model : FittedIsomap
        The model to check.
    columns : ndarray of int
        The columns of the geodesic matrix to measure distances to.

    Returns
    -------
    ndarray of int
        Row indices, the farthest first. Empty if such rows are too many or have little effect.
    """
    deviations = _compute_deviations(model)
    thresholds = _MIN_COORDINATE_RATIO * np.quantile(deviations, _INLIER_QUANTILE, 0)
    candidates = np.flatnonzero((deviations > thresholds).any(axis=1))
    columns = columns[sample_indices(len(columns), _SAMPLE_SIZE)]

    def compute_median_geodesics(rows: Indices) -> Floats:
        return np.asarray(np.median(model.geodesics[np.ix_(rows, columns)], axis=1))

    sampled_rows = sample_indices(model.n_samples, _SAMPLE_SIZE)
    inlier_distance = np.quantile(compute_median_geodesics(sampled_rows), _INLIER_QUANTILE)
    distances = compute_median_geodesics(candidates)
    order = np.argsort(-distances, kind="stable")
    rows = candidates[order[distances[order] > _MIN_GEODESIC_RATIO * inlier_distance]]
    is_rare = len(rows) <= max(1, _MAX_OUTLIER_FRACTION * model.n_samples)
    if is_rare and _compute_variance_fractions(model, rows).max() >= _MIN_VARIANCE_FRACTION:
        return rows
    return rows[:0]


def make_outlier_warning(model: FittedIsomap, rows: Indices) -> Problem:
    """Return the `outliers` warning for the non-empty result `rows` of `find_outliers`."""
    fractions = _compute_variance_fractions(model, rows)
    subject = "One row lies" if len(rows) == 1 else f"{len(rows):,} rows lie"
    pronoun = "It accounts" if len(rows) == 1 else "They account"
    options = suggest_dropping_rows(model, rows)
    if options and (scale := infer_fit_options(model).scale) != "none":
        options["scale"] = scale  # The outliers distorted the stored scaling too.
    return Problem(
        code="outliers",
        message=f"{subject} far from the rest: {format_rows(model, rows)}. {pronoun} for "
        f"{fractions.max():.0%} of the variance of isomap{fractions.argmax()}, which distorts the "
        "embedding.",
        remedy="Check these rows for typing errors, different units or missing-value codes. "
        "Correct or remove them, or take the logarithm of a skewed column, and fit again.",
        options=options,
        **make_row_fields(model, rows),
    )


def _compute_deviations(model: FittedIsomap) -> Floats:
    """Return each coordinate's absolute deviation from the median; 0 on negligible components."""
    std = model.embedding.std(axis=0)
    deviations = abs(model.embedding - np.median(model.embedding, 0))
    return np.asarray(deviations * (std > NOISE * std.max()))


def _compute_variance_fractions(model: FittedIsomap, rows: Indices) -> Floats:
    """Return the fraction of each component's variance that `rows` account for."""
    squares = np.square(_compute_deviations(model))
    return np.asarray(squares[rows].sum(axis=0) / squares.sum(axis=0).clip(np.finfo(float).tiny))
