"""Fragments of error messages, which stay short however large the input is."""

from collections.abc import Sequence
from itertools import islice

_MAX_LISTED_NAMES = 8


def format_names(names: Sequence[str]) -> str:
    """Return the first few `names`, quoted and truncated, and the count of the others."""
    text = ", ".join(repr(name[:40]) for name in islice(names, _MAX_LISTED_NAMES)) or "none"
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, as in "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_non_number(cell_text: str, column: str | int, remedy: str) -> str:
    """Return the `PointsError.problem` for a cell of `column` that must be a number and is not."""
    return f"has {cell_text:.42} in column {column!r:.42}, which is not a number; {remedy}"
