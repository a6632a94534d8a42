"""The time of each kernel on one core, and the projection's rate beside the machine's bandwidth.

Usage: python -m benchmarks.bandwidth
"""

import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.common import print_table, time_calls
from benchmarks.engine import STANDARD_CASES
from converter import convert
from converter.kernels.registration import create_operator_library
from converter.kernels.signatures import SIGNATURES

POINT_COUNT = 4_096
BATCH_SIZES = (64, POINT_COUNT)


def measure_read_bandwidth(byte_count):
    """Return the GB/s at which one core reads an array of this size, in a SIMD maximum."""
    array = np.ones(byte_count // 4, np.float32)
    return byte_count / time_calls(array.max, budget=0.5)[0] / 1e9


def profile_kernels(path, points, batch_size):
    """Return the microseconds per point of the search and the projection."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling, options.profile_file_prefix = True, f"{path}.profile"
    options.register_custom_ops_library(create_operator_library())
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    session.run(None, {"points": points})
    for batch in np.split(np.tile(points, (3, 1)), 3 * len(points) // batch_size):
        session.run(None, {"points": batch})
    events = json.loads(Path(session.end_profiling()).read_text())
    start = [event for event in events if event["name"] == "model_run"][1]["ts"]
    durations = Counter()
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= start:
            durations[event["args"]["op_name"]] += event["dur"]
    return [durations[signature.name] / (3 * len(points)) for signature in SIGNATURES]


def measure_case(case):
    row, points = [case.name], case.make_queries(POINT_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        convert(case.model_path, path := f"{directory}/model.onnx", external_data=True)
        for batch_size in BATCH_SIZES:
            search, projection = profile_kernels(path, points, batch_size)
            row += [search, projection, case.k * case.n_samples * 4 / projection / 1e3]
    return row


if __name__ == "__main__":
    cache, memory = map(measure_read_bandwidth, (2**19, 2**29))
    print_table(
        f"µs per point. One core reads {cache:.1f} GB/s from L2, {memory:.1f} from memory",
        ["Model", *(f"{n}: {x}" for n in BATCH_SIZES for x in ("search", "projection", "GB/s"))],
        map(measure_case, STANDARD_CASES),
    )
