"""Startup: prepare the store, resolve the keys, open the sockets and run the workers."""

import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from typing import Any

import onnxruntime
import uvicorn
from uvicorn.supervisors import Multiprocess

from app import logs
from app.settings import Settings, is_loopback
from app.storage.store import Store
from app.web.protocol import HttpProtocol
from converter.errors import IsomapError
from converter.runtime.sessions import choose_device

DRAIN_SECONDS = 30
_KEEP_ALIVE_SECONDS = 75  # Above proxies' idle timeouts, so none reuses a closing socket.
_MAX_OPEN_FILES = 2**16
# The limit on unsent bytes in a socket's kernel buffer. The default of megabytes would hide
# whether a slow client is still reading.
_KERNEL_UNSENT_BYTES = 2**18
# Portable builds of Python, such as conda's, are compiled with headers that lack Linux's number.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
_log = logging.getLogger(__name__)


def run_server(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM.

    Raises
    ------
    IsomapError
        If the store or the device is unusable, the key settings conflict, or gRPC cannot start.
    """
    logs.configure_logging()
    _log.info("using %s: %s", *choose_device(settings.device))
    store = Store(settings.store)
    try:
        store.initialize_layout()
    except OSError as error:
        raise IsomapError(
            f"the store cannot be used ({error}); give --store a writable directory"
        ) from error
    settings = resolve_keys(settings, store)
    if settings.grpc_port and settings.grpc_port == settings.port:
        raise IsomapError(f"--grpc-port and --port are both {settings.port}; give each its own")
    with ExitStack() as stack:
        if settings.grpc_port is not None:
            grpc_socket = stack.enter_context(_reserve_grpc_port(settings))
            settings = replace(settings, grpc_port=grpc_socket.getsockname()[1])
        _run_workers(settings)


def format_address(host: str, port: int) -> str:
    """Return "host:port", with an IPv6 `host` in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _run_workers(settings: Settings) -> None:
    protocol = partial(
        HttpProtocol, timeout=settings.client_timeout, max_open_files=_raise_file_limit()
    )
    config = uvicorn.Config(
        partial(_create_app, settings),
        factory=True,
        workers=settings.workers,
        http=protocol,  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
        timeout_worker_healthcheck=DRAIN_SECONDS,
    )
    with (
        _open_listener(settings, config.backlog) as listener,
        tempfile.TemporaryDirectory() as shared_directory,
    ):
        # Otherwise multiprocessing would import an `app` from the working directory.
        os.environ["PYTHONSAFEPATH"] = "1"
        if settings.workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.environ["TMPDIR"] = shared_directory
            Multiprocess(config, [listener]).run()
        else:
            for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn re-raises them after draining.
                signal.signal(number, lambda *_: sys.exit())
            uvicorn.Server(config).run([listener])


def _create_app(settings: Settings) -> Any:
    # Imported only in the workers, because prometheus_client reads the environment on import.
    from app.web.api import create_app

    # On CUDA it warns of every ScatterND in a graph, in lines that are not JSON.
    onnxruntime.set_default_logger_severity(3)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    return create_app(settings)


def _stop_with_parent() -> None:
    """A parent that is killed cannot stop its workers, so they watch it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _raise_file_limit() -> int:
    """Raise the soft limit of open files, usually 1,024, and return the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with suppress(ValueError, OSError):  # macOS reports more than it grants.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, target), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def resolve_keys(settings: Settings, store: Store) -> Settings:
    """Return `settings`, with the API key from `store` if one is required and none is set.

    Raises
    ------
    IsomapError
        If --open is combined with a key, or two keys are equal.
    """
    keys_by_variable = {
        "ISOMAP_METRICS_KEY": settings.metrics_key,
        "ISOMAP_EMBED_KEY": settings.embed_key,
        "ISOMAP_API_KEY": settings.api_key,
    }
    has_keys = any(keys_by_variable.values())
    if settings.open and has_keys:
        raise IsomapError("--open serves without keys, but a key is set; remove one of them")
    for (variable, key), (other_variable, other_key) in combinations(keys_by_variable.items(), 2):
        if key and key == other_key:
            raise IsomapError(f"{variable} equals {other_variable}; give each its own value")
    if settings.open:
        _log.warning("--open: whoever can reach this port can read and change the models")
    elif not settings.api_key and (has_keys or not is_loopback(settings.host)):
        key = store.get_or_create_api_key()
        _log.warning("calls need the generated API key; read it with: cat %s", store.root / "key")
        return replace(settings, api_key=key)
    return settings


def _open_listener(settings: Settings, backlog: int) -> socket.socket:
    is_v6 = ":" in settings.host
    listener = socket.create_server(
        (settings.host, settings.port),
        family=socket.AF_INET6 if is_v6 else socket.AF_INET,
        backlog=backlog,
        dualstack_ipv6=settings.host == "::",
    )
    listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)
    _log.info("listening on http://%s", format_address(settings.host, listener.getsockname()[1]))
    return listener


def _reserve_grpc_port(settings: Settings) -> socket.socket:
    """Bind the gRPC port without listening, which resolves port 0 for all workers.

    The workers listen with SO_REUSEPORT, and would silently share the port with another instance
    of the service. This socket binds without it, and so fails if the port is in use.
    """
    if not find_spec("grpc"):
        raise IsomapError("--grpc-port requires grpcio; install 'isomap-service[grpc]'")
    # grpcio reads these on import. Its log lines are not JSON, and no child process uses gRPC.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    reservation = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reservation.bind((settings.host, settings.grpc_port))
    except OSError as error:
        reservation.close()
        raise IsomapError(
            f"--grpc-port {settings.grpc_port} cannot be used on {settings.host!r} "
            f"({error.strerror}); choose another port"
        ) from error
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    port = reservation.getsockname()[1]
    _log.info("listening for gRPC on %s", format_address(settings.host, port))
    return reservation
