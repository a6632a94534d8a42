"""The batches that readers yield, and the mapping from a batch's rows to its source's lines."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converter.errors import PointsError

Matrix = NDArray[np.float64]
Column = Any  # An Arrow array, a NumPy vector, or a list of strings.
# A source DataFrame's index: an unnamed range, or each level's column and its name in pandas.
PandasIndex = range | Mapping[str, str | None] | None
# Given a row count, reads the file again and yields the 1-based line number of each of those rows.
LineNumberReader = Callable[[int], Iterator[int]]
# Maps a 0-based row index to its 1-based line number.
LineFinder = Callable[[int], int]


def choose_batch_size(column_count: int) -> int:
    """Return a row count that keeps every core busy and takes about 8 MB."""
    return min(max(2**20 // max(column_count, 1), 16), 2**16)


@dataclass(slots=True)
class CellBatch:
    """Consecutive rows of a table as the file stores them, before the features are selected.

    Parameters
    ----------
    columns : sequence of Arrow arrays, or a transposed matrix
    column_names : sequence of str or None
        None if the table has no header.
    start_row : int
        The index in the table of the first row.
    estimated_row_count : int or None
        Of the whole table.
    text_columns : collection of int
        The indices of the columns that appear to hold no numbers.
    nested_names : sequence of str
        The columns that were not read, such as structs.
    read_line_numbers : callable or None
        Set for a text file or a sheet.
    comma_is_decimal : bool
        Whether "1,234" is known to be a fraction.
    is_delimited : bool
        Whether the source is CSV or a sheet.
    pandas_index : range, mapping or None
    """

    columns: Sequence[Column] | Any
    column_names: Sequence[str] | None
    start_row: int = 0
    estimated_row_count: int | None = None
    text_columns: Collection[int] = ()
    nested_names: Sequence[str] = ()
    read_line_numbers: LineNumberReader | None = None
    comma_is_decimal: bool = False
    is_delimited: bool = False
    pandas_index: PandasIndex = None

    @property
    def index_names(self) -> Collection[str]:
        """The columns that the file declares as its index."""
        return self.pandas_index.keys() if isinstance(self.pandas_index, Mapping) else ()

    @property
    def line_finder(self) -> LineFinder | None:
        """The function from a row to its line number, if the source has lines."""
        return self.read_line_numbers and make_line_finder(self.read_line_numbers)


@dataclass(slots=True)
class Batch:
    """Consecutive rows of a table, as a model's points.

    Parameters
    ----------
    points : ndarray of shape (n_rows, n_features)
        In the model's feature order. For a sparse format, it is a CSR array.
    passthrough : mapping of str to column
        The other columns, which a reply repeats.
    feature_names : sequence of str or None
        As the table's header spells them.
    start_row : int
        The index in the table of the first row.
    line_finder : callable or None
        Set for a text file or a sheet.
    estimated_row_count : int or None
        Of the whole table.
    pandas_index : range, mapping or None
    """

    points: Matrix
    passthrough: Mapping[str, Column] = field(default_factory=dict)
    feature_names: Sequence[str] | None = None
    start_row: int = 0
    line_finder: LineFinder | None = None
    estimated_row_count: int | None = None
    pandas_index: PandasIndex = None

    @property
    def is_sparse(self) -> bool:
        """Whether `points` is a CSR array."""
        return not isinstance(self.points, np.ndarray)

    @property
    def row_count(self) -> int:
        """The number of points. `len` is not defined for a sparse array."""
        return int(self.points.shape[0])

    def locate_row_errors(self) -> AbstractContextManager[None]:
        """Return a context in which a `PointsError` gets its row or line in the source."""
        return locate_row_errors(self.start_row, self.line_finder)


def make_line_finder(read_line_numbers: LineNumberReader) -> LineFinder:
    """Return a picklable function from a row index to its line number."""
    return partial(_find_line_number, read_line_numbers)


def _find_line_number(read_line_numbers: LineNumberReader, row: int) -> int:
    return next(islice(read_line_numbers(row + 1), row, None))


@contextmanager
def locate_row_errors(start_row: int, line_finder: LineFinder | None = None) -> Iterator[None]:
    """Apply `locate_error` to a `PointsError` that the context raises."""
    try:
        yield
    except PointsError as error:
        raise locate_error(error, start_row, line_finder) from None


def locate_error(error: PointsError, start_row: int, line_finder: LineFinder | None) -> PointsError:
    """Convert an error about a batch's row to one about the table's row or the file's line.

    Parameters
    ----------
    error : PointsError
    start_row : int
        The index in the table of the batch's first row.
    line_finder : callable or None
        If given, the message names a line and not a row.

    Returns
    -------
    PointsError
        Of the same type; `error` itself if it names no row.
    """
    if error.row is None:
        return error
    if line_finder is None:
        return type(error)(error.problem, start_row + error.row)
    return type(error)(f"line {line_finder(start_row + error.row)} {error.problem}")


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Return one batch with the rows of all `batches`, which have the same columns."""
    first = batches[0]
    if len(batches) == 1:
        return first
    passthrough = {
        name: _concatenate_columns([batch.passthrough[name] for batch in batches])
        for name in first.passthrough
    }
    points = _concatenate_points([batch.points for batch in batches])
    return replace(first, points=points, passthrough=passthrough)


def _concatenate_points(matrices: list[Any]) -> Any:
    if isinstance(matrices[0], np.ndarray):
        return np.concatenate(matrices)
    from scipy.sparse import vstack

    return vstack(matrices)


def _concatenate_columns(chunks: list[Column]) -> Column:
    if isinstance(chunks[0], np.ndarray):
        return np.concatenate(chunks)
    if isinstance(chunks[0], list):
        return [cell for chunk in chunks for cell in chunk]
    import pyarrow as pa

    return pa.chunked_array(chunks)
