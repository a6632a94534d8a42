"""Trace a predictor's decision function. skl2onnx provides the operators, except for kNN."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from converter.graph.tiling import Tiling
from converter.graph.tracing import (
    F32,
    F64,
    OPSET,
    Tensor,
    add_constant,
    add_node,
    add_setting,
    op,
    trace_if,
)
from converter.model.arrays import to_dense
from converter.model.predictors import (
    DecisionFunction,
    Gaussians,
    NeighborVote,
    Network,
    SupportVectors,
    Trees,
)
from converter.neighbors.ties import TIE_TOLERANCE
from converter.runtime import protocol

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 3
_MIN_TILE_ROWS = 16  # Amortizes the operators' fixed cost per tile.


def trace_decision_function(
    function: DecisionFunction, x: Tensor, width: int, dtype: np.dtype[Any]
) -> list[Tensor]:
    """Trace a decision function that has a scikit-learn estimator, other than a kNN vote.

    Parameters
    ----------
    function : DecisionFunction
    x : Tensor of shape (N, width)
        Finite float64 coordinates.
    width : int
        The number of coordinates.
    dtype : dtype
        The precision of the graph. With float64, an SVR runs in float64 if its kernel allows.

    Returns
    -------
    list of Tensor
        The scores (N, K) or, if `function.gives_labels`, class indices (N, 1) and probabilities.
    """
    tree_count = 1
    if isinstance(function, Trees):  # A float32 sum of whole votes is exact, unlike their mean.
        tree_count = len(function.sizes) // function.groups
        function = replace(function, values=function.values * tree_count)
    # onnxruntime's trees and support vector machines compute in float32.
    estimator, precision = function.to_sklearn(width), F32
    if isinstance(function, Network | Gaussians):
        precision = F64
    elif (
        isinstance(function, SupportVectors)
        and dtype == np.float64
        and _has_gaussian_process_form(function)
    ):
        estimator, precision = _to_gaussian_process(function), F64
    graph = _convert_with_skl2onnx(estimator, width, precision)

    def trace_tile(rows: Tensor) -> list[Tensor]:
        first, *others = _inline_graph(graph, rows.astype(precision))
        if function.gives_labels:
            return [first.reshape(-1, 1), others[0].astype(F64)]
        scores = first.astype(F64).reshape(-1, function.compute_output_width(width))
        return [scores / tree_count if tree_count > 1 else scores]

    if isinstance(function, SupportVectors):  # It allocates a kernel row per input row.
        return list(Tiling(4 * len(function.vectors), _MIN_TILE_ROWS).map(trace_tile, x))
    return trace_tile(x)


def trace_labels(classes: Sequence[object], index: Tensor) -> Tensor:
    """Trace `classes[index]`, for text, numeric or boolean classes."""
    if isinstance(classes[0], str):
        [table] = add_node("Constant", [], [ir.DataType.STRING], value_strings=list(classes))
    else:
        table = add_constant(np.array(classes))
    return op.Gather(table, index)


def _has_gaussian_process_form(svm: SupportVectors) -> bool:
    is_product = svm.kernel == "poly" and svm.coef0 >= 0 and 0 < svm.degree < 10
    return not svm.gives_labels and svm.gamma > 0 and (is_product or svm.kernel == "rbf")


def _to_gaussian_process(svm: SupportVectors) -> Any:
    """Return the same kernel expansion as a Gaussian process, which skl2onnx keeps in float64."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel, factor = kernels.RBF((2 * svm.gamma) ** -0.5), 1.0
    if svm.kernel == "poly":
        dot = kernels.DotProduct((svm.coef0 / svm.gamma) ** 0.5)
        kernel = reduce(kernels.Product, [dot] * svm.degree)
        factor = svm.gamma**svm.degree
    process = GaussianProcessRegressor(kernel)
    process.kernel_, process.X_train_ = kernel, to_dense(svm.vectors)
    process.alpha_ = factor * to_dense(svm.coefficients[0])
    process._y_train_mean, process._y_train_std = to_dense(svm.intercepts), np.ones(1)
    return process


def _convert_with_skl2onnx(estimator: Any, width: int, precision: ir.DataType) -> ir.Graph:
    with warnings.catch_warnings(action="ignore"):  # skl2onnx uses deprecated scikit-learn APIs.
        from skl2onnx import to_onnx

        proto = to_onnx(
            estimator,
            np.zeros((1, width), precision.numpy()),
            options={"zipmap": False} if hasattr(estimator, "classes_") else None,
            target_opset=OPSET,
        )
    for node in proto.graph.node:
        if node.op_type == "TreeEnsembleRegressor":
            _drop_zero_weights(node)
    return ir.serde.deserialize_graph(proto.graph)


