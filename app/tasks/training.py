"""Tasks that export a model's training data: a sample for plots, or the embedding as a table."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import orjson

from converter.errors import ModelError
from converter.system.files import write_atomically
from converter.tables import Batch, Reply, format_of_path, open_writer
from converter.tables.schema.names import deduplicate_names

if TYPE_CHECKING:
    from converter.model.fitted import FittedIsomap

POINTS_FILENAME = "points.npy"
# These three keep a plot quick to load and to draw in a browser.
MAX_ROWS = 200_000
MAX_COMPONENTS = 32
_MAX_COORDINATES = 2**20
_MAX_INPUT_VALUES = 2**25  # Limits the size of `POINTS_FILENAME` on disk.


def write_embedding(source: object, output_path: Path) -> None:
    """Write the id, label and coordinates of every training row.

    Parameters
    ----------
    source
        A fitted model or its file.
    output_path
        The table to write. Its suffix selects the format.

    Raises
    ------
    ModelError
        If the model stores no training points.
    """
    model = _read_fitted_isomap(source)
    candidates = [(model.id_name or "id", model.ids), (model.label_name or "label", model.labels)]
    columns = [(name, values) for name, values in candidates if values is not None]
    names = deduplicate_names([name for name, _ in columns])
    passthrough = dict(zip(names, (values for _, values in columns), strict=True))
    with (
        write_atomically(output_path) as file,
        open_writer(file, format_of_path(output_path)) as write,
    ):
        write(Reply(model.coordinates, source=Batch(np.empty((0, 0)), passthrough)))


def write_plot_data(source: object, output_path: Path) -> None:
    """Write a fixed sample of the training embedding as JSON.

    Parameters
    ----------
    source
        A fitted model or its file.
    output_path
        The JSON file. If the same points fit the size limit in input space, they are written
        beside it, to `POINTS_FILENAME`.

    Raises
    ------
    ModelError
        If the model stores no training points.
    """
    from converter.diagnostics.axes import find_axis_features
    from converter.model.arrays import to_dense

    model = _read_fitted_isomap(source)
    embedding = model.coordinates[:, :MAX_COMPONENTS]
    row_count = min(model.n_samples, MAX_ROWS, _MAX_COORDINATES // embedding.shape[1])
    rows = np.sort(np.random.default_rng(0).choice(model.n_samples, row_count, replace=False))
    width = max(model.inputs.n_features, model.inputs.width)
    has_points = model.points is not None and row_count * width <= _MAX_INPUT_VALUES
    if has_points and model.points is not None:
        points = model.inputs.inverse_transform(to_dense(model.points[rows]))
        np.save(output_path.with_name(POINTS_FILENAME), points)
    labels = None if model.labels is None else model.labels[rows].tolist()
    plot = {
        "rows": rows,
        "components": np.ascontiguousarray(embedding[rows].T, np.float64),
        "ids": None if model.ids is None else model.ids[rows].tolist(),
        "id_name": model.id_name,
        "labels": labels,
        "label_values": labels and _parse_numeric_labels(labels),
        "label_name": model.label_name,
        "has_points": has_points,
        "axis_features": [
            [feature.model_dump() for feature in features]
            for features in find_axis_features(model, MAX_COMPONENTS)
        ],
    }
    output_path.write_bytes(orjson.dumps(plot, option=orjson.OPT_SERIALIZE_NUMPY))


def _read_fitted_isomap(source: object) -> "FittedIsomap":
    from converter.model.fitted import FittedIsomap
    from converter.reading import read_model

    model = read_model(source)
    if not isinstance(model, FittedIsomap):
        raise ModelError("this model keeps no training points; use the exact model")
    return model


def _parse_numeric_labels(labels: list[str]) -> list[float] | None:
    """Return `labels` as numbers, with NaN for missing values; None if any is other text."""
    from converter.tables.schema.missing import is_missing
    from converter.tables.schema.numbers import is_numeric_cell, parse_number

    numbers = {label: parse_number(label) for label in set(labels) if not is_missing(label)}
    if numbers and all(
        is_numeric_cell(label) and number == number for label, number in numbers.items()
    ):
        return [numbers.get(label, np.nan) for label in labels]
    return None
