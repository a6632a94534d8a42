"""Fit a model from a table file, with imputation and scaling as steps of the model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from converter.fitting.estimator import FastIsomap
from converter.fitting.isomap import fit_isomap
from converter.fitting.preprocessing import (
    fit_imputer,
    fit_scaler,
    require_nonempty_columns,
    validate_preprocessing,
)
from converter.model.fit_options import Imputation, Scaling
from converter.model.fitted import FittedIsomap
from converter.model.metric import Metric
from converter.model.steps import Step
from converter.system.execution import ProgressCallback
from converter.tables import ColumnRole, Dataset, read_dataset


class TableFitResult(NamedTuple):
    """A fitted model, and the table's columns that are not features."""

    model: FittedIsomap
    left_out: Sequence[ColumnRole]


def fit_table(
    path: str | os.PathLike[str],
    isomap: FastIsomap,
    *,
    scale: Scaling = "none",
    impute: Imputation = "none",
    progress: ProgressCallback | None = None,
    **read_options: Any,
) -> TableFitResult:
    """Fit a model that accepts a table's raw rows and keeps its feature names, ids and labels.

    Parameters
    ----------
    path : path-like
        A table in any supported format.
    isomap : FastIsomap
        Supplies the fit's parameters. It is not modified.
    scale : {"none", "standard", "robust"}
        Scale the features as `StandardScaler` or `RobustScaler` does.
    impute : {"none", "mean", "median"}
        Fill missing values as `SimpleImputer` does, before scaling.
    progress : callable, optional
        Called with the completed fraction and the name of the current stage.
    **read_options
        Options of `read_dataset`: `columns`, `exclude`, `label`, `id` and `header`.

    Returns
    -------
    TableFitResult

    Raises
    ------
    IsomapError
        If the table or an option is invalid, or the fit would exceed the available memory.
    """
    dataset, steps = read_preprocessed_table(
        path, isomap, scale=scale, impute=impute, **read_options
    )
    model, _ = fit_isomap(clone(isomap).create_plan(dataset.points, progress))
    model = replace(
        model,
        inputs=replace(model.inputs, feature_names=dataset.feature_names, steps=steps),
        labels=dataset.labels,
        label_name=dataset.label_name,
        ids=dataset.ids,
        id_name=dataset.id_name,
        fit_options={"scale": scale, "impute": impute},
    )
    return TableFitResult(model, dataset.left_out)


def read_preprocessed_table(
    path: str | os.PathLike[str],
    isomap: FastIsomap,
    *,
    scale: Scaling = "none",
    impute: Imputation = "none",
    **read_options: Any,
) -> tuple[Dataset, tuple[Step, ...]]:
    """Read a table, then impute and scale its features.

    Parameters
    ----------
    path, isomap, scale, impute, **read_options
        As for `fit_table`. Only the metric of `isomap` is used.

    Returns
    -------
    dataset : Dataset
        The table, with preprocessed points.
    steps : tuple of Step
        The fitted steps, which preprocess new points in the same way.

    Raises
    ------
    IsomapError
        If the table or an option is invalid.
    """
    metric = Metric.from_sklearn(isomap.metric, isomap.metric_params or {})
    validate_preprocessing(metric, scale, impute)
    allows_missing = impute != "none" or metric.traits.allows_missing
    dataset = read_dataset(path, allows_missing=allows_missing, **read_options)
    points = dataset.points
    metric.validate_parameters(points.shape[1])
    steps: list[Step] = []
    if len(points) and (impute, scale) != ("none", "none"):
        require_nonempty_columns(points, dataset.feature_names)
        if impute != "none":
            steps.append(imputer := fit_imputer(points, impute))
            np.copyto(points, imputer.fill, where=np.isnan(points))
        if scale != "none":
            steps.append(scaler := fit_scaler(points, scale))
            points -= scaler.centre
            points /= scaler.scale
    return dataset, tuple(steps)
