"""Convert scikit-learn's decision trees and tree ensembles to `Trees`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, Indices, require_array, require_indices
from converter.model.predictors import LEAF, Trees
from converter.reading.stubs import ObjectStub, resolve_items, to_floats
from converter.system.containers import make_corruption_error

# A small pickle can reference one large tree any number of times.
MAX_TREES = 2**16
MAX_VALUES = 2**24  # in all nodes; skl2onnx needs about 300 bytes for each
# `contamination` can put a training row exactly on the threshold, where it is an inlier.
_INLIER_MARGIN = 1e-6
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_SINGLE_TREE_PREFIXES = ("DecisionTree", "ExtraTreeClassifier", "ExtraTreeRegressor")


class TreeArrays(NamedTuple):
    """The nodes of one tree, as in `Trees`."""

    children: Indices
    features: Indices
    thresholds: Floats
    values: Floats


def read_forest(model: ObjectStub) -> Trees:
    """Convert a single tree or a forest. A classifier's leaves hold class probabilities."""
    _require_numeric_splits(model)
    trees = _collect_trees(_read_tree(member["tree_"]) for member in _iterate_members(model))
    if "classes_" in model:
        trees = [
            tree._replace(values=tree.values / tree.values.sum(1, keepdims=True)) for tree in trees
        ]
    return _concatenate_trees(trees, 1)


def read_gradient_boosting(model: ObjectStub) -> Trees:
    """Convert a `GradientBoostingClassifier` or regressor to trees that give its raw scores."""
    trees = _collect_trees(_read_tree(member["tree_"]) for member in _iterate_members(model))
    n_classes, init = len(model.get("classes_", ())), model["init_"]
    if isinstance(init, str):  # "zero"
        baseline = np.zeros(n_classes if n_classes > 2 else 1)
    elif n_classes:
        epsilon = float(np.finfo(np.float64 if model.release >= (1, 8) else np.float32).eps)
        log_priors = np.log(init.get_float64("class_prior_").clip(epsilon))
        if model.release >= (1, 4):  # A calibration of the raw scores depends on this shift.
            log_priors -= log_priors.mean()
        baseline = log_priors if n_classes > 2 else log_priors[1:] - log_priors[0]
    else:
        baseline = init.get_float64("constant_").ravel()
    # The raw score of the exponential loss is half of the log-odds.
    learning_rate = float(model["learning_rate"]) * (2 if model["loss"] == "exponential" else 1)
    return _combine_boosted_trees(trees, learning_rate, baseline)


def read_histogram_boosting(model: ObjectStub) -> Trees:
    """Convert a `HistGradientBoostingClassifier` or regressor to trees that give its raw scores."""
    _require_numeric_splits(model)
    stages = resolve_items(model["_predictors"])
    members = _limit_tree_count(member for stage in stages for member in resolve_items(stage))
    trees = _collect_trees(_read_histogram_nodes(member["nodes"]) for member in members)
    return _combine_boosted_trees(trees, 1, model.get_float64("_baseline_prediction").ravel())


def sum_trees(trees: Iterable[TreeArrays], baseline: Floats) -> Trees:
    """Return `baseline` (K,) plus the sum of the trees. Tree `i` adds to output `i % K`."""
    return _combine_boosted_trees(_collect_trees(_limit_tree_count(trees)), 1, baseline)


def read_isolation_forest(model: ObjectStub) -> Trees:
    """Convert an `IsolationForest` to trees whose score is positive for an inlier.

    Its anomaly score is `2 ** -(mean path length / expected path length)`, so the threshold on
    that score is one on the mean path length.
    """
    sample_count = np.array(model["max_samples_"])
    threshold = -_estimate_path_length(sample_count) * np.log2(-model.get_float64("offset_"))
    is_subsampled = model["_max_features"] != model["n_features_in_"]

    def read_member(member: ObjectStub, features: Indices) -> TreeArrays:
        tree = _read_tree(member["tree_"])
        lengths = _estimate_path_length(member["tree_"]["nodes"]["n_node_samples"])
        depths = np.zeros(len(lengths))
        for node in np.flatnonzero(tree.children[:, 0] != LEAF):  # Parents precede their children.
            depths[tree.children[node]] = depths[node] + 1
        return tree._replace(
            features=features[tree.features.clip(0)] if is_subsampled else tree.features,
            values=(depths + lengths - threshold + _INLIER_MARGIN)[:, None],
        )

    features = resolve_items(model["estimators_features_"])
    return _concatenate_trees(
        _collect_trees(map(read_member, _iterate_members(model), features)), 1
    )


def _estimate_path_length(sample_counts: Indices) -> Floats:
    """Return the mean depth of an unsuccessful search in a binary tree of so many samples."""
    counts = np.maximum(sample_counts, 2.0)
    lengths = 2 * (np.log(counts - 1) + np.euler_gamma - (counts - 1) / counts)
    return np.asarray(np.where(sample_counts > 2, lengths, sample_counts == 2))


