"""The graph of a fitted Isomap: the input steps, the neighbor search and the projection."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from scipy.sparse import csr_array

from converter.graph import distance_matrices
from converter.graph.evaluation import evaluate
from converter.graph.metrics import (
    EUCLIDEAN,
    METRIC_FORMS,
    MetricForm,
    TensorMap,
    convert_to_reduced,
    sum_terms,
)
from converter.graph.projection import MAX_DISTANCE, estimate_diameter, trace_embedding
from converter.graph.search import ExhaustiveSearch, Neighbors, search_unless_given, trace_search
from converter.graph.search_index import build_search_index
from converter.graph.tiling import Tiling
from converter.graph.tracing import (
    BOOL,
    F64,
    Tensor,
    add_constant,
    add_setting,
    call_function,
    op,
    trace_if,
)
from converter.kernels.signatures import FIND_NEIGHBORS, SearchParameters
from converter.kernels.terms import Term
from converter.model.arrays import Floats, to_dense
from converter.model.fitted import FittedIsomap
from converter.model.info import UNREACHABLE
from converter.neighbors.sklearn_search import get_search_settings
from converter.neighbors.ties import estimate_tie_noise, get_tie_tolerance
from converter.runtime import protocol

MAX_DENSE_VALUES = 4_000_000  # Sparse training data up to this size is stored dense.
_MIN_MATRIX_ROWS = 32  # So many queries share one pass over the training data.


def trace_isomap(model: FittedIsomap, dtype: np.dtype[Any], points: Tensor) -> Sequence[Tensor]:
    """Trace the model, with a geodesic matrix of `dtype`.

    Returns
    -------
    list of Tensor
        The embedding (N, C), the distance to the nearest training point (N,), and whether each
        row's neighbors are settled (N, 1).
    """
    if model.inputs.steps:  # Some operators fail on zero rows.
        no_rows = np.empty((0, model.inputs.width))
        [points] = trace_if(
            op.Size(points).astype(BOOL),
            partial(lambda x: [model.inputs.trace_transform(op, x)], points),
            lambda: [add_constant(no_rows)],
        )
    neighbors = _trace_neighbors(model, dtype, points)
    distances = neighbors.distances
    if model.local_scale is not None:
        distances = _scale_conformally(model, neighbors)
    embedding = trace_embedding(model, dtype, neighbors.indices, distances)
    return [embedding, neighbors.nearest_distance, neighbors.is_settled]


def is_stored_sparse(points: object) -> TypeGuard[csr_array]:
    """Return whether the training data is too large to be stored dense."""
    if not isinstance(points, csr_array):
        return False
    return bool(np.prod(points.shape) > max(MAX_DENSE_VALUES, 8 * points.nnz))


def _trace_neighbors(model: FittedIsomap, dtype: np.dtype[Any], queries: Tensor) -> Neighbors:
    metric, points = model.metric, model.points
    slow_search_flag, *given = (add_setting(*item) for item in protocol.INPUT_DEFAULTS.items())

    def search_matrix(
        compute_reduced: TensorMap, parameters: SearchParameters, row_bytes: int = 0
    ) -> Neighbors:
        tiling = Tiling(row_bytes) if row_bytes else Tiling(8 * model.n_samples, _MIN_MATRIX_ROWS)
        op.Shape(slow_search_flag)  # It has no effect here, but onnxruntime warns if it is unused.
        parameters = _add_neighborhood(model, parameters)
        search = ExhaustiveSearch(parameters, model.n_samples, compute_reduced, tiling)
        return search_unless_given(queries, given, lambda: search.find_neighbors(queries))

    plain = EUCLIDEAN if metric.traits.by_products else SearchParameters()
    if points is None:
        return search_matrix(lambda distances: distances, plain)
    if is_stored_sparse(points):
        return search_matrix(distance_matrices.build_sparse_distances(metric.name, points), plain)
    points = to_dense(points)
    if metric.traits.boolean:
        return search_matrix(distance_matrices.build_boolean_distances(metric.name, points), plain)
    if metric.traits.allows_missing:
        return search_matrix(distance_matrices.build_nan_euclidean_distances(points), plain)
    form = METRIC_FORMS[metric.name](metric, points)
    if form.map_queries is None and "w" in metric.params:  # No change of coordinates absorbs them.
        compute_terms = partial(
            sum_terms, form.parameters, add_constant(points), weights=metric.params["w"]
        )
        return search_matrix(
            lambda x: compute_terms(x.expand_dims(1)), form.parameters, points.nbytes
        )
    allows_rounding = dtype == np.float32 and model.local_scale is None
    return _call_search(model, form, points, queries, [*given, slow_search_flag], allows_rounding)


def _call_search(
    model: FittedIsomap,
    form: MetricForm,
    points: Floats,
    queries: Tensor,
    other_inputs: Sequence[Tensor],
    allows_rounding: bool,
) -> Neighbors:
    parameters = _add_neighborhood(model, form.parameters)
    if form.map_queries is not None:
        points = evaluate(form.map_points or form.map_queries, points)
        queries = form.map_queries(queries)
        parameters = _add_mapping_noise(parameters, points)
    parameters, arrays = build_search_index(parameters, points, allows_rounding)
    arguments = dict(zip(FIND_NEIGHBORS.variables, [queries, *other_inputs], strict=True)) | arrays
    body = partial(trace_search, parameters, arrays)
    return Neighbors(*call_function(FIND_NEIGHBORS, body, arguments, parameters))


def _add_neighborhood(model: FittedIsomap, parameters: SearchParameters) -> SearchParameters:
    """Set the fields for `n_neighbors`, the radius and scikit-learn's rounding."""
    radius, settings = model.neighbourhood.radius, get_search_settings(model)
    reduced_radius = np.inf if radius is None else convert_to_reduced(parameters, radius)
    return parameters._replace(
        n_neighbors=model.neighbourhood.k or model.n_samples,
        reduced_radius=reduced_radius if reduced_radius < UNREACHABLE / 2 else np.inf,
        tie_tolerance=parameters.tie_tolerance + get_tie_tolerance(settings),
        tie_noise=estimate_tie_noise(model, settings) / parameters.distance_scale,
    )


