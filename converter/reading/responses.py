"""The methods of a fitted predictor as decision functions, which wrappers combine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from converter.errors import ModelError
from converter.model.arrays import Floats
from converter.model.info import Prediction
from converter.model.predictors import DecisionFunction, NeighborVote, Predictor, SupportVectors
from converter.model.scores import (
    Activation,
    Concatenation,
    PairwiseMargins,
    build_affine,
    build_pair_signs,
    chain_functions,
)
from converter.model.steps import Function, Rescale, Standardize, Step
from converter.reading.predictors import read_decision_function
from converter.reading.stubs import ObjectStub

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
COMPLEMENT_AND_PROBABILITY = build_affine([[-1, 1]], [1, 0])  # from p to (1 - p, p)
ZERO_AND_SCORE = build_affine([[0, 1]])  # from z to (0, z)


@dataclass(frozen=True)
class Responses:
    """What an estimator's methods return.

    Attributes
    ----------
    description
        Its task, and its classes or targets.
    width
        The number of input columns.
    scores
        A regressor's predictions. For a classifier, one column for each class, of which the first
        highest is the label.
    probabilities, decision
        `predict_proba` and `decision_function`, or None where the estimator lacks the method.
    epsilon
        The machine epsilon of the dtype in which the library returns the probabilities.
    """

    description: Prediction
    width: int
    scores: DecisionFunction
    probabilities: DecisionFunction | None = None
    decision: DecisionFunction | None = None
    epsilon: float = FLOAT64_EPSILON

    @property
    def classes(self) -> tuple[object, ...]:
        return self.description.classes or ()

    def prepend_steps(self, steps: Sequence[Step], width: int) -> "Responses":
        """Return the responses of a pipeline of `steps`, on `width` columns, and this estimator."""
        prefix = chain_functions(*steps)
        return replace(
            self,
            width=width,
            scores=chain_functions(prefix, self.scores),
            probabilities=self.probabilities and chain_functions(prefix, self.probabilities),
            decision=self.decision and chain_functions(prefix, self.decision),
        )

    def choose_method(self, *methods: str) -> tuple[str, DecisionFunction]:
        """Return the first of `methods` that the estimator has, and its function.

        Raises
        ------
        ModelError
            If it has none of them.
        """
        functions = {"predict_proba": self.probabilities, "decision_function": self.decision}
        for method in methods:
            if function := functions[method]:
                return method, function
        raise ModelError(
            f"the {self.description.estimator} has no {' or '.join(methods)}, which the estimator "
            "around it needs; fit that with another classifier"
        )

    def to_predictor(self, class_name: str) -> Predictor:
        """Return the predictor of a model whose last step, of class `class_name`, responds so."""
        update = {"estimator": class_name, "has_probabilities": self.probabilities is not None}
        probabilities = None if self.probabilities is self.scores else self.probabilities
        description = self.description.model_copy(update=update)
        # The chain keeps a kNN vote from being treated as one on the embedding alone.
        return Predictor(description, chain_functions(self.scores), probabilities=probabilities)


def list_responses(model: ObjectStub, predictor: Predictor, width: int) -> Responses:
    """Express the methods of `model`, which was read as `predictor`, for `width` columns.

    Raises
    ------
    ModelError
        If `model` is a kNN predictor whose result depends on how scikit-learn breaks ties.
    """
    description, function = predictor.description, predictor.function
    if isinstance(function, NeighborVote):
        _require_untied_vote(model, function)
    if description.classes is None:
        link = [Function("exp")] if predictor.link == "exp" else []
        return Responses(description, width, chain_functions(function, *link))
    if isinstance(function, SupportVectors):
        return _list_svc_responses(model, description, function)
    has_one_score = function.compute_output_width(width) < len(description.classes)
    scores = chain_functions(function, ZERO_AND_SCORE) if has_one_score else function
    probabilities = predictor.probabilities
    if description.has_probabilities and probabilities is None:
        probabilities = {
            "identity": scores,
            "softmax": chain_functions(scores, Activation("softmax")),
            "one_vs_rest": chain_functions(
                function, Activation("sigmoid"), Activation("normalize_or_uniform")
            ),
        }[predictor.link]
    decision = read_decision_function(model, function)
    epsilon = float(np.finfo(np.float32).eps) if model.package == "xgboost" else FLOAT64_EPSILON
    return Responses(description, width, scores, probabilities, decision, epsilon)


def select_columns(columns: Sequence[int], width: int) -> DecisionFunction:
    """Return the function that keeps `columns` of `width`, in that order."""
    return build_affine(np.arange(width)[:, None] == np.array(columns))


def average_functions(
    functions: Sequence[DecisionFunction],
    width: int,
    weights: Floats | None = None,
    total: float | None = None,
) -> DecisionFunction:
    """Return the weighted sum of `functions`, of `width` columns each, divided by `total`.

    The weights default to 1, and `total` to their sum. Dividing last keeps equal sums equal.
    """
    weights = np.ones(len(functions)) if weights is None else weights
    return chain_functions(
        Concatenation(tuple(functions)),
        build_affine(np.kron(weights[:, None], np.eye(width))),
        Standardize(np.zeros(width), np.full(width, weights.sum() if total is None else total)),
    )


def count_pairwise_votes(votes: DecisionFunction, class_count: int) -> DecisionFunction:
    """Count each class's votes. `votes` has, for each pair `i < j`, 0 for `i` or 1 for `j`."""
    signs = build_pair_signs(class_count)
    return chain_functions(votes, build_affine(signs, (signs < 0).sum(axis=0)))


def combine_pairwise_scores(
    votes: DecisionFunction, confidences: DecisionFunction, class_count: int
) -> DecisionFunction:
    """Add less than a third of a vote, by the summed `confidences`, to `count_pairwise_votes`."""
    totals = chain_functions(
        confidences, build_affine(build_pair_signs(class_count)), Activation("softsign")
    )
    identity = np.eye(class_count)
    return chain_functions(
        Concatenation((count_pairwise_votes(votes, class_count), totals)),
        build_affine(np.vstack([identity, identity / 3])),
    )


def _list_svc_responses(
    model: ObjectStub, description: Prediction, machine: SupportVectors
) -> Responses:
    class_count, pair_count = len(description.classes or ()), len(machine.intercepts)
    width = machine.vectors.shape[1]
    margins = PairwiseMargins(machine)
    confidences = chain_functions(margins, Rescale(-np.ones(pair_count), np.zeros(pair_count)))
    votes = chain_functions(confidences, Activation("nonnegative"))
    decision: DecisionFunction = confidences
    if class_count > 2:
        is_ovr = model["decision_function_shape"] == "ovr"
        decision = combine_pairwise_scores(votes, confidences, class_count) if is_ovr else margins
    probabilities = machine if description.has_probabilities else None
    return Responses(
        description, width, count_pairwise_votes(votes, class_count), probabilities, decision
    )


def _require_untied_vote(model: ObjectStub, vote: NeighborVote) -> None:
    """Only a kNN predictor that is applied directly to the embedding has its ties broken."""
    distinct_count = len(np.unique(vote.points, axis=0))
    if len(np.unique(np.hstack([vote.points, vote.values]), axis=0)) > distinct_count:
        raise ModelError(
            f"the {model.class_name} was fitted on duplicate rows with different targets, and "
            "scikit-learn's choice among them is reproduced only where it directly follows the "
            "Isomap; drop the duplicate rows and fit again"
        )
