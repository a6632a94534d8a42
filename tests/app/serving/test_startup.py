"""`isomap serve`: readiness, imports and startup errors."""

import os
import subprocess
import sys

import onnxruntime
import pytest
from click.testing import CliRunner

from app.cli import main
from tests.app.servers import SERVE_COMMAND, Server

REINSTALL_COMMAND = "pip uninstall -y onnxruntime onnxruntime-gpu"


def test_server_is_not_ready_while_every_file_has_failed(tmp_path, server, request):
    broken = Server(tmp_path)
    (broken.models_directory / "bad.pkl").write_bytes(b"\x80\x04?")
    request.addfinalizer(broken.kill)
    broken.start(wait_for_ready=False)

    listing = broken.http.get("/models").json()  # This waits for the import.
    [failure] = listing["failed"]
    assert (listing["models"], failure["file"], failure["name"]) == ([], "bad.pkl", "bad")
    assert "truncated" in failure["error"]
    assert "bad.pkl is not served" in broken.read_log()
    for path in "/readyz", "/v2/health/ready":
        reply = broken.http.get(path)
        assert (reply.status_code, "bad.pkl" in reply.text) == (503, False)  # It needs no key.
    for reply in (
        broken.embed_points("bad", [[1, 2, 3]]),
        broken.http.post("/embed", json=[[1, 2, 3]]),
        broken.http.get("/models/bad"),
        broken.http.get("/v2/models/bad/ready"),
    ):
        assert reply.status_code == 503
        assert failure["error"] in reply.text
    assert broken.embed_points("other", [[1, 2, 3]]).status_code == 404

    broken.copy_model("roll", source=server)
    assert broken.http.get("/readyz").is_success
    assert broken.embed_points("bad", [[1, 2, 3]]).status_code == 503
    broken.copy_model("roll", "bad")
    assert broken.embed_points("bad", [[1, 2, 3]]).is_success
    assert broken.http.get("/models").json()["failed"] == [failure]


def test_server_imports_neither_sklearn_nor_the_graph_builder():
    code = "import sys, app.web.api, app.web.server; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "scipy", "onnx_ir", "skl2onnx", "numba", "pandas"} & set(imported)


def test_command_tasks_do_not_import_server_code():
    modules = "app.cli, app.tasks.fitting, app.tasks.training"
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"app.jobs", "app.storage", "app.serving", "app.web"} & set(imported)


def run_failing_serve(tmp_path, *options):
    """Return the error output. Packages in `tmp_path` take precedence over installed ones."""
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [*SERVE_COMMAND, "--models", tmp_path / "models", *options],
        env=os.environ | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode
    assert "Traceback" not in result.stderr
    return result.stderr


requires_cpu_build = pytest.mark.skipif(
    "CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA may work"
)


@requires_cpu_build
def test_serve_rejects_unavailable_cuda(tmp_path):
    assert "CUDA" in run_failing_serve(tmp_path, "--device", "cuda", "--port", "0")


@requires_cpu_build
def test_serve_reports_a_gpu_build_overwritten_by_the_cpu_build(tmp_path):
    (metadata := tmp_path / "onnxruntime_gpu-1.0.dist-info" / "METADATA").parent.mkdir()
    metadata.write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    message = run_failing_serve(tmp_path, "--device", "cuda", "--port", "0")
    assert "both installed" in message
    assert REINSTALL_COMMAND in message


def test_serve_reports_a_partly_uninstalled_onnxruntime(tmp_path):
    (tmp_path / "onnxruntime.py").touch()
    message = run_failing_serve(tmp_path, "--port", "0")
    assert "is incomplete" in message
    assert REINSTALL_COMMAND in message


def test_serve_rejects_a_port_in_use(tmp_path, server):
    assert "in use" in run_failing_serve(tmp_path, "--port", str(server.port))


def test_serve_rejects_an_invalid_size():
    result = CliRunner().invoke(main, ["serve", "--max-body", "lots"])
    assert result.exit_code == 2
    assert "like 64MiB" in result.output
