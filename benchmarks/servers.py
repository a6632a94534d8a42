"""Start `isomap serve` and the baseline servers on loopback, and measure their processes."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.common import CACHE_DIRECTORY, ISOMAP_COMMAND

REQUEST_TIMEOUT_SECONDS = 600


@dataclass
class RunningServer:
    url: str
    process: psutil.Process
    grpc_port: int | None = None

    def create_client(self):
        return httpx.Client(base_url=self.url, trust_env=False, timeout=REQUEST_TIMEOUT_SECONDS)

    def list_processes(self):
        """Return the main process, followed by all its descendants."""
        return [self.process, *self.process.children(recursive=True)]

    def measure_memory_mb(self):
        """Return the total proportional set size, which counts each shared page once."""
        return sum(process.memory_full_info().pss for process in self.list_processes()) / 1e6

    def measure_cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.list_processes())

    def wait_until_idle(self):
        """Wait until the server has finished the requests of clients that have disconnected."""
        while True:
            start_cpu_seconds = self.measure_cpu_seconds()
            time.sleep(0.2)
            if self.measure_cpu_seconds() - start_cpu_seconds < 0.03:
                return


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(command, port, ready_path, env=None, grpc_port=None):
    """Run `command`, and yield a `RunningServer` once `ready_path` succeeds. Discards the log."""
    no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([*map(str, command)], env=os.environ | (env or {}), **no_output)
    server = RunningServer(f"http://127.0.0.1:{port}", process, grpc_port)
    try:
        with server.create_client() as client:
            while not _is_ready(client, ready_path):
                if process.poll() is not None:
                    raise RuntimeError(f"{command} exited with status {process.returncode}")
                time.sleep(0.02)
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            processes = server.list_processes()
            process.terminate()
            for remaining_process in psutil.wait_procs(processes, timeout=3)[1]:
                remaining_process.kill()


def _is_ready(client, ready_path):
    with suppress(httpx.TransportError):
        return client.get(ready_path).is_success
    return False


def run_isomap_server(models_directory, *options, env=None, with_grpc=False):
    port, grpc_port = find_free_port(), find_free_port() if with_grpc else None
    command = [ISOMAP_COMMAND, "serve", "--port", port, "--models", models_directory, *options]
    command += ["--grpc-port", grpc_port] if with_grpc else []
    return run_server(command, port, "/readyz", env, grpc_port)


@contextmanager
def prepare_models_directory(**cases_by_name):
    """Yield a temporary directory in which the models are already converted.

    A server that starts on it runs no conversion process, which would count in its measured memory.
    """
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        for name, case in cases_by_name.items():
            Path(directory, f"{name}.joblib").symlink_to(case.model_path)
        with run_isomap_server(directory):
            pass
        yield directory


class IsomapTarget:
    """This project's server. Each target of a load test has the same attributes and methods."""

    name, path, grpc_output_name = "isomap-service", "/embed", "embedding"

    @contextmanager
    def serve_model(self, case):
        with (
            prepare_models_directory(model=case) as directory,
            run_isomap_server(directory, with_grpc=True) as server,
        ):
            yield server

    def build_body(self, points):
        return {"model": "model", "points": points.tolist()}

    def parse_embeddings(self, response_body):
        return np.array(response_body["embeddings"])


class FastApiTarget(IsomapTarget):
    """A plain FastAPI route around the textbook graph."""

    name, grpc_output_name = "plain FastAPI", None

    def serve_model(self, case):
        port, uvicorn = find_free_port(), ISOMAP_COMMAND.with_name("uvicorn")
        command = [uvicorn, "--factory", f"{__name__}:create_fastapi_app", "--port", port]
        return run_server(command, port, "/openapi.json", {"MODEL_FILE": str(case.model_path)})


def create_fastapi_app():
    import joblib
    from fastapi import FastAPI
    from pydantic import BaseModel

    from benchmarks.textbook import create_textbook_function

    class EmbedRequest(BaseModel):
        points: list[list[float]]

    app, run_graph = FastAPI(), create_textbook_function(joblib.load(os.environ["MODEL_FILE"]))

    @app.post("/embed")
    def embed_points(body: EmbedRequest) -> dict[str, list[list[float]]]:
        return {"embeddings": run_graph(body.points).tolist()}

    return app


class MLServerTarget:
    """mlserver-sklearn in its own virtual environment, with batching, one process and no log."""

    name, path, grpc_output_name = "MLServer", "/v2/models/model/infer", "transform"

    @contextmanager
    def serve_model(self, case):
        port, grpc_port = find_free_port(), find_free_port()
        settings = {
            "host": "127.0.0.1",
            "http_port": port,
            "grpc_port": grpc_port,
            "grpc_max_message_length": 2**27,
            "metrics_port": find_free_port(),
            "debug": False,
            "parallel_workers": 0,
        }
        model_settings = {
            "name": "model",
            "implementation": "mlserver_sklearn.SKLearnModel",
            "parameters": {"uri": str(case.model_path), "extra": {"predict_fn": "transform"}},
            "max_batch_size": 64,
            "max_batch_time": 0.005,
        }
        with tempfile.TemporaryDirectory() as directory:
            settings["metrics_dir"] = f"{directory}/metrics"
            settings["environments_dir"] = f"{directory}/envs"
            Path(directory, "settings.json").write_text(json.dumps(settings))
            Path(directory, "model-settings.json").write_text(json.dumps(model_settings))
            command = [install_mlserver(), "start", directory]
            with run_server(command, port, "/v2/models/model/ready", grpc_port=grpc_port) as server:
                yield server

    def build_body(self, points):
        tensor = {"name": "points", "shape": points.shape, "datatype": "FP64"}
        inputs = [tensor | {"data": points.ravel().tolist()}]
        return {"inputs": inputs, "outputs": [{"name": "transform"}]}

    def parse_embeddings(self, response_body):
        [output] = response_body["outputs"]
        return np.reshape(output["data"], output["shape"])


def install_mlserver():
    """Install MLServer in the cache directory unless it is there, and return its executable."""
    environment = CACHE_DIRECTORY / f"mlserver-sklearn-{version('scikit-learn')}"
    executable = environment / "bin" / "mlserver"
    if not executable.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        pins = [f"{name}=={version(name)}" for name in ("scikit-learn", "numpy", "scipy")]
        pip_install = [environment / "bin" / "pip", "install", "--quiet"]
        subprocess.run([*pip_install, "mlserver", "mlserver-sklearn", *pins], check=True)
    return executable
