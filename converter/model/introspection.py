"""Determine the options that a model was fitted with, and whether it can be refitted."""

from typing import cast, get_args

import numpy as np

from converter.model.arrays import Floats
from converter.model.fit_options import LINE_ID_NAME, Imputation, ModelFitOptions, Scaling
from converter.model.fitted import FittedIsomap, Model
from converter.model.steps import Impute, Standardize

_MAX_INSPECTED_COLUMNS = 16  # Enough to tell a mean from a median.
_TOLERANCE = 1e-4  # of a column's spread; far above float32's rounding error


def infer_fit_options(model: FittedIsomap) -> ModelFitOptions:
    """Return the options of the fit that produced `model`.

    `scale` and `impute` are read from `model.fit_options`. If the model did not record them, they
    are inferred from its steps and the statistics of its training points.
    """
    k = model.neighbourhood.k
    return ModelFitOptions(
        columns=model.inputs.feature_names,
        label=model.label_name,
        id=None if model.id_name == LINE_ID_NAME else model.id_name,
        impute=_infer_imputation(model),
        scale=_infer_scaling(model),
        metric=model.metric.name,
        n_neighbors=k,
        radius=None if k else model.neighbourhood.radius,
        n_components=len(model.bias),
        n_landmarks=None if model.landmarks is None else len(model.landmarks),
        conformal=model.local_scale is not None,
    )


def explain_refit_refusal(model: Model) -> str | None:
    """Return why `model` cannot be refitted, with the remedy; None if it can be."""
    if model.approximation or not isinstance(model, FittedIsomap):
        return (
            "an approximate model cannot be refitted; refit the exact model, and compact that: "
            "in Python, `compact(refit_model(exact_model, ...), method, tolerance)`"
        )
    if model.points is None:
        return (
            "a model with metric='precomputed' stores no training points, so it cannot be "
            "refitted; in Python, call `isomap.set_params(...).fit(distances)`, and upload that"
        )
    if predictor := model.outputs.predictor:
        cause = (
            f"its {predictor.description.estimator} needs the training targets, which the model "
            "does not store"
        )
    elif model.outputs.steps:
        cause = "its steps after the Isomap were fitted on the current embedding"
    else:
        return None
    return (
        f"the pipeline cannot be refitted here, as {cause}; in Python, call "
        f"`pipeline.set_params(...).fit({'X, y' if predictor else 'X'})`, and upload that"
    )


def _infer_scaling(model: FittedIsomap) -> Scaling:
    steps = model.inputs.steps
    if not steps or not isinstance(steps[-1], Standardize):
        return "none"
    if (recorded := (model.fit_options or {}).get("scale")) in get_args(Scaling):
        return cast(Scaling, recorded)
    if not (columns := _sample_columns(model)[1]).size:
        return "none"
    if np.allclose(np.nanstd(columns, axis=0), 1, atol=_TOLERANCE):
        return "standard"
    ranges = np.ptp(np.nanquantile(columns, [0.25, 0.75], axis=0), axis=0)
    is_robust = ranges.any() and np.allclose(ranges[ranges > 0], 1, atol=_TOLERANCE)
    return "robust" if is_robust else "none"


def _infer_imputation(model: FittedIsomap) -> Imputation:
    match model.inputs.steps:
        case [Impute() as step] if np.isnan(step.missing) and not step.flagged.size:
            fill_values = step.fill
        case [Impute() as step, Standardize() as scaler] if (
            np.isnan(step.missing) and not step.flagged.size
        ):
            fill_values = (step.fill - scaler.centre) / scaler.scale
        case _:
            return "none"
    if (recorded := (model.fit_options or {}).get("impute")) in get_args(Imputation):
        return cast(Imputation, recorded)
    indices, columns = _sample_columns(model)
    if columns.size:
        # Filling a column with its mean or its median leaves that statistic unchanged.
        tolerance = _TOLERANCE * columns.std(axis=0)
        if (abs(columns.mean(axis=0) - fill_values[indices]) <= tolerance).all():
            return "mean"
        if (abs(np.median(columns, axis=0) - fill_values[indices]) <= tolerance).all():
            return "median"
    return "none"


def _sample_columns(model: FittedIsomap) -> tuple[np.typing.NDArray[np.intp], Floats]:
    """Return the indices and the float64 values of a few training columns that are not constant."""
    width = model.inputs.width
    indices = np.unique(np.linspace(0, width - 1, _MAX_INSPECTED_COLUMNS).astype(np.intp))
    if model.points is None:
        return indices[:0], np.empty((0, 0))
    selected = model.points[:, indices]
    columns = np.asarray(
        selected if isinstance(selected, np.ndarray) else selected.toarray(), float
    )
    varies = np.fmax.reduce(columns) > np.fmin.reduce(columns)
    return indices[varies], columns[:, varies]
