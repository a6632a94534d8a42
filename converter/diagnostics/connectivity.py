"""Check the neighborhood graph for disconnection and short circuits, and suggest a correction."""

from dataclasses import dataclass

import numpy as np

from converter.diagnostics.remedies import (
    Remedy,
    find_disconnection_remedy,
    find_short_circuit_remedy,
    rebuild_widened_edges,
    to_refit_option,
)
from converter.diagnostics.rows import format_rows, make_row_fields
from converter.diagnostics.schema import Problem
from converter.diagnostics.short_circuits import (
    ShortCircuits,
    find_short_circuits,
)
from converter.fitting.edges import count_component_sizes, describe_components
from converter.fitting.spectrum import sample_indices
from converter.model.arrays import Indices
from converter.model.fitted import FittedIsomap
from converter.system.execution import ExecutionContext

_MAX_COMPARED_ROWS = 64
_GEODESIC_TOLERANCE = 1e-3  # of the longest geodesic; far above float32's rounding error


@dataclass(frozen=True)
class GraphReport:
    """The result of `check_graph`. None means that the value could not be determined."""

    component_sizes: tuple[int, ...] | None  # in descending order
    short_circuit_count: int | None
    problems: list[Problem]
    has_valid_geodesics: bool = True


def check_graph(model: FittedIsomap, context: ExecutionContext) -> GraphReport:
    """Rebuild a model's neighborhood graph, where that is affordable, and check it.

    Parameters
    ----------
    model : FittedIsomap
        The model to check.
    context : ExecutionContext
        Sets the thread count and the memory limit.

    Returns
    -------
    GraphReport
        With any `disconnected` and `short_circuits` warnings.
    """
    sizes, short_circuits = model.part_sizes, None
    disconnected_rows: Indices = np.empty(0, np.intp)
    if edges := rebuild_widened_edges(model, model.neighbourhood, context):
        labels = edges.restrict_to_neighborhood(model.neighbourhood).label_components()
        sizes = sizes or count_component_sizes(labels)
        disconnected_rows = _find_disconnected_rows(labels)
        short_circuits = find_short_circuits(edges, model.neighbourhood, context)
    short_circuit_count = None if short_circuits is None else len(short_circuits.endpoints)
    if _has_zero_geodesics(model):
        warning = _make_zero_geodesics_warning(model, sizes, disconnected_rows)
        return GraphReport(sizes, short_circuit_count, [warning], has_valid_geodesics=False)

    problems = []
    if sizes and len(sizes) > 1:
        remedy = find_disconnection_remedy(
            model, disconnected_rows, short_circuit_count or 0, context
        )
        problems.append(_make_disconnected_warning(model, sizes, disconnected_rows, remedy))
    if edges and short_circuits and short_circuit_count:
        remedy = find_short_circuit_remedy(model, edges, short_circuits.endpoints, context)
        problems.append(_make_short_circuit_warning(model, short_circuits, remedy))
    return GraphReport(sizes, short_circuit_count, problems)


def _find_disconnected_rows(component_labels: Indices) -> Indices:
    """Return the rows outside the largest component, those of the smallest components first."""
    sizes = np.bincount(component_labels)
    rows = np.flatnonzero(component_labels != sizes.argmax())
    return rows[np.argsort(sizes[component_labels[rows]], kind="stable")]


def _has_zero_geodesics(model: FittedIsomap) -> bool:
    """Return whether a geodesic is zero between two points that are not duplicates.

    scikit-learn before 1.0 stored zero wherever the graph had no path.
    """
    zero_rows = np.flatnonzero(model.geodesics[:, 0] == 0)
    zero_rows = zero_rows[sample_indices(len(zero_rows), _MAX_COMPARED_ROWS)]
    reference_row = 0 if model.landmarks is None else model.landmarks[0]
    geodesics = model.geodesics[np.append(zero_rows, reference_row)]
    return bool(np.ptp(geodesics, axis=0).max() > _GEODESIC_TOLERANCE * geodesics.max())


def _make_disconnected_warning(
    model: FittedIsomap, sizes: tuple[int, ...], rows: Indices, remedy: Remedy
) -> Problem:
    row_list = f" Outside the largest: {format_rows(model, rows)}." if len(rows) else ""
    return Problem(
        code="disconnected",
        message=f"Every row is kept, but {describe_components(sizes)}. They were joined at their "
        f"closest points, so distances between them are unreliable.{row_list}",
        remedy=remedy.text,
        options=remedy.options,
        **make_row_fields(model, rows),
    )


def _make_zero_geodesics_warning(
    model: FittedIsomap, sizes: tuple[int, ...] | None, rows: Indices
) -> Problem:
    cause = "the graph has several connected components"
    if sizes and len(sizes) > 1:
        cause = describe_components(sizes)
    return Problem(
        code="disconnected",
        message=f"The embedding is wrong: {cause}, and scikit-learn before 1.0 left the geodesics "
        "between them at zero.",
        remedy="Fit again, here or with a current scikit-learn, which joins the components. "
        "Preferably, increase n_neighbors or radius until they connect, or fit each separately.",
        options=to_refit_option(model.neighbourhood),
        **make_row_fields(model, rows),
    )


def _make_short_circuit_warning(
    model: FittedIsomap, short_circuits: ShortCircuits, remedy: Remedy
) -> Problem:
    endpoints = short_circuits.endpoints
    return Problem(
        code="short_circuits",
        message=f"Edges connect points that are far apart along the manifold: {len(endpoints):,} "
        f"in total, the worst between {format_rows(model, endpoints[0])}. They shorten "
        f"{short_circuits.affected_fraction:.0%} of the long paths.",
        remedy=remedy.text,
        options=remedy.options,
        **make_row_fields(model, endpoints.ravel()),
    )
