"""Check the reference against a live estimator's own `transform` and `predict`.

The reference is rebuilt from what the readers extracted, so it shares their omissions. An estimator
in memory can reveal those. Each stage is compared on identical input, so that one stage's rounding
cannot decide a tie or a threshold in the next. A file is never loaded for this.
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator
from sklearn.manifold import Isomap
from sklearn.neighbors import KNeighborsTransformer, RadiusNeighborsTransformer

from converter.errors import ModelError
from converter.export import reference
from converter.export.predictions import measure_prediction_error
from converter.export.probes import Probes
from converter.export.sensitivity import compute_relative_errors, find_discontinuities
from converter.model.arrays import Floats, to_dense
from converter.model.fitted import FittedIsomap, Inputs
from converter.model.info import BOUND, UNKNOWN_CATEGORY
from converter.model.predictors import Predictor
from converter.neighbors.sklearn_search import SklearnSearch, get_search_arguments
from converter.reading.isomaps import ISOMAPS
from converter.reading.stubs import resolve_value
from converter.reading.transformers import CONTAINERS
from converter.reading.wrappers import WRAPPERS, is_predictor
from converter.system.cores import limit_to_one_thread

_ISOMAP_PROBE_STRIDE = 3  # The neighbor search is the expensive stage.
_BLAS_ROW_COUNT = 64  # As in `SklearnSearch`: BLAS rounds the rows of a partial block differently.
_UNION_QUANTILE = 0.25  # An omission of the readers affects nearly every row.
_UNKNOWN_TEXT = "\N{REPLACEMENT CHARACTER}unknown"
# An estimator may reject the probes' dtypes, or be unpickled from an incompatible release. That is
# no evidence against the conversion, which is then verified as that of a file is.
_REJECTION_ERRORS = AttributeError, ImportError, KeyError, TypeError, ValueError


def verify_live_estimator(source: object, probes: Probes) -> None:
    """Compare the reference with `source`, if that is a scikit-learn estimator.

    Parameters
    ----------
    source : object
        What was passed to `read_model`. A path or an already read model is ignored.
    probes : Probes
        The probes of the model that was read from `source`.

    Raises
    ------
    ModelError
        If a stage of `source` differs from the reference by more than the bound.
    """
    model, estimators = probes.model, list(_flatten_estimator(source))
    if not estimators or not isinstance(model, FittedIsomap):
        return None
    with (
        limit_to_one_thread(),
        reference.allow_non_finite(),
        warnings.catch_warnings(action="ignore"),
    ):
        for index, estimator in enumerate(estimators):
            if ISOMAPS.supports_class(resolve_value(estimator)):
                return _verify_stages(estimators, index, model, probes)
        return _verify_union(estimators, model, probes)


def _verify_stages(estimators: list[Any], index: int, model: FittedIsomap, probes: Probes) -> None:
    """Compare a pipeline whose step `index` is the Isomap."""
    graph_types = KNeighborsTransformer, RadiusNeighborsTransformer
    start = index - (index > 0 and isinstance(estimators[index - 1], graph_types))
    before, isomap, after = (
        estimators[:start],
        estimators[start : index + 1],
        estimators[index + 1 :],
    )
    points = _verify_input_steps(before, probes) if before else probes.points
    # Our own FastIsomap holds the fitted type, and its `transform` runs a graph.
    if points is not None and type(isomap[-1]) is Isomap:
        _verify_isomap(isomap, model, probes, points)
    if after:
        _verify_output_steps(after, model)


def _verify_union(estimators: list[Any], model: FittedIsomap, probes: Probes) -> None:
    """Compare a pipeline whose Isomap is in a branch of a union, and so cannot be run apart."""
    if not len(probes.points):
        return
    has_predictor = is_predictor(resolve_value(estimators[-1]))
    expected = model.inputs.join_features(probes.points, probes.expected)
    points = _decode_points(model.inputs, probes.points, np.nan)
    actual = _apply_transformers(estimators[:-1] if has_predictor else estimators, points)
    if actual is not None:  # Rounding can decide a tie in some rows.
        error = float(np.quantile(_compute_errors(to_dense(actual), expected), _UNION_QUANTILE))
        _require_within_bound("union", "transform", error)
    if has_predictor and model.outputs.predictor:
        _verify_predictor(estimators[-1], model.outputs.predictor, expected)


def _flatten_estimator(estimator: object) -> Iterator[Any]:
    """Yield the estimators in order, without the pipelines and searches around them."""
    if not isinstance(estimator, BaseEstimator):
        return
    if CONTAINERS.supports_class(stub := resolve_value(estimator)):
        for member in CONTAINERS.read_estimator(stub):
            yield from _flatten_estimator(member)
    elif (
        WRAPPERS.supports_class(stub) and len(members := WRAPPERS.read_estimator(stub).members) == 1
    ):
        *transformers, predictor = _flatten_estimator(members[0])
        yield from transformers
        # The memo makes the copy hold the last step in place of the whole pipeline.
        yield copy.deepcopy(estimator, {id(members[0]): predictor})
    else:
        yield estimator


def _apply_transformers(transformers: Sequence[Any], data: Any) -> Any:
    """Return the transformers' output, or None if one of them rejects its input."""
    with suppress(*_REJECTION_ERRORS):
        data = data.copy()  # A transformer with copy=False writes to its input.
        for transformer in transformers:
            data = transformer.transform(data)
        return data if hasattr(data, "tocsr") else np.ascontiguousarray(data)
    return None


