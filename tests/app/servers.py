"""A real `isomap serve` process on a free port, and helpers for talking to it."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path

import httpx
import joblib
import psutil
from prometheus_client.parser import text_string_to_metric_families

ADMIN_KEY, EMBED_KEY = "admin-key-of-the-tests", "embed-key-of-the-tests"
METRICS_KEY = "metrics-key-of-the-tests"
LISTED_ORIGIN = "https://app.example"
SERVE_COMMAND = [str(Path(sys.executable).with_name("isomap")), "serve"]
TIMEOUT_SECONDS = 120


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Poll `condition()` for up to `timeout` seconds, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)
    return value


def dump_model(estimator, **joblib_options):
    """Return the bytes of `joblib.dump(estimator)`."""
    file = io.BytesIO()
    joblib.dump(estimator, file, **joblib_options)
    return file.getvalue()


def make_auth_header(key):
    return {"Authorization": f"Bearer {key}"}


def list_mapped_files(pid, path_fragment):
    """Return the files that process `pid` has memory-mapped, and that contain `path_fragment`."""
    mappings = psutil.Process(pid).memory_maps() if sys.platform == "linux" else []
    return {mapping.path for mapping in mappings if path_fragment in mapping.path}


class _ClosingConnection(HTTPConnection):
    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Server:
    """Serves `directory/models`. `http` is a client that sends the API key, if `env` sets one."""

    def __init__(self, directory, *options, env=None):
        self.models_directory = Path(directory, "models")
        self.models_directory.mkdir(parents=True, exist_ok=True)
        self.store_directory = self.models_directory / ".store"
        self.options = [str(option) for option in options]
        self.env = env or {}
        self.process = self.http = None

    def start(self, file_limits=None, wait_for_ready=True):
        """Start the process, and wait for /readyz, or for /healthz if not `wait_for_ready`.

        `file_limits` are the soft and the hard limit of open files.
        """
        script = 'ulimit -Sn "$0"; ulimit -Hn "$1"; shift; exec "$@"'
        wrapper = ["sh", "-c", script, *map(str, file_limits)] if file_limits else []
        options = ["--port", "0", "--models", self.models_directory, *self.options]
        inherited_env = {
            k: v for k, v in os.environ.items() if not k.startswith(("ISOMAP_", "OTEL_"))
        }
        self._log_path = self.models_directory.parent / f"{time.monotonic_ns()}.log"
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*wrapper, *SERVE_COMMAND, *options],
                env=inherited_env | self.env,
                stdout=log,
                stderr=log,
            )
        self.port = int(wait_until(self._read_port))
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.create_client()
        wait_until(lambda: self.http.get("/readyz" if wait_for_ready else "/healthz").is_success)
        return self

    @property
    def grpc_address(self):
        """The "host:port" of a server that was started with --grpc-port."""
        return re.search(r'listening for gRPC on ([^"]+)', self.read_log())[1]

    def stop(self):
        """Send SIGTERM, as an orchestrator would, and return the exit status."""
        if self.http:
            self.http.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        """Send SIGKILL to the process and its descendants."""
        if self.process.poll() is None:
            for process in self.list_processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        if self.http:
            self.http.close()

    def create_client(self):
        key = self.env.get("ISOMAP_API_KEY")
        return httpx.Client(
            base_url=self.url,
            headers=make_auth_header(key) if key else {},
            timeout=TIMEOUT_SECONDS,
            trust_env=False,
        )

    def list_processes(self):
        """Return the server's process, followed by its descendants."""
        process = psutil.Process(self.process.pid)
        return [process, *process.children(recursive=True)]

    def read_log(self):
        return self._log_path.read_text()

    def read_log_records(self):
        return [json.loads(line) for line in self.read_log().splitlines()]

    def wait_for_access_log(self, request_id):
        """Return the access log record of the request with `request_id`."""

        def find_record():
            complete_lines = self.read_log().rpartition("\n")[0].splitlines()
            records = (json.loads(line) for line in complete_lines if f'"{request_id}"' in line)
            return next((record for record in records if "status" in record), None)

        return wait_until(find_record)

    def begin_post(self, path, body, headers):
        """Send a POST, whose `body` may be incomplete, and return the open connection."""
        connection = _ClosingConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        length = {} if "Transfer-Encoding" in headers else {"Content-Length": len(body)}
        connection.request("POST", path, body, length | headers)
        return connection

    def post_concurrently(self, bodies, path="/embed"):
        """Send `bodies` while the server is suspended. Return each response's status and JSON."""
        with ExitStack() as stack:
            connections = [
                stack.enter_context(_ClosingConnection("127.0.0.1", self.port)) for _ in bodies
            ]
            for connection in connections:
                connection.request("GET", "/healthz")
                connection.getresponse().read()
            self.process.send_signal(signal.SIGSTOP)
            try:
                for connection, body in zip(connections, bodies, strict=True):
                    connection.request("POST", path, json.dumps(body))
            finally:
                self.process.send_signal(signal.SIGCONT)
            responses = [connection.getresponse() for connection in connections]
            return [(response.status, json.load(response)) for response in responses]

    def upload_model(self, model, name=None, filename="model.joblib", **fields):
        """POST an estimator, a path or bytes to /models."""
        if isinstance(model, Path):
            model, filename = model.read_bytes(), model.name
        content = model if isinstance(model, bytes) else dump_model(model)
        fields |= {} if name is None else {"name": name}
        return self.http.post("/models", files={"file": (filename, content)}, data=fields)

    def copy_model(self, name, new_name=None, source=None):
        """Copy a converted model into this store, which is far cheaper than an upload.

        It comes from the store of the server `source`, by default this one.
        """
        source_directory = (source or self).store_directory / "models" / name
        shutil.copytree(source_directory, self.store_directory / "models" / (new_name or name))

    def embed_points(self, model, points, **options):
        points = points.tolist() if hasattr(points, "tolist") else points
        return self.http.post("/embed", json={"model": model, "points": points, **options})

    def wait_for_job(self, job_id):
        """Return the job's JSON once it has ended."""

        def get_ended_job():
            job = self.http.get(f"/jobs/{job_id}").raise_for_status().json()
            return job["state"] not in ("queued", "running") and job

        return wait_until(get_ended_job)

    def read_metric(self, name, **labels):
        """Return the sum of the samples of metric `name` that have these `labels`."""
        lines = [line for line in self.http.get("/metrics").iter_lines() if line.startswith(name)]
        families = text_string_to_metric_families("\n".join(lines))
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def _read_port(self):
        assert self.process.poll() is None, self.read_log()
        match = re.search(r"listening on http://\S+:(\d+)", self.read_log())
        return match and match[1]
