"""The reader of `TransformedTargetRegressor`, which applies a transformer's inverse."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from converter.errors import ModelError
from converter.model.predictors import DecisionFunction
from converter.model.scores import Concatenation, PiecewiseLinear, build_affine, chain_functions
from converter.model.steps import Function, Power, Quantile, Rescale, Standardize, Step
from converter.model.steps.base import COMPUTED
from converter.reading.context import MatrixLayout, TransformerStub
from converter.reading.responses import Responses
from converter.reading.stubs import ObjectStub
from converter.reading.transformers import flatten_estimators, read_steps

_NORMAL_TAIL = 1e-7  # scikit-learn maps a smaller tail probability to the target's extreme.
_NORMAL_KNOT_COUNT = 2**14  # The interpolated distribution function is then accurate to 1e-8.
_MAX_VALUE = float(np.finfo(np.float64).max)


def read_transformed_target(model: TransformerStub, members: Sequence[Responses]) -> Responses:
    """Convert a `TransformedTargetRegressor`."""
    [member] = members
    target_count = member.description.n_targets or 1
    layout = MatrixLayout(np.full(target_count, COMPUTED))
    stages: list[DecisionFunction | Step] = [member.scores]
    transformers = list(flatten_estimators(model.get_unresolved("transformer_"), model.context))
    for transformer in reversed(transformers):
        if transformer.class_name == "FunctionTransformer":
            inverse = {"func": transformer["inverse_func"], "kw_args": transformer["inv_kw_args"]}
            stub = replace(transformer, state=transformer.state | inverse)
            stages += read_steps([stub], layout, model.context)[0]
        else:
            steps, _ = read_steps([transformer], layout, model.context)
            stages += (_invert_step(transformer, step) for step in reversed(steps))
    is_vector = model["_training_dim"] == 1
    description = member.description.model_copy(
        update={"n_targets": None if is_vector else target_count}
    )
    return Responses(description, member.width, chain_functions(*stages))


def _invert_step(transformer: ObjectStub, step: Step) -> DecisionFunction | Step:
    match step:
        case Standardize(centre=centre, scale=scale):
            return Rescale(scale, centre)
        case Rescale(scale=scale, offset=offset):  # The inverse does not clip.
            return Standardize(offset, scale)
        case Power():
            return _invert_power(step)
        case Quantile():
            return _invert_quantile(step)
    raise ModelError(
        f"a {transformer.class_name} is not supported as the transformer of a target; fit with a "
        "scaler, a PowerTransformer, a QuantileTransformer, or a NumPy function as inverse_func"
    )


def _invert_power(power: Power) -> DecisionFunction:
    count = len(power.lambdas)
    zeros = np.zeros(count)

    def invert_branch(exponents: np.typing.NDArray[np.floating], last: str) -> DecisionFunction:
        """Compute `(x * exponents + 1) ** (1 / exponents)`, less 1 if `last` is "expm1"."""
        return chain_functions(
            Rescale(exponents, zeros),
            Function("log1p"),
            Standardize(zeros, exponents),
            Function(last),
        )

    if power.box_cox:
        return invert_branch(power.exponents[0], "exp")
    branches = tuple(
        chain_functions(
            Rescale(np.full(count, sign), zeros, (0.0, _MAX_VALUE)),
            invert_branch(exponents, "expm1"),
        )
        for sign, exponents in zip((1.0, -1.0), power.exponents, strict=True)
    )
    difference = build_affine(np.vstack([np.eye(count), -np.eye(count)]))
    return chain_functions(Concatenation(branches), difference)


def _invert_quantile(quantile: Quantile) -> DecisionFunction:
    knot_count, count = quantile.quantiles.shape
    inverse = PiecewiseLinear(
        np.full(count, knot_count),
        np.tile(quantile.references, count),
        quantile.quantiles.T.ravel(),
    )
    if not quantile.normal:
        return inverse
    # onnxruntime has no float64 error function, so the distribution function is interpolated.
    knots = np.linspace(1, -1, _NORMAL_KNOT_COUNT) * ndtri(_NORMAL_TAIL)
    knots = np.concatenate([[knots[0] - 1e-9], knots, [knots[-1] + 1e-9]])
    ranks = np.concatenate([[0], ndtr(knots[1:-1]), [1]])
    sizes = np.full(count, len(knots))
    return chain_functions(
        PiecewiseLinear(sizes, np.tile(knots, count), np.tile(ranks, count)), inverse
    )
