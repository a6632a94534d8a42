"""Receiving an upload: its files go to a workspace in the store, and its fields into a model."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args, get_origin

from pydantic import BaseModel, Field
from starlette.requests import Request

from app.container import Service
from app.errors import InvalidRequestError, make_disk_full_error
from app.storage.store import PublishTarget, derive_model_name
from app.web.bodies import get_content_length, stream_body
from app.web.multipart import parse_form
from app.web.validation import validate_fields

_MAX_FILES = 16


class PublishForm(BaseModel):
    """The fields of a form that publishes a new version."""

    name: str | None = Field(default=None, description="By default the (last) file's stem.")
    activate: bool | None = Field(
        default=None,
        description="If false, the version answers only requests that give its number. By default "
        "true, unless the name comes from the file and existing callers would break.",
    )
    align: bool = Field(
        default=False, description="Rotate, mirror and shift the map onto the active version's."
    )

    def to_target(self, filename: str) -> PublishTarget:
        """Return where to publish. `filename` supplies the name if the form has none."""
        return PublishTarget(
            self.name or derive_model_name(filename),
            activate=self.activate is not False,
            align=self.align,
            require_compatible=not self.name and self.activate is None,
        )


@dataclass(frozen=True)
class Upload[Form: BaseModel]:
    """A received form."""

    paths: list[Path]
    filename: str  # Of the last file, as it was sent.
    form: Form

    @property
    def path(self) -> Path:
        [path] = self.paths
        return path


@asynccontextmanager
async def receive_upload[Form: BaseModel](
    request: Request,
    service: Service,
    schema: type[Form],
    *,
    multiple_files: bool = False,
    requires_file: bool = True,
) -> AsyncIterator[Upload[Form]]:
    """Stream a multipart request to a workspace, which is deleted when the context exits.

    Parameters
    ----------
    schema
        The model that defines the form's fields. One of type `Path | None` is an optional file.
    multiple_files
        Whether the form may have more than one file.
    requires_file
        If false, `paths` may be empty.

    Raises
    ------
    ServiceError
        If the form is invalid, or exceeds --max-upload, the free disk space or the upload limit.
    """
    headers, max_bytes = dict(request.scope["headers"]), service.settings.max_upload
    length = get_content_length(headers, max_bytes, "--max-upload") or 0
    if length > (free_bytes := shutil.disk_usage(service.store.ensure_directory("scratch")).free):
        raise make_disk_full_error(f"{free_bytes:,} bytes are free, and the upload has {length:,}")
    with service.upload_limiter:
        service.sandbox.start_fork_server()
        async with service.store.open_workspace() as workspace:
            fields, files = await parse_form(
                stream_body(request.receive, max_bytes, "--max-upload"),
                headers.get(b"content-type", b""),
                workspace,
                _MAX_FILES if multiple_files else 1,
                requires_file=requires_file,
                other_file_fields=[
                    name for name, f in schema.model_fields.items() if f.annotation == Path | None
                ],
            )
            # A browser sends a file input that was left blank with an empty filename.
            fields += [(f.field, str(f.content)) for f in files if f.field != "file" and f.filename]
            files = [file for file in files if file.field == "file"]
            paths = [cast(Path, file.content) for file in files]
            yield Upload(paths, files[-1].filename if files else "", _validate_form(schema, fields))


def _validate_form[Form: BaseModel](schema: type[Form], fields: list[tuple[str, str]]) -> Form:
    """An empty field counts as omitted, since browsers send the fields that were left blank."""
    values: dict[str, Any] = {}
    for name, text in fields:
        if (field := schema.model_fields.get(name)) is None:
            known_names = ", ".join(["file", *schema.model_fields])
            raise InvalidRequestError(
                f"{name!r:.80} is not a field of this form; it has {known_names}"
            )
        if not text:
            continue
        annotations = field.annotation, *get_args(field.annotation)
        if any(get_origin(annotation) in (list, tuple) for annotation in annotations):
            values.setdefault(name, []).append(text)
        elif name in values:
            raise InvalidRequestError(f"{name!r} is given more than once; give one value")
        else:
            values[name] = text
    return validate_fields(schema, values)
