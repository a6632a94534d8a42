"""Uploading, listing, activating, downloading and deleting models."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from app.container import Service
from app.errors import InvalidRequestError
from app.jobs.importing import FailedFile
from app.serving.descriptions import (
    Description,
    InputDescription,
    describe_models,
    load_and_describe,
)
from app.tasks import conversion
from app.tasks.annotations import store_annotations
from app.web.auth import Role
from app.web.bodies import cancel_on_disconnect
from app.web.openapi import BINARY_CONTENT, describe_errors
from app.web.routes.common import ServiceDependency, VersionFileResponse, VersionQuery
from app.web.routes.router import Router
from app.web.uploads import PublishForm, receive_upload
from converter.tables import Limits

router = Router(tags=["models"])


class ModelList(BaseModel):
    models: list[Description]
    failed: list[FailedFile] = Field(description="Files in the models directory that failed.")


class UploadForm(PublishForm):
    labels: Annotated[Path | None, WithJsonSchema(BINARY_CONTENT["schema"])] = Field(
        default=None, description="A table with the id or label of each training row, in order."
    )
    id: str | None = Field(default=None, description="Its column of ids. By default inferred.")
    label: str | None = Field(default=None, description="Its column of labels. Likewise.")
    header: bool | None = Field(
        default=None, description="Whether that table has a header row. By default, detected."
    )


class Activation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: int = Field(ge=1, strict=True, examples=[1])


@router.post_upload(
    "/models",
    UploadForm,
    multiple_files=True,
    status_code=201,
    responses={200: {"model": Description, "description": "This version has the same bytes."}}
    | describe_errors(400, 404, 409, 413, 415, 429, 503, 507),
)
async def upload_model(
    request: Request, response: Response, service: ServiceDependency
) -> Description:
    """Convert, verify and serve a model's file. Several files are one pipeline, in order."""
    async with receive_upload(request, service, UploadForm, multiple_files=True) as upload:
        target = upload.form.to_target(upload.filename)
        paths = upload.paths + await _store_labels(service, upload.form)
        work = service.publisher.publish_files(target, paths)
        version, is_new = await cancel_on_disconnect(work, request.receive)
    if is_new:
        await service.models.load_uploaded_model(version)
    response.status_code = 201 if is_new else 200
    return await load_and_describe(service.models, version)


async def _store_labels(service: Service, form: UploadForm) -> list[Path]:
    """Return the file to publish after the model's own, if the form has `labels`."""
    options = form.model_dump(include={"id", "label", "header"}, exclude_none=True)
    if form.labels is None:
        if options:
            raise InvalidRequestError(
                f"{next(iter(options))!r} applies to the table in 'labels'; add `-F labels=@PATH`"
            )
        return []
    settings = service.settings
    limits = Limits(unpacked_bytes=min(settings.max_unpacked, settings.max_child_memory))
    task = partial(store_annotations, form.labels, limits=limits, **options)
    return [await service.sandbox.run_task(task)]


@router.get("/models")
async def list_models(service: ServiceDependency) -> ModelList:
    """Each model's active version, or its newest if none is active, and the files that failed."""
    models = await describe_models(
        service.models
    )  # This waits for the import, which finds the failures.
    return ModelList(models=models, failed=service.models.failed_files)


@router.get("/models/{name}", responses=describe_errors(404, 503))
async def describe_model(
    name: str, request: Request, service: ServiceDependency, version: VersionQuery = None
) -> Description | InputDescription:
    """A model's shape, settings, device and measured error. The embed key gets only its input."""
    description = await load_and_describe(
        service.models, await service.models.resolve_version(name, version)
    )
    is_admin = request.state.role is Role.ADMIN
    return description if is_admin else InputDescription(**dict(description))


@router.post("/models/{name}/activate", responses=describe_errors(404, 503, 507))
async def activate_version(
    name: str, activation: Activation, service: ServiceDependency
) -> Description:
    """Make this the version for requests that give none. An older one rolls the model back."""
    version = await service.models.resolve_version(name, activation.version)
    await service.models.load_model(version)  # A version that fails to load is not activated.
    await asyncio.to_thread(service.store.activate_version, version)
    return await load_and_describe(service.models, version)


@router.delete("/models/{name}", status_code=204, responses=describe_errors(404, 409, 503))
async def delete_model(
    name: str,
    service: ServiceDependency,
    version: Annotated[int | None, Query(ge=1, description="By default all of them.")] = None,
) -> None:
    """Delete a model, or one version. If that is active, the one active before it takes over."""
    if version and (
        successor := service.store.find_successor(service.store.find_version(name, version))
    ):
        await service.models.load_model(successor)
    await asyncio.to_thread(service.store.delete_versions, name, version)
    service.models.unload_deleted_versions()


@router.get(
    "/models/{name}/source",
    response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": BINARY_CONTENT}}}
    | describe_errors(404, 429, 503, 507),
)
async def download_source(
    name: str, service: ServiceDependency, version: VersionQuery = None
) -> FileResponse:
    """A file that `POST /models` accepts, and that gives this version's answers."""
    model_version = await service.models.resolve_version(name, version)
    path = await service.cache.ensure_model_file(model_version)
    filename = name + (path.suffix or model_version.read_record().suffix or ".model")
    return VersionFileResponse(path, filename=filename, media_type="application/octet-stream")


@router.get(
    "/models/{name}/onnx",
    response_class=FileResponse,
    responses={
        200: {
            "content": {
                "application/octet-stream": BINARY_CONTENT,
                "application/zip": BINARY_CONTENT,
            }
        }
    }
    | describe_errors(404, 429, 503, 507),
)
async def download_onnx(
    name: str, service: ServiceDependency, version: VersionQuery = None
) -> FileResponse:
    """One `.onnx` file; above 2 GB, a zip of the graph and its external data."""
    model_version = await service.models.resolve_version(name, version)
    graph = await service.cache.ensure_graph(model_version)
    path = await service.cache.ensure_file(
        model_version, "download", conversion.pack_graph, input_path=graph.path
    )
    is_zip = False
    with suppress(FileNotFoundError), path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    suffix, media_type = ("zip", "zip") if is_zip else ("onnx", "octet-stream")
    return VersionFileResponse(
        path, filename=f"{name}.{suffix}", media_type=f"application/{media_type}"
    )
