"""Reduced distances to every training point, for the metrics that the search kernel lacks.

Each function returns a map from queries (n, F) to reduced distances (n, M).
"""

import numpy as np
from scipy.sparse import csr_array

from converter.errors import ModelError
from converter.graph.metrics import TensorMap, normalize_rows
from converter.graph.tracing import F32, F64, Tensor, add_constant, op, trace_scan
from converter.model.arrays import Floats, Indices
from converter.model.info import UNREACHABLE
from converter.neighbors.discrete import apply_boolean_formula

_SPARSE_BLOCK_VALUES = 2048  # Stored values that one iteration of the sparse scan reads.


def build_boolean_distances(metric_name: str, points: Floats) -> TensorMap:
    """Build a boolean metric from one matrix product. It is NaN where the formula is 0/0."""
    is_true = (points != 0).T.astype(np.float32, order="C")  # Counts below 2**24 are exact.
    true_counts = is_true.sum(axis=0, dtype=np.float64)

    def compute_distances(x: Tensor) -> Tensor:
        x = (~op.Equal(x, 0)).astype(F32)
        both = (x @ is_true).astype(F64)
        counts = x.sum(1, keepdims=True).astype(F64)
        return apply_boolean_formula(metric_name, both, counts, true_counts, len(is_true), op.Max)  # type: ignore[no-any-return]

    return compute_distances


def build_nan_euclidean_distances(points: Floats) -> TensorMap:
    """Build the squared distance over the features that both points have, scaled to all."""
    is_present = ~np.isnan(points)
    center = np.nan_to_num(points[is_present.argmax(axis=0), range(points.shape[1])])
    centered = np.where(is_present, points - center, 0)
    mask = is_present.T.astype(np.float64, order="C")
    factors = np.vstack([mask, -2 * centered.T, centered.T**2])

    def compute_distances(x: Tensor) -> Tensor:
        is_missing = op.IsNaN(x)
        query_mask, x = (~is_missing).astype(F64), op.Where(is_missing, 0, x - center)
        shared_counts = query_mask @ mask
        squared = op.Max(op.Concat(x * x, x, query_mask, axis=1) @ factors, 0)
        penalty = op.Max(1 - shared_counts, 0) * UNREACHABLE
        return squared / op.Max(shared_counts, 1) * len(mask) + penalty

    return compute_distances


def build_sparse_distances(metric_name: str, points: csr_array) -> TensorMap:
    """Build the distance from a query to the origin, corrected at each stored training value.

    Raises
    ------
    ModelError
        If `metric_name` is not cosine, euclidean or manhattan.
    """
    if metric_name not in ("cosine", "euclidean", "manhattan"):
        raise ModelError(
            f"metric {metric_name!r} is not supported on large sparse data; "
            "use euclidean, manhattan or cosine"
        )
    points = points.astype(np.float64)
    points.sum_duplicates()
    if metric_name == "cosine":
        norms = np.sqrt(points.power(2).sum(axis=1))
        points.data /= np.repeat(np.where(norms > 0, norms, 1), np.diff(points.indptr))
    buckets, row_positions = _pack_rows(points)
    squared_norms = points.power(2).sum(axis=1)

    def compute_distances(x: Tensor) -> Tensor:
        x = normalize_rows(x) if metric_name == "cosine" else x
        transposed = op.Transpose(x)  # (F, n)

        def correct_block(columns: Tensor, values: Tensor) -> list[Tensor]:
            gathered = op.Gather(transposed, columns)  # (rows, width, n)
            if metric_name == "manhattan":
                differences = op.Abs(gathered - op.Transpose(values, perm=[0, 2, 1]))
                return [(differences - op.Abs(gathered)).sum(1, keepdims=True)]
            return [values @ gathered]

        stacks = (
            trace_scan(correct_block, *map(add_constant, bucket), rank=3)[0] for bucket in buckets
        )
        parts = [op.Flatten(stack, axis=3) for stack in stacks]
        total = op.Transpose(op.Gather(op.Concat(*parts, axis=0), row_positions))  # (n, M)
        if metric_name == "cosine":
            return op.Abs(1 - total)
        if metric_name == "manhattan":
            return op.Abs(op.Abs(x).sum(1, keepdims=True) + total)
        return op.Abs((x * x).sum(1, keepdims=True) + squared_norms - 2 * total)

    return compute_distances


def _pack_rows(points: csr_array) -> tuple[list[tuple[Indices, Floats]], Indices]:
    """Pack rows of similar length into padded blocks of columns and values.

    Also returns each row's position in the concatenated blocks.
    """
    lengths = np.diff(points.indptr)
    widths = np.ceil(1.5 ** np.ceil(np.log(lengths.clip(4)) / np.log(1.5))).astype(np.int64)
    columns, values = np.append(points.indices, 0).astype(np.int32), np.append(points.data, 0)
    buckets: list[tuple[Indices, Floats]] = []
    row_positions, start = np.empty(len(lengths), np.int64), 0
    for width in np.unique(widths):
        [rows] = np.nonzero(widths == width)
        block_count = min(len(rows), -(-len(rows) * width // _SPARSE_BLOCK_VALUES))
        row_positions[rows] = start + np.arange(len(rows))
        rows = np.resize(rows, (block_count, -(-len(rows) // block_count), 1))
        start += rows.size
        slots = np.arange(width)
        offsets = np.where(slots < lengths[rows], points.indptr[rows] + slots, -1)
        buckets.append((columns[offsets], values[offsets][:, :, None]))
    return buckets, row_positions
