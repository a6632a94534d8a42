"""Fit a model again from the training points that it stores."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.fitting.estimator import FastIsomap
from converter.fitting.isomap import FitPlan, fit_isomap
from converter.fitting.preprocessing import validate_preprocessing
from converter.fitting.procrustes import solve_procrustes
from converter.fitting.training_set import TrainingSet
from converter.model.fit_options import Imputation, Scaling
from converter.model.fitted import FittedIsomap, align_model
from converter.model.introspection import explain_refit_refusal, infer_fit_options
from converter.model.metric import Metric
from converter.reading import read_model
from converter.system.execution import ProgressCallback
from converter.tables import DEFAULT_LIMITS, Limits


@dataclass(frozen=True, eq=False)
class RefitPlan:
    """The data and the estimator of a refit, from `plan_refit`."""

    data: TrainingSet
    isomap: FastIsomap

    def create_fit_plan(self, progress: ProgressCallback | None = None) -> FitPlan:
        """Validate the parameters against the data, as `FastIsomap.create_plan` does."""
        return self.isomap.create_plan(self.data.points, progress)


def refit_model(
    source: object,
    new_rows: str | os.PathLike[str] | None = None,
    *,
    align: bool = False,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> FittedIsomap:
    """Fit a model again with changed options, more rows, or both.

    The steps before the Isomap, the ids and the labels are kept.

    Parameters
    ----------
    source : path-like, estimator or FittedIsomap
        The model. It is not modified.
    new_rows : path-like, optional
        A table of additional rows, with the columns that the model embeds.
    align : bool
        Rotate, reflect and shift the embedding to match the model's, on the rows that both have.
    progress : callable, optional
        Called with the completed fraction and the name of the current stage.
    **options
        As for `plan_refit`. An option that is omitted keeps the model's value.

    Returns
    -------
    FittedIsomap

    Raises
    ------
    IsomapError
        If the model cannot be refitted, the table or an option is invalid, or the fit would exceed
        the available memory.
    """
    original = read_refittable_model(source)
    plan = plan_refit(original, new_rows, **options)
    model, _ = fit_isomap(plan.create_fit_plan(progress))
    if align:
        model = _align_with_original(model, original, options.get("drop_rows", ()))
    data = plan.data
    return replace(
        model,
        inputs=data.inputs,
        ids=data.ids,
        id_name=data.id_name,
        labels=data.labels,
        label_name=data.label_name,
        fit_options={"scale": data.scale, "impute": data.impute},
    )


def read_refittable_model(source: object) -> FittedIsomap:
    """Read a model, and raise `ModelError` with the remedy if it cannot be refitted."""
    model = read_model(source)
    if refusal := explain_refit_refusal(model):
        raise ModelError(refusal)
    assert isinstance(model, FittedIsomap)
    return model


def plan_refit(
    model: FittedIsomap,
    new_rows: str | os.PathLike[str] | None = None,
    *,
    columns: Sequence[str] = (),
    exclude: Sequence[str] = (),
    drop_rows: Sequence[int] = (),
    scale: Scaling | None = None,
    impute: Imputation | None = None,
    id: str | None = None,
    label: str | None = None,
    header: bool | None = None,
    limits: Limits = DEFAULT_LIMITS,
    **isomap_params: Any,
) -> RefitPlan:
    """Apply changes to a model's training data and parameters, without fitting.

    Parameters
    ----------
    model : FittedIsomap
        A model that stores its training points.
    new_rows : path-like, optional
        A table of rows to append.
    columns, exclude : sequence of str
        The features to keep and to remove. Features without names are selected by index.
    drop_rows : sequence of int
        The zero-based indices of stored rows to remove.
    scale : {"none", "standard", "robust"}, optional
        Replaces the model's scaling, and is computed from the resulting rows.
    impute : {"mean", "median"}, optional
        Adds an imputer, which is computed from the stored rows.
    id, label, header, limits
        How `new_rows` is read. The id and label columns default to the model's.
    **isomap_params
        Parameters of `FastIsomap`. `n_neighbors` or `radius` replaces both.

    Returns
    -------
    RefitPlan

    Raises
    ------
    IsomapError
        If the table or an option is invalid.
    """
    assert model.points is not None
    current = infer_fit_options(model)
    data = TrainingSet(
        model.inputs,
        model.points,
        current.scale,
        current.impute,
        model.ids,
        model.id_name,
        model.labels,
        model.label_name,
    )
    unknown_excluded = set(exclude)
    if columns or exclude:
        unknown_excluded -= set(data.feature_names)
        names = [name for name in columns or data.feature_names if name not in exclude]
        data = data.select_features(data.find_features("columns", names))
    isomap = _build_estimator(model, data.inputs is model.inputs, isomap_params)
    metric = Metric.from_sklearn(isomap.metric, {"p": isomap.p} | (isomap.metric_params or {}))
    if metric.traits.precomputed:
        raise ModelError("metric='precomputed' requires distances, and the model stores points")
    metric.validate_parameters(data.inputs.width)
    keeps_metric = metric.name == model.metric.name
    validate_preprocessing(
        metric, scale or ("none" if keeps_metric else data.scale), impute or "none"
    )
    if len(drop_rows):
        data = data.drop_rows(drop_rows)
        if not data.row_count:
            raise ModelError("drop_rows lists every stored row; to replace all, fit a new table")
    if impute:
        data = data.add_imputation(impute)
    other_columns: Collection[str] = ()
    if new_rows is not None:
        from converter.fitting.new_rows import read_new_rows  # It imports pyarrow.

        rows, other_columns = read_new_rows(
            Path(new_rows), data, metric, id=id, label=label, header=header, limits=limits
        )
        data = data.append_rows(rows)
    else:
        for option, name, stored_name in (
            ("id", id, model.id_name),
            ("label", label, model.label_name),
        ):
            if name not in (None, stored_name):
                raise ModelError(
                    f"{option}={name!r:.42} names a column of the new rows, and there is no file; "
                    f"to change the stored {option}s, fit the table again"
                )
    if unknown_excluded := unknown_excluded.difference(other_columns):
        data.find_features("exclude", sorted(unknown_excluded))  # This raises the error.
    return RefitPlan(data.replace_scaling(scale) if scale else data, isomap)


def _align_with_original(
    model: FittedIsomap, original: FittedIsomap, dropped_rows: Sequence[int]
) -> FittedIsomap:
    if model.n_components != original.n_components:
        raise ModelError(
            f"align requires the model's n_components={original.n_components}; "
            f"got {model.n_components}, so omit 'align'"
        )
    target = np.delete(original.coordinates, list(dropped_rows), axis=0)
    aligned = align_model(model, *solve_procrustes(model.embedding[: len(target)], target))
    assert isinstance(aligned, FittedIsomap)
    return aligned


def _build_estimator(
    model: FittedIsomap, keeps_features: bool, changes: dict[str, Any]
) -> FastIsomap:
    """Return an estimator with the parameters of `model`, overridden by `changes`."""
    names = {"n_neighbors", "radius", "n_components", "n_landmarks", "conformal"}
    params = infer_fit_options(model).model_dump(include=names)
    if changes.keys() & {"n_neighbors", "radius"}:
        params |= {"n_neighbors": None, "radius": None}
    if changes.get("metric", model.metric.name) == model.metric.name:
        changes = {name: value for name, value in changes.items() if name != "metric"}
        metric_params = dict(model.metric.params)
        params |= {"metric": model.metric.name, "p": float(metric_params.pop("p", 2))}
        params["metric_params"] = metric_params or None
        if model.search and keeps_features:  # The same search makes the same choice among ties.
            params["neighbors_algorithm"] = model.search.algorithm
            if model.search.alias and not params["conformal"]:
                params["metric"] = model.search.alias
    return FastIsomap(**params | changes)
