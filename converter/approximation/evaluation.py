"""Measure the error of approximations on held-out points.

The only real data available is the Isomap's training set. So each of its points is embedded
leave-one-out, through its neighbors as if it were new. These points are split into a training set,
a selection set and a test set.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr
from sklearn import config_context

from converter.errors import ModelError
from converter.export import reference
from converter.fitting.conformal import rescale_edges
from converter.fitting.edges import EdgeList
from converter.fitting.neighbors import NeighborIndex
from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap, Model
from converter.model.info import BOUND, NOISE, Approximation, Method
from converter.system.execution import ExecutionContext, make_slices

_MIN_POINTS = 50  # With fewer, the test set is too small to be informative.
_MAX_POINTS = 12_000  # The test set then has about 36 errors above its 99th percentile.
_TEST_FRACTION, _SELECTION_FRACTION = 0.3, 0.15
_CONFIDENCE = 0.99  # that the reported percentile is not below the true one
_SELECTION_MARGIN = 0.9  # Selection targets this fraction of the tolerance, so tests rarely fail.
_MAX_COLUMNS = 3072  # Landmarks are chosen from this many columns, in cubic time.
_CHUNK_VALUES = 2**22
_UNDEFINED_ERROR = 1e6  # The error of a point that only the exact model can embed.


class LeaveOneOutPoint(NamedTuple):
    """A training row, its neighbors' rows, and the edge lengths to them."""

    row: int
    neighbors: Indices
    lengths: Floats


class Candidate(NamedTuple):
    """An approximation to evaluate.

    Parameters
    ----------
    embeddings : sequence of (ndarray, ndarray)
        For each validation set, the approximate and the exact embedding, before any later steps.
        Each set has one row per held-out point, and the first set is those points themselves.
    size_description : str
        The candidate's size, for error messages.
    build_model : callable
        Builds the model, given its measured errors.
    """

    embeddings: Sequence[tuple[Floats, Floats]]
    size_description: str
    build_model: Callable[[Approximation], Model]


