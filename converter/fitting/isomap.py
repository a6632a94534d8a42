"""Run the stages of a fit: neighbor search, shortest paths and MDS."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from converter.fitting import mds, shortest_paths
from converter.fitting.bridges import find_bridges
from converter.fitting.conformal import compute_local_scale, rescale_edges
from converter.fitting.edges import MIN_EDGE_LENGTH, EdgeList, count_component_sizes
from converter.fitting.memory import MemoryEstimate
from converter.fitting.neighbors import NeighborIndex
from converter.fitting.spectrum import MAX_DIMENSION, Spectrum
from converter.model.arrays import Floats, Indices
from converter.model.fitted import FittedIsomap, Inputs
from converter.model.info import FLOAT32_BOUND
from converter.system.execution import ExecutionContext


@dataclass(frozen=True, eq=False)
class FitPlan:
    """The validated data and parameters of a fit, from `FastIsomap.create_plan`."""

    index: NeighborIndex
    inputs: Inputs
    n_components: int | Literal["auto"]
    landmarks: Indices | None
    conformal: bool
    solver: mds.SolverSettings
    context: ExecutionContext

    def estimate_memory(self) -> MemoryEstimate:
        """Estimate the peak memory, assuming that a large geodesic matrix can be float32."""
        n_points = self.index.n_points
        n_landmarks = None if self.landmarks is None else len(self.landmarks)
        return MemoryEstimate(
            n_points=n_points,
            n_landmarks=n_landmarks,
            edge_count=self.index.estimate_edge_count(),
            n_components=MAX_DIMENSION if self.n_components == "auto" else self.n_components,
            itemsize=8 if n_points * (n_landmarks or n_points) <= mds.MAX_SMALL_MATRIX_SIZE else 4,
            solver=self.solver,
            context=self.context,
        )


def fit_isomap(plan: FitPlan) -> tuple[FittedIsomap, int]:
    """Fit an Isomap.

    A large geodesic matrix is computed in float32, and again in float64 if that is too inaccurate.

    Parameters
    ----------
    plan : FitPlan
        The data and parameters.

    Returns
    -------
    model : FittedIsomap
    iteration_count : int
        The number of eigensolver iterations.

    Raises
    ------
    InsufficientMemoryError
        If the fit would exceed the available memory.
    PointsError
        If a distance is not finite, or a disconnected graph cannot be connected.
    """
    index, estimate, context = plan.index, plan.estimate_memory(), plan.context
    estimate.check_available_memory()
    edges = index.find_all_edges(context.start_stage("neighbours", 0, 0.2))
    local_scale = compute_local_scale(edges) if plan.conformal else None
    component_labels = edges.label_components()
    if max_label := int(component_labels.max()):
        bridge_count = max_label * (max_label + 1) // 2
        estimate = replace(estimate, edge_count=estimate.edge_count + bridge_count)
        estimate.check_available_memory()
        stage = context.start_stage("joining", 0.2, 0.25)
        edges = EdgeList.concatenate([edges, find_bridges(index, component_labels, stage)])
    if local_scale is not None:
        edges = rescale_edges(edges, local_scale)
    graph = edges.to_undirected_graph()
    graph.data[graph.data == MIN_EDGE_LENGTH] = 0
    del edges

    use_float32 = estimate.itemsize == 4 and 1e-15 < graph.data.max() < 1e15
    if use_float32:
        stage = context.start_stage("shortest paths", 0.25, 0.9)
        geodesics, result = _embed_graph(plan, graph, np.float32, stage)
        if result.float32_error > FLOAT32_BOUND:
            del geodesics
            use_float32, context = False, context.start_stage("shortest paths", 0.9, 1)
    if not use_float32:
        replace(estimate, itemsize=8).check_available_memory()
        stage = context.start_stage("shortest paths", 0.25, 1)
        geodesics, result = _embed_graph(plan, graph, np.float64, stage)
    search_settings = index.settings
    if plan.conformal and index.metric.name == "euclidean":
        # Conformal scaling magnifies the rounding error of dot products near a distance of zero.
        search_settings = replace(search_settings, alias="l2")
    model = FittedIsomap(
        inputs=plan.inputs,
        points=None if index.metric.traits.precomputed else index.points.copy(),
        metric=index.metric,
        neighbourhood=index.neighborhood,
        geodesics=geodesics,
        weights=result.weights,
        bias=result.bias,
        embedding=result.embedding,
        eigenvalues=result.eigenvalues,
        landmarks=plan.landmarks,
        local_scale=local_scale,
        part_sizes=count_component_sizes(component_labels),
        search=search_settings,
    )
    context.start_stage("eigenvectors", 1, 1)
    return model, result.iteration_count


def _embed_graph(
    plan: FitPlan, graph: csr_array, dtype: type[np.floating], context: ExecutionContext
) -> tuple[Floats, mds.MdsResult]:
    """Return the geodesic matrix of `graph` in `dtype`, and its MDS embedding."""
    landmarks, n_components = plan.landmarks, plan.n_components
    stage = context.start_stage("shortest paths", 0, 0.85)
    if landmarks is None:
        geodesics = shortest_paths.compute_all_pairs(graph, dtype, stage)
    else:
        geodesics = shortest_paths.compute_from_sources(graph, landmarks, dtype, stage)
    stage = context.start_stage("eigenvectors", 0.85, 1)
    if n_components == "auto":
        n_components = Spectrum.from_geodesics(geodesics, landmarks).intrinsic_dimension
    if landmarks is None:
        return geodesics, mds.fit_classical_mds(geodesics, n_components, plan.solver, stage)
    return geodesics, mds.fit_landmark_mds(geodesics, landmarks, n_components, plan.solver, stage)
