"""Generate the points on which a conversion is verified, with their reference outputs."""

from dataclasses import dataclass

import numpy as np

from converter.errors import ModelError
from converter.export import reference
from converter.export.jitter import jitter_points
from converter.export.sensitivity import compute_relative_errors, find_discontinuities
from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap, Inputs, LearnedMap, Model
from converter.model.info import NOISE, UNKNOWN_CATEGORY, UNREACHABLE
from converter.model.steps.base import Mask
from converter.neighbors.sklearn_search import SklearnSearch, get_search_arguments

_PROBES_PER_KIND = 48  # Fewer if distances are expensive.
_PROBE_BUDGET_VALUES = 100_000_000  # Reading this many values takes about 0.1 s.
_SAMPLE_ROW_COUNT = 250  # Training rows on which the spacing and the tie rate are measured.
_MAX_DUPLICATE_COUNT = 64  # The nearest distinct point is sought among this many neighbors.
_MAX_EXTRAPOLATION = 30  # In distances between two training points.
_ROUND_TRIP_TOLERANCE = 1e-3  # Well above the rounding of steps that were fitted in float32.
_MAX_ROUND_TRIP_RANGES = 10  # A preimage can land beyond the distance that the graph accepts.


@dataclass(frozen=True)
class Probes:
    """Points in a model's input space, and the coordinates that the reference gives for them."""

    model: Model
    points: Floats  # (N, F). N may be 0 unless `covers_training_data`.
    expected: Floats  # (N, C), after the output steps
    std: Floats  # (C,), of the training data's coordinates
    step_points: Floats  # for the input steps alone, so these need not have an embedding
    search: SklearnSearch | None = None  # None for a `LearnedMap`
    # False if the input steps cannot be inverted, so that `points` miss the training points.
    covers_training_data: bool = True


def create_probes(model: Model) -> Probes:
    """Generate probe points for a model, and compute their reference coordinates.

    Parameters
    ----------
    model : FittedIsomap or LearnedMap

    Returns
    -------
    Probes
        For an Isomap: training points, points between them, and points far outside.

    Raises
    ------
    ModelError
        If the model's arrays contradict each other, or no probe point has an embedding.
    """
    with reference.allow_non_finite():
        if isinstance(model, LearnedMap):
            return _create_network_probes(model)
        return _create_isomap_probes(model)


def _create_network_probes(model: LearnedMap) -> Probes:
    rng, outputs = np.random.default_rng(0), model.outputs
    points = _invert_steps(model.inputs, rng.normal(size=(_PROBES_PER_KIND, model.inputs.width)))
    expected = outputs.compute_coordinates(reference.compute_network_embedding(model, points))
    std = expected.std(axis=0) if outputs.steps or outputs.alignment else model.std
    return Probes(model, points, expected, std, _add_edge_cases(model.inputs, "", points))


def _create_isomap_probes(model: FittedIsomap) -> Probes:
    inputs, search = model.inputs, SklearnSearch(*get_search_arguments(model))
    rows, targets = _generate_isomap_points(model)
    points = _invert_steps(inputs, targets)
    is_usable, is_recovered = _check_round_trip(inputs, points, targets, len(rows))
    neighbors = search(points)
    embedding = reference.compute_isomap_embedding(model, neighbors)
    if model.approximation is None:
        _validate_components(model, rows)
        if model.points is not None and model.local_scale is None:
            own_distances, other_distances = np.split(neighbors.distances[:, 0], [len(rows)])
            is_same = is_recovered & (own_distances <= 1e-6 * np.median(other_distances))
            _validate_training_points(model, embedding[: len(rows)][is_same], rows[is_same])

    step_points = _add_edge_cases(inputs, model.metric.name, points[is_usable])
    is_usable &= np.isfinite(embedding).all(axis=1)
    is_usable &= ~find_discontinuities(model.outputs.steps, embedding, is_inexact=True)
    expected = model.outputs.compute_coordinates(embedding)
    is_usable &= np.isfinite(expected).all(axis=1)
    if inputs.join:
        features = inputs.join_features(points, model.outputs.transform(embedding))
        is_usable &= np.isfinite(features).all(axis=1)
    if is_recovered.all() and not is_usable.any():
        raise ModelError(
            f"the model cannot be verified, as none of {len(points)} probe points has a defined "
            "embedding; fit it again with another metric, n_neighbors or radius"
        )
    return Probes(
        model,
        points[is_usable],
        expected[is_usable],
        model.coordinates.std(axis=0),
        step_points,
        search,
        covers_training_data=bool(is_recovered.all()),
    )


