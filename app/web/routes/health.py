"""Health checks and metrics."""

import asyncio
from typing import Literal

from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from app import metrics
from app.web.openapi import describe_errors
from app.web.routes.common import ServiceDependency
from app.web.routes.router import Router

router = Router(tags=["operations"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@router.get("/healthz")
async def check_liveness() -> Health:
    """Succeeds whenever the process is responding."""
    return Health()


@router.get("/readyz", responses=describe_errors(503))
async def check_readiness(service: ServiceDependency) -> Health:
    """Fails while the models directory is converted, or if its files failed and no model exists."""
    service.models.require_ready()
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(service: ServiceDependency) -> PlainTextResponse:
    """Prometheus metrics, summed over the workers."""
    return PlainTextResponse(
        await asyncio.to_thread(metrics.render_metrics, service.store.list_version_numbers),
        media_type=CONTENT_TYPE_LATEST,
    )
