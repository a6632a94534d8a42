"""The graph of a learned map."""

from typing import Any

import numpy as np
import onnx_ir as ir

from converter.graph.tiling import Tiling
from converter.graph.tracing import F64, Tensor, op
from converter.model.fitted import LearnedMap


def trace_network(model: LearnedMap, dtype: np.dtype[Any], points: Tensor) -> Tensor:
    """Trace the embedding of `points`, with the layers in `dtype`."""
    layers = [[array.astype(dtype) for array in layer] for layer in model.layers]
    max_width = max(model.inputs.n_features, *(len(bias) for _, bias in layers))

    def embed_tile(tile: Tensor) -> list[Tensor]:
        x = model.inputs.trace_transform(op, tile).astype(ir.DataType.from_numpy(dtype))
        overflow = (x * 0).sum(1, keepdims=True)  # NaN, which ReLU might otherwise turn into 0.
        for layer in layers[:-1]:
            x = op.Relu(op.Gemm(x, *layer))
        return [(op.Gemm(x, *layers[-1]) + overflow).astype(F64)]

    tiling = Tiling(max_width * dtype.itemsize)
    return tiling.map_if_large(embed_tile, points)[0]
