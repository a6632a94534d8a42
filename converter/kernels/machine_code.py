"""Load the kernels' machine code from a cache, or compile it in the background.

Numba runs only in a child process, which outputs one object file. A serving process links that file
with llvmlite, so it neither waits for the compiler, nor shares the GIL with it, nor imports Numba.
"""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import RLock, Thread
from typing import Any

from converter.kernels.registration import bind_kernels, create_operator_library
from converter.kernels.signatures import SIGNATURES

DISABLING_VARIABLE = "ISOMAP_DISABLE_KERNELS"

_lock = RLock()
_loading: Future[None] | None = (
    None  # It ends when the kernels can run, or with the reason why not.
)
_linked_libraries: list[Any] = []  # The machine code lives as long as these.


def request_kernels(may_compile: bool = True) -> Future[None]:
    """Start to make the kernels runnable in this process, without waiting for the compiler.

    Parameters
    ----------
    may_compile
        Whether to start the compiler if the cache does not have the kernels.

    Returns
    -------
    Future
        It is already done unless the compiler is running. Its exception is the reason why the
        kernels cannot run.
    """
    global _loading
    future: Future[None] = Future()
    with _lock:
        try:
            if os.environ.get(DISABLING_VARIABLE, "0") not in ("", "0"):
                raise OSError(f"{DISABLING_VARIABLE} is set")
            if _loading is not None:
                return _loading
            create_operator_library()
            if object_code := read_cache():
                _link_kernels(object_code)
                future.set_result(None)
            elif may_compile:
                Thread(target=_compile_and_link, args=[future], daemon=True).start()
            else:
                raise OSError("the kernels are not compiled yet")
            _loading = future
        except (OSError, ImportError, RuntimeError) as error:
            future.set_exception(error)
    return future


def has_kernels() -> bool:
    """Return whether the kernels can run now. This never starts the compiler."""
    loading = request_kernels(may_compile=False)
    return loading.done() and loading.exception() is None


def compile_kernels() -> None:
    """Compile the CPU kernels unless they are cached, and wait until they can run.

    Raises
    ------
    OSError
        If the kernels cannot run on this system.
    """
    request_kernels().result()


@cache
def get_cache_path() -> Path:
    """Return the cache file for this processor and this version of the kernels' source."""
    import llvmlite.binding as llvm

    target = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.llvm_version_info
    digest = hashlib.sha256(f"{target}{llvm.get_host_cpu_features().flatten()}".encode())
    package = Path(__file__).parent
    shared_sources = (package / f"{name}.py" for name in ("c_api", "signatures", "terms"))
    for source in *shared_sources, *sorted(package.glob("source/*.py")):
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    directory = os.environ.get("NUMBA_CACHE_DIR") or user_cache
    return Path(directory, "isomap-service", f"kernels-{digest.hexdigest()[:32]}.o")


def read_cache() -> bytes | None:
    """Return the cached object code, unless it is absent, corrupt or writable by other users."""
    with suppress(OSError), get_cache_path().open("rb") as file:
        status, checksum, object_code = os.fstat(file.fileno()), file.read(32), file.read()
        is_trusted = status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
        if is_trusted and checksum == hashlib.sha256(object_code).digest():
            return object_code
    return None


def _compile_and_link(future: Future[None]) -> None:
    # The child finishes and fills the cache even if this process ends first.
    command = [sys.executable, "-P", "-m", "converter.kernels.source"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    environment["PYTHONPATH"] = f"{Path(__file__).parents[2]}:{environment['PYTHONPATH']}"
    try:
        child = subprocess.run(
            command, env=environment, input=b"", capture_output=True, check=False
        )
        if child.returncode:
            cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(f"the compiler exited with status {child.returncode}: {cause}")
        _link_kernels(child.stdout)
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(None)


def _link_kernels(object_code: bytes) -> None:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for signature in SIGNATURES:
        builder.export_symbol(signature.name)
    library = builder.link(llvm.create_lljit_compiler(), "isomap")
    _linked_libraries.append(library)
    bind_kernels({signature.name: library[signature.name] for signature in SIGNATURES})


def _reset_after_fork() -> None:
    """The thread that waits for the compiler does not exist in a forked child."""
    global _lock, _loading
    _lock = RLock()
    if _loading is not None and not _loading.done():
        _loading = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
