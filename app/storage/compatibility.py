"""Whether the callers of one version keep working when another version becomes active."""

import reprlib

from converter.model.info import ModelInfo


def find_breaking_change(active: ModelInfo, new: ModelInfo) -> str | None:
    """Return the first difference that makes a valid request fail, or changes a reply's shape.

    Parameters
    ----------
    active, new
        The descriptions of the active version and of its replacement.

    Returns
    -------
    str or None
        A phrase whose subject is the new version, or None if it is compatible.
    """
    return _find_input_change(active, new) or _find_output_change(active, new)


def _find_input_change(active: ModelInfo, new: ModelInfo) -> str | None:
    if new.n_features != active.n_features:
        return f"takes {new.n_features} features instead of {active.n_features}"
    if active.feature_names and not new.feature_names:
        return "has no feature names"
    for expected, actual in zip(active.feature_names or (), new.feature_names or (), strict=False):
        if actual != expected:
            return f"takes the feature {actual!r:.60} in place of {expected!r:.60}"
    names = active.feature_names or range(active.n_features)
    if required := _get_optional_features(active) - _get_optional_features(new):
        return f"rejects missing values in feature {names[min(required)]!r:.60}"
    active_texts = {feature.position: feature for feature in active.text_features}
    if retyped := active_texts.keys() ^ {feature.position for feature in new.text_features}:
        return f"changes feature {names[min(retyped)]!r:.60} between text and number"
    active_values, new_values = _get_allowed_values(active), _get_allowed_values(new)
    for index, allowed in new_values.items():
        if index not in active_values or not active_values[index] <= allowed:
            return f"accepts fewer categories in feature {names[index]!r:.60}"
    return None


def _find_output_change(active: ModelInfo, new: ModelInfo) -> str | None:
    if new.n_components != active.n_components:
        return f"has {new.n_components} components instead of {active.n_components}"
    before, after = active.prediction, new.prediction
    if before is None:
        return None
    if after is None:
        return "has no predictor"
    if after.task != before.task:
        return f"does {after.task} instead of {before.task}"
    if after.classes != before.classes:
        return (
            f"has the classes {reprlib.repr(after.classes)} "
            f"instead of {reprlib.repr(before.classes)}"
        )
    if after.n_targets != before.n_targets:
        return f"has n_targets={after.n_targets} instead of {before.n_targets}"
    if before.has_probabilities and not after.has_probabilities:
        return "gives no probabilities"
    return None


def _get_optional_features(info: ModelInfo) -> set[int]:
    """Return the indices of the features that may be missing."""
    if not info.allows_missing:
        return set()
    return set(range(info.n_features)) - set(info.required_features)


def _get_allowed_values(info: ModelInfo) -> dict[int, set[str | float]]:
    """Return, by feature index, the categories of each feature that rejects unknown ones."""
    allowed: dict[int, set[str | float]] = {
        feature.position: set(feature.values) for feature in info.discrete_features
    }
    for feature in info.text_features:
        if not feature.allows_unknown:
            allowed[feature.position] = set(feature.categories)
    return allowed
