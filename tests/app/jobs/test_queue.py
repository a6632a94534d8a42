"""The job queue, observed from the owning worker and from a second one on the same store."""

import asyncio
import shutil
from functools import partial
from pathlib import Path

import psutil
import pytest

from app.container import Service
from app.errors import OverloadedError
from app.jobs.child import report_progress
from app.storage.store import PublishTarget
from app.tasks import conversion
from tests.app import tasks


@pytest.fixture
def source(settings, roll_file):
    (settings.models / "source").write_bytes(roll_file)
    return settings.models / "source"


async def wait_for_job(service, job, condition=lambda job: job.has_ended):
    async with asyncio.timeout(120):
        while not condition(job := service.jobs.get_job(job.id)):
            await asyncio.sleep(0.02)
    return job


def run_with_two_workers(settings, run_scenario):
    async def main():
        owner, observer = Service(settings), Service(settings)
        try:
            await run_scenario(owner, observer)
        finally:
            await owner.jobs.abort_jobs()

    asyncio.run(main())


def test_job_publishes_its_model(settings, source, roll_file):
    async def run_scenario(owner, observer):
        job = await owner.jobs.submit_job(
            "copy", tasks.copy_file, source, publish_as=PublishTarget("made")
        )
        source.unlink()
        job = await wait_for_job(observer, job)
        assert (job.state, job.progress, job.model, job.version) == ("done", 1, "made", 1)
        assert job.result == {"bytes": len(roll_file)}
        assert (await observer.models.resolve_version("made")).source.read_bytes() == roll_file
        assert (await observer.jobs.cancel_job(job.id)).state == "done"

    run_with_two_workers(settings, run_scenario)


def test_job_is_monitored_and_cancelled_by_another_worker(settings, source):
    async def run_scenario(owner, observer):
        first = await owner.jobs.submit_job(
            "wait", tasks.sleep_until_killed, source, publish_as=PublishTarget("never")
        )
        second = await owner.jobs.submit_job("wait", tasks.sleep_until_killed, source)
        first = await wait_for_job(observer, first, lambda job: job.stage)
        assert (first.state, first.progress) == ("running", 0.25)
        assert observer.jobs.get_job(second.id).state == "queued"
        for job in second, first:
            await observer.jobs.cancel_job(job.id)
            assert (await wait_for_job(observer, job)).state == "cancelled"
        assert not psutil.pid_exists(int(first.stage))
        assert observer.store.list_model_names() == []

    run_with_two_workers(settings, run_scenario)


def test_failed_job_reports_its_cause(settings, source):
    async def run_scenario(owner, observer):
        source.write_text("no model")
        job = await owner.jobs.submit_job(
            "copy", tasks.copy_file, source, publish_as=PublishTarget("never")
        )
        job = await wait_for_job(observer, job)
        assert job.state == "failed"
        assert "not a model" in job.error

    run_with_two_workers(settings, run_scenario)


def test_queued_approximation_does_not_replace_an_exact_model(settings, source):
    async def run_scenario(owner, observer):
        first = await owner.jobs.submit_job("wait", tasks.sleep_until_killed, source)
        task = partial(
            conversion.compact_model, method="landmarks", tolerance=0.5, progress=report_progress
        )
        job = await owner.jobs.submit_job("compact", task, source, publish_as=PublishTarget("live"))
        async with observer.store.open_workspace() as workspace:
            await observer.publisher.publish_file(
                PublishTarget("live"), Path(shutil.copy(source, workspace))
            )
        await observer.jobs.cancel_job(first.id)
        job = await wait_for_job(observer, job)
        assert (job.state, job.version) == ("failed", None)
        assert "'live' is an exact model" in job.error
        assert observer.store.list_version_numbers("live") == (1,)

    run_with_two_workers(settings, run_scenario)


def test_queue_is_bounded_and_shutdown_fails_its_jobs(settings, source):
    async def run_scenario(owner, observer):
        jobs = [
            await owner.jobs.submit_job("wait", tasks.sleep_until_killed, source) for _ in range(16)
        ]
        with pytest.raises(OverloadedError, match="16 unfinished jobs"):
            await owner.jobs.submit_job("wait", tasks.sleep_until_killed, source)
        await owner.jobs.abort_jobs()
        assert {observer.jobs.get_job(job.id).state for job in jobs} == {"failed"}
        assert [job.id for job in observer.jobs.list_jobs(5)] == [job.id for job in jobs[::-1][:5]]
        assert not list((settings.store / "scratch").iterdir())

    run_with_two_workers(settings, run_scenario)


@pytest.mark.parametrize("job_id", ["0" * 24, "%2e%2e", "%00"])
def test_unknown_job_id_returns_404(server, job_id):
    assert server.http.get(f"/jobs/{job_id}").status_code == 404
