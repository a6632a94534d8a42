"""Run a converted graph on the probe points, and compare it with the reference."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from converter.errors import ModelError
from converter.export.predictions import measure_prediction_error
from converter.export.probes import Probes, sample_training_points
from converter.export.reference import allow_non_finite
from converter.export.sensitivity import compute_relative_errors, find_discontinuities
from converter.graph.evaluation import evaluate
from converter.graph.tracing import op
from converter.kernels.machine_code import has_kernels
from converter.model.arrays import Floats
from converter.model.fitted import FittedIsomap
from converter.model.info import BOUND, FLOAT32_BOUND, NOISE
from converter.model.steps import Steps
from converter.model.steps.base import Mask
from converter.neighbors.sklearn_search import get_search_settings
from converter.runtime.passes import EMBEDDING, OutputRequest, Passes
from converter.runtime.probes import compute_row_errors
from converter.runtime.sessions import LoadedSession

_SINGLE_ROW_STRIDE = 16  # Every 16th probe also runs as a batch of one row.
_OUTPUT_STEP_ROW_COUNT = 256


class VerificationResult(NamedTuple):
    """The errors of one graph on its probes."""

    embedding_error: float
    is_reproduced: Mask  # per probe: whether the graph is accurate without scikit-learn's search
    always_search: bool = False  # whether the error holds only with scikit-learn's neighbors
    tied_share: float | None = None
    prediction_error: float = 0.0


def verify_graph(probes: Probes, path: Path, is_last_attempt: bool) -> VerificationResult:
    """Measure the errors of a saved graph, with its function bodies and with the kernels.

    Parameters
    ----------
    probes : Probes
        The probes of the model that the graph was built from.
    path : Path
        The ONNX file.
    is_last_attempt : bool
        Whether no higher precision is left to try. If so, components at noise level are exempt,
        scikit-learn's search may replace the graph's, and the predictor is checked on the graph's
        own coordinates.

    Returns
    -------
    VerificationResult
    """
    result = _verify_session(probes, LoadedSession(path, "cpu", use_kernels=False), is_last_attempt)
    # Kernels that are not compiled yet are verified when they are loaded, on the file's probes.
    if not (isinstance(probes.model, FittedIsomap) and has_kernels()):
        return result
    fused = _verify_session(probes, LoadedSession(path, "cpu"), is_last_attempt)
    return result._replace(
        embedding_error=max(result.embedding_error, fused.embedding_error),
        is_reproduced=result.is_reproduced & fused.is_reproduced,
        always_search=result.always_search or fused.always_search,
        prediction_error=max(result.prediction_error, fused.prediction_error),
    )


def _verify_session(
    probes: Probes, loaded: LoadedSession, is_last_attempt: bool
) -> VerificationResult:
    if not len(probes.points):
        return VerificationResult(0.0, np.zeros(0, bool))
    search, predictor = probes.search, probes.model.outputs.predictor
    names = ["embedding", *(predictor.description.shapes if predictor else ())]
    noise = NOISE if is_last_attempt else 0.0
    if search is None:
        coordinates, *predictions = loaded.session.run(names, {"points": probes.points})
        errors = compute_row_errors(coordinates, probes.expected, probes.std, noise)
        result = VerificationResult(float(errors.max()), errors <= BOUND)
    else:
        passes = Passes(loaded, 0, lambda: search)
        coordinates, *predictions = passes.embed_with_sklearn_neighbors(
            probes.points, OutputRequest(names)
        )
        result = _verify_embedding(probes, passes, coordinates, noise, is_last_attempt)
    if predictor is None:
        return result
    if not np.isfinite(result.embedding_error):
        return result._replace(prediction_error=np.inf)
    if predictor.function.is_smooth and not is_last_attempt:
        coordinates = probes.expected  # A higher precision may match the whole pipeline.
    if alignment := probes.model.outputs.alignment:
        coordinates = alignment.inverse_transform(coordinates)
    features = probes.model.inputs.join_features(probes.points, coordinates)
    std = features.std(axis=0) if probes.model.inputs.join else probes.std
    error = measure_prediction_error(predictor, features, predictions, std)
    return result._replace(prediction_error=error)


def _verify_embedding(
    probes: Probes, passes: Passes, searched: Floats, noise: float, is_last_attempt: bool
) -> VerificationResult:
    """Check the graph's own search, and `searched`: its result from scikit-learn's neighbors."""
    model, points = probes.model, probes.points
    assert isinstance(model, FittedIsomap)
    measure_errors = partial(compute_row_errors, std=probes.std, noise=noise)
    embedding, is_tied = passes.run_without_tie_breaking(points)
    for row in range(0, len(points), _SINGLE_ROW_STRIDE):
        embedding[row], is_tied[row] = (
            output[0] for output in passes.run_without_tie_breaking(points[row : row + 1])
        )
    errors = measure_errors(embedding, probes.expected)
    own_error = float(errors[~is_tied].max(initial=0))
    searched_error = float(measure_errors(searched, probes.expected).max())
    always_search = (
        model.metric.traits.misleads_trees and get_search_settings(model).algorithm != "brute"
    )
    # The rounding of scikit-learn's distances is part of the reference.
    always_search |= is_last_attempt and own_error > max(FLOAT32_BOUND, 2 * searched_error)

    tied_share = None
    if probes.covers_training_data:
        sample = model.inputs.inverse_transform(sample_training_points(model))
        embedding, needs_search = passes.run_without_tie_breaking(sample)
        if always_search:
            [searched] = passes.embed_with_sklearn_neighbors(sample, EMBEDDING)
            needs_search |= measure_errors(embedding, searched) > BOUND
        tied_share = float(needs_search.mean())
    error = searched_error if always_search else max(own_error, searched_error)
    is_reproduced = ~is_tied & (errors <= FLOAT32_BOUND)
    return VerificationResult(error, is_reproduced, always_search, tied_share)


def verify_steps(probes: Probes) -> None:
    """Check the ONNX form of the steps before and after the Isomap, without the Isomap.

    Parameters
    ----------
    probes : Probes
        Their `step_points` include missing values and unknown categories.

    Raises
    ------
    ModelError
        If the steps differ from scikit-learn's by more than the bound.
    """
    model = probes.model
    _compare_steps(model.inputs, probes.step_points, "before")
    if (join := model.inputs.join) and len(probes.points):
        coordinates = np.resize(probes.expected, (len(probes.step_points), join.n_components))
        rows = np.hstack([probes.step_points, coordinates])
        _compare_steps(join, rows[~find_discontinuities(join.steps, rows, True)], "beside")
    if isinstance(model, FittedIsomap) and model.outputs.steps:
        rng = np.random.default_rng(0)
        embedding = rng.choice(model.embedding, _OUTPUT_STEP_ROW_COUNT)
        embedding = rng.normal(embedding, 0.1 * embedding.std(axis=0))
        is_ambiguous = find_discontinuities(model.outputs.steps, embedding, is_inexact=True)
        _compare_steps(model.outputs, embedding[~is_ambiguous], "after")


def _compare_steps(steps: Steps, points: Floats, side: str) -> None:
    if not (steps.steps and len(points)):
        return
    with allow_non_finite():
        expected = steps.transform(points)
        if not (is_defined := np.isfinite(expected).all(axis=1)).any():
            return
        actual, expected = (
            evaluate(partial(steps.trace_transform, op), points),
            expected[is_defined],
        )
        error = compute_relative_errors(actual[is_defined], expected, expected.std(axis=0)).max()
    if error > BOUND:
        raise ModelError(
            f"the converted steps {side} the Isomap differ from scikit-learn by {error:.2g} of a "
            f"column's standard deviation, over the bound of {BOUND:g}; standardize the input of "
            "any nonlinear step, and fit again"
        )
