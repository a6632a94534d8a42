"""Generate synthetic points near the training data, labeled with their exact embedding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from converter.approximation.evaluation import Evaluator, LeaveOneOutPoint
from converter.embedder import Embedder
from converter.export.jitter import jitter_points
from converter.model.arrays import Floats, Indices
from converter.model.fitted import Inputs, OutputSteps

_NEIGHBORS_PER_POINT = 32  # A fixed count lets one array hold all neighbor lists.
_MOVE_COUNT = 3  # With fewer, a point would stay on a line or a plane through its neighbors.
_MOVE_STD_RANGE = 0.3, 1.0  # in edge lengths
# A point with a higher novelty is off the manifold. Training covers more than validation does.
_MAX_TRAINING_NOVELTY, _MAX_VALIDATION_NOVELTY = 2.0, 1.3


class ExampleGenerator:
    """Generates labeled points in the Isomap's input space, after any earlier pipeline steps.

    Parameters
    ----------
    evaluator : Evaluator
        Supplies the exact model, and its training and held-out points.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._model = model = evaluator.model
        self._evaluator, self._rng = evaluator, np.random.default_rng(0)
        isomap_only = replace(model, inputs=Inputs(model.inputs.width), outputs=OutputSteps())
        self._embedder = Embedder(isomap_only, device="cpu")
        is_held_out = np.zeros(model.n_samples, bool)
        is_held_out[[point.row for point in evaluator.held_out_points]] = True
        self._training_neighbor_table = _make_neighbor_table(
            [
                point._replace(neighbors=point.neighbors[~is_held_out[point.neighbors]])
                for point in evaluator.training_points
            ]
        )

    def generate_training_examples(self, count: int) -> tuple[Floats, Floats]:
        """Return `count` points that derive from no held-out point, and their embedding."""
        neighbor_table = self._rng.choice(self._training_neighbor_table, count)
        return self._generate_examples(neighbor_table, _MAX_TRAINING_NOVELTY)

    def generate_validation_sets(self) -> list[tuple[Floats, Floats]]:
        """Return the held-out points and two synthetic sets near them, each with its embedding.

        The synthetic sets cover the gaps between training points, where the exact model is least
        smooth.
        """
        table = _make_neighbor_table(self._evaluator.held_out_points)
        real_set = self._model.get_training_points(table[:, 0]), self._evaluator.held_out_embedding
        synthetic_sets = [self._generate_examples(table, _MAX_VALIDATION_NOVELTY) for _ in range(2)]
        return [real_set, *synthetic_sets]

    def _generate_examples(
        self, neighbor_table: Indices, max_novelty: float
    ) -> tuple[Floats, Floats]:
        """Perturb and embed each row's point. Keep the original where the result is too novel."""
        points = self._model.get_training_points(neighbor_table[:, 0])
        embedding = self._model.embedding[neighbor_table[:, 0]].astype(np.float64)
        perturbed = self._perturb_points(points, neighbor_table)
        result = self._embedder.embed_validated(perturbed)
        is_usable = np.isfinite(result.embeddings).all(axis=1)
        if result.novelty is not None:
            is_usable &= result.novelty <= max_novelty
        points[is_usable], embedding[is_usable] = perturbed[is_usable], result.embeddings[is_usable]
        return points, embedding

    def _perturb_points(self, points: Floats, neighbor_table: Indices) -> Floats:
        """Move each point by random amounts toward or away from some of its neighbors."""
        rng, count = self._rng, len(neighbor_table)
        move_std = rng.uniform(*_MOVE_STD_RANGE, (count, 1))
        moves = [
            (
                self._model.get_training_points(neighbor_table[np.arange(count), columns]),
                move_std * rng.normal(size=(count, 1)),
            )
            for columns in rng.integers(1, neighbor_table.shape[1], size=(_MOVE_COUNT, count))
        ]
        return jitter_points(points, moves, rng, discrete=self._model.metric.traits.discrete)


def _make_neighbor_table(points: Sequence[LeaveOneOutPoint]) -> Indices:
    """Return each point's row index, followed by its neighbors' resampled to a fixed count."""
    table = np.repeat([[point.row] for point in points], 1 + _NEIGHBORS_PER_POINT, axis=1)
    for table_row, point in zip(table, points, strict=True):
        if count := len(point.neighbors):
            positions = np.arange(_NEIGHBORS_PER_POINT) * count // _NEIGHBORS_PER_POINT
            table_row[1:] = point.neighbors[positions]
    return table
