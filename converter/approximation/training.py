"""Train a ReLU network to minimize its largest errors.

An Isomap is discontinuous wherever a point's neighbor set changes, and those regions determine the
99th percentile of the error. So examples are sampled by their error, and Adam runs in the
eigenbasis of each layer's gradients (as in SOAP), which fits fine detail in far fewer steps.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from threadpoolctl import threadpool_limits

from converter.model.arrays import Floats, Indices
from converter.system.execution import ExecutionContext

Layers = list[tuple[Floats, Floats]]  # the weights and bias of each layer

_BATCH_SIZE = 1024
_PEAK_LEARNING_RATE = 0.07  # It is divided by the square root of the widest layer's size.
_WARMUP_FRACTION = 0.05  # The rate rises for this fraction of the steps, then decays to zero.
_BIAS_STD = 0.3  # Inputs are of order 1, so the ReLU thresholds start inside the data.
# The weight of the newest gradient in each moving average: Adam's two, and the Gram matrices.
_FIRST_MOMENT_RATE, _SECOND_MOMENT_RATE, _GRAM_RATE = 0.1, 0.01, 0.03
# The number of steps between the operations that cost more than a step.
_GRAM_INTERVAL, _EIGENBASIS_INTERVAL, _RESAMPLE_INTERVAL = 3, 30, 200
_SCORED_BATCH_COUNT = 48  # at each resampling
# Sampling weights are capped, as no network fits a discontinuity, and have a floor, so that easy
# regions are still trained.
_WEIGHT_CAP_QUANTILE, _MIN_SAMPLING_WEIGHT = 0.98, 0.05


def compute_activations(layers: Layers, inputs: Floats) -> list[Floats]:
    """Run the forward pass, and return `inputs` followed by each layer's output."""
    activations = [inputs]
    for number, (weights, bias) in enumerate(layers, 1):
        activations.append(output := activations[-1] @ weights)
        output += bias
        if number < len(layers):
            np.maximum(output, 0, out=output)
    return activations


def train_network(
    inputs: Floats,
    targets: Floats,
    hidden_sizes: Sequence[int],
    step_count: int,
    context: ExecutionContext,
) -> Layers:
    """Train a network by least squares. The result is deterministic.

    Parameters
    ----------
    inputs, targets : ndarray of float32
        One example per row, with values of order 1.
    hidden_sizes : sequence of int
        The number of units in each hidden layer.
    step_count : int
        The number of minibatch updates.
    context : ExecutionContext
        Receives the progress.

    Returns
    -------
    Layers
        The hidden layers, followed by a linear output layer.
    """
    rng = np.random.default_rng(0)
    sizes = [inputs.shape[1], *hidden_sizes, targets.shape[1]]
    trainables = [_TrainableLayer(*shape, rng) for shape in pairwise(sizes)]
    trainables[-1].parameters[:] = 0
    layers = [(layer.parameters[:-1], layer.parameters[-1]) for layer in trainables]  # views
    example_pool: Indices = np.arange(len(inputs))
    with threadpool_limits(1, "blas"):  # The products are too small to gain from threads.
        for step in range(1, step_count + 1):
            rows = example_pool[rng.integers(len(example_pool), size=_BATCH_SIZE)]
            *activations, outputs = compute_activations(layers, inputs[rows])
            gradient = (outputs - targets[rows]) / _BATCH_SIZE
            schedule = min(step / step_count / _WARMUP_FRACTION, 1 - step / step_count)
            learning_rate = _PEAK_LEARNING_RATE / max(hidden_sizes) ** 0.5 * schedule
            for layer, activation in zip(trainables[::-1], activations[::-1], strict=True):
                parameter_gradient = np.vstack([activation.T @ gradient, gradient.sum(axis=0)])
                gradient = gradient @ layer.parameters[:-1].T
                gradient *= activation > 0
                layer.apply_gradient(parameter_gradient, step, learning_rate)
            if step % _RESAMPLE_INTERVAL == 0:
                example_pool = _sample_hard_examples(layers, inputs, targets, rng)
                context.report_progress(step / step_count)
    return layers


def _sample_hard_examples(
    layers: Layers, inputs: Floats, targets: Floats, rng: np.random.Generator
) -> Indices:
    """Return row indices, sampled with weights that grow with the capped squared error."""
    batches = rng.integers(len(inputs), size=(_SCORED_BATCH_COUNT, _BATCH_SIZE))
    residuals = (compute_activations(layers, inputs[rows])[-1] - targets[rows] for rows in batches)
    errors = np.concatenate([abs(residual).max(axis=1) for residual in residuals])
    error_cap = np.quantile(errors, _WEIGHT_CAP_QUANTILE) + 1e-30
    weights = np.minimum(errors / error_cap, 1, dtype=float) ** 2 + _MIN_SAMPLING_WEIGHT
    return rng.choice(batches.ravel(), 2 * batches.size, p=weights / weights.sum())


class _TrainableLayer:
    """A layer's `parameters`, with the bias as the last row, and their optimizer state."""

    def __init__(self, input_size: int, output_size: int, rng: np.random.Generator) -> None:
        shape = input_size + 1, output_size
        std = np.append(np.full(input_size, (2 / input_size) ** 0.5), _BIAS_STD)[:, None]
        self.parameters = rng.normal(0, std, shape).astype(np.float32)
        self._first_moment, self._second_moment = np.zeros((2, *shape), np.float32)
        self._grams = [np.zeros((size, size), np.float32) for size in shape]
        self._eigenbases: list[Floats] = [np.eye(size, dtype=np.float32) for size in shape]

    def apply_gradient(self, gradient: Floats, step: int, learning_rate: float) -> None:
        """Update the parameters by one SOAP step. `step` counts from 1."""
        gradient += 1e-12  # Otherwise an inactive unit's moments decay into slow subnormals.
        left, right = self._eigenbases
        self._first_moment += _FIRST_MOMENT_RATE * (gradient - self._first_moment)
        rotated_squares = np.square(left.T @ gradient @ right)
        self._second_moment += _SECOND_MOMENT_RATE * (rotated_squares - self._second_moment)
        rms = np.sqrt(self._second_moment / (1 - (1 - _SECOND_MOMENT_RATE) ** step)) + 1e-9
        # Just after the eigenbases change, `rms` is stale and may be far too small.
        update = np.clip(left.T @ self._first_moment @ right / rms, -1, 1)
        self.parameters -= learning_rate * (left @ update @ right.T)
        if step % _GRAM_INTERVAL == 1:
            for gram, matrix in zip(self._grams, (gradient, gradient.T), strict=True):
                gram += _GRAM_RATE * (matrix @ matrix.T - gram)
        if step % _EIGENBASIS_INTERVAL == 1:
            self._eigenbases = [np.linalg.eigh(gram)[1] for gram in self._grams]
