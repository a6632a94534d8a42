"""Compare several values of `n_neighbors` or `radius`, far faster than fitting each.

New values share one neighbor search at the largest, and geodesics are computed for landmarks only.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from converter.diagnostics.schema import Sweep, Trial
from converter.diagnostics.short_circuits import (
    MAX_REMAINING_FRACTION,
    find_short_circuits,
    widen_neighborhood,
)
from converter.errors import ModelError
from converter.fitting import FastIsomap
from converter.fitting.edges import EdgeList, count_component_sizes
from converter.fitting.memory import InsufficientMemoryError, has_memory_for_graph
from converter.fitting.neighbors import NeighborIndex
from converter.fitting.refitting import plan_refit
from converter.fitting.shortest_paths import compute_from_sources
from converter.fitting.spectrum import Spectrum, sample_indices
from converter.model.fitted import FittedIsomap, Neighborhood
from converter.reading import read_model
from converter.system.execution import ExecutionContext, ProgressCallback

_MAX_VALUE_COUNT = 50  # far more than a curve needs
_DEFAULT_NEIGHBOR_COUNTS = (4, 5, 6, 7, 8, 10, 12, 15, 20, 30)
_DEFAULT_RADIUS_RANKS = (6, 10, 15, 22, 32, 45, 64)  # neighbors within the radius, at the median
# Shortest paths in a large graph are slow, and fewer landmarks give the same ranking of values.
_LANDMARK_COUNT, _LARGE_GRAPH_LANDMARK_COUNT, _LARGE_GRAPH_POINTS = 200, 50, 50_000
# A larger neighborhood always straightens paths slightly, but risks short circuits. So a residual
# variance is acceptable within a capped fraction of the lowest, plus an absolute tolerance.
_RELATIVE_TOLERANCE, _MAX_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.15, 0.01, 1e-4
# So few disconnected points distort less than the long edges that would connect them.
_TOLERATED_DISCONNECTED_FRACTION = 0.01


def sweep(
    X: Any,
    over: Literal["n_neighbors", "radius"] = "n_neighbors",
    values: Sequence[float] | None = None,
    *,
    current: float | None = None,
    progress: ProgressCallback | None = None,
    **isomap_params: Any,
) -> Sweep:
    """Evaluate the neighborhood graph for several values of a parameter, and recommend one.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (M, F)
        The training points.
    over : {"n_neighbors", "radius"}
        The parameter to vary.
    values : sequence of float, optional
        Up to 50 values. The default is a typical range for the data.
    current : float, optional
        The value in use. It is tried too, and is recommended unless another is clearly better.
    progress : callable, optional
        Called with the completed fraction and the name of the current stage.
    **isomap_params
        Parameters of `FastIsomap` that affect the search, such as `metric`, `p` and `max_memory`.

    Returns
    -------
    Sweep
        One trial for each value, in ascending order, and the recommendation.

    Raises
    ------
    IsomapError
        If an argument is invalid, or the largest graph would exceed the available memory.
    """
    plan = FastIsomap(n_neighbors=1, **isomap_params).create_plan(X, progress)
    index, context = plan.index, plan.context
    candidates = _make_candidates(index, over, [] if values is None else list(values))
    if current is not None:
        candidates = sorted(
            {*candidates, *_make_candidates(index, over, [current])}, key=_get_value
        )
    index.neighborhood = widen_neighborhood(candidates[-1])
    if not has_memory_for_graph(edge_count := index.estimate_edge_count(), context):
        raise InsufficientMemoryError(
            f"the largest graph of the sweep has about {edge_count:,} edges, which would not fit "
            f"in memory; use smaller values of {over}"
        )
    widest_edges = index.find_all_edges(context.start_stage("neighbours", 0, 0.1))

    trials, spectra = [], []
    boundaries = np.linspace(0.1, 1, len(candidates) + 1)
    for candidate, start, end in zip(candidates, boundaries, boundaries[1:], strict=False):
        value = _get_value(candidate)
        stage = context.start_stage(f"{over}={value:g}", float(start), float(end))
        edges = widest_edges
        if value == current:  # A wider search breaks ties differently, so repeat the diagnostics'.
            index.neighborhood = widen_neighborhood(candidate)
            edges = index.find_all_edges(replace(stage, progress=None))
        sizes, spectrum = _analyze_components(edges.restrict_to_neighborhood(candidate), stage)
        short_circuits = find_short_circuits(edges, candidate, replace(stage, progress=None))
        spectra.append(spectrum)
        trials.append(
            Trial(
                value=value,
                parts=len(sizes),
                stranded_points=sum(sizes[1:]),
                short_circuits=len(short_circuits.endpoints),
                intrinsic_dimension=spectrum.intrinsic_dimension,
                residual_variance=0,
            )
        )
    min_defects = min(_score_defects(trial, index.n_points) for trial in trials)
    eligible = [trial for trial in trials if _score_defects(trial, index.n_points) == min_defects]
    # Residual variances are comparable only in one dimension, so use the median estimate.
    dimension = sorted(trial.intrinsic_dimension for trial in eligible)[(len(eligible) - 1) // 2]
    for trial, spectrum in zip(trials, spectra, strict=True):
        trial.residual_variance = spectrum.get_residual_variance(dimension)
    minimum = min(trial.residual_variance for trial in eligible)
    threshold = minimum + min(_RELATIVE_TOLERANCE * minimum, _MAX_TOLERANCE) + _ABSOLUTE_TOLERANCE
    recommended = next(trial for trial in eligible if trial.residual_variance <= threshold)
    reason, improves = _explain_recommendation(recommended), None
    if current is not None:
        baseline = next(trial for trial in trials if trial.value == current)
        if baseline in eligible:
            improves = baseline.residual_variance > threshold
        else:
            has_same_kinds = _score_defects(baseline, index.n_points)[:-1] == min_defects[:-1]
            max_count = MAX_REMAINING_FRACTION * baseline.short_circuits
            improves = not has_same_kinds or recommended.short_circuits < max_count
        if not improves:
            recommended, reason = baseline, _explain_no_improvement(baseline, over)
    stage.report_progress(1)
    return Sweep(
        over=over,
        n_components=dimension,
        trials=trials,
        recommended=recommended.value,
        reason=reason,
        current=current,
        improves=improves,
    )


def sweep_model(
    source: object,
    over: Literal["n_neighbors", "radius"] | None = None,
    values: Sequence[float] | None = None,
    *,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Sweep:
    """Run `sweep` on a model's training points, and compare the values with the model's own.

    Parameters
    ----------
    source : path-like or estimator
        A model file, or a fitted `Isomap`, `FastIsomap` or `Pipeline`.
    over : {"n_neighbors", "radius"}, optional
        By default, the parameter that the model has.
    values, progress
        As for `sweep`.
    **options
        Changes to apply first, as for `refit_model`, such as `scale` or `metric`.

    Returns
    -------
    Sweep
        Its `current` is None if `over` is not the model's parameter.

    Raises
    ------
    IsomapError
        If the model stores no training points, or as `sweep` does.
    """
    model = read_model(source)
    if not isinstance(model, FittedIsomap) or model.points is None:
        raise ModelError(
            "the model stores no training points to sweep; in Python, call "
            "`converter.diagnostics.sweep(X)` with its training data"
        )
    plan = plan_refit(model, **options)
    params = plan.isomap.get_params()
    over = over or ("n_neighbors" if params["n_neighbors"] else "radius")
    names = "metric", "p", "metric_params", "neighbors_algorithm", "max_memory"
    search_params = {name: params[name] for name in names}
    return sweep(
        plan.data.points, over, values, current=params.get(over), progress=progress, **search_params
    )


def _get_value(neighborhood: Neighborhood) -> float:
    return neighborhood.k or neighborhood.radius or 0.0


def _make_candidates(index: NeighborIndex, over: str, values: list[float]) -> list[Neighborhood]:
    """Validate `values` or choose defaults, and return the neighborhoods in ascending order."""
    max_neighbors = index.n_points - 1
    if len(values) > _MAX_VALUE_COUNT:
        raise ModelError(f"values must have at most {_MAX_VALUE_COUNT} items; got {len(values):,}")
    if over == "n_neighbors":
        for value in values:
            if not 1 <= value <= max_neighbors or value != int(value):
                raise ModelError(
                    f"n_neighbors must be an integer from 1 to {max_neighbors:,} for "
                    f"{index.n_points:,} rows; got {value:g}"
                )
        values = values or [min(k, max_neighbors) for k in _DEFAULT_NEIGHBOR_COUNTS]
        return [Neighborhood(int(k)) for k in sorted(set(values))]
    if over != "radius":
        raise ModelError(f"over must be 'n_neighbors' or 'radius'; got {over!r}")
    if not values:
        edges = index.find_edges(index.sample_rows(), Neighborhood(_DEFAULT_RADIUS_RANKS[-1]))
        ranks = [min(k, max_neighbors) - 1 for k in _DEFAULT_RADIUS_RANKS]
        values = [float(f"{np.median(edges.length[edges.rank == rank]):.3g}") for rank in ranks]
    if not all(map(math.isfinite, values)):
        raise ModelError(f"radius must be finite; got values={values}")
    return [Neighborhood(radius=float(radius)) for radius in sorted(set(values))]


def _analyze_components(
    edges: EdgeList, context: ExecutionContext
) -> tuple[tuple[int, ...], Spectrum]:
    """Return the sizes of the connected components, and the spectrum of the largest."""
    labels = edges.label_components()
    rows = np.flatnonzero(labels == np.bincount(labels).argmax())
    is_large = len(rows) >= _LARGE_GRAPH_POINTS
    landmark_count = _LARGE_GRAPH_LANDMARK_COUNT if is_large else _LANDMARK_COUNT
    landmarks = sample_indices(len(rows), landmark_count)
    graph = edges.to_undirected_graph()
    geodesics = compute_from_sources(graph, rows[landmarks], np.float64, context)[rows]
    return count_component_sizes(labels), Spectrum.from_geodesics(geodesics, landmarks)


def _score_defects(trial: Trial, n_points: int) -> tuple[int, bool, int, int]:
    """Return a sort key of the trial's defects, the most severe kind first. Lower is better."""
    is_tolerated = trial.stranded_points <= _TOLERATED_DISCONNECTED_FRACTION * n_points
    stranded_points = 0 if is_tolerated else trial.stranded_points
    return stranded_points, trial.short_circuits > 0, trial.parts, trial.short_circuits


def _explain_no_improvement(trial: Trial, over: str) -> str:
    if trial.parts == 1 and not trial.short_circuits:
        return (
            "The current value connects the graph, has no short circuits, and has a residual "
            "variance near the lowest."
        )
    return (
        f"No other {over} helps. The current value gives {trial.short_circuits:,} short circuits "
        f"and {trial.parts:,} connected {'component' if trial.parts == 1 else 'components'}, and "
        "none that was tried has clearly fewer of one without more of the other."
    )


def _explain_recommendation(trial: Trial) -> str:
    if trial.parts > 1:
        return (
            "No value connects the graph without short circuits. This one leaves "
            f"{trial.parts:,} connected components, with {trial.stranded_points:,} of the points "
            "outside the largest. Remove outliers, fit each component separately, or try larger "
            "values."
        )
    if trial.short_circuits:
        return (
            "Every value that connects the graph has short circuits. This one has the fewest: "
            f"{trial.short_circuits:,}. They are usual where clusters touch; on a folded surface, "
            "more points would help."
        )
    return (
        "It is the smallest value that connects the graph, has no short circuits, and has a "
        "residual variance near the lowest."
    )
