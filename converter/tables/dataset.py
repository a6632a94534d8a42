"""Training data, as it is read from a table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from converter.tables.batch import Matrix
from converter.tables.schema.roles import ColumnRole


@dataclass(frozen=True, eq=False)
class Dataset:
    """The features, labels and ids of a training table.

    Parameters
    ----------
    points : ndarray of shape (n_rows, n_features)
    feature_names : tuple of str or None
    labels : ndarray of str or None
    label_name : str or None
    ids : ndarray of str or None
        For a text file with no id column, the line numbers.
    id_name : str or None
    left_out : sequence of ColumnRole
        The columns that are not features, except a label or id that the caller named.
    """

    points: Matrix
    feature_names: tuple[str, ...] | None
    labels: NDArray[np.str_] | None = None
    label_name: str | None = None
    ids: NDArray[np.str_] | None = None
    id_name: str | None = None
    left_out: Sequence[ColumnRole] = ()
