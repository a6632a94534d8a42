"""Identify training rows in warnings: by id if the model has ids, otherwise by index."""

from typing import Any

from converter.diagnostics.schema import SuggestedOptions
from converter.model.arrays import Indices
from converter.model.fitted import FittedIsomap

_MAX_ROWS_IN_MESSAGE = 5
_MAX_ID_LENGTH_IN_MESSAGE = 40
_MAX_ROWS_IN_FIELDS = 100
_MAX_ROWS_TO_DROP = 10_000  # Their form fields fit within the server's limit of 1 MiB.


def format_rows(model: FittedIsomap, rows: Indices) -> str:
    """Return text such as "rows 3 and 17 (counting from 0)" or "patient P-3 and P-17"."""
    listed_rows = rows[:_MAX_ROWS_IN_MESSAGE]
    if model.ids is None:
        prefix, suffix = "row" if len(rows) == 1 else "rows", " (counting from 0)"
        names = [str(row) for row in listed_rows]
    else:
        prefix, suffix = model.id_name or "id", ""
        names = [name[:_MAX_ID_LENGTH_IN_MESSAGE] for name in model.ids[listed_rows]]
    omitted_count = len(rows) - len(listed_rows)
    last_name = f"{omitted_count:,} more" if omitted_count else names.pop()
    enumeration = f"{', '.join(names)} and {last_name}" if names else last_name
    return f"{prefix} {enumeration}{suffix}"


def suggest_dropping_rows(model: FittedIsomap, rows: Indices) -> SuggestedOptions:
    """Return the refit option that removes `rows`; empty if they are too many or not stored."""
    can_drop = model.points is not None and len(rows) <= _MAX_ROWS_TO_DROP
    return {"drop_rows": rows.tolist()} if can_drop else {}


def make_row_fields(model: FittedIsomap, rows: Indices) -> dict[str, Any]:
    """Return the `rows` and `ids` fields of a `Problem` about these training rows."""
    rows = rows[:_MAX_ROWS_IN_FIELDS]
    return {"rows": rows.tolist(), "ids": None if model.ids is None else model.ids[rows].tolist()}
