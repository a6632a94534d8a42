"""Read a table of additional training rows, with the columns of a stored model."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from converter.errors import PointsError
from converter.fitting.training_set import TrainingSet, stack_rows
from converter.model.arrays import to_dense
from converter.model.fit_options import LINE_ID_NAME
from converter.model.info import ModelInfo
from converter.model.metric import Metric
from converter.runtime.points import PointValidator
from converter.system.execution import make_slices
from converter.tables import Batch, Limits, format_names, format_of_path, read_points
from converter.tables.schema.kinds import format_cells
from converter.tables.schema.roles import MAX_ID_LENGTH
from converter.tables.training import MAX_LABEL_LENGTH

_VALUES_PER_BLOCK = 2**22  # Limits the dense intermediate of a sparse model's steps.


def read_new_rows(
    path: Path,
    stored: TrainingSet,
    metric: Metric,
    *,
    id: str | None,
    label: str | None,
    header: bool | None,
    limits: Limits,
) -> tuple[TrainingSet, Collection[str]]:
    """Read a table by the rules for points to embed, and apply the stored steps to it.

    Parameters
    ----------
    path : Path
        The table.
    stored : TrainingSet
        Supplies the features, the steps, and the default id and label columns.
    metric : Metric
        Decides whether values may be missing.
    id, label : str or None
        The table's id and label columns, if they differ from the model's.
    header, limits
        As for `read_points`.

    Returns
    -------
    rows : TrainingSet
        If the model has ids and the table has none, they are such as "more.csv row 1".
    other_columns : collection of str
        The names of the table's columns that are not features.

    Raises
    ------
    PointsError
        If the table is invalid or empty, or repeats a stored id.
    """
    inputs = stored.inputs
    is_optional = inputs.allows_missing(metric.name)
    info = ModelInfo.model_construct(
        n_features=inputs.n_features,
        feature_names=inputs.feature_names,
        allows_missing=bool(is_optional.any()),
        required_features=tuple(np.flatnonzero(~is_optional).tolist()),
        text_features=inputs.text_features,
        discrete_features=inputs.discrete_features,
    )
    batch = read_points(path, format_of_path(path), info, limits, header)
    if not (row_count := batch.points.shape[0]):
        raise PointsError(f"{path.name!r} has no rows; add some, or omit the file")
    validator, is_sparse, blocks = PointValidator(info), isinstance(stored.points, csr_array), []
    block_size = max(1, _VALUES_PER_BLOCK // max(inputs.n_features, inputs.width))
    for rows in make_slices(row_count, block_size):
        block = to_dense(batch.points[rows])
        with replace(batch, start_row=rows.start).locate_row_errors():
            validator.validate_matrix(block)
        block = inputs.transform(block)
        blocks.append(csr_array(block) if is_sparse else block)
    points = stack_rows(blocks)

    has_line_ids = stored.id_name == LINE_ID_NAME
    ids = _read_column(batch, "id", id, None if has_line_ids else stored.id_name)
    if ids is not None:
        _validate_ids(ids, None if has_line_ids else stored.ids)
    elif stored.ids is not None:
        ids = np.array([f"{path.name} row {row + 1}" for row in range(row_count)])
    labels = _read_column(batch, "label", label, stored.label_name, MAX_LABEL_LENGTH)
    new_rows = replace(stored, points=points, ids=ids, id_name=id, labels=labels, label_name=label)
    return new_rows, batch.passthrough.keys()


def _read_column(
    batch: Batch,
    option: str,
    name: str | None,
    default_name: str | None,
    max_length: int = MAX_ID_LENGTH + 1,
) -> NDArray[np.str_] | None:
    """Return the truncated cells of column `name`, or else of `default_name` if that exists."""
    columns = {_normalize_name(key): cells for key, cells in batch.passthrough.items()}
    columns |= batch.passthrough
    for key in filter(None, [name or default_name]):
        if (cells := columns.get(key, columns.get(_normalize_name(key)))) is not None:
            return np.array([text[:max_length] for text in format_cells(cells)], np.str_)
    if name:
        choices = format_names(list(batch.passthrough)) if batch.passthrough else "none"
        raise PointsError(
            f"{option} is {name!r:.42}, but the file's columns besides the features are: {choices}"
        )
    return None


def _normalize_name(name: str) -> str:
    """Return a key under which "Sample ID" and "sample_id" are equal."""
    return "".join(filter(str.isalnum, name.casefold())) or name


def _validate_ids(ids: NDArray[np.str_], stored_ids: NDArray[np.str_] | None) -> None:
    """Reject long ids, and stored rows that are sent again, which would silently be doubled."""
    if np.strings.str_len(ids).max() > MAX_ID_LENGTH:
        raise PointsError(f"an id is longer than {MAX_ID_LENGTH} characters; name another column")
    if stored_ids is None:
        return
    stored_ids = stored_ids[stored_ids != ""]
    is_key = len(np.unique(stored_ids)) == len(stored_ids)
    if is_key and len(repeated := ids[np.isin(ids, stored_ids)]):
        raise PointsError(
            f"the model already has {len(repeated):,} of the file's ids: "
            f"{format_names(repeated[:20].tolist())}; send only the new rows, or replace the "
            "stored ones by listing them in drop_rows"
        )
