"""Read a table of ids and labels for a model's training rows."""

from pathlib import Path

from converter.model.annotations import RowAnnotations
from converter.tables.limits import DEFAULT_LIMITS, Limits
from converter.tables.schema.roles import ColumnChoice
from converter.tables.training import TrainingTable


def read_annotations(
    path: Path,
    *,
    id: str | None = None,
    label: str | None = None,
    header: bool | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> RowAnnotations:
    """Read the id and label columns of a table, by the rules of a fit. Others are ignored.

    Parameters
    ----------
    path : Path
        Its suffix gives the format.
    id, label : str or None
        The columns' names. By default they are inferred.
    header : bool or None
        Whether a CSV file or a sheet has a header. None detects it.
    limits : Limits

    Raises
    ------
    PointsError
        If the table is invalid, or has neither column.
    """
    choice = ColumnChoice(label=label, id=id, needs_features=False)
    return TrainingTable(path, None, choice, header, True, limits).build_annotations()