def _generate_isomap_points(model: FittedIsomap) -> tuple[Indices, Floats]:
    """Return some training rows, and points in the Isomap's own space that begin with them."""
    rng, count = np.random.default_rng(0), _limit_row_count(model, _PROBES_PER_KIND)
    rows, other_rows = rng.integers(model.n_samples, size=(2, count))
    starts, ends = model.get_training_points(rows), model.get_training_points(other_rows)
    fractions, is_discrete = np.geomspace(1e-3, 1, count)[:, None], model.metric.traits.discrete
    groups: list[Floats]
    if model.points is None:
        groups = [starts + fractions * ends, starts + _MAX_EXTRAPOLATION * fractions * ends.max()]
    else:
        groups = [jitter_points(starts, [(ends, fractions)], rng, discrete=is_discrete)]
        if not is_discrete:
            far_fractions = _MAX_EXTRAPOLATION * fractions * rng.normal(size=starts.shape)
            groups.append(jitter_points(starts, [(ends, far_fractions)], rng))
    return rows, np.vstack([starts, *groups])


def _invert_steps(inputs: Inputs, targets: Floats) -> Floats:
    """Return preimages of `targets`, moved off any discontinuity of the input steps."""
    points = inputs.inverse_transform(targets)
    rows = find_discontinuities(inputs.steps, points, is_inexact=False)
    if not rows.any():
        return points
    factors = np.random.default_rng(0).normal(1, 1e-4, points.shape)
    is_continuous = points != np.rint(points)  # An integer may be a category.
    return np.where(rows[:, None] & is_continuous, points * factors, points)


def _check_round_trip(
    inputs: Inputs, points: Floats, targets: Floats, training_count: int
) -> tuple[Mask, Mask]:
    """Return which `points` are usable, and which of the training rows map to their `targets`."""
    if not inputs.steps:
        return np.ones(len(points), bool), np.ones(training_count, bool)
    actual = inputs.transform(points)
    is_missing = np.isnan(actual) & np.isnan(targets)
    actual, targets = np.where(is_missing, 0, actual), np.nan_to_num(targets)
    limit = _MAX_ROUND_TRIP_RANGES * np.ptp(targets, axis=0).max()
    is_usable = (abs(actual - targets) <= limit).all(axis=1) & ~np.isinf(points).any(axis=1)
    is_usable &= ~find_discontinuities(inputs.steps, points, is_inexact=False)
    mean = targets[:training_count].mean(axis=0)
    actual, targets = actual[:training_count] - mean, targets[:training_count] - mean
    errors = compute_relative_errors(actual, targets, targets.std(axis=0))
    return is_usable, is_usable[:training_count] & (errors <= _ROUND_TRIP_TOLERANCE)


