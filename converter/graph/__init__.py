"""From the fitted type to an ONNX graph.

    points --steps--> FindNeighbors --> ProjectGeodesics --> embedding --outputs--> prediction

The two named stages are model-local ONNX functions. Their bodies, in `search` and `projection`, are
standard operators and run anywhere. In a CPU session, `converter.kernels` replaces them.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from converter.graph.isomap import is_stored_sparse, trace_isomap
from converter.graph.network import trace_network
from converter.graph.outputs import trace_join, trace_output_steps, trace_predictions
from converter.graph.predictors import ML_DOMAIN, ML_OPSET
from converter.graph.tracing import F64, Tensor, op, trace_model
from converter.model.fitted import FittedIsomap, LearnedMap, Model
from converter.runtime import protocol


def build_graph(model: Model, dtype: np.dtype[Any]) -> ir.Model:
    """Build the ONNX model, with the geodesic matrix or the network's weights in `dtype`."""
    shapes = {"points": [model.inputs.n_features], "embedding": [model.n_components]}

    def trace_outputs(points: Tensor) -> list[Tensor]:
        is_settled = None
        if isinstance(model, LearnedMap):
            embedding, results = trace_network(model, dtype, points), []
        else:
            embedding, *results, is_settled = trace_isomap(model, dtype, points)
            shapes["distance"] = []
        x, alignment = trace_output_steps(model.outputs, embedding), model.outputs.alignment
        features, width = x, model.n_components
        if join := model.inputs.join:
            (x, features), width = trace_join(join, points, x), join.width
        results.insert(0, x if alignment is None else alignment.trace_transform(op, x))
        if predictor := model.outputs.predictor:
            *predicted, is_vote_tied = trace_predictions(predictor, features, width, dtype)
            results += predicted
            shapes.update(predictor.description.shapes)
            is_settled = is_settled and is_settled & ~is_vote_tied
        if is_settled:
            is_settled.value.name = protocol.SETTLED
        return results

    onnx_model = trace_model(trace_outputs, F64)
    graph = onnx_model.graph
    if model.outputs.predictor:
        graph.opset_imports[ML_DOMAIN] = ML_OPSET
    for value, (name, shape) in zip([*graph.inputs, *graph.outputs], shapes.items(), strict=True):
        value.name, value.shape = name, ir.Shape(["N", *shape])
    if isinstance(model, FittedIsomap):
        names = tuple(name for name in protocol.OPTIONAL_INPUT_TYPES if name in graph.initializers)
        version = protocol.BASE_VERSION + protocol.OPTIONAL_INPUTS.index(names)
        onnx_model.model_version = version + protocol.RANKING_VERSION
        onnx_model.metadata_props[protocol.KERNELS_KEY] = "true"
        is_plain = not model.inputs.steps and model.neighbourhood.radius is None
        if is_plain and model.metric.traits.sparse_products and is_stored_sparse(model.points):
            onnx_model.metadata_props[protocol.SPARSE_KEY] = "true"
    return onnx_model
