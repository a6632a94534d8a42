"""Open a converted file in onnxruntime, on a device that is known to work."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import onnxruntime

from converter.errors import DeviceError, ModelError
from converter.kernels.machine_code import request_kernels
from converter.kernels.registration import create_operator_library
from converter.model.info import PROBES_KEY
from converter.runtime import cuda, onnx_files, protocol
from converter.runtime.cuda import CPU, CUDA
from converter.runtime.probes import verify_session
from converter.system.devices import DEVICES

_DATA_DIRECTORY = "session.model_external_initializers_file_folder_path"
_LARGE_BLOCK_BYTES = 2**24
_KERNEL_PROBE_STEP = 8  # Each probe reads rows of a table that may not be in memory yet.
_CUDA_TILE_BYTES = np.array([cuda.TILE_BYTES])  # onnxruntime only borrows this array.


class LoadedSession:
    """A converted file in onnxruntime.

    While the kernels are being compiled, `run` uses the function bodies. It switches by itself.

    Parameters
    ----------
    path
        The graph file.
    device
        "auto", "cpu" or "cuda".
    use_kernels
        If false, the function bodies always run.

    Attributes
    ----------
    run
        Like `InferenceSession.run`, for the current session.
    device_reason
        Why the session has its execution provider.
    kernel_reason
        Why the function bodies run, or None if the kernels do.

    Raises
    ------
    DeviceError
        If `device` is "cuda", and CUDA is unusable or gives wrong results.
    ModelError
        If onnxruntime cannot load the file.
    """

    session: onnxruntime.InferenceSession
    run: cuda.RunFunction
    kernel_reason: str | None

    def __init__(self, path: Path, device: str, use_kernels: bool = True) -> None:
        self.files = onnx_files.map_files(path)
        self._pending: tuple[Future[None], Any] | None = None
        self._switch_lock = Lock()
        provider, self.device_reason = choose_device(device)
        if provider == CUDA:
            try:
                self._open_on_cuda(path)
                return
            except DeviceError as error:
                self.device_reason = _fall_back_to_cpu(device, error)
        try:
            self._open_on_cpu(path, use_kernels)
        except Exception as error:  # onnxruntime's exceptions have no base class of their own.
            raise ModelError(f"{path.name} cannot be opened ({error}); convert it again") from error

    @property
    def metadata(self) -> dict[str, str]:
        return self.session.get_modelmeta().custom_metadata_map  # type: ignore[no-any-return]

    def _open_on_cuda(self, path: Path) -> None:
        options = _create_options(path)
        self._tile_bytes = onnxruntime.OrtValue.ortvalue_from_numpy(_CUDA_TILE_BYTES)
        options.add_initializer(protocol.TILE_BYTES, self._tile_bytes)
        with cuda.report_device_errors():
            self.session = _create_session(path, options, cuda.PROVIDERS)
            cuda.require_cuda_provider(self.session)
            verify_session(self.session)
        self.run, self.kernel_reason = cuda.wrap_run(self.session), "the model runs on CUDA"

    def _open_on_cpu(self, path: Path, use_kernels: bool) -> None:
        self.kernel_reason, pending = "the kernels were not requested", None
        if use_kernels:
            try:
                if (pending := self._open_with_kernels(path)) is None:
                    return
            except Exception as error:
                self.kernel_reason = f"the kernels are unusable: {error}"
        self.session = _create_session(path, _create_options(path), [CPU])
        self._pending = pending
        self.run = self.session.run if pending is None else self._run_until_compiled

    def _open_with_kernels(self, path: Path) -> tuple[Future[None], Any] | None:
        """Return the compilation and the session that waits for it, or None if none waits."""
        loading = request_kernels()
        if loading.done():
            loading.result()
        options = _create_options(path)
        options.register_custom_ops_library(create_operator_library())
        self.session = _create_session(path, options, [CPU])
        if protocol.KERNELS_KEY not in self.metadata:
            self.run = self.session.run
            self.kernel_reason = "the graph calls none: it is an mlp, or predates release 0.4"
        elif loading.done():
            self._activate_kernels(loading, self.session)
        else:
            self.kernel_reason = "the kernels are being compiled"
            return loading, self.session
        return None

    def _activate_kernels(self, loading: Future[None], session: Any) -> None:
        loading.result()
        if PROBES_KEY in self.metadata:  # A conversion adds the probes after it has verified them.
            verify_session(session, _KERNEL_PROBE_STEP)
        self.session, self.run, self.kernel_reason = session, session.run, None

    def _run_until_compiled(self, outputs: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        self.refresh_kernels()
        return self.session.run(outputs, feed)  # type: ignore[no-any-return]

    def refresh_kernels(self) -> None:
        """Switch to the kernels if their compilation has ended since the session was opened."""
        pending = self._pending
        if pending and pending[0].done() and self._switch_lock.acquire(blocking=False):
            self._pending = None
            try:
                self._activate_kernels(*pending)
            except Exception as error:
                self.run, self.kernel_reason = (
                    self.session.run,
                    f"the kernels are unusable: {error}",
                )


@cache
def choose_device(device: str) -> tuple[str, str]:
    """Return the execution provider that `device` selects on this machine, and the reason.

    Raises
    ------
    DeviceError
        If `device` is unknown, or is "cuda" and CUDA is unusable.
    """
    if device not in DEVICES:
        raise DeviceError(f"device must be one of {', '.join(DEVICES)}; got {device!r}")
    if device == "cpu":
        return CPU, "the CPU was asked for"
    try:
        cuda.check_cuda()
    except DeviceError as error:
        return CPU, _fall_back_to_cpu(device, error)
    return CUDA, "CUDA is usable"


def _fall_back_to_cpu(device: str, error: DeviceError) -> str:
    if device == "cuda":
        raise error
    return str(error)


def _create_options(path: Path) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # `Embedder` makes one run on each core.
    options.enable_mem_pattern = False  # It would keep a plan for every batch size.
    # An arena passes one thread's buffers to another, and so from cache to cache. malloc keeps them
    # apart, and once glibc has seen a large block freed it stops unmapping each buffer.
    options.enable_cpu_mem_arena = False
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
    options.log_severity_level = 4  # Errors arrive as exceptions.
    options.add_session_config_entry(_DATA_DIRECTORY, str(path.resolve().parent))
    return options


def _create_session(
    path: Path, options: onnxruntime.SessionOptions, providers: list[object]
) -> onnxruntime.InferenceSession:
    with onnx_files.declare_private_names(path) as model:
        return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
