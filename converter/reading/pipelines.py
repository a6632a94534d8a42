"""Locate the Isomap among the saved estimators, and attach the steps before and after it."""

from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from converter.errors import ModelError
from converter.model.fitted import FeatureJoin, FittedIsomap, Inputs, Model, OutputSteps
from converter.model.info import Prediction, TextFeature
from converter.model.predictors import Predictor
from converter.model.scores import Chain
from converter.model.steps import Branch, Columns, Quantile, Sparse, Step
from converter.model.steps.base import COMPUTED
from converter.model.steps.columns import MAX_FEATURES
from converter.reading.context import MatrixLayout, PipelineContext
from converter.reading.dtypes import DType
from converter.reading.isomaps import (
    GRAPH_TRANSFORMERS,
    ISOMAPS,
    merge_graph_transformer,
    use_float32_search,
)
from converter.reading.joins import IsomapPlaceholder, build_join_steps, extract_isomap_path
from converter.reading.refusals import advise_slicing, explain_missing_isomap, is_model_class
from converter.reading.registry import UnsupportedClassError
from converter.reading.stubs import ObjectStub, get_qualified_name, resolve_value
from converter.reading.transformers import (
    TRANSFORMERS,
    UNIONS,
    flatten_estimators,
    get_fitted_width,
    holds_isomap,
    iterate_nested,
    read_steps,
    require_width,
)
from converter.reading.wrappers import WRAPPERS, PredictorTree, read_predictor, split_predictor

_MAX_FEATURE_NAME_BYTES = 2**26  # in total


def build_model(*parts: object) -> Model:
    """Combine estimators, their stubs and converted models into one model.

    Parameters
    ----------
    *parts
        In pipeline order. Together they must contain exactly one Isomap.

    Raises
    ------
    ModelError
        If they do not, or if a step is unsupported or does not match the previous one.
    """
    context = PipelineContext()
    estimators: list[Any] = []
    for part in parts:
        if isinstance(part, Model):
            estimators.append(part)
            continue
        value = resolve_value(part)
        is_root = WRAPPERS.supports_class(value) or get_qualified_name(value) in UNIONS
        is_step = len(parts) > 1 and isinstance(value, ObjectStub)
        if not (is_model_class(value) or is_root or is_step):
            raise explain_missing_isomap([value])
        estimators += flatten_estimators(value, context)
    transformers, tree = split_predictor(estimators, context)
    indices = [
        index
        for index, estimator in enumerate(transformers)
        if isinstance(estimator, Model) or holds_isomap(estimator)
    ]
    if not indices:
        raise explain_missing_isomap(estimators or [resolve_value(parts[0])])
    if len(indices) > 1:
        raise _make_several_isomaps_error()
    last = transformers[-1]
    if not (tree or indices[0] == len(transformers) - 1 or TRANSFORMERS.supports_class(last)):
        remedy = "save pipeline[:-1], and apply that step to the embeddings yourself"
        raise UnsupportedClassError(f"the pipeline's last step {last.name!r}", remedy, "predictors")
    try:
        return _read_pipeline(transformers, indices[0], tree, context)
    except UnsupportedClassError as error:
        subject, remedy, section = error.args
        if len(parts) == 1:
            remedy = advise_slicing(resolve_value(parts[0])) or remedy
        raise UnsupportedClassError(subject, remedy, section) from None


def _make_several_isomaps_error() -> ModelError:
    return ModelError("the pipeline has more than one Isomap; save each on its own")


def _read_pipeline(
    transformers: list[Any], index: int, tree: PredictorTree | None, context: PipelineContext
) -> Model:
    """`transformers[index]` is the Isomap, a converted model, or a union that holds the Isomap."""
    before, isomap, after = transformers[:index], transformers[index], transformers[index + 1 :]
    if isinstance(isomap, Model):
        model = _prepend_steps(isomap, before, context)[0] if before else isomap
    elif ISOMAPS.supports_class(isomap):
        model = _read_isomap_with_inputs(isomap, before, context)
    else:
        return _read_union_pipeline(transformers, tree, context)
    return _append_steps(model, after, tree, context) if after or tree else model


def _read_union_pipeline(
    transformers: list[ObjectStub], tree: PredictorTree | None, context: PipelineContext
) -> FittedIsomap:
    n_features, names = _read_features(transformers, Inputs(1))
    steps, layout = read_steps(transformers, MatrixLayout(np.arange(n_features)), context)
    if context.isomap_count > 1:
        raise _make_several_isomaps_error()
    has_join = not any(isinstance(step, IsomapPlaceholder) for step in steps)
    before, model, _ = extract_isomap_path(steps)
    is_sparse = hasattr(model.points, "toarray")
    if has_join and is_sparse and not any(isinstance(step, Sparse) for step in before):
        layout = replace(layout, is_sparse=True)  # Another branch may pass on the sparse input.
    predictor = read_predictor(tree, layout, context, not has_join) if tree else None
    if has_join and predictor is None:  # Its prediction is the output of the whole pipeline.
        name, width = transformers[-1].class_name, len(layout.sources)
        description = Prediction(task="regression", estimator=name, n_targets=width)
        predictor = Predictor(description, Chain(()))
    inputs = _build_inputs(n_features, names, steps, context)
    before, model, after = extract_isomap_path(inputs.steps)
    outputs, join = OutputSteps((*model.outputs.steps, *after), predictor), None
    if has_join:
        shape = inputs.n_features, outputs.compute_output_width(len(model.bias))
        join = FeatureJoin(*shape, build_join_steps(inputs.steps, *shape))
    before = _mark_sparse_input(before) if is_sparse else before
    inputs = replace(inputs, steps=(*before, *model.inputs.steps), join=join)
    return replace(model, inputs=inputs, outputs=outputs)


