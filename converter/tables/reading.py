"""The entry points that read a table, as a model's points or as training data."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from converter.model.info import ModelInfo
from converter.tables.batch import Batch, concatenate_batches
from converter.tables.dataset import Dataset
from converter.tables.formats import Format
from converter.tables.formats.sources import Source
from converter.tables.limits import DEFAULT_LIMITS, Limits
from converter.tables.schema.columns import Shape
from converter.tables.schema.roles import ColumnChoice


def read_batches(
    source: Source,
    format: Format,
    shape: Shape | ModelInfo,
    limits: Limits = DEFAULT_LIMITS,
    header: bool | None = None,
) -> Iterator[Batch]:
    """Read a table's points in order, a few megabytes at a time.

    Parameters
    ----------
    source : bytes or Path
    format : Format
    shape : Shape or ModelInfo
        The features that the model takes.
    limits : Limits
    header : bool or None
        Whether a CSV file or a sheet has a header. None detects it.

    Yields
    ------
    Batch
        At least one, which is empty if the table is.

    Raises
    ------
    PointsError
        If the table is malformed, lacks a feature, or exceeds `limits`.
    """
    shape = Shape.from_model(shape, header)
    module, source = format.import_module(), format.decompress_source(source, limits)
    if hasattr(module, "read_batches"):
        yield from module.read_batches(source, shape, limits)
    else:
        from converter.tables.points import convert_to_batches

        yield from convert_to_batches(module.read_cells(source, shape, limits), shape)


def read_points(
    source: Source,
    format: Format,
    shape: Shape | ModelInfo,
    limits: Limits = DEFAULT_LIMITS,
    header: bool | None = None,
) -> Batch:
    """Read all of a table's points.

    Parameters
    ----------
    source, format, shape, limits, header
        As for `read_batches`.

    Returns
    -------
    Batch
        Its `points` can be passed to the model's `Embedder`.

    Raises
    ------
    PointsError
        If the table is malformed, lacks a feature, or exceeds `limits`.
    """
    return concatenate_batches(list(read_batches(source, format, shape, limits, header)))


def read_dataset(
    path: str | os.PathLike[str],
    format: Format | None = None,
    *,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    label: str | None = None,
    id: str | None = None,
    header: bool | None = None,
    allows_missing: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Dataset:
    """Read a table for fitting. Without a header, a column's name is its 0-based index.

    Parameters
    ----------
    path : str or path-like
    format : Format or None
        By default, the suffix of `path` decides.
    columns : sequence of str or None
        The features. By default, every numeric column that is not a label, id, date or index.
    exclude : sequence of str
        Columns that must not be features.
    label, id : str or None
        The columns of labels and of row ids. By default they are inferred.
    header : bool or None
        Whether a CSV file or a sheet has a header. None detects it.
    allows_missing : bool
        Whether a feature may have missing values.
    limits : Limits

    Returns
    -------
    Dataset

    Raises
    ------
    PointsError
        One error that lists every problem found.
    """
    from converter.tables.training import TrainingTable

    choice = ColumnChoice(columns or (), exclude, label, id)
    return TrainingTable(Path(path), format, choice, header, allows_missing, limits).build_dataset()