def compute_importances(model: ObjectStub) -> Floats:
    """Compute `feature_importances_`, which is a property and so is not saved.

    Raises
    ------
    ModelError
        If `model` is not a tree, a forest or a `GradientBoosting` estimator.
    """
    name = model.class_name
    if not name.startswith(("DecisionTree", "ExtraTree", "RandomForest", "GradientBoosting")):
        raise ModelError(
            f"a SelectFromModel of a {name} is not supported; "
            "select the columns yourself and fit the rest again"
        )
    importances = np.zeros(int(model["n_features_in_"]))
    for nodes in (member["tree_"]["nodes"] for member in _iterate_members(model)):
        weights, is_split = nodes["weighted_n_node_samples"], nodes["left_child"] != LEAF
        impurity, splits = weights * nodes["impurity"], nodes[is_split]
        require_indices("a tree's features", splits["feature"], len(importances))
        gains = (
            impurity[is_split] - impurity[splits["left_child"]] - impurity[splits["right_child"]]
        )
        if gains.sum() > 0:
            scale = weights[0] if name.startswith("GradientBoosting") else gains.sum()
            importances += np.bincount(splits["feature"], gains, len(importances)) / scale
    return importances / (importances.sum() or 1)


def _require_numeric_splits(model: ObjectStub) -> None:
    if model.get("is_categorical_") is not None:
        raise ModelError(
            f"a {model.class_name} with categorical features is not supported; "
            "fit it again without categorical_features"
        )


def _iterate_members(model: ObjectStub) -> Iterator[Any]:
    """Yield the tree estimators of an ensemble, or `model` itself if it is one tree."""
    if "tree_" in model or model.class_name.startswith(_SINGLE_TREE_PREFIXES):
        return iter([model])
    rows = resolve_items(model["estimators_"])  # a matrix in gradient boosting
    return _limit_tree_count(
        member
        for row in rows
        for member in (resolve_items(row) if isinstance(row, list) else [row])
    )


def _limit_tree_count(trees: Iterable[Any]) -> Iterator[Any]:
    for index, tree in enumerate(trees):
        if index == MAX_TREES:
            raise ModelError(f"the model has over {MAX_TREES:,} trees; fit fewer")
        yield tree


def _read_tree(tree: ObjectStub) -> TreeArrays:
    nodes, values = tree["nodes"], to_floats(tree["values"])
    require_array("a tree's values", values, len(nodes), None, None)
    children = np.column_stack([nodes["left_child"], nodes["right_child"]])
    values = values.reshape(len(nodes), -1)
    return TreeArrays(children, nodes["feature"], nodes["threshold"], values)


def _read_histogram_nodes(nodes: Any) -> TreeArrays:
    children = np.column_stack([nodes["left"], nodes["right"]]).astype(np.int64)
    children[nodes["is_leaf"] != 0] = LEAF
    values = nodes["value"][:, None]
    return TreeArrays(children, nodes["feature_idx"], nodes["num_threshold"], values)


def _collect_trees(trees: Iterable[TreeArrays]) -> list[TreeArrays]:
    """Consume `trees`, and stop with an error as soon as they exceed `MAX_VALUES`."""
    collected, value_count = [], 0
    for tree in trees:
        collected.append(tree)
        value_count += tree.values.size
        if value_count > MAX_VALUES:
            raise ModelError(
                f"the predictor's trees have over {MAX_VALUES:,} values (nodes times classes); "
                "fit fewer or shallower trees"
            )
    if not collected:
        raise make_corruption_error("the predictor has no trees")
    return collected


def _combine_boosted_trees(
    trees: list[TreeArrays], learning_rate: float, baseline: Floats
) -> Trees:
    """Express `baseline + learning_rate * sum` as a mean, with `baseline` in the first stage."""
    group_count = len(baseline)
    stage_count = len(trees) / group_count
    offsets = np.append(baseline, np.zeros(len(trees) - group_count))
    scaled_trees = [
        tree._replace(values=stage_count * (offset + learning_rate * tree.values))
        for tree, offset in zip(trees, offsets, strict=True)
    ]
    return _concatenate_trees(scaled_trees, group_count)


def _concatenate_trees(trees: list[TreeArrays], group_count: int) -> Trees:
    children, features, thresholds, values = map(np.concatenate, zip(*trees, strict=True))
    is_leaf = children[:, 0] == LEAF
    return Trees(
        sizes=np.array([len(tree.values) for tree in trees]),
        children=children.astype(np.int64),
        features=np.where(is_leaf, 0, features).astype(np.int64),
        thresholds=thresholds.astype(np.float64).clip(-_FLOAT32_MAX, _FLOAT32_MAX),
        values=np.where(is_leaf[:, None], values, 0.0),
        groups=group_count,
    )
