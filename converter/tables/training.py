"""A whole table for fitting: each column's role, the points, and every problem found."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from converter.errors import PointsError
from converter.model.annotations import RowAnnotations
from converter.model.finite import require_finite
from converter.tables.batch import CellBatch, Matrix, locate_error
from converter.tables.dataset import Dataset
from converter.tables.formats import Format, format_of_path
from converter.tables.limits import Limits
from converter.tables.messages import format_count, format_names
from converter.tables.points import PointReader, TotalsDetector
from converter.tables.schema.arrow_types import find_modal_length
from converter.tables.schema.columns import Shape
from converter.tables.schema.kinds import count_missing, format_cells, infer_kind, is_row_counter
from converter.tables.schema.numbers import ErrorsByColumn
from converter.tables.schema.roles import MAX_ID_LENGTH, ColumnChoice, ColumnKind, RoleAssignment

MAX_LABEL_LENGTH = 64  # NumPy pads every label to the longest.
_MAX_CELL_ERRORS = 8  # Each one reads a text file again, to find its line.
_PREVIEW_ROW_COUNT, _PREVIEW_CELL_LENGTH = 10, 80


class TrainingTable:
    """Reads a table, and collects in `problems` everything that prevents a fit.

    Parameters
    ----------
    path : Path
    format : Format or None
        By default, the suffix of `path` decides.
    choice : ColumnChoice
    header : bool or None
        Whether a CSV file or a sheet has a header. None detects it.
    allows_missing : bool
        Whether a feature may have missing values.
    limits : Limits

    Raises
    ------
    PointsError
        If the file cannot be read as a table at all.
    """

    def __init__(
        self,
        path: Path,
        format: Format | None,
        choice: ColumnChoice,
        header: bool | None,
        allows_missing: bool,
        limits: Limits,
    ) -> None:
        shape = Shape(None, choice.names, header=header, allows_only_text=not choice.needs_features)
        format = format or format_of_path(path)
        source = format.decompress_source(path, limits)
        batches = list(format.import_module().read_cells(source, shape, limits))
        self._table = table = _concatenate_cells(batches)
        self._choice, self._row_count = choice, len(table.columns[0])
        flat_names = table.column_names or map(str, range(len(table.columns)))
        self._names = [*flat_names, *table.nested_names]
        self._kinds: list[ColumnKind] = [*map(infer_kind, table.columns)]
        self._kinds += ["nested"] * len(table.nested_names)
        self._format_column = cache(lambda index: format_cells(table.columns[index]))
        index_names = {*table.index_names}
        if table.column_names or table.is_delimited:  # A bare matrix holds only features.
            index_names.update(compress(self._names, map(is_row_counter, table.columns)))
        self._roles = roles = RoleAssignment(
            self._names, self._kinds, index_names, self._format_column, choice
        )
        self.problems = [PointsError(problem) for problem in roles.problems]
        self._points: Matrix = np.empty((self._row_count, 0))
        self._feature_names = None
        kinds = [self._kinds[index] for index in roles.features if choice.needs_features]
        if kinds == ["lists"]:
            feature_count = find_modal_length(table.columns[roles.features[0]]) or 0
            self._read_points(batches, feature_count, allows_missing)
        elif kinds and not {"lists", "nested"} & set(kinds):
            if table.column_names:
                self._feature_names = tuple(self._names[index].strip() for index in roles.features)
            self._read_points(batches, len(kinds), allows_missing)
        ids = () if roles.id is None else self._format_column(roles.id)
        if max(map(len, ids), default=0) > MAX_ID_LENGTH:
            problem = f"an id is longer than {MAX_ID_LENGTH} characters; name another column"
            self.problems.append(PointsError(problem))

    def build_dataset(self) -> Dataset:
        """Return the training data, or raise one `PointsError` that lists all `problems`."""
        self._raise_problems()
        roles, read_line_numbers = self._roles, self._table.read_line_numbers
        labels, label_name = self._extract_strings(roles.label, "label", MAX_LABEL_LENGTH)
        ids, id_name = self._extract_strings(roles.id, "id", MAX_ID_LENGTH)
        if ids is None and read_line_numbers:
            line_numbers = map(str, read_line_numbers(self._row_count))
            ids, id_name = np.array(list(line_numbers), np.str_), "line"
        is_requested = {"feature": True, "label": self._choice.label, "id": self._choice.id}
        left_out = [each for each in roles.describe_columns() if not is_requested.get(each.role)]
        return Dataset(
            self._points, self._feature_names, labels, label_name, ids, id_name, left_out
        )

    def build_annotations(self) -> RowAnnotations:
        """Return the ids and labels, or raise a `PointsError` if the table has neither."""
        self._raise_problems()
        roles, label_index = self._roles, self._roles.label
        if roles.id is None and label_index is None:
            if self._kinds not in (["numbers"], ["text"]):
                raise PointsError(
                    "no column of the labels table was recognized as an id or a label, among "
                    f"{format_names(roles.names)}; name them with id and label"
                )
            label_index = 0
        return RowAnnotations(
            *self._extract_strings(roles.id, "id", MAX_ID_LENGTH),
            *self._extract_strings(label_index, "label", MAX_LABEL_LENGTH),
        )

    def build_preview(self) -> dict[str, Any]:
        """Return the row count, the columns' roles, the first rows and the `problems`, for JSON."""
        columns, nested_count = self._table.columns, len(self._table.nested_names)
        missing_counts = [*map(count_missing, columns), *[0] * nested_count]
        cells = [format_cells(column[:_PREVIEW_ROW_COUNT]) for column in columns]
        cells += [[""] * min(self._row_count, _PREVIEW_ROW_COUNT)] * nested_count
        return {
            "n_rows": self._row_count,
            "has_header": self._table.column_names is not None,
            "columns": [
                {**asdict(role), "missing": count}
                for role, count in zip(self._roles.describe_columns(), missing_counts, strict=True)
            ],
            "rows": [
                [cell[:_PREVIEW_CELL_LENGTH] or None for cell in row]
                for row in zip(*cells, strict=True)
            ],
            "problems": list(map(str, self.problems)),
        }

    def _raise_problems(self) -> None:
        if len(self.problems) == 1:
            raise self.problems[0]
        if self.problems:
            items = (f"({number}) {problem}." for number, problem in enumerate(self.problems, 1))
            raise PointsError(f"the table has several faults. {' '.join(items)}")

    def _extract_strings(
        self, index: int | None, default_name: str, max_length: int
    ) -> tuple[NDArray[np.str_] | None, str | None]:
        """Return the truncated cells and the name of column `index`."""
        if index is None:
            return None, None
        name = self._roles.names[index].strip() if self._table.column_names else default_name
        return np.array([text[:max_length] for text in self._format_column(index)], np.str_), name

    def _read_points(
        self, batches: list[CellBatch], feature_count: int, allows_missing: bool
    ) -> None:
        table, features = self._table, self._roles.features
        is_matrix = isinstance(table.columns, np.ndarray)
        if is_matrix:
            with np.errstate(all="ignore"):
                selected = np.take(np.transpose(table.columns), features, axis=1)
                self._points = selected.astype(float, copy=False)
        else:
            self._points = self._parse_batches(batches, feature_count)
        self._run_check(lambda: require_finite(self._points, True, self._get_display_names()))
        if not allows_missing:
            self._run_check(self._check_no_missing_values)
        if table.read_line_numbers and not is_matrix:
            unused_indices = {*range(len(table.columns))} - {*features}
            totals = TotalsDetector(feature_count)
            totals.add_rows(self._points, [table.columns[index] for index in unused_indices])
            self._run_check(totals.check_last_row)

    def _parse_batches(self, batches: list[CellBatch], feature_count: int) -> Matrix:
        """Return the points, and add each column's first invalid cell to `problems`."""
        points = np.zeros((self._row_count, feature_count))
        batch_errors, errors = ErrorsByColumn(), ErrorsByColumn()
        reader = PointReader(batches[0], self._roles.features, feature_count, errors=batch_errors)
        for batch in batches:
            start = batch.start_row
            try:
                points[start : start + len(batch.columns[0])] = reader.read_points(batch.columns)
            except PointsError as error:  # A list has another length.
                batch_errors[0] = error
            for name, cell_error in batch_errors.items():
                errors.setdefault(name, locate_error(cell_error, start, None))
            batch_errors.clear()
        self.problems += map(self._locate_error, list(errors.values())[:_MAX_CELL_ERRORS])
        if other_names := list(map(str, errors))[_MAX_CELL_ERRORS:]:
            self.problems.append(PointsError(f"{format_names(other_names)} have such cells too"))
        return points

    def _check_no_missing_values(self) -> None:
        is_missing = np.isnan(self._points)
        if not is_missing.any():
            return
        display_names = self._get_display_names()
        remedy = "set impute to mean or median, fill it in, or remove the row"
        if is_missing.sum() > 1:
            names = display_names or list(map(str, range(is_missing.shape[1])))
            columns = format_names([names[i] for i in np.flatnonzero(is_missing.any(axis=0))])
            rows = format_count(int(is_missing.any(axis=1).sum()), "row")
            remedy = (
                f"values are missing in {rows}, in {columns}: "
                "set impute to mean or median, or remove those rows or columns"
            )
        require_finite(np.where(is_missing, np.nan, 0), False, display_names, remedy=remedy)

    def _get_display_names(self) -> list[str] | None:
        """Return the features' names for messages, or None where their indices identify them."""
        features = self._roles.features
        if len(features) < self._points.shape[1] or (
            not self._table.column_names and features == list(range(len(features)))
        ):
            return None
        return [self._names[index] for index in features]

    def _run_check(self, check: Callable[[], None]) -> None:
        """Call `check`, and add the `PointsError` that it raises to `problems`."""
        try:
            check()
        except PointsError as error:
            self.problems.append(self._locate_error(error))

    def _locate_error(self, error: PointsError) -> PointsError:
        return locate_error(error, 0, self._table.line_finder)


def _concatenate_cells(batches: list[CellBatch]) -> CellBatch:
    if isinstance(batches[0].columns, np.ndarray):
        rows = np.concatenate([np.transpose(batch.columns) for batch in batches])
        return replace(batches[0], columns=rows.T)
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return replace(batches[0], columns=list(map(pa.chunked_array, columns)))
