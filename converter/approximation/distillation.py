"""The `mlp` method: train a small network on the exact model's outputs near the training data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from sklearn.utils.extmath import randomized_svd

from converter.approximation.evaluation import Candidate, Evaluator
from converter.approximation.synthetic_points import ExampleGenerator
from converter.approximation.training import Layers, compute_activations, train_network
from converter.errors import ModelError
from converter.model.arrays import Floats
from converter.model.fitted import FittedIsomap, Inputs, LearnedMap
from converter.model.info import Approximation
from converter.model.steps import Impute, Normalize, Standardize, Step
from converter.system.execution import ExecutionContext

_MAX_FEATURES = 4096  # Examples are dense, so too few wider ones would fit in memory.
# The depth, width and training steps of each network, in the order that they are tried.
_ARCHITECTURES = ((3, 48, 600), (5, 96, 3_000), (8, 128, 16_000))
_PROGRESS_BOUNDARIES = (0.15, 0.18, 0.3, 1)  # between the networks
_MAX_ERROR_REDUCTION = 2.5  # The next network rarely divides the error by more.
_STALLED_ERROR_RATIO = 0.85  # If this much of the mean error remains, the data is the limit.
_MAX_NETWORK_INPUTS = 128  # More features are reduced to this many principal components.
# Limits on the number of examples: what training benefits from, and what fits in 256 MB.
_MAX_EXAMPLES, _EXAMPLES_PER_POINT, _EXAMPLES_PER_STEP = 1_000_000, 200, 80
_MAX_EXAMPLE_VALUES = 2**26
_MAX_TOTAL_VARIANCE = 16  # Inputs are scaled as if at most this many features had a std of 1.
_CHUNK_ROWS = 2048


def validate_distillable(model: FittedIsomap) -> None:
    """Raise `ModelError` if `model` has no input space, or too many features for a network."""
    if model.points is None:
        raise ModelError(
            "method='mlp' requires an input space, which a model with metric='precomputed' lacks; "
            "use method='landmarks'"
        )
    if model.inputs.width > _MAX_FEATURES:
        raise ModelError(
            f"the Isomap takes {model.inputs.width:,} features, and method='mlp' at most "
            f"{_MAX_FEATURES:,}; put PCA or TruncatedSVD before it, or use method='landmarks'"
        )


def generate_candidates(evaluator: Evaluator, context: ExecutionContext) -> Iterator[Candidate]:
    """Train networks of increasing size, while a larger one may still meet the tolerance.

    Parameters
    ----------
    evaluator : Evaluator
        Supplies the exact model, and its training and held-out points.
    context : ExecutionContext
        Receives the progress.

    Yields
    ------
    Candidate
    """
    context.start_stage("labelling", 0.1, _PROGRESS_BOUNDARIES[0])
    model, generator = evaluator.model, ExampleGenerator(evaluator)
    training_rows = np.array([point.row for point in evaluator.training_points])
    preprocessing, basis = _fit_preprocessing(model, model.get_training_points(training_rows))
    validation_sets = [
        (preprocessing.transform(points), exact)
        for points, exact in generator.generate_validation_sets()
    ]
    mean = model.embedding.mean(axis=0, dtype=np.float64)
    max_examples = min(
        _MAX_EXAMPLES,
        _EXAMPLES_PER_POINT * len(training_rows),
        _MAX_EXAMPLE_VALUES // preprocessing.n_features,
    )
    input_chunks: list[Floats] = []
    target_chunks: list[Floats] = []

    def build_model(layers: Layers, approximation: Approximation) -> LearnedMap:
        return LearnedMap(
            inputs=replace(model.inputs, steps=model.inputs.steps + preprocessing.steps),
            layers=tuple(layers),
            spread=evaluator.std,
            n_samples=model.n_samples,
            metric=model.metric.name,
            approximation=approximation,
            outputs=model.outputs,
        )

    mean_error = np.inf
    for number, progress_range in enumerate(pairwise(_PROGRESS_BOUNDARIES), 1):
        depth, width, step_count = _ARCHITECTURES[number - 1]
        stage = context.start_stage("labelling", *progress_range)
        example_count = min(max_examples, _EXAMPLES_PER_STEP * step_count)
        while len(input_chunks) * _CHUNK_ROWS < example_count:
            stage.report_progress(0.2 * len(input_chunks) * _CHUNK_ROWS / example_count)
            points, embedding = generator.generate_training_examples(_CHUNK_ROWS)
            input_chunks.append((preprocessing.transform(points) @ basis).astype(np.float32))
            target_chunks.append(((embedding - mean) * evaluator.inverse_std).astype(np.float32))
        stage = stage.start_stage(f"training {number} of {len(_ARCHITECTURES)}", 0.2, 1)
        first, *hidden, last = train_network(
            np.vstack(input_chunks), np.vstack(target_chunks), [width] * depth, step_count, stage
        )
        # Fold the input basis and the target scaling into the first and last layers.
        output_layer = last[0] * evaluator.std, last[1] * evaluator.std + mean
        layers = [(basis @ first[0], first[1]), *hidden, output_layer]
        candidate = Candidate(
            [(compute_activations(layers, inputs)[-1], exact) for inputs, exact in validation_sets],
            f"{depth} layers of {width}",
            partial(build_model, layers),
        )
        yield candidate
        max_reduction = _MAX_ERROR_REDUCTION ** (len(_ARCHITECTURES) - number)
        if evaluator.compute_selection_error(candidate) > evaluator.tolerance * max_reduction:
            return
        previous_error, mean_error = mean_error, float(evaluator.compute_errors(candidate).mean())
        if mean_error > _STALLED_ERROR_RATIO * previous_error:
            return


def _fit_preprocessing(model: FittedIsomap, points: Floats) -> tuple[Inputs, Floats]:
    """Return steps that center and scale `points`, and a basis (F, inputs) for the network."""
    metric, feature_count = model.metric, points.shape[1]
    steps: list[Step] = []
    if metric.traits.allows_missing:
        means = np.nansum(points, axis=0) / (~np.isnan(points)).sum(axis=0).clip(1)
        steps.append(Impute(np.nan, means, np.empty(0, np.int64)))
    if metric.traits.angular:
        steps.append(Normalize("l2"))
    points = Inputs(feature_count, None, tuple(steps)).transform(points)
    center, scale = points.mean(axis=0), points.std(axis=0)
    # Most metrics weight all features equally, so a low-variance feature must not be magnified.
    if not metric.traits.scale_free and not metric.params.keys() - {"p"}:
        scale[:] = np.linalg.norm(scale) / np.sqrt(min(feature_count, _MAX_TOTAL_VARIANCE))
    scale[scale == 0] = 1
    preprocessing = Inputs(feature_count, None, (*steps, Standardize(center, scale)))
    if feature_count <= _MAX_NETWORK_INPUTS:
        return preprocessing, np.eye(feature_count)
    *_, components = randomized_svd((points - center) / scale, _MAX_NETWORK_INPUTS, random_state=0)
    return preprocessing, components.T
