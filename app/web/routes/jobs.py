"""Listing, following and cancelling jobs."""

import asyncio
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel

from app.jobs.queue import Job
from app.web.openapi import describe_errors
from app.web.routes.common import ServiceDependency
from app.web.routes.router import Router

router = Router(tags=["jobs"], responses=describe_errors(404))


class JobList(BaseModel):
    jobs: list[Job]


@router.get("/jobs")
async def list_jobs(
    service: ServiceDependency, limit: Annotated[int, Query(ge=1, le=1000)] = 50
) -> JobList:
    """The jobs of all workers and replicas, newest first."""
    return JobList(jobs=await asyncio.to_thread(service.jobs.list_jobs, limit))


@router.get("/jobs/{id}")
async def get_job(id: str, service: ServiceDependency) -> Job:
    """A job's state and progress, and its result once it is done."""
    return service.jobs.get_job(id)


@router.delete("/jobs/{id}")
async def cancel_job(id: str, service: ServiceDependency) -> Job:
    """Stop a job. A job that has ended is not changed."""
    return await service.jobs.cancel_job(id)
