"""The role of each column of a training table: feature, label, id or unused."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from converter.errors import PointsError
from converter.tables.messages import format_names
from converter.tables.schema.names import (
    is_date_name,
    is_id_name,
    is_index_name,
    is_label_name,
    match_columns,
)

ColumnKind = Literal["numbers", "text", "dates", "lists", "empty", "nested"]
RoleName = Literal["feature", "label", "id", "other"]

MAX_ID_LENGTH = 256  # NumPy pads every id to the longest.
_MAX_INFERRED_CLASSES = 50  # More do not fit in a legend.
_REASON_BY_KIND: dict[ColumnKind, str] = {
    "text": "it holds text",
    "dates": "it holds dates or times",
    "empty": "it is empty",
    "nested": "it is nested, but not as equally long lists of numbers",
}


@dataclass(frozen=True)
class ColumnRole:
    """How a fit uses one column.

    Parameters
    ----------
    name : str
    role : {"feature", "label", "id", "other"}
    kind : {"numbers", "text", "dates", "lists", "empty", "nested"}
    reason : str or None
        Why the column is not a feature.
    """

    name: str
    role: RoleName
    kind: ColumnKind
    reason: str | None


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that the caller named. Without a header, a name is a 0-based index.

    Parameters
    ----------
    columns : sequence of str
        The features. If empty, they are inferred.
    exclude : sequence of str
    label, id : str or None
    needs_features : bool
        False if only the label and the id are read.
    """

    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    label: str | None = None
    id: str | None = None
    needs_features: bool = True

    @property
    def names(self) -> tuple[str, ...]:
        """Every column that the choice names."""
        return (*self.columns, *self.exclude, *filter(None, (self.label, self.id)))


class RoleAssignment:
    """Finds the column indices of the `features`, `label` and `id`, and lists the `problems`.

    Parameters
    ----------
    names : sequence of str
    kinds : sequence of ColumnKind
    index_names : collection of str
        The columns that are an index of the rows.
    format_column : callable
        Returns the cells of a column, given its index, as strings.
    choice : ColumnChoice
    """

    def __init__(
        self,
        names: Sequence[str],
        kinds: Sequence[ColumnKind],
        index_names: Collection[str],
        format_column: Callable[[int], list[str]],
        choice: ColumnChoice,
    ) -> None:
        self.names = [name or "index" for name in names]  # A saved index may have no name.
        self._kinds, self._index_names, self._format_column = kinds, index_names, format_column
        self.problems: list[str] = []
        excluded = self._find_columns(choice.exclude)
        self.label, self.id = map(self._find_flat_column, (choice.label, choice.id))
        self._reasons = {index: self._find_exclusion_reason(index) for index in range(len(names))}
        self._reasons |= dict.fromkeys(excluded, "it was excluded")
        for index, role in (self.label, "label"), (self.id, "id"):
            if index is not None:
                self._reasons[index] = f"it was chosen as the {role}"
        if choice.columns:
            self.features = [i for i in self._find_columns(choice.columns) if i not in excluded]
            self._default_reason = "it is not among the chosen columns"
        else:
            usable = [index for index, reason in self._reasons.items() if reason is None]
            self.features = [index for index in usable if kinds[index] == "lists"] or usable
            self._default_reason = "a column of lists holds the features"
        if choice.needs_features:
            self._check_features()
        assigned = {*self.features, *excluded, self.label, self.id}
        candidates = [
            index
            for index, kind in enumerate(kinds)
            if index not in assigned and kind in ("numbers", "text")
        ]
        if self.id is None:
            self.id = self._infer_id(candidates)
        if self.label is None:
            self.label = self._infer_label([index for index in candidates if index != self.id])

    def describe_columns(self) -> list[ColumnRole]:
        """Return the role of every column, in the table's order."""
        roles: dict[int | None, RoleName] = {self.id: "id", self.label: "label"}
        roles |= dict.fromkeys(self.features, "feature")
        columns = []
        for index, name in enumerate(self.names):
            role = roles.get(index, "other")
            reason = None if role == "feature" else self._reasons[index] or self._default_reason
            columns.append(ColumnRole(name, role, self._kinds[index], reason))
        return columns

    def _find_columns(self, names: Sequence[str]) -> list[int]:
        try:
            return match_columns(self.names, names) if names else []
        except PointsError as error:
            self.problems.append(str(error))
            return []

    def _find_flat_column(self, name: str | None) -> int | None:
        indices = self._find_columns([name] if name else [])
        if indices and self._kinds[indices[0]] in ("lists", "nested"):
            self.problems.append(f"{name!r:.42} is nested, so it is no label or id; name another")
            return None
        return indices[0] if indices else None

    def _find_exclusion_reason(self, index: int) -> str | None:
        """Return why a column is not a feature by default, or None if it is one."""
        name, kind = self.names[index], self._kinds[index]
        if kind in ("lists", "nested", "empty"):
            return _REASON_BY_KIND.get(kind)
        if name in self._index_names or is_index_name(name):
            return "it is an index of the rows"
        if is_id_name(name) or is_label_name(name):
            return f"its name is that of {'an id' if is_id_name(name) else 'a label'}"
        if kind == "numbers" and is_date_name(name):
            return "its name is that of a date"
        return _REASON_BY_KIND.get(kind)

    def _check_features(self) -> None:
        kinds = {self._kinds[index] for index in self.features}
        names = [self.names[index].strip() for index in self.features]
        if not names and not self.problems:
            problem = f"the data has no column to fit on, only {format_names(self.names)}"
            self.problems.append(f"{problem}; name the features in columns")
        elif "nested" in kinds:
            nested = [self.names[i] for i in self.features if self._kinds[i] == "nested"]
            reason = _REASON_BY_KIND["nested"]
            self.problems.append(f"{format_names(nested)} cannot be a feature: {reason}")
        elif "lists" in kinds and len(names) > 1:
            self.problems.append(
                f"a column of lists must be the only feature, and there are {format_names(names)}; "
                "name one in columns"
            )
        elif len(set(names)) < len(names):
            duplicate = next(name for name, count in Counter(names).items() if count > 1)
            self.problems.append(f"two columns are named {duplicate!r:.40}; rename one")

    def _infer_id(self, candidates: list[int]) -> int | None:
        """Return a column of unique values, preferring an id's name, then text, then an index."""
        names, kinds = self.names, self._kinds
        id_columns = [
            i for i in candidates if is_id_name(names[i]) or names[i] in self._index_names
        ]
        text_columns = [i for i in candidates if kinds[i] == "text" and not is_label_name(names[i])]
        index_columns = [i for i in candidates if is_index_name(names[i])]
        for index in dict.fromkeys([*id_columns, *text_columns, *index_columns]):
            cells = self._format_column(index)
            if len(set(cells)) == len(cells) and max(map(len, cells), default=0) <= MAX_ID_LENGTH:
                return index
        return None

    def _infer_label(self, candidates: list[int]) -> int | None:
        """Return a column with a label's name, or else the first text column with few classes."""
        names, kinds = self.names, self._kinds
        label_columns = (i for i in candidates if is_label_name(names[i]))
        text_columns = (i for i in candidates if kinds[i] == "text" and not is_id_name(names[i]))
        class_columns = (
            i for i in text_columns if 1 < len(set(self._format_column(i))) <= _MAX_INFERRED_CLASSES
        )
        return next(chain(label_columns, class_columns), None)
