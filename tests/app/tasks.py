"""Tasks for the tests of the sandbox and the job queue. Child processes import this module."""

import os
import shutil
import signal
import time

from app.jobs.child import report_progress


def allocate_memory():
    allocation = b"x" * 400 * 2**20
    time.sleep(120)
    return allocation


def kill_own_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_key_error(*_):
    return {}["missing"]


def sleep_until_killed(source, output_path):
    """Report the process id as the stage, then block."""
    report_progress(0.25, str(os.getpid()))
    time.sleep(120)


def copy_file(source, output_path):
    shutil.copy(source, output_path)
    return {"bytes": output_path.stat().st_size}
