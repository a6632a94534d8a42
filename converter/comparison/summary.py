"""Describe the changes between two versions in sentences, for `Changes.summary`."""

from converter.comparison.schema import Changes
from converter.model.info import ModelInfo

_MAX_LISTED_ITEMS = 5


def describe_interface_changes(changes: Changes, old: ModelInfo, new: ModelInfo) -> list[str]:
    """Describe the changes to inputs and outputs, which may break existing callers.

    Parameters
    ----------
    changes : Changes
        A report whose `features` and `components` are set.
    old, new : ModelInfo
        The two versions.

    Returns
    -------
    list of str
        One sentence, or none if the interface is unchanged.
    """
    clauses = []
    if features := changes.features:
        if features.count_before != features.count_after:
            clauses.append(f"takes {features.count_after} features, not {features.count_before}")
        if features.added:
            clauses.append(f"adds {_format_list([repr(name) for name in features.added])}")
        if features.removed and new.feature_names:
            clauses.append(f"drops {_format_list([repr(name) for name in features.removed])}")
        elif features.removed:
            clauses.append("has no feature names")
        if features.reordered:
            clauses.append("takes its features in another order")
    if old.allows_missing and not new.allows_missing:
        clauses.append("rejects missing values")
    if categories := _find_removed_categories(old, new):
        clauses.append(f"does not know {_format_list([f'{name!r:.40}' for name in categories])}")
    if components := changes.components:
        clauses.append(f"has {components.after} components, not {components.before}")
    before, after = old.prediction, new.prediction
    if (before and before.task) != (after and after.task):
        clauses.append(f"does {after.task}" if after else "has no predictor")
    elif before and after and before.classes != after.classes:
        clauses.append("has different classes")
    return [f"The new version {'; it '.join(clauses)}."] if clauses else []


def describe_embedding_changes(changes: Changes) -> list[str]:
    """Return sentences about the measured axes, displacement and predictions in `changes`."""
    clauses = [
        f"{'axes' if len(axes) > 1 else 'axis'} {_format_list(axes)} {verdict}"
        for verdict in ("flipped", "swapped", "changed")
        if (axes := [str(change.axis) for change in changes.axes if change.verdict == verdict])
    ]
    sentences = [
        f"Against version {changes.compared_with}, {'; '.join(clauses) or 'every axis is kept'}.",
        f"Points moved by {changes.difference:.0%} of the map's radius "
        f"({changes.aligned_difference:.0%} after the best alignment), "
        f"and keep {changes.neighbours_kept:.0%} of their neighbours.",
    ]
    if changes.predictions_changed is not None:
        sentences.append(f"{changes.predictions_changed:.1%} of predictions changed.")
    return sentences


def _find_removed_categories(old: ModelInfo, new: ModelInfo) -> list[str]:
    """Return the categories that only `old` knows, which the new training points cannot reveal."""
    new_categories = {name: set(values) for name, values in _get_categories_by_feature(new).items()}
    return [
        category
        for feature, categories in _get_categories_by_feature(old).items()
        if feature in new_categories
        for category in categories
        if category not in new_categories[feature]
    ]


def _get_categories_by_feature(info: ModelInfo) -> dict[str | int, tuple[str, ...]]:
    names = info.feature_names or range(info.n_features)
    return {names[feature.position]: feature.categories for feature in info.text_features}


def _format_list(items: list[str]) -> str:
    """Return text such as "a, b and c", which ends in "and 3 more" for a long list."""
    if len(items) > _MAX_LISTED_ITEMS:
        items = [*items[:_MAX_LISTED_ITEMS], f"{len(items) - _MAX_LISTED_ITEMS} more"]
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