def _add_mapping_noise(parameters: SearchParameters, points: Floats) -> SearchParameters:
    """Count as ties the differences that rounding in the change of coordinates can cause."""
    power = {Term.SQUARED: 2, Term.POWER: max(parameters.term_parameter, 1)}.get(
        Term(parameters.term), 1
    )
    error = float(8 * np.finfo(np.float64).eps * abs(points).sum(axis=1).max())
    if parameters.denominator_term >= 0:  # A ratio has only a relative error.
        error = 0
    # (d + error)**power exceeds d**power by at most tolerance * d**power + noise.
    noise = parameters.tie_tolerance * np.float64(power * error / parameters.tie_tolerance) ** power
    return parameters._replace(tie_noise=parameters.tie_noise + float(noise))


def _scale_conformally(model: FittedIsomap, neighbors: Neighbors) -> Tensor:
    """Divide each distance by `sqrt(mean(distances) * local_scale)`."""
    indices, distances, scales = (
        neighbors.indices,
        neighbors.distances,
        np.asarray(model.local_scale, float),
    )
    repeat_count = op.Equal(indices, indices.get_column(0)).astype(F64).sum(1, keepdims=True) - 1
    total = distances.sum(1, keepdims=True) - repeat_count * distances.get_column(0)
    mean = total / (distances.get_length(1).astype(F64) - repeat_count)
    scaled = op.Where(
        distances > 0, distances / op.Sqrt(mean * op.Gather(scales, indices)), distances
    )
    max_distance = MAX_DISTANCE * estimate_diameter(model.geodesics) * scales.max()
    return op.Where(distances < max_distance, op.Min(scaled, UNREACHABLE), UNREACHABLE)
