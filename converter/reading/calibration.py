"""Readers of `CalibratedClassifierCV` and the threshold classifiers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.predictors import DecisionFunction
from converter.model.scores import (
    Activation,
    Concatenation,
    PiecewiseLinear,
    build_affine,
    chain_functions,
)
from converter.model.steps import Function, Rescale
from converter.reading.predictors import describe_classifier
from converter.reading.responses import (
    COMPLEMENT_AND_PROBABILITY,
    Responses,
    average_functions,
    select_columns,
)
from converter.reading.stubs import ObjectStub, format_value, resolve_items, resolve_value
from converter.system.containers import make_corruption_error

_TEMPERATURE_OFFSET = 1e-12  # Releases before 1.10 add it to a probability before the logarithm.
# The metrics whose `pos_label` defaults to 1. In the others it is absent or None.
_METRICS_WITH_POSITIVE_LABEL = (
    *("average_precision_score", "f1_score", "fbeta_score", "jaccard_score"),
    *("precision_score", "recall_score"),
)


def list_calibrated_estimators(model: ObjectStub) -> list[Any]:
    """Return the classifier of each fold."""
    return [
        fold.get_unresolved("base_estimator" if "base_estimator" in fold else "estimator")
        for fold in resolve_items(model["calibrated_classifiers_"])
    ]


def read_calibration(model: ObjectStub, members: Sequence[Responses]) -> Responses:
    """Convert a `CalibratedClassifierCV`: the mean of its folds' calibrated probabilities."""
    description = describe_classifier(model)
    classes = description.classes or ()
    folds = [
        _calibrate_fold(fold, member, classes, model.release)
        for fold, member in zip(
            resolve_items(model["calibrated_classifiers_"]), members, strict=True
        )
    ]
    probabilities = average_functions(folds, len(classes))
    return Responses(description, members[0].width, probabilities, probabilities)


def _calibrate_fold(
    fold: ObjectStub, member: Responses, classes: tuple[object, ...], release: tuple[int, ...]
) -> DecisionFunction:
    # From 1.10 on, probabilities are preferred, and a sigmoid is applied to their logits.
    uses_logits = release >= (1, 10)
    methods = ["decision_function", "predict_proba"]
    method, function = member.choose_method(*(methods[::-1] if uses_logits else methods))
    is_probability, calibrators = method == "predict_proba", resolve_items(fold["calibrators"])
    if fold["method"] == "temperature":
        count, epsilon = len(classes), member.epsilon
        if not is_probability:
            logits = chain_functions(function, *([build_affine([[-1, 1]])] if count == 2 else []))
        elif uses_logits:
            logits = chain_functions(function, _build_clipped_log(count, epsilon))
        else:
            shift = Rescale(np.ones(count), np.full(count, _TEMPERATURE_OFFSET))
            logits = chain_functions(function, shift, Function("log"))
        scale = Rescale(np.full(count, calibrators[0].get_float64("beta_")), np.zeros(count))
        return chain_functions(logits, scale, Activation("softmax"))

    count = len(calibrators)
    if is_probability and len(member.classes) == 2:
        function = chain_functions(function, select_columns([1], 2))
    elif (column_count := function.compute_output_width(member.width)) > count:
        # With decision_function_shape="ovo", scikit-learn ignores the surplus columns.
        function = chain_functions(function, select_columns(range(count), column_count))
    if fold["method"] == "isotonic":
        knots, values = (
            [calibrator.get_float64(name) for calibrator in calibrators]
            for name in ("X_thresholds_", "y_thresholds_")
        )
        sizes = np.array(list(map(len, knots)))
        curves = PiecewiseLinear(sizes, np.concatenate(knots), np.concatenate(values))
        function = chain_functions(function, curves)
    elif fold["method"] == "sigmoid":
        if is_probability and uses_logits:
            function = chain_functions(function, _build_logit(count, member.epsilon))
        slopes, intercepts = (
            -np.array([calibrator.get_float64(name).item() for calibrator in calibrators])
            for name in ("a_", "b_")
        )
        function = chain_functions(function, Rescale(slopes, intercepts), Activation("sigmoid"))
    else:
        raise make_corruption_error(f"a calibration has method={format_value(fold['method'])}")
    if len(classes) == 2:
        return chain_functions(function, COMPLEMENT_AND_PROBABILITY)
    # A fold may lack a class, whose probability is then 0.
    scatter = np.eye(len(classes))[[classes.index(label) for label in member.classes[:count]]]
    return chain_functions(function, build_affine(scatter), Activation("normalize_or_uniform"))


def _build_clipped_log(count: int, epsilon: float, complement: bool = False) -> DecisionFunction:
    """Return `log(p)`, or `log(1 - p)` if `complement`, for `p` clipped inside (0, 1)."""
    scale, offset = (-1.0, 1.0) if complement else (1.0, 0.0)
    clip = Rescale(np.full(count, scale), np.full(count, offset), (epsilon, 1 - epsilon))
    return chain_functions(clip, Function("log"))


def _build_logit(count: int, epsilon: float) -> DecisionFunction:
    logs = tuple(_build_clipped_log(count, epsilon, complement) for complement in (False, True))
    difference = build_affine(np.vstack([np.eye(count), -np.eye(count)]))
    return chain_functions(Concatenation(logs), difference)


def list_threshold_estimator(model: ObjectStub) -> list[Any]:
    """Return the classifier. A `FixedThresholdClassifier` around a fitted one needs no fit."""
    is_prefit = model.class_name == "FixedThresholdClassifier" and "estimator_" not in model
    return [model.get_unresolved("estimator" if is_prefit else "estimator_")]


def read_threshold(model: ObjectStub, members: Sequence[Responses]) -> Responses:
    """Convert a fixed or a tuned threshold. It changes the labels, and not the probabilities."""
    [member] = members
    if len(member.classes) != 2:
        raise make_corruption_error(f"the {model.class_name} has {len(member.classes)} classes")
    if (method := model["response_method"]) == "auto":
        method, function = member.choose_method("predict_proba", "decision_function")
    else:
        method, function = member.choose_method(method)
    if model.class_name == "FixedThresholdClassifier":
        threshold, positive_label = model["threshold"], model["pos_label"]
    else:
        threshold, positive_label = model["best_threshold_"], _read_scorer_label(model)
    if threshold == "auto":
        threshold = 0.5 if method == "predict_proba" else 0
    index = 1 if positive_label is None else member.classes.index(positive_label)
    weights = np.eye(2)[:, [index]] if method == "predict_proba" else [[2 * index - 1]]
    is_positive = chain_functions(
        function, build_affine(weights, -float(threshold)), Activation("nonnegative")
    )
    one_hot = COMPLEMENT_AND_PROBABILITY if index else build_affine([[1, -1]], [0, 1])
    return replace(member, scores=chain_functions(is_positive, one_hot))


def _read_scorer_label(model: ObjectStub) -> Any:
    scorer = model["_curve_scorer"]
    if "pos_label" in scorer["_kwargs"]:
        return resolve_value(scorer["_kwargs"]["pos_label"])
    metric = scorer["_score_func"]
    if metric.package != "sklearn":
        raise ModelError(
            f"the {model.class_name} takes its positive class from the signature of "
            f"{metric.name!r:.80}, which cannot be read; replace it with FixedThresholdClassifier("
            "tuned.estimator_, threshold=tuned.best_threshold_, pos_label=...), which needs no fit"
        )
    return 1 if metric.class_name in _METRICS_WITH_POSITIVE_LABEL else None
