"""Find refit options that correct a neighborhood graph, by building the graphs that they give."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from converter.diagnostics.rows import suggest_dropping_rows
from converter.diagnostics.schema import SuggestedOptions
from converter.diagnostics.short_circuits import (
    MAX_REMAINING_FRACTION,
    find_short_circuits,
    widen_neighborhood,
)
from converter.fitting.edges import EdgeList
from converter.fitting.memory import has_memory_for_graph
from converter.fitting.neighbors import NeighborIndex
from converter.fitting.shortest_paths import compute_from_sources
from converter.fitting.spectrum import Spectrum, sample_indices
from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap, Neighborhood
from converter.system.execution import ExecutionContext

# Above both limits, rebuilding the graph takes time quadratic in the number of points.
_MAX_BRUTE_FORCE_POINTS, _MAX_TREE_FEATURES = 50_000, 6
# The multiples of the neighbor count that are tried. A sweep covers a wider range.
_WIDENING_FACTORS, _NARROWING_FACTORS = (1.5, 2, 3), (0.7, 0.5, 0.3)
_MAX_TRIAL_EDGES = 2_000_000  # Each trial then takes under a second.
_MAX_BRIDGING_FRACTION = 0.01  # More rows than this between the folds are data, not stray points.
_TRIAL_LANDMARK_COUNT = 200
_TRIAL_MARGIN = 0.8  # A trial's estimate must be this far below the limit, as it is a sample.


class Remedy(NamedTuple):
    """Refit options, and the sentence that recommends them. They are empty if none helps."""

    text: str
    options: SuggestedOptions


def rebuild_widened_edges(
    model: FittedIsomap,
    neighborhood: Neighborhood,
    context: ExecutionContext,
    max_edges: float = np.inf,
    rows: Indices | None = None,
) -> EdgeList | None:
    """Return the edges for `find_short_circuits`, among the training `rows` or all of them.

    The result is None if they are unavailable, too slow to find, or more than `max_edges`.
    """
    has_fast_tree = model.metric.tree and model.inputs.width <= _MAX_TREE_FEATURES
    if model.n_samples > _MAX_BRUTE_FORCE_POINTS and not (model.points is None or has_fast_tree):
        return None
    index = NeighborIndex.from_model(model, widen_neighborhood(neighborhood), context, rows)
    if index is None:
        return None
    edge_count = index.estimate_edge_count()
    if edge_count <= max_edges and has_memory_for_graph(edge_count, context):
        return index.find_all_edges(context)
    return None


def find_disconnection_remedy(
    model: FittedIsomap, outside_rows: Indices, short_circuit_count: int, context: ExecutionContext
) -> Remedy:
    """Suggest a larger neighborhood, or else removing `outside_rows`, the smaller components.

    A neighborhood qualifies if it connects the graph with at most `short_circuit_count` short
    circuits, the current number.
    """
    candidates = _scale_neighborhood(model, _WIDENING_FACTORS)
    if edges := _rebuild_wider_edges(model, candidates[-1], context):
        for candidate in candidates:
            if _count_components(edges, candidate) == 1 and (
                _count_short_circuits(edges, candidate, context) <= short_circuit_count
            ):
                return _make_neighborhood_remedy(
                    candidate, "connects the graph without new short circuits"
                )
    finding = f"No larger {_get_parameter_name(model)} that was tried connects the graph without "
    finding += "new short circuits"
    if not edges:
        finding = f"Sweep for a larger {_get_parameter_name(model)}"
    is_minority = 0 < 2 * len(outside_rows) <= model.n_samples
    if is_minority and (options := suggest_dropping_rows(model, outside_rows)):
        return Remedy(
            f"{finding}. Fit the largest connected component alone, without the other "
            f"{len(outside_rows):,} of the {model.n_samples:,} rows, or fit each separately.",
            options,
        )
    return Remedy(f"{finding}. Fit each connected component separately, or add rows between.", {})


def find_short_circuit_remedy(
    model: FittedIsomap, edges: EdgeList, endpoints: Indices, context: ExecutionContext
) -> Remedy:
    """Suggest a smaller neighborhood, or removing a few rows that cause all short circuits.

    A neighborhood that only reduces their number is the last choice.
    `edges` are the model's widened edges, and `endpoints` are those of its short circuits.
    """
    name = _get_parameter_name(model)
    if len(edges.length) > _MAX_TRIAL_EDGES:
        return Remedy(f"Sweep for a smaller {name}, or add points.", {})
    component_count = _count_components(edges, model.neighbourhood)
    best, best_count = None, MAX_REMAINING_FRACTION * len(endpoints)
    for candidate in _scale_neighborhood(model, _NARROWING_FACTORS):
        if _count_components(edges, candidate) > component_count:
            break
        if not (count := _count_short_circuits(edges, candidate, context)):
            return _make_neighborhood_remedy(candidate, "removes the short circuits")
        if count < best_count:
            best, best_count = candidate, count
    rows = _find_bridging_rows(model, endpoints, component_count, context)
    if len(rows):
        subject = "the row" if len(rows) == 1 else f"the {len(rows):,} rows"
        return Remedy(
            f"Fit without {subject} between the folds, which removes the short circuits.",
            {"drop_rows": rows.tolist()},
        )
    if best:
        return _make_neighborhood_remedy(
            best,
            f"reduces the short circuits from {len(endpoints):,} to about {best_count:,}. No value "
            "that was tried removes them all, as is usual where clusters touch",
        )
    return Remedy(
        f"No smaller {name} helps: those that were tried split the graph, or keep most of the "
        "short circuits. Add points, or treat long distances as approximate.",
        {},
    )


def find_straightening_remedy(
    model: FittedIsomap,
    measure_defect: Callable[[Floats, Spectrum], float],
    limit: float,
    context: ExecutionContext,
) -> Remedy | None:
    """Suggest a larger neighborhood, if a defect only comes from the detours of a sparse graph.

    Parameters
    ----------
    model : FittedIsomap
    measure_defect : callable
        Returns the defect's size as a fraction, from a trial's geodesics and their spectrum.
    limit : float
        The size above which the defect is reported.
    context : ExecutionContext

    Returns
    -------
    Remedy or None
        None if no trial removes the defect without short circuits.
    """
    if model.local_scale is not None:  # The trials do not rescale edges as a conformal fit does.
        return None
    candidates = _scale_neighborhood(model, _WIDENING_FACTORS)
    if not (edges := _rebuild_wider_edges(model, candidates[-1], context)):
        return None
    landmarks = sample_indices(model.n_samples, _TRIAL_LANDMARK_COUNT)
    for candidate in candidates:
        graph = edges.restrict_to_neighborhood(candidate).to_undirected_graph()
        geodesics = compute_from_sources(graph, landmarks, np.float64, context)
        if not np.isfinite(geodesics).all():
            continue
        size = measure_defect(geodesics, Spectrum.from_geodesics(geodesics, landmarks))
        if size < _TRIAL_MARGIN * limit and not _count_short_circuits(edges, candidate, context):
            return _make_neighborhood_remedy(
                candidate, f"straightens the paths, and lowers that figure to about {size:.0%}"
            )
    return None


def to_refit_option(neighborhood: Neighborhood) -> SuggestedOptions:
    """Return the option that sets `neighborhood`."""
    if neighborhood.k:
        return {"n_neighbors": neighborhood.k}
    return {"radius": neighborhood.radius or 0}


def _make_neighborhood_remedy(neighborhood: Neighborhood, effect: str) -> Remedy:
    """Recommend `neighborhood`. `effect` completes the clause "which ..."."""
    [(name, value)] = (options := to_refit_option(neighborhood)).items()
    return Remedy(f"Fit with {name}={value}, which {effect}.", options)


def _get_parameter_name(model: FittedIsomap) -> str:
    return "n_neighbors" if model.neighbourhood.k else "radius"


def _scale_neighborhood(model: FittedIsomap, factors: Sequence[float]) -> list[Neighborhood]:
    """Return the model's neighborhood with its neighbor count multiplied by each of `factors`."""
    if k := model.neighbourhood.k:
        counts = [np.clip(round(k * factor), 1, model.n_samples - 1) for factor in factors]
        return [Neighborhood(int(count)) for count in counts]
    # On a surface, the neighbor count grows with the square of the radius.
    radius = model.neighbourhood.radius or 0
    return [Neighborhood(radius=float(f"{radius * factor**0.5:.3g}")) for factor in factors]


