"""Readers of feature selectors. scikit-learn's own code computes each mask from checked arrays."""

from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, require_array
from converter.model.steps import Select, Step
from converter.model.steps.base import set_fitted_attributes
from converter.reading.stubs import ObjectStub, format_value, to_floats
from converter.reading.trees import compute_importances

UNIVARIATE_PARAMETERS = ("alpha", "k", "mode", "param", "percentile")
_L1_THRESHOLD = 1e-5  # the default threshold of SelectFromModel for an L1-penalized estimator


def read_variance_threshold(selector: ObjectStub) -> list[Step]:
    """Convert a `VarianceThreshold`."""
    # With a Python float, float32 variances are compared in float32, as they were in the fit.
    return [Select(selector.get_floats("variances_") > float(selector["threshold"]))]


def read_support_mask(selector: ObjectStub) -> list[Step]:
    """Convert a selector that saves its mask as `support_`."""
    return [Select(selector.get_floats("support_") != 0)]


def read_univariate_selector(selector: ObjectStub) -> list[Step]:
    """Convert `SelectKBest` or another selector that filters by `scores_` or `pvalues_`."""
    from sklearn import feature_selection

    parameters = {
        name: _get_scalar(selector, name) for name in UNIVARIATE_PARAMETERS if name in selector
    }
    p_values = None if selector["pvalues_"] is None else selector.get_floats("pvalues_")
    rebuilt = getattr(feature_selection, selector.class_name)(**parameters)
    set_fitted_attributes(rebuilt, scores_=selector.get_floats("scores_"), pvalues_=p_values)
    return [Select(rebuilt.get_support())]


def get_base_estimator(selector: ObjectStub) -> Any:
    """Return the fitted estimator of a `SelectFromModel`, which may have `prefit=True`."""
    return selector["estimator_" if "estimator_" in selector else "estimator"]


def read_select_from_model(selector: ObjectStub) -> list[Step]:
    """Convert a `SelectFromModel` around one of scikit-learn's linear models or trees."""
    from sklearn.feature_selection import SelectFromModel
    from sklearn.linear_model import Ridge

    estimator = get_base_estimator(selector)
    if estimator.package != "sklearn":
        raise ModelError(
            f"a SelectFromModel of {estimator.name!r} is not supported; "
            "select the columns yourself and fit the rest again"
        )
    importances = _read_importances(estimator)
    require_array("a selector's importances", importances, *[None] * min(importances.ndim, 2))
    if (threshold := _get_scalar(selector, "threshold")) is None:
        threshold = _L1_THRESHOLD if _is_l1_penalized(estimator, selector.release) else "mean"
    surrogate = set_fitted_attributes(Ridge(), coef_=importances)
    rebuilt = SelectFromModel(
        surrogate,
        threshold=threshold,
        norm_order=_get_scalar(selector, "norm_order"),
        max_features=_get_scalar(
            selector, "max_features_" if "max_features_" in selector else "max_features"
        ),
    )
    return [Select(set_fitted_attributes(rebuilt, estimator_=surrogate).get_support())]


def _read_importances(estimator: ObjectStub) -> Floats:
    if "coef_" in estimator:
        return estimator.get_floats("coef_")
    if estimator.get("kernel") == "linear" and len(estimator["dual_coef_"]) == 1:
        return estimator.get_floats("dual_coef_") @ estimator.get_floats("support_vectors_")
    return compute_importances(estimator)


def _is_l1_penalized(estimator: ObjectStub, release: tuple[int, ...]) -> bool:
    """Apply the rule of `_calculate_threshold` in that release of scikit-learn."""
    name = estimator.class_name
    if estimator.get("penalty") == "l1" or "Lasso" in name:
        return True
    uses_l1_ratio = (
        (name.startswith("ElasticNet") and release >= (1, 1, 2))
        or (name.startswith("MultiTaskElasticNet") and (1, 1, 2) <= release < (1, 7))
        or (name.startswith("LogisticRegression") and release >= (1, 8))
    )
    l1_ratio = estimator.get("l1_ratio_" if name.endswith("CV") else "l1_ratio")
    return (
        uses_l1_ratio
        and isinstance(l1_ratio, int | float | np.ndarray)
        and np.allclose(to_floats(l1_ratio), 1)
    )


def _get_scalar(selector: ObjectStub, name: str) -> Any:
    value = selector[name]
    if not isinstance(value, str | int | float | None):
        raise ModelError(
            f"the {selector.class_name}'s {name} must be a number or a string; "
            f"got {format_value(value)}. Fit it again"
        )
    return value
