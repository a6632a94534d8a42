"""Compile the kernels into the cache, and write their object code to standard output."""

import fcntl
import hashlib
import os
import sys
from contextlib import ExitStack, suppress

import llvmlite.binding as llvm

from converter.kernels.machine_code import get_cache_path, read_cache
from converter.kernels.signatures import FIND_NEIGHBORS, PROJECT_GEODESICS

_NICENESS = 5  # Requests that are served meanwhile get most of the processor.
# A `cfunc` reports an exception through Numba's C library. The kernels raise none, and with this
# definition the optimizer removes that path.
_TRAP_ON_EXCEPTION = """
declare void @llvm.trap()
define void @numba_gil_ensure(i32* %state) {
    call void @llvm.trap()
    unreachable
}
"""


def compile_object_code() -> bytes:
    """Return an object file that exports each kernel under the name of its ONNX function."""
    # Numba would optimize each function again in every caller. One pass at the end is far quicker.
    os.environ |= {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0", "NUMBA_BOUNDSCHECK": "0"}
    import numba

    from converter.kernels.source.projection import run_projection
    from converter.kernels.source.search import run_search

    kernels = {FIND_NEIGHBORS.name: run_search, PROJECT_GEODESICS.name: run_projection}
    module = llvm.parse_assembly(_TRAP_ON_EXCEPTION)
    for name, kernel in kernels.items():
        compiled = numba.cfunc("int64(int64, int64)", _nrt=False)(kernel)
        module.link_in(llvm.parse_assembly(compiled.inspect_llvm()))
        module.get_function(compiled.native_name).name = name
    for symbol in *module.functions, *module.global_variables:
        if not symbol.is_declaration and symbol.name not in kernels:
            symbol.linkage = "internal"
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), 3, "pic", "small"
    )
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


def main() -> None:
    os.nice(_NICENESS)
    os.umask(0o022)
    path = get_cache_path()
    with ExitStack() as stack:
        with suppress(OSError):  # Processes that share a writable cache compile only once.
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_name("lock").open("ab")), fcntl.LOCK_EX)
        if not (object_code := read_cache()):
            object_code = compile_object_code()
            with suppress(OSError):  # The checksum protects readers from a partial file.
                path.unlink(missing_ok=True)
                path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
    sys.stdout.buffer.write(object_code)


if __name__ == "__main__":
    main()