def _rebuild_wider_edges(
    model: FittedIsomap, neighborhood: Neighborhood, context: ExecutionContext
) -> EdgeList | None:
    if model.points is None:  # Geodesics give only the lengths of existing edges.
        return None
    return rebuild_widened_edges(model, neighborhood, context, _MAX_TRIAL_EDGES)


def _count_components(edges: EdgeList, neighborhood: Neighborhood) -> int:
    return int(edges.restrict_to_neighborhood(neighborhood).label_components().max()) + 1


def _count_short_circuits(
    edges: EdgeList, neighborhood: Neighborhood, context: ExecutionContext
) -> int:
    return len(find_short_circuits(edges, neighborhood, context).endpoints)


def _find_bridging_rows(
    model: FittedIsomap, endpoints: Indices, max_components: int, context: ExecutionContext
) -> Indices:
    """Return a few rows without which the graph has no short circuits, or an empty array."""
    rows: list[int] = []
    max_rows = int(_MAX_BRIDGING_FRACTION * model.n_samples)
    while len(endpoints) and len(rows) < max_rows:  # A greedy vertex cover.
        rows.append(int(np.bincount(endpoints.ravel()).argmax()))
        endpoints = endpoints[(endpoints != rows[-1]).all(axis=1)]
    if not len(endpoints):
        kept, neighborhood = np.delete(np.arange(model.n_samples), rows), model.neighbourhood
        edges = rebuild_widened_edges(model, neighborhood, context, _MAX_TRIAL_EDGES, kept)
        is_intact = edges and _count_components(edges, neighborhood) <= max_components
        if edges and is_intact and not _count_short_circuits(edges, neighborhood, context):
            return np.array(rows)
    return np.empty(0, np.intp)
