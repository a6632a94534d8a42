"""Fit the steps behind the `impute` and `scale` options."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
from scipy.sparse import csr_array
from sklearn.preprocessing import RobustScaler, StandardScaler

from converter.errors import ModelError
from converter.model.arrays import Floats
from converter.model.fit_options import Imputation, Scaling
from converter.model.metric import Metric
from converter.model.steps import Impute, Standardize


def validate_preprocessing(metric: Metric, scale: str, impute: str) -> None:
    """Raise `ModelError` if `scale` or `impute` is unknown, or `metric` rules out scaling."""
    for name, value, choices in ("scale", scale, Scaling), ("impute", impute, Imputation):
        if value not in get_args(choices):
            raise ModelError(
                f"{name} must be one of {', '.join(get_args(choices))}; got {value!r:.40}"
            )
    traits = metric.traits
    if scale != "none" and (traits.precomputed or traits.boolean or traits.spherical):
        raise ModelError(
            f"metric={metric.name!r} is undefined for scaled values; got scale={scale!r}, omit it"
        )


def require_nonempty_columns(points: Floats, names: Sequence[str] | None) -> None:
    """Raise `ModelError` if a column of `points` has no value to compute statistics from."""
    if (is_empty := np.isnan(points).all(axis=0)).any():
        position = int(is_empty.argmax())
        column = names[position] if names else position
        raise ModelError(f"column {column!r:.42} has only missing values; exclude it")


def fit_imputer(points: Floats, impute: Imputation) -> Impute:
    """Return the step that fills missing values with each column's mean or median."""
    if impute == "mean":
        fill_values = points.mean(0, where=~np.isnan(points))
    else:
        [fill_values] = _compute_column_quantiles(points, 0.5)
    return Impute(np.nan, fill_values, np.empty(0, np.int64))


def fit_scaler(points: Floats | csr_array, scale: Scaling) -> Standardize:
    """Return the "standard" or "robust" scaling step. It does not center sparse `points`."""
    if isinstance(points, csr_array):
        if scale == "standard":
            scaler = StandardScaler(with_mean=False)
        else:
            scaler = RobustScaler(with_centering=False)
        return Standardize(np.zeros(points.shape[1]), scaler.fit(points).scale_)
    if scale == "standard":
        scaler = StandardScaler().fit(points)
        return Standardize(scaler.mean_, scaler.scale_)
    lower, median, upper = _compute_column_quantiles(points, 0.25, 0.5, 0.75)
    is_constant = upper - lower < 10 * np.finfo(np.float64).eps  # RobustScaler's threshold
    return Standardize(median, np.where(is_constant, 1, upper - lower))


def _compute_column_quantiles(points: Floats, *quantiles: float) -> Floats:
    """Return `np.nanquantile(points, quantiles, axis=0)` by one sort, which is much faster."""
    columns = np.array(points.T, order="C")
    columns.sort()  # NaN sorts last.
    positions = np.outer(np.count_nonzero(columns == columns, axis=1) - 1, quantiles)
    lower, upper = (
        np.take_along_axis(columns, rounded.astype(int), axis=1)
        for rounded in (np.floor(positions), np.ceil(positions))
    )
    return np.array((lower + (upper - lower) * (positions % 1)).T, order="C")