def _read_isomap_with_inputs(
    isomap: ObjectStub, before: list[ObjectStub], context: PipelineContext
) -> FittedIsomap:
    model = ISOMAPS.read_estimator(isomap)
    searcher = isomap  # the estimator that receives the points and finds their neighbors
    if before and GRAPH_TRANSFORMERS.supports_class(before[-1]):
        *before, searcher = before
        model = merge_graph_transformer(searcher, model)
    if names := _read_feature_names(searcher):
        model = replace(model, inputs=replace(model.inputs, feature_names=names))
    if not before:
        return model
    model, dtype = _prepend_steps(model, before, context)
    if dtype == np.float32 and searcher.package == "sklearn":
        return use_float32_search(model, searcher.release)
    return model


def _prepend_steps[M: Model](
    model: M, transformers: list[ObjectStub], context: PipelineContext
) -> tuple[M, DType]:
    """Return the extended model, and the dtype of the last transformer's output."""
    original = model.inputs
    n_features, names = _read_features(transformers, original)
    if original.text_features or original.join:
        raise ModelError(
            "no step can precede a model that takes text or has features beside its Isomap; "
            "save all the steps as one Pipeline"
        )
    steps, layout = read_steps(transformers, MatrixLayout(np.arange(n_features)), context)
    require_width("Isomap", original.n_features, Inputs(n_features, steps=tuple(steps)).width)
    if isinstance(model, FittedIsomap) and hasattr(model.points, "toarray"):
        steps = _mark_sparse_input(steps)
    inputs = _build_inputs(n_features, names, [*steps, *original.steps], context)
    return replace(model, inputs=inputs), layout.dtype


def _read_features(
    transformers: list[ObjectStub], default: Inputs
) -> tuple[int, tuple[str, ...] | None]:
    """Return the number and the names of the columns that the first fitted transformer saw."""
    # A FeatureUnion records nothing about its columns, nor does a Normalizer that was not fitted.
    estimators = (each for step in transformers for each in iterate_nested(step, PipelineContext()))
    first = next((each for each in estimators if get_fitted_width(each) is not None), None)
    n_features = default.n_features if first is None else int(get_fitted_width(first))
    if not 0 < n_features <= MAX_FEATURES:
        raise ModelError(f"the model has over {MAX_FEATURES:,} features; reduce them and fit again")
    return n_features, default.feature_names if first is None else _read_feature_names(first)


def _build_inputs(
    n_features: int, names: tuple[str, ...] | None, steps: list[Step], context: PipelineContext
) -> Inputs:
    text, discrete = context.build_text_features(), context.build_discrete_features()
    return _drop_unused_features(Inputs(n_features, names, tuple(steps), text, discrete))


def _mark_sparse_input(steps: list[Step]) -> list[Step]:
    """Adapt the steps before an Isomap whose training data is sparse."""
    if any(isinstance(step, Quantile) for step in steps):
        raise ModelError("a QuantileTransformer of sparse data is not supported; fit on dense data")
    return steps if any(isinstance(step, Sparse) for step in steps) else [Sparse(), *steps]


def _drop_unused_features(inputs: Inputs) -> Inputs:
    """Stop requiring the columns that a leading ColumnTransformer drops, as scikit-learn does.

    With feature names they are removed. Without, they keep their positions and accept any value.
    """
    match inputs.steps:
        case [Columns(branches=branches), *rest] if inputs.feature_names or inputs.text_features:
            used = np.unique(np.concatenate([branch.columns for branch in branches]))
        case _:
            return inputs
    if not inputs.feature_names:
        features = [
            TextFeature(position=index, categories=(), allows_unknown=True)
            for index in np.setdiff1d(np.arange(inputs.n_features), used).tolist()
        ]
        features += inputs.text_features
        return replace(inputs, text_features=tuple(sorted(features, key=attrgetter("position"))))

    def reindex_features(features: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            feature.model_copy(update={"position": int(used.searchsorted(feature.position))})
            for feature in features
        )

    branches = tuple(Branch(used.searchsorted(branch.columns), branch.steps) for branch in branches)
    return Inputs(
        len(used),
        tuple(inputs.feature_names[index] for index in used),
        (Columns(len(used), branches), *rest),
        reindex_features(inputs.text_features),
        reindex_features(inputs.discrete_features),
    )


def _append_steps(
    model: Model,
    transformers: list[ObjectStub],
    tree: PredictorTree | None,
    context: PipelineContext,
) -> Model:
    if model.outputs.predictor or model.outputs.alignment:
        raise ModelError("no step can follow a predictor or an aligned model; drop the later files")
    layout = MatrixLayout(np.full(model.n_components, COMPUTED))
    steps, layout = read_steps(transformers, layout, context)
    predictor = read_predictor(tree, layout, context, takes_embedding=True) if tree else None
    return replace(model, outputs=OutputSteps((*model.outputs.steps, *steps), predictor))


def _read_feature_names(estimator: ObjectStub) -> tuple[str, ...] | None:
    saved_names = estimator.get("feature_names_in_")
    if saved_names is None:
        return None
    names, byte_count = [], 0
    for name in map(resolve_value, saved_names):
        byte_count += len(str.encode(name))  # This also rejects anything but a valid string.
        if byte_count > _MAX_FEATURE_NAME_BYTES:
            raise ModelError(
                f"the feature names exceed {_MAX_FEATURE_NAME_BYTES:,} bytes; "
                "shorten them and fit again"
            )
        names.append(name)
    return tuple(names)
