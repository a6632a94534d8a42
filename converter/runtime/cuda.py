"""Check whether CUDA works on this machine, and limit a session's use of device memory."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distributions
from typing import Any

import numpy as np
import onnxruntime
from onnx.parser import parse_model

from converter.errors import DeviceError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# By default the arena doubles each time it grows, and never releases its first region.
PROVIDERS: list[object] = [
    (CUDA, {"use_tf32": 0, "arena_extend_strategy": "kSameAsRequested"}),
    CPU,
]
TILE_BYTES = 2**28
# Up to here a run's memory is small beside the weights, and worth keeping for the next run.
_MAX_RETAINED_ROWS = 64
# onnxruntime loads cuDNN only when an operator needs it, as ReduceMin does.
_TEST_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
check (float[2, 2, 2] x) => (float[2, 2] y) {
    squared = MatMul(x, x)
    y = ReduceMin<axes = [1], keepdims = 0>(squared)
}
"""
_REINSTALL_REMEDY = (
    "run `pip uninstall -y onnxruntime onnxruntime-gpu`, then install only one: "
    '`pip install "onnxruntime-gpu[cuda,cudnn]"` for a GPU, or `pip install onnxruntime`'
)

RunFunction = Callable[[Sequence[str], Mapping[str, Any]], list[Any]]

# The two distributions share files, so uninstalling one leaves an empty namespace package.
if not hasattr(onnxruntime, "InferenceSession"):
    raise DeviceError(
        "the onnxruntime package is incomplete, because onnxruntime and onnxruntime-gpu were both "
        f"installed and uninstalling one removed the files that they share; {_REINSTALL_REMEDY}"
    )


def check_cuda() -> None:
    """Run a small graph on the device.

    Raises
    ------
    DeviceError
        With the cause, if CUDA is unusable.
    """
    if CUDA not in onnxruntime.get_available_providers():
        if any(distributions(name="onnxruntime-gpu")):
            raise DeviceError(
                "CUDA is unusable: onnxruntime and onnxruntime-gpu are both installed, and the "
                f"CPU build has overwritten the GPU build; {_REINSTALL_REMEDY}"
            )
        raise DeviceError(
            "CUDA is unusable: this onnxruntime has no CUDA provider; "
            "install onnxruntime-gpu in its place to use a GPU"
        )
    onnxruntime.preload_dlls()
    with report_device_errors():
        model = parse_model(_TEST_GRAPH).SerializeToString()
        session = onnxruntime.InferenceSession(model, None, PROVIDERS, enable_fallback=False)
        require_cuda_provider(session)
        session.run(None, {"x": np.ones((2, 2, 2), np.float32)})


@contextmanager
def report_device_errors() -> Iterator[None]:
    """Convert any exception into a `DeviceError`."""
    try:
        yield
    except Exception as cause:  # onnxruntime's exceptions have no base class of their own.
        raise DeviceError(f"CUDA is unusable: {cause}") from cause


def require_cuda_provider(session: onnxruntime.InferenceSession) -> None:
    """Raise `RuntimeError` if `session` silently fell back to the CPU."""
    if CUDA not in session.get_providers():
        raise RuntimeError("its driver or libraries did not load; check `nvidia-smi`")


def wrap_run(session: onnxruntime.InferenceSession) -> RunFunction:
    """Return a `session.run` that releases device memory after a large run."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")

    def run_session(outputs: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        is_large = any(value.ndim and len(value) > _MAX_RETAINED_ROWS for value in feed.values())
        return session.run(outputs, feed, options if is_large else None)  # type: ignore[no-any-return]

    return run_session


@cache
def get_device_memory() -> int:
    """Return the total bytes of the card. Call it only once CUDA is known to work."""
    major = onnxruntime.cuda_version.partition(".")[0]
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if code := ctypes.CDLL(name).cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)):
        raise DeviceError(f"CUDA is unusable: cudaMemGetInfo failed with error {code}")
    return total.value
