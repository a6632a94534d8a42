"""The child process and its limits."""

import asyncio
import os
import time
from dataclasses import replace
from functools import partial

import pytest
import uvloop

from app.errors import InvalidRequestError, TooLargeError
from app.jobs.sandbox import Sandbox
from app.storage.store import Store
from tests.app import tasks


def run_in_sandbox(settings, function, **overrides):
    return asyncio.run(
        Sandbox(replace(settings, **overrides), Store(settings.store)).run_task(function)
    )


def test_task_runs_in_a_child_that_then_exits(settings):
    child_pid = run_in_sandbox(settings, os.getpid)
    assert child_pid != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(child_pid, 0)


def test_result_larger_than_the_pipe_buffer_arrives_under_uvloop(settings):
    sandbox = Sandbox(settings, Store(settings.store))
    assert uvloop.run(sandbox.run_task(partial(bytes, 2**24))) == bytes(2**24)


@pytest.mark.parametrize(
    ("function", "overrides", "error_type", "cause"),
    [
        (
            partial(time.sleep, 120),
            {"convert_timeout": 0.2},
            InvalidRequestError,
            "--convert-timeout",
        ),
        (
            tasks.allocate_memory,
            {"max_child_memory": 350 * 2**20},
            TooLargeError,
            "--max-child-memory",
        ),
        (tasks.kill_own_process, {}, InvalidRequestError, "crashed"),
        (tasks.raise_key_error, {}, InvalidRequestError, "KeyError"),
    ],
)
def test_task_failure_reports_its_cause(settings, function, overrides, error_type, cause):
    with pytest.raises(error_type, match=cause):
        run_in_sandbox(settings, function, **overrides)
    assert not list((settings.store / "scratch").iterdir())
