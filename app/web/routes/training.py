"""A model's training data, for plots."""

from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from fastapi import Query, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from app.container import Service
from app.errors import (
    InvalidRequestError,
    NotFoundError,
)
from app.storage.store import Version
from app.tasks import training
from app.web.openapi import describe_errors
from app.web.responses import encode_json
from app.web.routes.common import ServiceDependency, VersionFileResponse, VersionQuery
from app.web.routes.router import Router
from converter.diagnostics.schema import AxisFeature
from converter.model.arrays import Floats
from converter.model.info import TextFeature
from converter.tables import FORMATS, Matrix, decode_categories, decode_points

router = Router(
    prefix="/models/{name}/training", tags=["plots"], responses=describe_errors(404, 429, 503, 507)
)
_WRITABLE_FORMATS = {format.name: format for format in FORMATS if format.writer_name}


class Training(BaseModel):
    rows: list[int] = Field(description="Each point's row in the training data.")
    components: list[list[float]] = Field(description="For each component, a value for each point.")
    ids: list[str] | None
    id_name: str | None = Field(description="`line` where the ids are the lines of a text file.")
    labels: list[str] | None
    label_values: list[float | None] | None = Field(description="The labels, if they are numbers.")
    label_name: str | None
    has_points: bool = Field(description="Whether `features` and `points` below this path answer.")
    axis_features: list[list[AxisFeature]] = Field(
        description="For each component, the features that vary most along it, strongest first."
    )


class Values(BaseModel):
    values: list[float | str | None]


class _PlotData(NamedTuple):
    json_path: Path
    points: Floats | None


@router.get("", response_model=Training)
async def get_training_plot(
    name: str, service: ServiceDependency, version: VersionQuery = None
) -> Response:
    """The training points' embedding and labels; for a very large model, a fixed sample."""
    plot_data = await _load_plot_data(service, await service.models.resolve_version(name, version))
    return VersionFileResponse(plot_data.json_path, media_type="application/json")


@router.get("/embedding", response_class=FileResponse)
async def download_training_embedding(
    name: str,
    service: ServiceDependency,
    version: VersionQuery = None,
    format: Annotated[str, Query(json_schema_extra={"enum": [*_WRITABLE_FORMATS]})] = "csv",
) -> Response:
    """Every training row's id, label and coordinates, as a table to download."""
    if (table_format := _WRITABLE_FORMATS.get(format)) is None:
        raise InvalidRequestError(
            f"format is {format!r:.40}; use one of {', '.join(_WRITABLE_FORMATS)}"
        )
    model_version = await service.models.resolve_version(name, version)
    filename = f"embedding{table_format.suffixes[0]}"
    path = await service.cache.ensure_file(model_version, filename, training.write_embedding)
    return VersionFileResponse(
        path, media_type=table_format.media_types[0], filename=f"{model_version.name}-{filename}"
    )


@router.get("/features/{position}", response_model=Values)
async def get_training_feature(
    name: str, position: int, service: ServiceDependency, version: VersionQuery = None
) -> Response:
    """One input feature's value at each plotted point."""
    points, text_features = await _load_points(service, name, version)
    values = await service.run_in_thread(_copy_row, points.T, position, "feature")
    feature = next((f for f in text_features if f.position == position), None)
    return _encode_values(decode_categories(values, feature) if feature else values)


@router.get("/points/{position}", response_model=Values)
async def get_training_point(
    name: str, position: int, service: ServiceDependency, version: VersionQuery = None
) -> Response:
    """One plotted point in input space, as closely as the pipeline's steps can be inverted."""
    points, text_features = await _load_points(service, name, version)
    values = await service.run_in_thread(_copy_row, points, position, "point")
    return _encode_values(decode_points(values[None], text_features)[0])


async def _load_plot_data(service: Service, version: Version) -> _PlotData:
    return await service.models.load_artifact(
        version, "training-3.json", training.write_plot_data, _open_plot_data
    )


def _open_plot_data(json_path: Path) -> _PlotData:
    points_path = json_path.with_name(training.POINTS_FILENAME)
    points = np.load(points_path, mmap_mode="r") if points_path.exists() else None
    return _PlotData(json_path, points)


async def _load_points(
    service: Service, name: str, version_number: int | None
) -> tuple[Floats, tuple[TextFeature, ...]]:
    version = await service.models.resolve_version(name, version_number)
    points = (await _load_plot_data(service, version)).points
    if points is None:
        raise InvalidRequestError(
            f"the training points of {version} are distances, or too wide to plot; use the labels"
        )
    return points, (await service.models.load_model(version)).embedder.info.text_features


def _copy_row(matrix: Floats, index: int, row_noun: str) -> Matrix:
    if not 0 <= index < len(matrix):
        raise NotFoundError(f"there is no {row_noun} {index}; use one from 0 to {len(matrix) - 1}")
    return np.array(matrix[index], np.float64)


def _encode_values(values: object) -> Response:
    return Response(encode_json({"values": values}), media_type="application/json")