def _decode_points(inputs: Inputs, points: Floats, missing_text: float | None) -> Any:
    """Return `points` as the estimator takes them: with text for codes, and with column names."""
    table = points.astype(object) if inputs.text_features else points
    for feature in inputs.text_features:
        texts = {UNKNOWN_CATEGORY: _UNKNOWN_TEXT, **dict(enumerate(feature.categories))}
        codes = points[:, feature.position].tolist()
        table[:, feature.position] = [texts.get(code, missing_text) for code in codes]
    if inputs.feature_names is None:
        return table
    with suppress(ImportError):
        import pandas as pd  # type: ignore[import-untyped]

        frame = pd.DataFrame(table, columns=list(inputs.feature_names), dtype=table.dtype)
        if not inputs.text_features:
            return frame
        text_names = frame.columns[[feature.position for feature in inputs.text_features]]
        return frame.astype(dict.fromkeys(frame.columns.difference(text_names), np.float64))
    return table


def _verify_input_steps(transformers: Sequence[Any], probes: Probes) -> Any:
    """Compare the steps before the Isomap, and return their live output, or None."""
    inputs, points = probes.model.inputs, probes.step_points
    if len(points):
        points = points[np.isfinite(inputs.transform(points)).all(axis=1)]
    if not len(points):
        return None
    errors, first_output = np.full(len(points), np.inf), None
    # We accept NaN and None as missing text, and a float32 category in either precision. The
    # estimator accepts only the form that it was fitted on, so one matching form is enough.
    for dtype, missing_text in (np.float64, np.nan), (np.float64, None), (np.float32, np.nan):
        rounded = to_dense(points.astype(dtype))
        output = _apply_transformers(transformers, _decode_points(inputs, rounded, missing_text))
        if output is None:
            continue
        first_output = output if first_output is None else first_output
        expected = inputs.transform(rounded)
        errors = np.minimum(errors, _compute_errors(to_dense(output), expected))
        if errors.max() <= BOUND:
            break
    if first_output is not None:
        _require_within_bound("pipeline before the Isomap", "transform", errors.max())
    return first_output


def _verify_isomap(
    estimators: Sequence[Any], model: FittedIsomap, probes: Probes, points: Any
) -> None:
    """Compare the Isomap, with any neighbors transformer, on `points` in its own space."""
    search = probes.search
    if search is None or model.inputs.steps:
        _, *arguments = get_search_arguments(model)
        search = SklearnSearch(Inputs(model.inputs.width), *arguments)
    points = points[::_ISOMAP_PROBE_STRIDE]
    if not points.shape[0]:
        return
    if isinstance(model.points, csr_array):
        points = csr_array(points)  # As in the reference. Dense queries break ties differently.
    expected = reference.compute_isomap_embedding(model, search(to_dense(points)))
    [rows] = np.nonzero(np.isfinite(expected).all(axis=1))
    if rows.size and (model.metric.traits.by_products or model.metric.traits.angular):
        rows = np.resize(rows, _BLAS_ROW_COUNT)
    if rows.size and (actual := _apply_transformers(estimators, points[rows])) is not None:
        # Relative to the widest component, as the live projection may run in float32.
        scale = model.embedding.std(axis=0).max() + abs(expected[rows]).max(axis=1, keepdims=True)
        _require_within_bound("Isomap", "transform", (abs(actual - expected[rows]) / scale).max())


def _verify_output_steps(estimators: Sequence[Any], model: FittedIsomap) -> None:
    """Compare the steps after the Isomap and the predictor, near the training embedding."""
    outputs, rng = replace(model.outputs, alignment=None), np.random.default_rng(0)
    embedding = rng.choice(model.embedding, _BLAS_ROW_COUNT)
    spreads = np.geomspace(1e-2, 3, len(embedding))[:, None] * model.embedding.std(axis=0)
    embedding = rng.normal(embedding, spreads)
    expected = outputs.transform(embedding)
    rows = np.isfinite(expected).all(axis=1)
    rows &= ~find_discontinuities(outputs.steps, embedding, is_inexact=True)
    if not rows.any():
        return
    expected, predictor = expected[rows], outputs.predictor
    actual = _apply_transformers(estimators[:-1] if predictor else estimators, embedding[rows])
    if actual is not None:
        error = float(_compute_errors(to_dense(actual), expected).max())
        _require_within_bound("pipeline after the Isomap", "transform", error)
    if predictor is not None:
        _verify_predictor(estimators[-1], predictor, expected)


def _verify_predictor(estimator: Any, predictor: Predictor, features: Floats) -> None:
    methods = ["predict", "predict_proba"][: len(predictor.description.shapes)]
    try:
        predictions = [getattr(estimator, method)(features) for method in methods]
    except _REJECTION_ERRORS:
        return
    error = measure_prediction_error(predictor, features, predictions, features.std(axis=0))
    _require_within_bound(predictor.description.estimator, " or ".join(methods), error)


def _compute_errors(actual: Floats, expected: Floats) -> Floats:
    if actual.shape != expected.shape:
        return np.full(len(expected), np.inf)
    return compute_relative_errors(actual, expected, np.nan_to_num(expected).std(axis=0))


def _require_within_bound(stage: str, method: str, error: float) -> None:
    if not error <= BOUND:
        raise ModelError(
            f"the converted {stage} differs from the estimator's own {method} by {error:.2g}, over "
            f"the bound of {BOUND:g}, so it has a parameter or a modified attribute that is not "
            "supported; fit it again, with default parameters where possible"
        )
