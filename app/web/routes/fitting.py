"""Previewing and fitting a table, refitting and diagnosing a model, and sweeping either."""

from functools import partial
from pathlib import Path

from fastapi import Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from app.container import Service
from app.errors import InvalidRequestError
from app.jobs.child import report_progress
from app.jobs.queue import Job
from app.settings import Settings
from app.storage.store import PublishTarget
from app.tasks.fitting import FittingTasks, write_diagnostics
from app.tasks.options import DataOptions, FitOptions, RefitOptions, SweepOptions
from app.web.bodies import cancel_on_disconnect
from app.web.openapi import describe_errors
from app.web.routes.common import ServiceDependency, VersionFileResponse, VersionQuery
from app.web.routes.router import Router
from app.web.uploads import PublishForm, receive_upload
from converter.diagnostics.schema import Diagnostics
from converter.tables import ColumnKind, Limits, RoleName, format_of_path

router = Router(tags=["fitting"])
_UPLOAD_ERRORS = describe_errors(400, 413, 415, 429, 507)
_MODEL_ERRORS = _UPLOAD_ERRORS | describe_errors(404, 503)


class FitForm(FitOptions, PublishForm):
    pass


class RefitForm(RefitOptions):
    version: int | None = Field(default=None, ge=1, description="By default the active one.")
    name: str | None = Field(default=None, description="Publish under this name instead.")
    activate: bool = Field(default=False, description="If false, the new version is staged.")
    align: bool = PublishForm.model_fields["align"]  # type: ignore[assignment]


class SweepForm(SweepOptions):
    model: str | None = Field(default=None, description="A stored model, in place of `file`.")
    version: int | None = Field(default=None, ge=1, description="By default the active one.")


class PreviewColumn(BaseModel):
    name: str = Field(description="With no header, its zero-based index.")
    role: RoleName
    kind: ColumnKind
    reason: str | None = Field(description="Why it is not a feature.")
    missing: int = Field(description="How many of its cells are missing.")


class Preview(BaseModel):
    n_rows: int
    has_header: bool
    columns: list[PreviewColumn]
    rows: list[list[str | None]] = Field(description="The first few, as text.")
    problems: list[str] = Field(
        description="What in the table would stop a fit with these options."
    )


@router.post_upload("/preview", DataOptions, responses=_UPLOAD_ERRORS)
async def preview_table(request: Request, service: ServiceDependency) -> Preview:
    """Show how a fit with these options would read a table."""
    async with receive_upload(request, service, DataOptions) as upload:
        task = partial(_create_tasks(service.settings).preview_table, upload.form, upload.path)
        return Preview(
            **await cancel_on_disconnect(service.sandbox.run_task(task), request.receive)
        )


@router.post_upload("/fit", FitForm, status_code=202, responses=_UPLOAD_ERRORS)
async def fit_model(request: Request, service: ServiceDependency) -> Job:
    """Fit an Isomap on a table, and serve it. The job's `result` has diagnostics and `left_out`."""
    tasks = _create_tasks(service.settings)
    async with receive_upload(request, service, FitForm) as upload:
        # So that penguins.csv.gz is named as penguins.csv is.
        is_gzipped = format_of_path(upload.path).is_gzipped
        target = upload.form.to_target(
            upload.filename[: -len(".gz")] if is_gzipped else upload.filename
        )
        options = FitOptions(**upload.form.model_dump(include=set(FitOptions.model_fields)))
        validation = service.sandbox.run_task(partial(tasks.validate_fit, options, upload.path))
        await cancel_on_disconnect(validation, request.receive)
        task = partial(tasks.fit_model, options)
        return await service.jobs.submit_job("fit", task, upload.path, publish_as=target)


@router.post_upload(
    "/models/{name}/refit", RefitForm, requires_file=False, status_code=202, responses=_MODEL_ERRORS
)
async def refit_model(
    name: str, request: Request, service: ServiceDependency, version: VersionQuery = None
) -> Job:
    """Fit again from the stored training points, with changed options or a `file` of more rows.

    An omitted option keeps the model's value. The result is staged unless `activate` is true.
    """
    tasks = _create_tasks(service.settings)
    async with receive_upload(request, service, RefitForm, requires_file=False) as upload:
        form, files = upload.form, {"new_rows": upload.path} if upload.paths else {}
        target = PublishTarget(form.name or name, activate=form.activate, align=form.align)
        model_path = await _find_model_file(service, name, form.version, version)
        options = RefitOptions(**form.model_dump(include=set(RefitOptions.model_fields)))
        validation = partial(tasks.validate_refit, options, model_path, **files)
        await cancel_on_disconnect(service.sandbox.run_task(validation), request.receive)
        task = partial(tasks.refit_model, options)
        return await service.jobs.submit_job("refit", task, model_path, publish_as=target, **files)


@router.post_upload(
    "/sweep", SweepForm, requires_file=False, status_code=202, responses=_MODEL_ERRORS
)
async def sweep_neighborhoods(request: Request, service: ServiceDependency) -> Job:
    """Try several neighbourhoods on a `file` or a stored `model`.

    The job's `result` has `trials`, `recommended` and `reason`.
    """
    tasks = _create_tasks(service.settings)
    async with receive_upload(request, service, SweepForm, requires_file=False) as upload:
        form = upload.form
        if not (upload.paths or form.model):
            raise InvalidRequestError(
                "the form has no field 'file' or 'model'; send `-F file=@PATH` or `-F model=NAME`"
            )
        if upload.paths and (form.model or form.version):
            raise InvalidRequestError("the form has 'file' and also 'model' or 'version'; omit one")
        options = SweepOptions(**form.model_dump(exclude={"model", "version"}, exclude_unset=True))
        if not form.model:
            task = partial(tasks.run_sweep, options)
            return await service.jobs.submit_job("sweep", task, upload.path)
        model_path = await _find_model_file(service, form.model, form.version)
        task = partial(tasks.sweep_model, options)
        return await service.jobs.submit_job("sweep", task, model_path)


@router.get(
    "/models/{name}/diagnostics",
    response_model=Diagnostics,
    responses=describe_errors(404, 413, 429, 507),
)
async def get_diagnostics(
    name: str, service: ServiceDependency, version: VersionQuery = None
) -> FileResponse:
    """Variance by dimension, the intrinsic dimension, and where Isomap's assumptions fail."""
    model_version = await service.models.resolve_version(name, version)
    path = await service.cache.ensure_file(model_version, "diagnostics-3.json", write_diagnostics)
    return VersionFileResponse(path, media_type="application/json")


async def _find_model_file(service: Service, name: str, *version_numbers: int | None) -> Path:
    """Return the file of the version that the form or the query specifies, or of the active one."""
    numbers = sorted(set(filter(None, version_numbers)))
    if len(numbers) > 1:
        raise InvalidRequestError(f"version differs between the form and the query: {numbers}")
    version = await service.models.resolve_version(name, numbers[0] if numbers else None)
    return await service.cache.ensure_model_file(version)


def _create_tasks(settings: Settings) -> FittingTasks:
    memory = settings.max_child_memory  # A table is read into memory, so this limits it too.
    limits = Limits(unpacked_bytes=min(settings.max_unpacked, memory))
    return FittingTasks(report_progress, limits, memory, settings.max_unpacked, is_stored=True)
