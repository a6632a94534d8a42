"""Nobody waits for the compiler, and a model without kernels says why."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from converter import Embedder
from converter.kernels.machine_code import get_cache_path
from converter.kernels.signatures import FIND_NEIGHBORS
from tests.support import assert_within_bound

PROGRAM = """
import sys, time, converter
embedder = converter.Embedder(sys.argv[1], device="cpu")
first = embedder.transform([[1, 2, 3]])
print(embedder.kernel_reason, flush=True)
while embedder.kernel_reason == "the kernels are being compiled":
    time.sleep(0.01)
difference = abs(embedder.transform([[1, 2, 3]]) - first).max()
print(embedder.kernel_reason, difference < 1e-3, "numba" in sys.modules, flush=True)
"""


@contextmanager
def start_program(model_path, cache_directory):
    """Yield the standard output of `PROGRAM`. Its compiler is killed on exit."""
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, model_path],
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)},
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            yield process.stdout
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def cache_path(tmp_path):
    (tmp_path / "isomap-service").mkdir()
    return tmp_path / "isomap-service" / get_cache_path().name


def test_processes_answer_while_another_compiles(converted_roll, cache_path, tmp_path):
    with (
        cache_path.with_name("lock").open("ab") as lock,
        start_program(converted_roll, tmp_path) as first,
        start_program(converted_roll, tmp_path) as second,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert first.readline() == second.readline() == "the kernels are being compiled\n"
        shutil.copy(get_cache_path(), cache_path)
        fcntl.flock(lock, fcntl.LOCK_UN)
        assert first.readline() == second.readline() == "None True False\n"


@pytest.mark.parametrize("fault", ["unwritable", "truncated", "writable by others"])
def test_unusable_cache_is_compiled_again(fault, converted_roll, cache_path, tmp_path):
    shutil.copy(get_cache_path(), cache_path)
    if fault == "truncated":
        os.truncate(cache_path, 1000)
    elif fault == "writable by others":
        cache_path.chmod(0o666)
    with start_program(converted_roll, cache_path if fault == "unwritable" else tmp_path) as output:
        assert output.readline() == "the kernels are being compiled\n"


def test_object_code_raises_no_exceptions():
    """Numba stores each exception that a function may raise as a pickle."""
    assert b"builtins" not in get_cache_path().read_bytes()


def test_disabled_kernels_give_the_reason(converted_roll, monkeypatch):
    monkeypatch.setenv("ISOMAP_DISABLE_KERNELS", "1")
    assert "ISOMAP_DISABLE_KERNELS is set" in Embedder(converted_roll, device="cpu").kernel_reason


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [
        ("members", lambda array: array + 10**6, "inconsistent"),
        ("leaves", lambda array: array[:, :, :5], "leaves must have shape"),
        ("members", np.zeros_like, "inconsistent"),
        ("leaves", lambda array: array[::-1] + 1000, "over the bound"),
    ],
)
def test_bodies_run_if_the_filter_is_edited(
    name, edit, reason, roll, roll_points, converted_roll, tmp_path
):
    model = onnx.load(converted_roll)
    [node] = [node for node in model.graph.node if node.op_type == FIND_NEIGHBORS.name]
    key = node.input[FIND_NEIGHBORS.input_names.index(name)]
    [tensor] = [tensor for tensor in model.graph.initializer if tensor.name == key]
    tensor.CopyFrom(numpy_helper.from_array(edit(numpy_helper.to_array(tensor)), key))
    del model.graph.value_info[:]
    onnx.save(model, tmp_path / "edited.onnx")
    embedder = Embedder(tmp_path / "edited.onnx", device="cpu")
    assert reason in embedder.kernel_reason
    assert_within_bound(
        embedder.transform(roll_points), roll.transform(roll_points), roll.embedding_
    )
