"""Readers of voting, one-vs-rest, one-vs-one and AdaBoost ensembles."""

from collections.abc import Sequence

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats, require_array
from converter.model.predictors import DecisionFunction
from converter.model.scores import (
    Activation,
    Concatenation,
    WeightedMedian,
    build_affine,
    chain_functions,
)
from converter.model.steps import Function, Rescale
from converter.reading.predictors import describe_classifier
from converter.reading.responses import (
    COMPLEMENT_AND_PROBABILITY,
    FLOAT64_EPSILON,
    ZERO_AND_SCORE,
    Responses,
    average_functions,
    combine_pairwise_scores,
    select_columns,
)
from converter.reading.stubs import ObjectStub, resolve_items, resolve_value

_SECOND_COLUMN = select_columns([1], 2)


def read_voting(model: ObjectStub, members: Sequence[Responses]) -> Responses:
    """Convert a `VotingClassifier` or a `VotingRegressor`."""
    weights, width = None, members[0].width
    if model["weights"] is not None:
        estimators = [resolve_value(pair[1]) for pair in resolve_items(model["estimators"])]
        weights = model.get_float64("weights")[[each not in ("drop", None) for each in estimators]]
    if model.class_name == "VotingRegressor":
        mean = average_functions([member.scores for member in members], 1, weights)
        return Responses(members[0].description, width, mean)
    description = describe_classifier(model)
    class_count = len(description.classes or ())
    if model["voting"] == "hard":
        votes = average_functions(list(map(_encode_label, members)), class_count, weights, 1.0)
        return Responses(description, width, votes)
    functions = [member.choose_method("predict_proba")[1] for member in members]
    mean = average_functions(functions, class_count, weights)
    epsilon = min(member.epsilon for member in members) if weights is None else FLOAT64_EPSILON
    return Responses(description, width, mean, mean, epsilon=epsilon)


def read_one_vs_rest(model: ObjectStub, members: Sequence[Responses]) -> Responses:
    """Convert a `OneVsRestClassifier`. Labels follow the decision function, if there is one."""
    description, count = describe_classifier(model), len(members)
    confidences = _concatenate_confidences(members)
    has_decision = members[0].decision is not None
    scores: DecisionFunction = confidences
    if count == 1:
        scores = _compare_with_threshold(confidences, 0 if has_decision else 0.5)
    elif model.release < (1, 8):  # The last of equal scores wins.
        reverse = select_columns(range(count)[::-1], count)
        scores = chain_functions(confidences, reverse, Activation("argmax"), reverse)
    probabilities = None
    if members[0].probabilities:
        positives = tuple(
            chain_functions(member.choose_method("predict_proba")[1], _SECOND_COLUMN)
            for member in members
        )
        last = COMPLEMENT_AND_PROBABILITY if count == 1 else Activation("normalize")
        probabilities = chain_functions(Concatenation(positives), last)
    decision = confidences if has_decision else None
    first = members[0]
    return Responses(description, first.width, scores, probabilities, decision, first.epsilon)


def read_one_vs_one(model: ObjectStub, members: Sequence[Responses]) -> Responses:
    """Convert a `OneVsOneClassifier`."""
    description = describe_classifier(model)
    class_count = len(description.classes or ())
    votes = Concatenation(
        tuple(chain_functions(_encode_label(member), _SECOND_COLUMN) for member in members)
    )
    scores = decision = combine_pairwise_scores(
        votes, _concatenate_confidences(members), class_count
    )
    if class_count == 2:
        decision = chain_functions(scores, _SECOND_COLUMN)
        uses_half = members[0].decision is None and model.release >= (1, 1)
        scores = _compare_with_threshold(decision, 0.5 if uses_half else 0)
    return Responses(description, members[0].width, scores, decision=decision)


def read_ada_boost(model: ObjectStub, members: Sequence[Responses]) -> Responses:
    """Convert an `AdaBoostClassifier`, by SAMME or SAMME.R, or an `AdaBoostRegressor`."""
    all_weights, width = model.get_float64("estimator_weights_"), members[0].width
    require_array("an ensemble's weights", all_weights, None)
    weights = all_weights[: len(members)]  # The boosting may have stopped early.
    if model.class_name == "AdaBoostRegressor":
        predictions = Concatenation(tuple(member.scores for member in members))
        median = chain_functions(predictions, WeightedMedian(weights))
        return Responses(members[0].description, width, median)
    description = describe_classifier(model)
    count = len(description.classes or ())
    if count < 2:
        raise ModelError("the AdaBoostClassifier has one class; fit it on two or more")
    identity = np.eye(count)
    mixing: Floats
    if model.get("algorithm") == "SAMME.R":  # before 1.6
        clip = Rescale(np.ones(count), np.zeros(count), (FLOAT64_EPSILON, 1.0))
        functions: list[DecisionFunction] = [
            chain_functions(member.choose_method("predict_proba")[1], clip, Function("log"))
            for member in members
        ]
        weights, mixing = np.ones(len(members)), (count - 1) * (identity - 1 / count)
    else:
        functions = list(map(_encode_label, members))
        # Since 1.3.1, an estimator also votes against the other classes.
        mixing = identity - (1 - identity) / (count - 1) * (model.release >= (1, 3, 1))
    # The mixing preserves the order of the classes, and its rounding could break their ties.
    scores = average_functions(functions, count, weights, all_weights.sum())
    decision = chain_functions(scores, build_affine(mixing @ [[-1], [1]] if count == 2 else mixing))
    scaling = ZERO_AND_SCORE if count == 2 else build_affine(identity / (count - 1))
    probabilities = chain_functions(decision, scaling, Activation("softmax"))
    return Responses(description, width, scores, probabilities, decision)


def _encode_label(member: Responses) -> DecisionFunction:
    """Return the one-hot encoding of the classifier's label."""
    return chain_functions(member.scores, Activation("argmax"))


def _concatenate_confidences(members: Sequence[Responses]) -> DecisionFunction:
    """Return each binary classifier's decision function or, without one, its probability."""
    choices = [member.choose_method("decision_function", "predict_proba") for member in members]
    return Concatenation(
        tuple(
            chain_functions(function, _SECOND_COLUMN) if method == "predict_proba" else function
            for method, function in choices
        )
    )


def _compare_with_threshold(score: DecisionFunction, threshold: float) -> DecisionFunction:
    """Return two scores, of which the second wins where `score` exceeds `threshold`."""
    return chain_functions(score, build_affine([[0, 1]], [threshold, 0]))