def _add_edge_cases(inputs: Inputs, metric: str, points: Floats) -> Floats:
    """Give every second row one missing value, or a category that may be rare or unknown."""
    if not inputs.steps:
        return points
    points, rng = points.copy(), np.random.default_rng(0)
    allows_missing = inputs.allows_missing(metric)
    category_counts = {text.position: len(text.categories) for text in inputs.text_features}
    columns = np.resize(rng.permutation(inputs.n_features), len(points) // 2)
    for row, column in zip(points[1::2], columns.tolist(), strict=True):
        if allows_missing[column] and rng.random() < 1 / 3:
            row[column] = np.nan
        elif column not in category_counts:
            row[column] += 0.5
        elif category_counts[column] and rng.random() < 1 / 2:
            row[column] = rng.integers(category_counts[column])
        else:
            row[column] = UNKNOWN_CATEGORY
    return points[~find_discontinuities(inputs.steps, points, is_inexact=False)]


def sample_training_points(model: FittedIsomap) -> Floats:
    """Return a seeded sample of distinct training rows, in the Isomap's own space."""
    count = min(model.n_samples, _limit_row_count(model, _SAMPLE_ROW_COUNT))
    return model.get_training_points(
        np.random.default_rng(0).choice(model.n_samples, count, replace=False)
    )


def _limit_row_count(model: FittedIsomap, max_count: int) -> int:
    """Reduce `max_count`, to a sixth at most, if the reference search is expensive."""
    value_count = model.n_samples if model.points is None else model.points.size
    if "VI" in model.metric.params:
        value_count *= model.inputs.width
    row_cost = max(value_count, 50 * model.inputs.n_features, 20 * model.n_samples)
    count = _PROBE_BUDGET_VALUES * max_count // (_PROBES_PER_KIND * row_cost)
    return int(np.clip(count, max_count // 6, max_count))


def measure_spacing(probes: Probes) -> float | None:
    """Return the 99th percentile of the distance from a training point to the nearest distinct one.

    The result is None if the model holds no training points, or they are all equal.
    """
    model, search = probes.model, probes.search
    if search is None or not isinstance(model, FittedIsomap):
        return None
    neighbor_count = min(_MAX_DUPLICATE_COUNT, model.n_samples)
    distances = search.find_nearest_distances(sample_training_points(model), neighbor_count)
    distances = np.where(distances < UNREACHABLE / 2, distances, np.inf)
    # A point's distance to itself is positive under some metrics, and by rounding under others.
    self_distances = distances[:, :1] + 1e-5 * np.nan_to_num(distances[:, -1:], posinf=0)
    nearest = np.where(distances > self_distances, distances, np.inf).min(axis=1)
    nearest = nearest[np.isfinite(nearest)]
    return float(np.quantile(nearest, 0.99)) if nearest.size else None


def _validate_components(model: FittedIsomap, rows: Indices) -> None:
    """Check that projecting the geodesics of `rows` gives each component of `embedding_`.

    That holds only as well as the eigensolver converged. Where it did not, the component must still
    be the eigenvector in the weights, scaled by its eigenvalue.
    """
    embedding, std = model.embedding, model.embedding.std(axis=0, dtype=np.float64)
    projected = np.square(model.geodesics[rows], dtype=np.float64) @ model.weights + model.bias
    is_valid = np.median(abs(projected - embedding[rows]), axis=0) <= 0.01 * std + NOISE * std.max()
    if model.landmarks is None:
        scaled = -2 * model.eigenvalues * model.weights
        is_valid |= abs(embedding - embedding.mean(axis=0) - scaled).max(axis=0) <= 1e-3 * std
    if not is_valid.all():
        subject = f"component {is_valid.argmin()} of the model's embedding_"
        raise _make_inconsistency_error(subject, "eigenvectors")


def _validate_training_points(model: FittedIsomap, embedding: Floats, rows: Indices) -> None:
    """Check the recomputed `embedding` of training `rows` against the stored first axis."""
    std = model.embedding.std(axis=0)
    differences = abs(embedding - model.embedding[rows])[:, std.argmax()]
    if len(rows) > 2 and np.median(differences) > 0.25 * std.max() > 0:
        raise _make_inconsistency_error("the model's embedding_", "training points")


def _make_inconsistency_error(subject: str, source: str) -> ModelError:
    return ModelError(
        f"{subject} does not follow from its own {source} and geodesics, so the file is corrupt or "
        "was modified, or rounding errors dominated the fit; fit it again in float64"
    )
