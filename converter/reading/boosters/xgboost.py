"""Read an XGBoost estimator from the JSON or UBJSON snapshot in its pickled `Booster`.

The snapshot's "Model" follows XGBoost's `doc/model.schema`.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import require_indices
from converter.model.info import Prediction
from converter.model.predictors import LEAF, Link, Predictor, Trees
from converter.model.scores import Activation, chain_functions
from converter.reading import trees
from converter.reading.boosters.ubjson import parse_ubjson
from converter.reading.context import TransformerStub, is_nan
from converter.reading.predictors import describe_classifier
from converter.reading.stubs import ObjectStub, format_value, resolve_bytes
from converter.reading.transformers import require_width
from converter.system.containers import make_corruption_error

# The function that each objective applies to the sum of the leaves.
_REGRESSION_LINKS = {
    **dict.fromkeys(["reg:absoluteerror", "reg:linear", "reg:pseudohubererror"], "identity"),
    **dict.fromkeys(["reg:quantileerror", "reg:squarederror", "reg:squaredlogerror"], "identity"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie"], "exp"),
    **dict.fromkeys(["binary:logistic", "reg:logistic"], "sigmoid"),
}
_BINARY_LINKS = dict.fromkeys(["binary:logistic", "reg:logistic"], "sigmoid")
_MULTICLASS_LINKS = dict.fromkeys(["multi:softmax", "multi:softprob"], "softmax")
# Any other field may change the predictions.
_MODEL_FIELDS = "cats gbtree_model_param iteration_indptr tree_info trees weight_drop"
_TREE_FIELDS = """base_weights categories categories_nodes categories_segments categories_sizes
    default_left id leaf_child_counts left_children loss_changes parents right_children
    split_conditions split_indices split_type sum_hessian tree_param"""


def read_estimator(model: TransformerStub) -> Predictor:
    """Convert an `XGBClassifier`, an `XGBRegressor` or their random forest forms.

    Raises
    ------
    ModelError
        For a linear booster, categorical splits, vector leaves, or an unsupported objective.
    """
    if model["missing"] is not None and not is_nan(model["missing"]):
        raise _make_refusal(model, f"missing={format_value(model['missing'])}", "missing=numpy.nan")
    if model.layout.is_sparse:  # XGBoost treats the zeros of a sparse matrix as missing.
        raise _make_refusal(model, "sparse input", "sparse_output=False in the encoders")
    learner = _parse_snapshot(model)["learner"]
    parameters, objective = learner["learner_model_param"], learner["objective"]["name"]
    require_width(model.class_name, parameters["num_feature"], len(model.layout.sources))
    target_count = int(parameters.get("num_target", 1))
    if model.class_name.endswith("Classifier"):
        description = _describe_classifier(model, target_count)
        links = _BINARY_LINKS if len(description.classes or ()) == 2 else _MULTICLASS_LINKS
    else:
        n_targets = target_count if target_count > 1 else None
        description = Prediction(task="regression", estimator=model.class_name, n_targets=n_targets)
        links = _REGRESSION_LINKS
    if (link := links.get(objective)) is None:
        raise _make_refusal(model, f"objective={objective!r:.40}", f"one of {', '.join(links)}")

    # `base_score` is in the units of the prediction, except for softmax. Since 3.1 it is a list.
    baseline = np.array(parameters["base_score"].strip("[]").split(","), np.float64)
    if link == "sigmoid":
        baseline = np.log(baseline / (1 - baseline))
    elif link == "exp":
        baseline = np.log(baseline)
    group_count = max(target_count, int(parameters["num_class"]))
    require_indices("the booster's number of outputs", np.array([group_count]), trees.MAX_TREES)
    function = _read_trees(model, learner, baseline + np.zeros(group_count))
    if description.classes:
        return Predictor(description, function, "softmax")
    if link == "sigmoid":
        return Predictor(description, chain_functions(function, Activation("sigmoid")))
    output_link: Link = "exp" if link == "exp" else "identity"
    return Predictor(description, function, output_link)


def _make_refusal(model: ObjectStub, feature: str, remedy: str) -> ModelError:
    return ModelError(
        f"an {model.class_name} with {feature} is not supported; fit it again with {remedy}"
    )


def _parse_snapshot(model: ObjectStub) -> Any:
    if model.get("_Booster") is None:
        raise ModelError(f"the {model.class_name} is not fitted; call fit, then save it")
    content = resolve_bytes(model["_Booster"].get_unresolved("handle"))
    if not content.startswith(b"{"):
        raise _make_refusal(model, "the binary format of old releases", "XGBoost 1.3 or later")
    return (json.loads(content) if content.startswith(b'{"') else parse_ubjson(content))["Model"]


def _describe_classifier(model: ObjectStub, target_count: int) -> Prediction:
    if target_count > 1:
        raise _make_refusal(model, "several labels for each row", "one label")
    if "_le" in model:  # Releases before 1.6 encode the labels.
        classes = model["_le"]["classes_"]
    else:
        classes = range(min(int(model["n_classes_"]), trees.MAX_TREES))
    return describe_classifier(ObjectStub(model.name, state={"classes_": list(classes)}), True)


def _read_trees(model: ObjectStub, learner: Any, baseline: Any) -> Trees:
    booster = learner["gradient_booster"]
    if booster["name"] not in ("gbtree", "dart"):
        raise _make_refusal(model, f"booster={booster['name']!r:.40}", "booster='gbtree'")
    ensemble = booster.get("gbtree", booster)["model"]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in ensemble["trees"]):
        raise _make_refusal(model, "vector leaves", "multi_strategy='one_output_per_tree'")
    _require_known_fields(model, ensemble, _MODEL_FIELDS)
    group_count, tree_count = len(baseline), len(ensemble["trees"])
    if (best_iteration := learner["attributes"].get("best_iteration")) is not None:
        forest_size = ensemble["gbtree_model_param"].get("num_parallel_tree")
        forest_size = int(forest_size or model.get("num_parallel_tree") or 1)
        tree_count = min(tree_count, (int(best_iteration) + 1) * group_count * forest_size)
    weights = ensemble.get("weight_drop", booster.get("weight_drop", ()))  # DART scales its trees.
    weights = weights if len(weights) else np.ones(tree_count)
    # `Trees` takes the groups in rotation, and a boosted forest has each group's trees together.
    groups = np.asarray(ensemble["tree_info"][:tree_count], np.int64)
    order = groups.argsort(kind="stable").reshape(group_count, -1).T
    if (groups[order] != np.arange(group_count)).any():
        raise make_corruption_error("the booster's outputs have unequal numbers of trees")
    arrays = (_read_tree(model, ensemble["trees"][i], float(weights[i])) for i in order.ravel())
    return replace(trees.sum_trees(arrays, baseline), splits_at_samples=True)


def _read_tree(model: ObjectStub, tree: Any, weight: float) -> trees.TreeArrays:
    if np.any(tree.get("split_type", 0)):
        raise _make_refusal(model, "categorical splits", "those columns one-hot encoded")
    _require_known_fields(model, tree, _TREE_FIELDS)
    children = np.column_stack([tree["left_children"], tree["right_children"]]).astype(np.int64)
    require_indices("a tree's children", children.ravel() - LEAF, len(children) - LEAF)
    # Pruning leaves unreachable nodes in the arrays.
    nodes = np.union1d(children[children != LEAF], [0])
    children = np.where(children == LEAF, LEAF, nodes.searchsorted(children))[nodes]
    # A leaf keeps its value in `split_conditions`. A split tests `float32(x) < condition`.
    conditions = np.asarray(tree["split_conditions"], np.float32)[nodes]
    return trees.TreeArrays(
        children,
        np.asarray(tree["split_indices"], np.int64)[nodes],
        np.nextafter(conditions, np.float32(-np.inf)),
        weight * conditions[:, None].astype(np.float64),
    )


def _require_known_fields(model: ObjectStub, fields: dict[str, Any], known_names: str) -> None:
    if unknown_names := fields.keys() - known_names.split():
        raise ModelError(
            f"the {model.class_name}'s trees have the unknown field {min(unknown_names)!r:.60}, "
            "which may change their output; upgrade isomap-service, or fit with XGBoost 3.5 or "
            "earlier"
        )