def _drop_zero_weights(trees: onnx.NodeProto) -> None:
    """skl2onnx gives each leaf a weight for every class, and most leaves hold only one class."""
    columns = {
        attribute.name: attribute.floats or attribute.ints
        for attribute in trees.attribute
        if attribute.name.startswith("target_")
    }
    kept_indices = np.union1d(np.flatnonzero(columns["target_weights"]), [0])
    for column in columns.values():
        column[:] = np.array(column)[kept_indices].tolist()


def _inline_graph(graph: ir.Graph, x: Tensor) -> list[Tensor]:
    """Copy the nodes of `graph` into the graph being traced, with `x` as their input."""
    tensors = {graph.inputs[0]: x}
    tensors |= {value: add_constant(value.const_value) for value in graph.initializers.values()}
    for node in graph:
        inputs = [None if value is None else tensors[value] for value in node.inputs]
        results = add_node(
            node.op_type, inputs, [x.dtype] * len(node.outputs), node.domain, **node.attributes
        )
        for value, result in zip(node.outputs, results, strict=True):
            result.value.type = value.type  # Usually None, and left to type inference.
            tensors[value] = Tensor(result.value, value.dtype or x.dtype)
    return [tensors[value] for value in graph.outputs]


def trace_neighbor_vote(
    function: NeighborVote, x: Tensor, accepts_voters: bool = True
) -> list[Tensor]:
    """Trace a kNN predictor.

    skl2onnx's version loops over the training points, and is 4 times slower than scikit-learn.

    Parameters
    ----------
    function : NeighborVote
    x : Tensor of shape (N, C)
        Finite float64 coordinates.
    accepts_voters : bool
        Whether the setting `protocol.VOTERS` can replace the search.

    Returns
    -------
    list of Tensor
        The scores (N, V), and a mask (N, 1) of the rows whose k-th neighbor ties with the next.
    """
    k, p, mean = function.k, function.p, function.points.mean(axis=0, dtype=np.float64)
    points, x = function.points - mean, x - mean
    columns, half_squared_norms = np.ascontiguousarray(points.T), np.square(points).sum(axis=1) / 2

    def trace_reduced_distance(differences: Tensor, axis: int) -> Tensor:
        magnitudes = op.Abs(differences)
        if p == np.inf:
            return magnitudes.max(axis)
        return (magnitudes if p == 1 else op.Pow(magnitudes, p)).sum(axis)

    def trace_search(rows: Tensor) -> list[Tensor]:
        if p == 2:
            ranks, scale = (
                op.Gemm(rows, columns, half_squared_norms, alpha=-1.0),
                float(half_squared_norms.mean()),
            )
        else:
            ranks, scale = trace_reduced_distance(rows.expand_dims(2) - columns, 1), 0.0
        top_ranks, nearest = ranks.find_smallest(min(k + 1, len(points)))
        kth_rank, next_rank = (
            top_ranks.slice_axis(k - 1, k, axis=1),
            top_ranks.max(1, keepdims=True),
        )
        is_tied = next_rank - kth_rank <= (op.Abs(next_rank) + scale) * TIE_TOLERANCE
        return [nearest.slice_axis(0, k, axis=1), is_tied]

    tiling = Tiling(half_squared_norms.nbytes, _MIN_TILE_ROWS) if p == 2 else Tiling(points.nbytes)
    if accepts_voters:
        supplied_voters = add_setting(protocol.VOTERS, np.zeros((0, 1), np.int64))
        voters, is_tied = trace_if(
            supplied_voters.get_length() < x.get_length(),
            lambda: tiling.map(trace_search, x),
            lambda: [supplied_voters, add_constant(np.array([[False]]))],
        )
    else:
        voters, is_tied = tiling.map(trace_search, x)
    votes = op.Gather(to_dense(function.values), voters)
    if not function.is_weighted:
        return [votes.sum(1) / k, is_tied]
    distance = trace_reduced_distance(op.Gather(points, voters) - x.expand_dims(1), 2)
    if p < np.inf:
        distance = op.Pow(distance, 1 / p)
    weights = (1 / op.Max(distance, 1e-150)).expand_dims(2)  # A neighbor at distance 0 dominates.
    return [(votes * weights).sum(1) / weights.sum(1), is_tied]
