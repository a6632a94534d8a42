"""Read a LightGBM estimator from the text model in its pickled `Booster`.

The text is a header and then one block for each tree, all made of `key=value` lines. LightGBM's
`include/LightGBM/tree.h` defines the meaning of a tree's arrays.
"""

from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import require_indices
from converter.model.info import Prediction
from converter.model.predictors import LEAF, Predictor, Trees
from converter.model.scores import Activation, build_affine, chain_functions
from converter.reading import trees
from converter.reading.context import TransformerStub
from converter.reading.predictors import describe_classifier
from converter.reading.stubs import ObjectStub
from converter.reading.transformers import require_width

_FORMAT_VERSIONS = ("v2", "v3", "v4")
_IDENTITY_OBJECTIVES = (
    "custom",
    "fair",
    "huber",
    "mape",
    "quantile",
    "regression",
    "regression_l1",
)
_LOG_OBJECTIVES = ("gamma", "poisson", "tweedie")
# The fields of `decision_type`. The input is finite, so only a zero can count as missing.
_CATEGORICAL_MASK, _MISSING_TYPE_MASK, _ZERO_IS_MISSING = 0b0001, 0b1100, 0b0100


def read_estimator(model: TransformerStub) -> Predictor:
    """Convert an `LGBMClassifier` or an `LGBMRegressor`.

    Raises
    ------
    ModelError
        For linear trees, categorical splits, `zero_as_missing`, or an unsupported objective.
    """
    if (booster := model.get("_Booster")) is None:
        raise ModelError(f"the {model.class_name} is not fitted; call fit, then save it")
    text = booster["_handle" if "_handle" in booster else "handle"]
    header_text, *blocks = text.partition("\nend of trees\n")[0].split("\nTree=")
    header = _parse_fields(header_text)
    if header["version"] not in _FORMAT_VERSIONS:
        raise _make_refusal(model, f"format {header['version']!r:.20}", "LightGBM 4 or earlier")
    require_width(model.class_name, int(header["max_feature_idx"]) + 1, len(model.layout.sources))
    group_count = int(header["num_tree_per_iteration"])
    require_indices("the booster's number of outputs", np.array([group_count - 1]), len(blocks))
    if booster["best_iteration"] > 0:
        blocks = blocks[: booster["best_iteration"] * group_count]
    # A random forest averages its iterations.
    weight = group_count / len(blocks) if "average_output" in header else 1.0
    arrays = (_read_tree(model, _parse_fields(block), weight) for block in blocks)
    function = trees.sum_trees(arrays, np.zeros(group_count))

    objective = header.get("objective", "custom")
    if model.class_name == "LGBMClassifier":
        return _build_classifier(model, function, objective)
    description = Prediction(task="regression", estimator=model.class_name)
    if objective == "cross_entropy":
        return Predictor(description, chain_functions(function, Activation("sigmoid")))
    if objective not in _IDENTITY_OBJECTIVES + _LOG_OBJECTIVES:
        raise _make_refusal(model, f"the objective {objective!r:.40}", "objective='regression'")
    return Predictor(description, function, "exp" if objective in _LOG_OBJECTIVES else "identity")


def _build_classifier(model: ObjectStub, function: Trees, objective: str) -> Predictor:
    """`objective` is a name and its settings, such as "multiclassova num_class:3 sigmoid:1"."""
    labels = ObjectStub(model.name, state={"classes_": model["_le"].get_unresolved("classes_")})
    description = describe_classifier(labels, has_probabilities=True)
    name, *settings = objective.split()
    slope = float(dict(setting.partition(":")[::2] for setting in settings).get("sigmoid", 1))
    scaled = chain_functions(function, build_affine(slope * np.eye(function.groups)))
    if name == "multiclassova":  # Its probabilities are not normalized.
        return Predictor(description, chain_functions(scaled, Activation("sigmoid")))
    if name not in ("binary", "cross_entropy", "multiclass"):
        raise _make_refusal(model, f"the objective {name!r:.40}", "'binary' or 'multiclass'")
    return Predictor(description, function if slope == 1 else scaled, "softmax")


def _make_refusal(model: ObjectStub, feature: str, remedy: str) -> ModelError:
    return ModelError(
        f"an {model.class_name} with {feature} is not supported; fit it again with {remedy}"
    )


def _parse_fields(text: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in text.split("\n"))


def _read_tree(model: ObjectStub, fields: dict[str, str], weight: float) -> trees.TreeArrays:
    """The splits come first, and then the leaves. In the text, the child `~i` is leaf `i`."""

    def parse_array(key: str, dtype: type = np.int64) -> np.typing.NDArray[Any]:
        return np.array(fields.get(key, "").split(), dtype)

    decision_types, leaf_values = parse_array("decision_type"), parse_array("leaf_value", float)
    if fields.get("is_linear", "0") != "0":
        raise _make_refusal(model, "linear trees", "linear_tree=False")
    if (decision_types & _CATEGORICAL_MASK).any():
        raise _make_refusal(model, "categorical splits", "those columns one-hot encoded")
    if (decision_types & _MISSING_TYPE_MASK == _ZERO_IS_MISSING).any():
        raise _make_refusal(model, "zero_as_missing=True", "zero_as_missing=False")
    children = np.column_stack([parse_array("left_child"), parse_array("right_child")])
    split_count, leaf_count = len(children), len(leaf_values)
    children = np.where(children < 0, split_count + ~children, children)
    # The graph compares in float32. Rounding both sides keeps `x <= threshold` true where it was.
    with np.errstate(over="ignore"):
        thresholds = parse_array("threshold", float).astype(np.float32)
    return trees.TreeArrays(
        np.vstack([children, np.full((leaf_count, 2), LEAF)]),
        np.pad(parse_array("split_feature"), (0, leaf_count)),
        np.pad(thresholds, (0, leaf_count)),
        weight * np.pad(leaf_values, (split_count, 0))[:, None],
    )
