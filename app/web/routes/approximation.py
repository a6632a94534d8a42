"""Deriving a small, approximate model from an exact one."""

from functools import partial

from pydantic import BaseModel, ConfigDict, Field

from app.errors import (
    InvalidRequestError,
)
from app.jobs.child import report_progress
from app.jobs.queue import Job
from app.storage.store import PublishTarget
from app.tasks import conversion
from app.web.openapi import describe_errors
from app.web.routes.common import ServiceDependency, VersionQuery
from app.web.routes.router import Router
from converter.model.info import Method

router = Router(tags=["models"])


class CompactRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(description="For the new model.", examples=["swiss-roll-small"])
    method: Method
    tolerance: float = Field(
        gt=0,
        allow_inf_nan=False,
        strict=True,
        description="For 99% of unseen points, the largest error over the components, each in "
        "units of its standard deviation.",
        examples=[0.05],
    )


@router.post(
    "/models/{name}/compact", status_code=202, responses=describe_errors(404, 429, 503, 507)
)
async def compact_model(
    name: str, options: CompactRequest, service: ServiceDependency, version: VersionQuery = None
) -> Job:
    """Serve an approximation under a new name. The job's `result` is its measured error."""
    source = await service.models.resolve_version(name, version)
    if source.read_record().info.approximation:
        raise InvalidRequestError(f"{source} is approximate already; compact the exact model")
    target = PublishTarget(options.name)
    service.store.require_approximate(target.name)  # It is checked again when the job publishes.
    task = partial(
        conversion.compact_model,
        progress=report_progress,
        method=options.method,
        tolerance=options.tolerance,
    )
    model_path = await service.cache.ensure_model_file(source)
    return await service.jobs.submit_job("compact", task, model_path, publish_as=target)