class Evaluator:
    """Splits a model's training points, and selects an approximation by its held-out error.

    Parameters
    ----------
    model : FittedIsomap
        The exact model.
    tolerance : float
        The limit on the 99th percentile of the error.
    context : ExecutionContext
        Sets the thread count and receives the progress.

    Raises
    ------
    ModelError
        If the model has too few training points, or no distances among them.
    """

    def __init__(self, model: FittedIsomap, tolerance: float, context: ExecutionContext) -> None:
        self.model, self.tolerance = model, tolerance
        self.std = model.embedding.std(axis=0, dtype=np.float64)
        self.inverse_std = _invert_std(self.std)
        self._error_scale = _invert_std(model.coordinates.std(axis=0))
        rng = np.random.default_rng(0)
        self.columns = np.sort(rng.permutation(len(model.weights))[:_MAX_COLUMNS])

        rows = rng.permutation(model.n_samples)[:_MAX_POINTS]
        points = _make_leave_one_out_points(model, rows, context)
        if len(points) < _MIN_POINTS:
            raise ModelError(
                f"the model has {len(points)} training points with a neighbor, and measuring an "
                f"approximation requires {_MIN_POINTS}; use the exact model"
            )
        # The held-out points are the test set followed by the selection set.
        self._test_count = test_count = round(_TEST_FRACTION * len(points))
        held_out_count = test_count + round(_SELECTION_FRACTION * len(points))
        self.held_out_points = points[:held_out_count]
        self.training_points = points[held_out_count:]
        self.held_out_squares, self.held_out_embedding = self.embed_exactly(
            self.held_out_points, context
        )

        # The order statistic that is an upper confidence limit of the 99th percentile.
        tail_count = (bdtr(np.arange(test_count), test_count, 0.01) <= 1 - _CONFIDENCE).sum()
        self._quantile = 1 - max(0, int(tail_count) - 1) / (test_count - 1)

    def embed_exactly(
        self, points: Sequence[LeaveOneOutPoint], context: ExecutionContext
    ) -> tuple[Floats, Floats]:
        """Return the squared geodesics from `points` to `columns`, and their exact embedding."""
        model = self.model
        squares = np.empty((len(points), len(self.columns)))
        embedding = np.empty((len(points), len(model.bias)))

        def fill_rows(rows: slice) -> None:
            for index, point in enumerate(points[rows], rows.start):
                path_lengths = model.geodesics[point.neighbors] + point.lengths[:, None]
                squared_geodesics = np.square(path_lengths.min(axis=0))
                squares[index] = squared_geodesics[self.columns]
                embedding[index] = squared_geodesics @ model.weights

        context.run_tasks(fill_rows, make_slices(len(points), 256))
        return squares, embedding + model.bias

    def compute_errors(self, candidate: Candidate) -> Floats:
        """Return each row's error after the pipeline's later steps, with shape (sets, rows).

        Errors are at least the accuracy bound, which conversion may add.
        """
        embeddings = np.array(candidate.embeddings).swapaxes(0, 1)
        with _allow_nan_results():
            coordinates = self.model.outputs.compute_coordinates(
                embeddings.reshape(-1, len(self.std))
            )
        actual, expected = coordinates.reshape(*embeddings.shape[:-1], -1)
        errors = np.where(np.isfinite(expected), abs(actual - expected) * self._error_scale, 0)
        return np.asarray(np.fmin(errors, _UNDEFINED_ERROR).max(axis=2).clip(BOUND))

    def compute_selection_error(self, candidate: Candidate) -> float:
        """Return the 99th percentile of the error on the selection points, in the worst set."""
        errors = self.compute_errors(candidate)[:, self._test_count :]
        return float(np.quantile(errors, self._quantile, axis=1).max())

    def select_model(self, method: Method, candidates: Iterable[Candidate]) -> Model:
        """Build the first candidate that meets the tolerance.

        Parameters
        ----------
        method : {"landmarks", "mlp"}
            The method that generated the candidates.
        candidates : iterable of Candidate
            In ascending order of size. It is consumed only as far as needed.

        Returns
        -------
        Model
            With its errors on the test set as `approximation`.

        Raises
        ------
        ModelError
            If no candidate meets the tolerance.
        """
        target_error, min_error, best = _SELECTION_MARGIN * self.tolerance, np.inf, None
        for candidate in candidates:
            error = self.compute_selection_error(candidate)
            if error < min_error:
                min_error, best = error, candidate
            if error <= target_error:
                if self._measure_test_errors(method, candidate).p99_error <= self.tolerance:
                    best = candidate
                    break
                # Require a real improvement, or repeated tests would eventually pass by chance.
                target_error = _SELECTION_MARGIN * error
        if best is None:
            raise ModelError(f"method={method!r} found no candidate model; use the exact model")
        approximation = self._measure_test_errors(method, best)
        if approximation.p99_error > self.tolerance:
            raise ModelError(
                f"method={method!r} cannot meet tolerance={self.tolerance:g}: the best error "
                f"reached is {approximation.p99_error:.3g}, with {best.size_description}; raise "
                "the tolerance above that, or use the exact model"
            )
        return best.build_model(approximation)

    def _measure_test_errors(self, method: Method, candidate: Candidate) -> Approximation:
        errors = self.compute_errors(candidate)[:, : self._test_count]
        median, p99, maximum = np.quantile(errors, [0.5, self._quantile, 1], axis=1).max(axis=1)
        return Approximation(
            method=method,
            tolerance=self.tolerance,
            median_error=median,
            p99_error=p99,
            max_error=maximum,
            changed_labels=self._measure_changed_labels(candidate),
        )

    def _measure_changed_labels(self, candidate: Candidate) -> float | None:
        """Return the fraction of real test points whose label changes, or None if unknown."""
        outputs, inputs = self.model.outputs, self.model.inputs
        if outputs.predictor is None or outputs.predictor.description.classes is None:
            return None
        if inputs.side_features.size:  # The model does not hold their training values.
            return None
        rows = np.array([point.row for point in self.held_out_points[: self._test_count]])
        with _allow_nan_results():
            points: Floats = np.empty((len(rows), 0))
            if inputs.join:
                points = inputs.inverse_transform(self.model.get_training_points(rows))
            predictor_inputs = [
                inputs.join_features(points, outputs.transform(embedding[: self._test_count]))
                for embedding in candidate.embeddings[0]
            ]
        actual, expected = (
            reference.predict(outputs.predictor, np.nan_to_num(features))[0]
            for features in predictor_inputs
        )
        return float(np.mean(actual != expected))


@contextmanager
def _allow_nan_results() -> Iterator[None]:
    """Let a step after the Isomap, such as a logarithm, return NaN outside its domain."""
    with config_context(assume_finite=True), np.errstate(all="ignore"):
        yield


def _invert_std(std: Floats) -> Floats:
    """Return `1 / std`, with 0 for components that are only rounding noise."""
    return np.divide(1, std, out=np.zeros_like(std), where=std > NOISE * std.max())


def _make_leave_one_out_points(
    model: FittedIsomap, rows: Indices, context: ExecutionContext
) -> list[LeaveOneOutPoint]:
    """Return a point for each of the training `rows` that has a neighbor."""
    neighborhood = model.neighbourhood
    index = NeighborIndex.from_model(model, neighborhood, context)
    if index is None:
        raise ModelError(
            "this landmark model keeps no distances among its training points, so an approximation "
            "cannot be measured; fit it again with a smaller n_landmarks"
        )
    chunks = make_slices(len(rows), max(1, _CHUNK_VALUES // index.points.shape[1]))
    edges = EdgeList.concatenate([index.find_edges(rows[chunk], neighborhood) for chunk in chunks])
    if model.local_scale is not None and index.metric.name != "precomputed":
        edges = rescale_edges(edges, model.local_scale)
    [offsets] = np.nonzero(edges.rank == 0)
    neighbors, lengths = np.split(edges.target, offsets[1:]), np.split(edges.length, offsets[1:])
    return list(map(LeaveOneOutPoint, edges.source[offsets], neighbors, lengths))
