"""An skl2onnx converter for Isomap estimators, which embeds our verified graph in a larger one."""

import warnings
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, inliner, numpy_helper, version_converter
from onnx_ir.passes.common import RemoveUnusedNodesPass
from sklearn.neighbors import KNeighborsTransformer

from converter.errors import ModelError
from converter.export.conversion import to_onnx
from converter.graph.tracing import OPSET
from converter.reading import read_model

with warnings.catch_warnings(action="ignore"):  # skl2onnx uses deprecated scikit-learn APIs.
    from skl2onnx import update_registered_converter
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType


def register_estimators(*estimator_classes: type) -> None:
    """Make skl2onnx convert instances of `estimator_classes`, which `read_model` must accept."""
    for estimator_class in estimator_classes:
        alias = f"IsomapService{estimator_class.__name__}"
        update_registered_converter(estimator_class, alias, _set_output_type, _add_nodes)


def _set_output_type(operator: Any) -> None:
    """Follow skl2onnx's convention: float64 stays float64, and other inputs give float32."""
    [first, *_] = inputs = operator.inputs
    is_double = any(isinstance(variable.type, DoubleTensorType) for variable in inputs)
    shape = [first.get_first_dimension(), read_model(operator.raw_operator).n_components]
    operator.outputs[0].type = (DoubleTensorType if is_double else FloatTensorType)(shape)


def _add_nodes(scope: Any, operator: Any, container: Any) -> None:
    """Add `If(Size(points) > 0)`, with the whole Isomap in its first branch.

    skl2onnx sorts nodes by their explicit inputs only, which would misplace our control flow nodes
    if they were in its main graph.
    """
    estimator, [output] = operator.raw_operator, operator.outputs
    opset = container.target_opset_onnx
    if opset < OPSET:
        raise ModelError(f"an Isomap requires target_opset of at least {OPSET}; got {opset}")
    if estimator.metric == "precomputed" and any(
        isinstance(other.raw_operator, KNeighborsTransformer) for other in scope.operators.values()
    ):
        raise ModelError(
            "skl2onnx fills the absent distances of a KNeighborsTransformer with zeros, which "
            "metric='precomputed' would misread; use converter.to_onnx for this pipeline"
        )

    def add_node(op_type: str, inputs: list[str], name: str = "", **attributes: Any) -> str:
        name = name or scope.get_unique_variable_name(f"isomap_{op_type.lower()}")
        node = helper.make_node(op_type, inputs, [name], f"{name}_node", **attributes)
        container.check_white_black_list(op_type)
        container.nodes.append(node)
        return name

    prefix = f"{scope.get_unique_variable_name('isomap')}/"
    branch = _build_embedding_graph(estimator, opset, prefix)
    columns = [
        add_node("Cast", [name], to=TensorProto.DOUBLE) for name in operator.input_full_names
    ]
    points = add_node("Concat", columns, branch.input.pop().name, axis=1)
    embedding = add_node(
        "If",
        [add_node("Cast", [add_node("Size", [points])], to=TensorProto.BOOL)],
        then_branch=branch,
        else_branch=_build_empty_graph(f"{prefix}no_rows", output.type.shape[1]),
    )
    element_type = output.type.to_onnx_type().tensor_type.elem_type
    add_node("Cast", [embedding], output.full_name, to=element_type)
    container.node_domain_version_pair_sets.add(("", opset))


def _build_embedding_graph(estimator: object, opset: int, prefix: str) -> onnx.GraphProto:
    """Return a graph from `points` to `embedding` alone, in standard operators of `opset`.

    Its values' names start with `prefix`, because a subgraph must not shadow an outer name.
    """
    model = ir.from_proto(inliner.inline_local_functions(to_onnx(estimator)))
    del model.graph.outputs[1:]
    RemoveUnusedNodesPass()(model)  # This also drops the attachments.
    for graph in model.graphs():
        node_outputs = (value for node in graph for value in node.outputs)
        for value in [*graph.inputs, *graph.initializers.values(), *node_outputs]:
            value.name = f"{prefix}{value.name}"
    return version_converter.convert_version(ir.to_proto(model), opset).graph


def _build_empty_graph(name: str, column_count: int) -> onnx.GraphProto:
    value = numpy_helper.from_array(np.empty((0, column_count)))
    output = helper.make_tensor_value_info(name, TensorProto.DOUBLE, [None, column_count])
    return helper.make_graph(
        [helper.make_node("Constant", [], [name], value=value)], name, [], [output]
    )
