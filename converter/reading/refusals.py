"""Error messages for saved objects that have no Isomap, or an unsupported step.

A remedy must never change the answers silently. An object around a model can change its input or
its output, so the model inside is not offered as a replacement.
"""

from itertools import islice
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.reading.context import PipelineContext
from converter.reading.isomaps import GRAPH_TRANSFORMERS, ISOMAPS
from converter.reading.stubs import ObjectStub, get_type_name, resolve_value
from converter.reading.transformers import CONTAINERS, TRANSFORMERS, holds_isomap, iterate_nested
from converter.reading.wrappers import is_predictor
from converter.tables.messages import format_names

_MAX_INSPECTED_MEMBERS = 1000
_MAX_LISTED_MEMBERS = 8


def is_model_class(value: object) -> bool:
    """Return whether `value` is the stub of an Isomap, or of a supported container of one."""
    return ISOMAPS.supports_class(value) or CONTAINERS.supports_class(value)


def advise_slicing(root: Any) -> str | None:
    """Say which slice of the pipeline `root` has the Isomap and no unsupported step, if any has."""
    if get_type_name(root) != "Pipeline":
        return None
    kept_ids = set(map(id, CONTAINERS.read_estimator(root)))  # This omits samplers.
    steps = [step if id(step) in kept_ids else None for _, step in root["steps"]]
    index = next((index for index, step in enumerate(steps) if holds_isomap(step)), None)
    unsupported = [index for index, step in enumerate(steps) if not _is_supported(step)]
    if index is None or index in unsupported:
        return None
    start = max((each + 1 for each in unsupported if each < index), default=0)
    stop = min((each for each in unsupported if each > index), default="")
    return (
        f"save pipeline[{start or ''}:{stop}], which needs no refit, and apply the other steps "
        "in your own code"
    )


def _is_supported(step: Any) -> bool:
    tables = GRAPH_TRANSFORMERS, ISOMAPS, TRANSFORMERS
    return all(
        is_predictor(each) or any(table.supports_class(each) for table in tables)
        for each in iterate_nested(step, PipelineContext())
    )


def explain_missing_isomap(values: list[Any]) -> ModelError:
    """Return an error that says what was saved instead of a supported model.

    Parameters
    ----------
    values
        The resolved steps of a pipeline that has no Isomap, or the one object that was saved.
    """
    for value in values:
        if error := _explain_subclass(value) or _explain_nested_model(value):
            return error
    if len(values) > 1:
        class_names = format_names([get_type_name(step) for step in values])
        return ModelError(
            f"no step is an Isomap: there are {class_names}; give a Pipeline that holds one"
        )
    [value] = values
    if isinstance(value, np.ndarray):
        return ModelError("this is an array, not an Isomap; save the estimator, not its output")
    name = value.name if isinstance(value, ObjectStub) else get_type_name(value)
    return ModelError(
        f"this is not an Isomap but a {name!r}; give a fitted Isomap, or a Pipeline that holds one"
    )


def _explain_subclass(value: Any) -> ModelError | None:
    if not isinstance(value, ObjectStub) or is_model_class(value):
        return None
    if "dist_matrix_" not in value and "steps" not in value:
        return None
    base = "Isomap" if "dist_matrix_" in value else "Pipeline"
    return ModelError(
        f"{value.name!r} is a subclass or a copy of {base}, and its own code cannot be "
        f"converted; fit scikit-learn's {base} itself"
    )


def _explain_nested_model(holder: Any) -> ModelError | None:
    members = {
        accessor: resolve_value(member)
        for accessor, member in _list_members(holder)
        if _is_estimator(member)
    }
    accessor = next((key for key, member in members.items() if is_model_class(member)), None)
    if accessor is None or TRANSFORMERS.supports_class(holder) or is_predictor(holder):
        return None
    if isinstance(holder, ObjectStub) and holder.package != "collections":
        return ModelError(
            f"{holder.name!r} wraps a model, and is not supported. The model inside gives "
            "different answers without it, so do not upload that instead. Fit a Pipeline whose "
            "last step is a supported predictor, or one that ends with the Isomap and fit the "
            f"{holder.class_name} on its embeddings in your own code"
        )
    del members[accessor]
    problem = f"this is a {get_type_name(holder)!r} that holds a model at {accessor}"
    others = list(islice(members.items(), _MAX_LISTED_MEMBERS))
    if not others:
        return ModelError(
            f"{problem}; save that model on its own, and keep applying the other values, such as "
            "a threshold, in your own code"
        )
    names = ", ".join(f"a {get_type_name(member):.40} at {key}" for key, member in others)
    # The order in the example is a guess from the classes.
    before = [key for key, member in others if TRANSFORMERS.supports_class(member)]
    after = [key for key, member in others if is_predictor(member)]
    example = ", ".join(f"saved{key}" for key in (*before, accessor, *after))
    return ModelError(
        f"{problem}, and also {names}. Put the fitted steps in one Pipeline, in the order in which "
        f"the data passes them, and save that, as in make_pipeline({example}). Without the steps "
        "before it, the model gives wrong coordinates for raw points. Leave out any object that "
        "decodes, rescales or calibrates the predictions, and keep applying it in your own code"
    )


def _list_members(holder: Any) -> list[tuple[str, Any]]:
    """Return the items or attributes of `holder`, each with the Python syntax that accesses it."""
    match holder:
        case dict():
            members = ((f"[{key!r:.50}]", member) for key, member in holder.items())
        case list() | tuple():
            members = ((f"[{index}]", member) for index, member in enumerate(holder))
        case ObjectStub(state=dict() as state):
            members = ((f".{key:.50}", state[key]) for key in state if key.isidentifier())
        case _:
            return []
    return list(islice(members, _MAX_INSPECTED_MEMBERS))


def _is_estimator(value: object) -> bool:
    module = value.package if isinstance(value, ObjectStub) else type(value).__module__
    return module.partition(".")[0] in ("sklearn", "converter", "imblearn", "lightgbm", "xgboost")
