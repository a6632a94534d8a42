"""Trace trees on few features as one table lookup, in a time that is independent of their number.

The thresholds of each feature cut the space into a grid, and the trees are constant on each cell.
XGBoost and LightGBM use at most 256 thresholds per feature by default, so two features fit.
"""

import math

import numpy as np

from converter.graph.tracing import F32, F64, INT, Tensor, op
from converter.model.arrays import Floats
from converter.model.predictors import LEAF, Trees

_MIN_TREES = 32  # Fewer are as quick to traverse.
_MAX_TABLE_VALUES = 2**20
_MAX_UPDATES = 2**29  # Filling the table adds each tree's leaves to every cell.


def trace_tree_table(trees: Trees, x: Tensor, width: int) -> Tensor | None:
    """Trace the scores of `trees` for `x` of `width` columns. Return None if no table suits."""
    tree_count, value_count = len(trees.sizes), trees.values.shape[1]
    if tree_count < _MIN_TREES or 2**width > _MAX_TABLE_VALUES:
        return None
    is_split = trees.children[:, 0] != LEAF
    cuts = [np.unique(trees.thresholds[is_split & (trees.features == i)]) for i in range(width)]
    shape = [len(each) + 1 for each in cuts]
    size = math.prod(shape) * value_count
    if size * trees.groups > _MAX_TABLE_VALUES or size * tree_count > _MAX_UPDATES:
        return None
    strides = np.cumprod([1, *shape[:0:-1]], dtype=np.float64)[::-1]
    # As in scikit-learn and XGBoost, the input is rounded to float32.
    cells = _trace_cut_counts(cuts, x.astype(F32).astype(F64)) @ strides
    return op.Gather(_fill_table(trees, cuts, shape), cells.astype(INT))


def _fill_table(trees: Trees, cuts: list[Floats], shape: list[int]) -> Floats:
    """Return the scores of each cell, in C order."""
    table = np.zeros((trees.groups, *shape, trees.values.shape[1]))
    children, features = trees.children.tolist(), trees.features.tolist()
    first_right_cells = np.choose(
        trees.features, [each.searchsorted(trees.thresholds) + 1 for each in cuts]
    ).tolist()
    for index, root in enumerate((np.cumsum(trees.sizes) - trees.sizes).tolist()):
        pending = [(root, [slice(0, length) for length in shape])]
        while pending:
            node, box = pending.pop()
            (left, right), axis, cell = children[node], features[node], first_right_cells[node]
            if left == LEAF:
                table[index % trees.groups][tuple(box)] += trees.values[node]
                continue
            start, stop = box[axis].start, box[axis].stop
            parts = slice(start, min(stop, cell)), slice(max(start, cell), stop)
            for child, part in zip((left, right), parts, strict=True):
                pending.append((root + child, [*box[:axis], part, *box[axis + 1 :]]))
    table /= len(trees.sizes) // trees.groups
    return np.moveaxis(table, 0, -2).reshape(math.prod(shape), -1)


def _trace_cut_counts(cuts: list[Floats], x: Tensor) -> Tensor:
    """Count each column's cuts that lie below its value: first whole blocks, and then in one.

    That takes a fifth of the operators of a binary search, which matters for a single row.
    """
    block_size = math.isqrt(max(map(len, cuts))) + 1
    blocks = np.full((len(cuts), block_size**2), np.inf)
    for row, each in zip(blocks, cuts, strict=True):
        row[: len(each)] = each
    blocks, x = blocks.reshape(-1, block_size), x.expand_dims(2)
    block_counts = (x > blocks[:, -1].reshape(-1, block_size)).astype(F64).sum(2)
    block = op.Gather(blocks, block_counts.astype(INT) + block_size * np.arange(len(cuts)))
    return block_counts * block_size + (x > block).astype(F64).sum(2)
