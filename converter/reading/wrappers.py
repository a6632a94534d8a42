"""Read the last step of a pipeline, which may be a tree of estimators around other estimators.

To support another such class, add it to `WRAPPERS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from converter.errors import ModelError
from converter.model.predictors import NeighborVote, Predictor
from converter.reading import calibration, ensembles, targets
from converter.reading.boosters import BOOSTERS
from converter.reading.context import MatrixLayout, PipelineContext, TransformerStub
from converter.reading.predictors import PREDICTORS
from converter.reading.registry import EstimatorReader, ReaderTable, UnsupportedClassError
from converter.reading.responses import Responses, list_responses
from converter.reading.stubs import ObjectStub
from converter.reading.transformers import (
    flatten_estimators,
    holds_isomap,
    read_steps,
    require_width,
)
from converter.system.containers import make_corruption_error

# A small pickle can reference one estimator any number of times, or contain itself.
MAX_MEMBERS = 2048
MAX_NESTING = 6
MAX_MEMBER_VALUES = 2**25


class Wrapper(NamedTuple):
    """The fitted estimators that a wrapper holds, unresolved, and how it combines them."""

    members: list[Any]
    combine: Callable[[Any, Sequence[Responses]], Responses]


class PredictorTree(NamedTuple):
    """A predictor and, if it is a wrapper, each member as its transformers and its predictor."""

    estimator: ObjectStub
    members: Sequence[tuple[list[ObjectStub], "PredictorTree"]] = ()


def is_predictor(value: object) -> bool:
    """Return whether `value` is the stub of a supported predictor or wrapper."""
    return any(table.supports_class(value) for table in (PREDICTORS, BOOSTERS, WRAPPERS))


def split_predictor(
    estimators: list[Any], context: PipelineContext, depth: int = 0
) -> tuple[list[Any], PredictorTree | None]:
    """Separate the transformers of a flattened pipeline from its predictor, if it has one.

    A wrapper around one pipeline equals that pipeline with the wrapper around its last step. So
    the transformers inside it, which may include the Isomap, are moved in front of it.

    Raises
    ------
    ModelError
        If the members of an ensemble hold Isomaps, end in an unsupported step, or exceed a limit.
    """
    if not estimators or not is_predictor(last := estimators[-1]):
        return estimators, None
    if not WRAPPERS.supports_class(last):
        return estimators[:-1], PredictorTree(last)
    members, saved_members = [], WRAPPERS.read_estimator(last).members
    context.member_count += len(saved_members)
    if not saved_members:
        raise make_corruption_error(f"the {last.class_name} holds no estimators")
    if context.member_count > MAX_MEMBERS or depth == MAX_NESTING:
        raise ModelError(
            f"the {last.class_name} holds over {MAX_MEMBERS:,} estimators, or is nested over "
            f"{MAX_NESTING} levels deep; fit a smaller ensemble"
        )
    for member in saved_members:
        steps = list(flatten_estimators(member, PipelineContext()))
        transformers, tree = split_predictor(steps, context, depth + 1)
        if tree is None:
            name = steps[-1].name if steps else "passthrough"
            raise UnsupportedClassError(
                f"the {last.class_name}'s estimator {name!r}", "fit it with another", "predictors"
            )
        members.append((transformers, tree))
    if len(members) == 1:
        [(transformers, tree)] = members
        return [*estimators[:-1], *transformers], PredictorTree(last, [([], tree)])
    if any(holds_isomap(step) for transformers, _ in members for step in transformers):
        remedy = (
            f"with the Isomap in front of it, as in make_pipeline(isomap, {last.class_name}(...))"
        )
        if last.class_name == "CalibratedClassifierCV":
            remedy = f"with ensemble=False, or {remedy}"
        raise ModelError(
            f"the {last.class_name} holds {len(members)} estimators with Isomaps of their own, and "
            f"a model has one embedding; fit it {remedy}"
        )
    return estimators[:-1], PredictorTree(last, members)


def read_predictor(
    tree: PredictorTree, layout: MatrixLayout, context: PipelineContext, takes_embedding: bool
) -> Predictor:
    """Convert a predictor.

    Parameters
    ----------
    tree
        From `split_predictor`.
    layout, context
        As for `read_steps`.
    takes_embedding
        Whether its input is the embedding alone. scikit-learn's search needs that to break the
        ties of a kNN vote.

    Raises
    ------
    ModelError
        If an estimator is unsupported, damaged, or was fitted on another number of columns.
    """
    if not tree.members:
        predictor = _read_leaf(tree.estimator, layout, context)
        if takes_embedding or not isinstance(predictor.function, NeighborVote):
            return predictor
    return _read_responses(tree, layout, context).to_predictor(tree.estimator.class_name)


def _read_leaf(estimator: ObjectStub, layout: MatrixLayout, context: PipelineContext) -> Predictor:
    if BOOSTERS.supports_class(estimator):
        return BOOSTERS.read_estimator(_attach_layout(estimator, layout, context))
    # In 0.24, the Poisson and gamma regressors do not record `n_features_in_`.
    if "n_features_in_" in estimator or "coef_" not in estimator:
        require_width(estimator.class_name, estimator["n_features_in_"], len(layout.sources))
    return PREDICTORS.read_estimator(estimator)


def _read_responses(
    tree: PredictorTree, layout: MatrixLayout, context: PipelineContext
) -> Responses:
    estimator, width = tree.estimator, len(layout.sources)
    if not tree.members:
        predictor = _read_leaf(estimator, layout, context)
        predictor.validate_width(width)
        context.member_value_count += predictor.function.count_values()
        if context.member_value_count > MAX_MEMBER_VALUES:
            raise ModelError(
                f"the ensemble's estimators hold over {MAX_MEMBER_VALUES:,} values; fit fewer or "
                "smaller ones"
            )
        return list_responses(estimator, predictor, width)
    members = []
    for transformers, member in tree.members:
        # Each member has its own limit on the number of steps.
        steps, member_layout = read_steps(transformers, layout, replace(context, step_count=0))
        responses = _read_responses(member, member_layout, context)
        members.append(responses.prepend_steps(steps, width) if steps else responses)
    combine = WRAPPERS.read_estimator(estimator).combine
    return combine(_attach_layout(estimator, layout, context), members)


def _attach_layout(
    estimator: ObjectStub, layout: MatrixLayout, context: PipelineContext
) -> TransformerStub:
    return TransformerStub(estimator.name, state=estimator.state, layout=layout, context=context)


def _define_ensemble(
    combine: Callable[[Any, Sequence[Responses]], Responses],
) -> Callable[[ObjectStub], Wrapper]:
    """Return the reader of a class that keeps its members in `estimators_`."""
    return lambda model: Wrapper(list(model["estimators_"]), combine)


WRAPPERS = ReaderTable[Wrapper](
    EstimatorReader(
        "CalibratedClassifierCV",
        lambda model: Wrapper(
            calibration.list_calibrated_estimators(model), calibration.read_calibration
        ),
        ignored="base_estimator cv ensemble estimator n_jobs",
        choices={"method": ("sigmoid", "isotonic", "temperature")},
    ),
    EstimatorReader(
        "FixedThresholdClassifier TunedThresholdClassifierCV",
        lambda model: Wrapper(
            calibration.list_threshold_estimator(model), calibration.read_threshold
        ),
        handled="estimator pos_label scoring threshold",
        ignored="cv n_jobs random_state refit store_cv_results thresholds",
        choices={"response_method": ("auto", "predict_proba", "decision_function")},
    ),
    EstimatorReader(
        "TransformedTargetRegressor",
        lambda model: Wrapper(
            [model.get_unresolved("regressor_")], targets.read_transformed_target
        ),
        ignored="check_inverse func inverse_func regressor transformer",
    ),
    EstimatorReader(
        "VotingClassifier VotingRegressor",
        _define_ensemble(ensembles.read_voting),
        handled="estimators weights",
        ignored="flatten_transform n_jobs verbose",
        choices={"voting": ("hard", "soft")},
    ),
    EstimatorReader(
        "OneVsRestClassifier",
        _define_ensemble(ensembles.read_one_vs_rest),
        ignored="estimator n_jobs verbose",
    ),
    EstimatorReader(
        "OneVsOneClassifier",
        _define_ensemble(ensembles.read_one_vs_one),
        ignored="estimator n_jobs",
    ),
    EstimatorReader(
        "AdaBoostClassifier AdaBoostRegressor",
        _define_ensemble(ensembles.read_ada_boost),
        ignored="""base_estimator estimator estimator_params learning_rate loss n_estimators
            random_state""",
        choices={"algorithm": ("SAMME", "SAMME.R", "deprecated")},
    ),
)
