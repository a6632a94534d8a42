"""Compact models, which approximate an exact model within a measured tolerance.

Each method generates candidates of increasing size, and `Evaluator` selects the first that meets
the tolerance.
"""

import math

from converter.approximation import distillation, landmarks
from converter.approximation.evaluation import Evaluator
from converter.errors import ModelError
from converter.model.fitted import FittedIsomap, Model
from converter.model.info import Method
from converter.reading import read_model
from converter.system.execution import ExecutionContext, ProgressCallback

_CANDIDATE_GENERATORS = {
    "landmarks": landmarks.generate_candidates,
    "mlp": distillation.generate_candidates,
}


def compact(
    source: object,
    method: Method,
    tolerance: float,
    *,
    progress: ProgressCallback | None = None,
) -> Model:
    """Approximate an exact model with a smaller, faster one.

    A pipeline keeps its other steps and its predictor, and the error is measured after those steps.

    Parameters
    ----------
    source : path-like or estimator
        A model file, or a fitted `Isomap`, `FastIsomap` or `Pipeline`.
    method : {"landmarks", "mlp"}
        Keep the geodesics to a few landmarks, or distill the model into a neural network.
    tolerance : float
        The limit on the 99th percentile of the error on unseen rows. A row's error is the largest
        over its coordinates, each in units of that coordinate's standard deviation.
    progress : callable, optional
        Called with the completed fraction and the name of the current stage.

    Returns
    -------
    Model
        A model for `convert` or `Embedder`. Its `approximation` holds the measured errors.

    Raises
    ------
    ModelError
        If an argument is invalid, or no candidate meets `tolerance`. The message then gives the
        lowest error reached.
    """
    if method not in _CANDIDATE_GENERATORS:
        raise ModelError(f"method must be 'landmarks' or 'mlp'; got {method!r}")
    if not 0 < tolerance < math.inf:
        raise ModelError(f"tolerance must be a positive number, such as 0.05; got {tolerance}")
    model = read_model(source)
    if not isinstance(model, FittedIsomap) or model.approximation:
        raise ModelError("the model is approximate already; compact the exact model")
    if method == "mlp":
        distillation.validate_distillable(model)
    context = ExecutionContext(progress)
    evaluator = Evaluator(model, tolerance, context.start_stage("holding out", 0, 0.1))
    return evaluator.select_model(method, _CANDIDATE_GENERATORS[method](evaluator, context))
