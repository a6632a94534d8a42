"""Run a traced function on arrays, so that no stage needs a second version in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from converter.graph.tracing import F64, Tensor, trace_model
from converter.runtime.cuda import CPU


def evaluate(function: Callable[..., Tensor], *arrays: NDArray[Any]) -> NDArray[Any]:
    """Return the result of `function` on `arrays`, which are cast to float64."""
    run_graph = compile_graph(function, *[F64] * len(arrays))
    return run_graph(*(np.asarray(array, np.float64) for array in arrays))


def compile_graph(
    function: Callable[..., Tensor], *input_types: ir.DataType
) -> Callable[..., NDArray[Any]]:
    """Return `function` as a function of arrays of `input_types`, backed by a session."""
    model = trace_model(lambda *inputs: [function(*inputs)], *input_types)
    graph, constants = model.graph, []
    for name, value in list(graph.initializers.items()):
        if value.const_value is not None and value.const_value.nbytes > 1024:
            constants.append(value.const_value.numpy())  # An input is not copied.
            graph.initializers.pop(name).const_value = None
            graph.inputs.append(value)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, [CPU])
    names = [value.name for value in graph.inputs]

    def run_graph(*arrays: NDArray[Any]) -> NDArray[Any]:
        feed = dict(zip(names, [*arrays, *constants], strict=True))
        return np.asarray(session.run(None, feed)[0])

    return run_graph
