"""The child-process side of the sandbox.

A child sends `(kind, payload)` messages to its parent: any number of "progress" messages, then
one "returned" or "raised".
"""

import logging
import math
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from app import logs
from app.errors import (
    InvalidRequestError,
    ServiceError,
    TooLargeError,
    make_disk_full_error,
    translate_os_error,
)
from converter.errors import IsomapError

_PROGRESS_INTERVAL_SECONDS = 0.05
_NICE_INCREMENT = 5  # Requests take priority over conversions and jobs.
_log = logging.getLogger(__name__)

_parent_connection: Connection | None = None
_send_lock = threading.Lock()
_last_report = (-math.inf, "")  # The monotonic time and the stage.


def report_progress(fraction: float, stage: str) -> None:
    """Send progress to the parent, at a limited rate. Outside a child process, do nothing.

    Parameters
    ----------
    fraction
        The completed part of the task, from 0 to 1.
    stage
        The name of the current step. A new name is always sent.
    """
    global _last_report
    with _send_lock:
        now, (last_time, last_stage) = time.monotonic(), _last_report
        is_due = stage != last_stage or now > last_time + _PROGRESS_INTERVAL_SECONDS
        if _parent_connection and is_due:
            _last_report = (now, stage)
            _parent_connection.send(("progress", (float(fraction), stage)))


def run_in_child(
    function: Callable[[], object], parent: Connection, workspace: Path, request_id: str | None
) -> None:
    """Set up the child process, call `function`, and send its result or error to `parent`.

    Parameters
    ----------
    function
        The task.
    parent
        The pipe to the worker. The child exits when the worker closes it.
    workspace
        The directory for temporary files.
    request_id
        The id to put in log lines.
    """
    global _parent_connection
    _parent_connection = parent
    threading.Thread(target=_exit_on_disconnect, args=(parent,), daemon=True).start()
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # The server drains its requests first.
        signal.signal(signal_number, signal.SIG_IGN)
    os.nice(_NICE_INCREMENT)
    with suppress(OSError):  # The OOM killer should choose this process, not the server.
        Path("/proc/self/oom_score_adj").write_text("1000")
    tempfile.tempdir = str(workspace)
    logs.configure_logging()
    logs.request_id.set(request_id)
    message: tuple[str, object]
    try:
        message = "returned", function()
    except Exception as error:
        message = "raised", _to_picklable_error(error)
    with _send_lock:
        parent.send(message)


def _exit_on_disconnect(parent: Connection) -> None:
    parent.poll(None)
    os._exit(1)


def _to_picklable_error(error: Exception) -> Exception:
    """Return an equivalent error that the server can unpickle and report to the caller."""
    for cause in (error, error.__cause__):
        if isinstance(cause, OSError) and translate_os_error(cause):
            return OSError(cause.errno, cause.strerror)
    if type(error) is OSError and error.errno is None:  # NumPy reports a short write this way.
        return make_disk_full_error(str(error))
    if isinstance(error, IsomapError | ServiceError):
        return error
    if isinstance(error, MemoryError):
        return TooLargeError("the task ran out of memory; use a smaller model")
    _log.error("a task failed", exc_info=error)
    return InvalidRequestError(
        f"the task failed on this input with {type(error).__name__}; the log has the cause"
    )
