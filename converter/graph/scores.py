"""Trace the expressions of `converter.model.scores`."""

from typing import Any

import numpy as np

from converter.graph.predictors import trace_decision_function, trace_neighbor_vote
from converter.graph.support_vectors import trace_margins
from converter.graph.tracing import Tensor, op
from converter.graph.tree_tables import trace_tree_table
from converter.model.predictors import DecisionFunction, NeighborVote, Trees
from converter.model.scores import Chain, Concatenation, Formula, PairwiseMargins


class ScoreTracer:
    """Traces decision functions in a graph of precision `dtype`.

    A predictor's labels and probabilities share subexpressions, and each is traced only once.
    """

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._results: dict[tuple[DecisionFunction, Tensor], Tensor] = {}

    def trace_scores(self, function: DecisionFunction, x: Tensor, width: int) -> Tensor:
        """Trace `function.compute_scores` for the finite float64 matrix `x` of `width` columns."""
        if (function, x) not in self._results:
            self._results[function, x] = self._trace_uncached(function, x, width)
        return self._results[function, x]

    def _trace_uncached(self, function: DecisionFunction, x: Tensor, width: int) -> Tensor:
        match function:
            case Chain(members=members):
                for member in members:
                    x = self.trace_scores(member, x, width)
                    width = member.compute_output_width(width)
                return x
            case Concatenation(members=members):
                return op.Concat(*(self.trace_scores(each, x, width) for each in members), axis=1)
            case Formula():
                return function.trace_scores(op, x, width)  # type: ignore[no-any-return]
            case PairwiseMargins(machine=machine):
                return trace_margins(machine, x)
            case Trees() if scores := trace_tree_table(function, x, width):
                return scores
            case NeighborVote():
                return trace_neighbor_vote(function, x, accepts_voters=False)[0]
        return trace_decision_function(function, x, width, self._dtype)[-1]
