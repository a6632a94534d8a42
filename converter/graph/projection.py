"""From neighbors to coordinates: `min(d + D) ** 2 @ W + b`, by the function `ProjectGeodesics`.

The geodesic matrix `D` is cut into panels of columns, with one initializer and one call each,
because onnxruntime holds an initializer twice while it loads it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from scipy.spatial import KDTree

from converter.graph.tiling import Tiling
from converter.graph.tracing import (
    BOOL,
    F32,
    F64,
    Tensor,
    add_constant,
    add_setting,
    call_function,
    op,
    trace_if,
)
from converter.kernels.signatures import COLUMN_MULTIPLE, PROJECT_GEODESICS, ProjectionParameters
from converter.model.arrays import Floats, choose_float32_unit
from converter.model.fitted import FittedIsomap
from converter.model.info import UNREACHABLE
from converter.runtime import protocol

# In units of the longest geodesic.
MAX_FLOAT32_DISTANCE = 0.5  # Further away, a query magnifies the rounding of a float32 table.
MAX_DISTANCE = 1e10  # Further away, float64 cannot distinguish the training points.

_PANEL_BYTES = 80 * 10**6
_MAX_PANELS = 12  # Each adds a call to every run.
_MIN_PANEL_COLUMNS = 512


def estimate_diameter(geodesics: Floats) -> float:
    """Return about the longest geodesic. The longest of any row is at least half of it."""
    return float(geodesics[:: -(-len(geodesics) // 16)].max()) or 1.0


def trace_embedding(
    model: FittedIsomap, dtype: np.dtype[Any], indices: Tensor, distances: Tensor
) -> Tensor:
    """Trace the embedding (n, C) of rows with these neighbors, from a table of `dtype`.

    It is NaN for a row with a negative distance, or one beyond `MAX_DISTANCE`.
    """
    geodesics, (sample_count, column_count) = model.geodesics, model.geodesics.shape
    diameter = estimate_diameter(geodesics)
    unit = choose_float32_unit(diameter)
    parameters = ProjectionParameters(
        unit,
        residual_step=float(np.spacing(np.float32(2 * diameter / unit))) / 128,
        max_float32_distance=MAX_FLOAT32_DISTANCE * diameter,
        max_distance=MAX_DISTANCE * diameter,
    )
    has_residuals = geodesics.itemsize > dtype.itemsize and model.approximation is None
    panel_count = min(-(-geodesics.size * dtype.itemsize // _PANEL_BYTES), _MAX_PANELS)
    panel_count = min(panel_count, -(-column_count // _MIN_PANEL_COLUMNS))
    # With an odd number of blocks, the rows of a panel do not compete for the same cache sets.
    width = COLUMN_MULTIPLE * (-(-column_count // (panel_count * COLUMN_MULTIPLE)) | 1)
    # Nearby points have similar ranks. They share neighbors, and so rows of the table.
    ranks = np.argsort(KDTree(model.embedding[:, :8], 4).indices).astype(np.int32)

    def compute_residuals(lengths: Floats) -> Floats:
        steps: Floats = np.rint((lengths - lengths.astype(np.float32)) / parameters.residual_step)
        return steps.clip(-127, 127)

    body = partial(_trace_panel, parameters, width, has_residuals)
    sums = add_constant(np.asarray(model.bias, np.float64)[None])
    ranking = add_setting(protocol.INITIAL_RANKING, np.zeros((1, 0)))
    for start in range(0, column_count, width):
        columns = geodesics[:, start : start + width]
        weights = np.zeros((len(model.bias), width))
        weights[:, : columns.shape[1]] = model.weights[start : start + width].T * unit
        residual_columns = columns[: sample_count * has_residuals]
        arguments = {
            "indices": indices,
            "distances": distances,
            "partial_sums": sums,
            "partial_ranking": ranking,
            "geodesics": _defer_panel(columns, width, unit, dtype, lambda lengths: lengths),
            "residuals": _defer_panel(
                residual_columns, width, unit, np.dtype(np.int8), compute_residuals
            ),
            "weights": weights,
            "rounded_weights": weights.astype(np.float32),
            "locality_ranks": ranks,
        }
        scalars = parameters._replace(first_column=start, used_column_count=columns.shape[1])
        sums, ranking = call_function(PROJECT_GEODESICS, body, arguments, scalars)
    ranking.value.name = protocol.RANKING
    return sums


def project_in_float64(rows: Tensor, distances: Tensor, weights: Tensor) -> Tensor:
    """Trace `G**2 @ weights.T` from gathered `rows` (n, K, B) and `distances` (n, K).

    Each component's weights sum to zero, so the square of the nearest distance `m` can be omitted:
    with `g = G - m`, the result is `g * (g + 2m) @ weights.T`. That stays accurate for a large `m`.
    """
    nearest = distances.min(1, keepdims=True)
    lengths = (rows + (distances - nearest).expand_dims(2)).min(1)
    return op.Gemm(lengths * (lengths + 2 * nearest), weights, transB=1)


def _trace_panel(
    parameters: ProjectionParameters, width: int, has_residuals: bool, inputs: dict[str, Tensor]
) -> list[Tensor]:
    """The body of `ProjectGeodesics`."""
    table, indices, distances = inputs["geodesics"], inputs["indices"], inputs["distances"]

    def project_near_tile(indices: Tensor, lengths: Tensor) -> list[Tensor]:
        shortest = (op.Gather(table, indices) + lengths.astype(F32).expand_dims(2)).min(1)
        return [op.Gemm(shortest * shortest, inputs["rounded_weights"], transB=1).astype(F64)]

    def project_far_tile(indices: Tensor, lengths: Tensor) -> list[Tensor]:
        rows = op.Gather(table, indices).astype(F64)
        if has_residuals:
            rows += op.Gather(inputs["residuals"], indices).astype(F64) * parameters.residual_step
        return [project_in_float64(rows, lengths, inputs["weights"])]

    def project_rows() -> list[Tensor]:
        nearest = distances.min(1, keepdims=True)
        is_defined = (nearest >= 0) & (distances.max(1, keepdims=True) < parameters.max_distance)
        lengths = op.Where(is_defined, distances, 0) / parameters.unit
        near_tiling, far_tiling = (
            Tiling(indices.get_length(1) * (width * size), 2) for size in (4, 8)
        )
        if table.dtype == F64:
            [sums] = far_tiling.map(project_far_tile, indices, lengths)
        else:
            [near_sums] = near_tiling.map(project_near_tile, indices, lengths)
            far_rows = (is_defined & (nearest > parameters.max_float32_distance)).find_true_rows()

            def project_far_rows() -> list[Tensor]:
                selected = (op.Gather(part, far_rows) for part in (indices, lengths))
                [far_sums] = far_tiling.map(project_far_tile, *selected)
                return [op.ScatterND(near_sums, far_rows.expand_dims(1), far_sums)]

            [sums] = trace_if(op.Size(far_rows).astype(BOOL), project_far_rows, lambda: [near_sums])
        return [op.Where(is_defined, sums * parameters.unit + inputs["partial_sums"], np.nan)]

    ranking = inputs["partial_ranking"]
    [sums] = trace_if(
        op.Size(indices).astype(BOOL),
        project_rows,
        lambda: [inputs["partial_sums"].slice_axis(0, 0)],
    )
    is_ranked = (op.Size(indices) * op.Size(ranking)).astype(BOOL)
    return [
        sums,
        *trace_if(is_ranked, lambda: _trace_ranking(parameters, width, inputs), lambda: [ranking]),
    ]


def _trace_ranking(
    parameters: ProjectionParameters, width: int, inputs: dict[str, Tensor]
) -> Sequence[Tensor]:
    """Merge the panel's nearest columns into the partial ranking."""
    table, indices, ranking = inputs["geodesics"], inputs["indices"], inputs["partial_ranking"]
    first_column, used_count = (
        op.Gather(inputs["parameters"], np.array(parameters._fields.index(name)))
        for name in ("first_column", "used_column_count")
    )
    columns, count = op.Range(first_column, first_column + used_count, 1), ranking.get_length(1) / 2

    def rank_tile(indices: Tensor, distances: Tensor, ranking: Tensor) -> list[Tensor]:
        rows = op.Gather(table, indices).astype(F64) * parameters.unit
        shortest = (rows + distances.expand_dims(2)).min(1).slice_axis(0, columns.get_length(), 1)
        all_distances = op.Concat(ranking.slice_axis(0, count, 1), shortest, axis=1)
        all_columns = op.Concat(
            ranking.slice_axis(count, count * 2, 1), shortest * 0 + columns, axis=1
        )
        nearest, order = op.Min(all_distances, UNREACHABLE).find_smallest(count)
        return [op.Concat(nearest, op.GatherElements(all_columns, order, axis=1), axis=1)]

    ranking = op.Expand(ranking, op.Concat(indices.get_length(), [1], axis=0))
    tiling = Tiling(indices.get_length(1) * (8 * width), 2)
    return tiling.map(rank_tile, indices, inputs["distances"], ranking)


def _defer_panel(
    columns: Floats,
    width: int,
    unit: float,
    dtype: np.dtype[Any],
    transform: Callable[[Floats], Floats],
) -> ir.TensorProtocol:
    """Return `transform(columns / unit)`, padded to `width`, to be computed when it is written."""

    def compute_panel() -> ir.TensorProtocol:
        panel: NDArray[Any] = np.zeros((len(columns), width), dtype)
        row_count = max(1, 2**15 // width)  # The intermediate arrays then stay in the cache.
        for start in range(0, len(columns), row_count):
            rows = slice(start, start + row_count)
            panel[rows, : columns.shape[1]] = transform(columns[rows] / unit)
        return ir.Tensor(panel)

    shape = ir.Shape([len(columns), width])
    return ir.LazyTensor(compute_panel, ir.DataType.from_numpy(dtype), shape)
