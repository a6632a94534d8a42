"""No input and no edited file makes a kernel read outside an array.

Each array is mapped between two inaccessible pages, so that a stray read ends the process. The
fuzzer therefore runs in a child process, as `python -m tests.converter.kernels.test_safety`.
"""

import ctypes
import mmap
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from sklearn.manifold import Isomap

from converter import to_onnx
from converter.kernels.machine_code import compile_kernels
from converter.kernels.registration import create_operator_library
from converter.kernels.signatures import DOMAIN, SIGNATURES
from tests.manifolds import make_curved_surface

HOSTILE_VALUES = [0, 1, -1, 2, 5, 7, 31, 33, 2**31 - 1, -(2**31), 1e-300, 1e300, np.inf, np.nan]


def copy_between_guard_pages(array, is_at_end):
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in 0, mmap.PAGESIZE + size:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes if is_at_end else 0)
    guarded = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    guarded[...] = array
    return guarded


def list_valid_calls():
    """Yield a signature and valid inputs, for both kernels and several layouts."""
    rng = np.random.default_rng(0)
    for sample_count, feature_count, options in [
        (1100, 2, {}),
        (500, 120, {}),
        (70, 20, {"metric": "braycurtis"}),
        (90, 3, {"n_neighbors": None, "radius": 0.7}),
    ]:
        points = make_curved_surface(sample_count, feature_count)
        graph = to_onnx(Isomap(**options).fit(points)).graph
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        variables = {
            "partial_ranking": np.full((1, 6), 1e300),
            "queries": points[:7] * 1.01,
            "indices": rng.integers(sample_count, size=(7, 5)),
            "distances": rng.random((7, 5)) * np.geomspace(1, 100, 7)[:, None],
        }
        nodes = [node for node in graph.node if node.domain == DOMAIN]
        for signature, node in zip(SIGNATURES, nodes, strict=True):
            names = zip(signature.input_names, node.input, strict=True)
            yield signature, {name: variables.get(name, arrays.get(key)) for name, key in names}


def mutate_array(array, rng, is_constant):
    """Return `array` with hostile values, another length, another rank or another dtype."""
    kind = rng.integers(6 if is_constant else 5)
    if kind < 3 and array.size:
        mutated = array.copy()
        indices = rng.integers(array.size, size=1 if kind else array.size)
        with np.errstate(invalid="ignore", over="ignore"):
            mutated.flat[indices] = rng.choice(HOSTILE_VALUES, len(indices)).astype(array.dtype)
        return mutated
    if kind == 4 or not array.ndim:
        return array.reshape(-1) if rng.integers(2) else array[None]
    if kind == 5:
        with np.errstate(all="ignore"):
            return array.astype(rng.choice(["int8", "int32", "float32", "float64"]))
    shape, axis = list(array.shape), rng.integers(array.ndim)
    shape[axis] = max(0, rng.choice([0, 1, shape[axis] - 1, shape[axis] + 1, shape[axis] - 32]))
    return np.resize(array, shape)


def run_kernel(signature, inputs, is_at_end):
    inputs = {name: copy_between_guard_pages(array, is_at_end) for name, array in inputs.items()}
    feed = {name: inputs.pop(name) for name in signature.variables}
    node = helper.make_node(signature.name, signature.input_names, signature.outputs, domain=DOMAIN)
    declared_inputs, declared_outputs = (
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
            )
            for name, dtype in dtypes.items()
        ]
        for dtypes in (signature.variables, signature.outputs)
    )
    constants = [numpy_helper.from_array(array, name) for name, array in inputs.items()]
    graph = helper.make_graph([node], "fuzz", declared_inputs, declared_outputs, constants)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, 1)]
    model = onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=8).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.register_custom_ops_library(create_operator_library())
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in inputs.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    session = onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=False
    )
    return session.run(None, feed)


def run_fuzzer(call_count):
    compile_kernels()
    rng, outcomes = np.random.default_rng(0), Counter()
    for signature, valid_inputs in list_valid_calls():
        run_kernel(signature, valid_inputs, is_at_end=True)
        names = [*signature.variables, *signature.constants, *["parameters"] * 4]
        for index in range(call_count):
            inputs = dict(valid_inputs)
            if "queries" in inputs and index % 8 == 0:  # The given neighbors are read instead.
                given = valid_inputs["members"][:2, :3].astype(np.int64)
                inputs |= {"given_indices": given, "given_distances": given * 1.0}
                inputs |= {"given_counts": given[:, :1], "queries": inputs["queries"][:0]}
            for name in rng.choice(names, rng.integers(1, 3)):
                inputs[name] = mutate_array(inputs[name], rng, name not in signature.variables)
            try:
                run_kernel(signature, inputs, is_at_end=index % 3)
            except Exception as error:
                outcomes[
                    "rejected" if "onnxruntime" in type(error).__module__ else repr(error)
                ] += 1
            else:
                outcomes["ran"] += 1
    print(outcomes.pop("ran"), outcomes.pop("rejected"), *outcomes)


def test_kernels_survive_mutated_inputs():
    command = [sys.executable, "-m", "tests.converter.kernels.test_safety", "60"]
    ran_count, rejected_count = map(int, subprocess.check_output(command).split())
    assert min(ran_count, rejected_count) > 60


if __name__ == "__main__":
    run_fuzzer(int(sys.argv[1]))
