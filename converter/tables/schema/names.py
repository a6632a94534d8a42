"""Column names: matching them to features, and recognizing ids, labels, dates and indices."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from converter.errors import PointsError
from converter.tables.messages import format_names

_MAX_NORMALIZED_LENGTH = 1024  # Bounds the memory that splitting a name takes.
_INDEX_NAME = re.compile(r"|#|index|unnamed: \d+|__index_level_\d+__")
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?id)|.*[a-z]I[dD]"
    r"|(?i:(id|sample|specimen|subject|patient|case|record|row|serial|obs|observation)"
    r"[ _.-]?(code[ _.-]?)?(number|num|no|nr|#)\.?)"
)
_DATE_NAME = re.compile(
    r"(?i:(.*(?<!\bto)(?<!_to)[ _.-])?(date|datetime|timestamp)|(created|updated)_at)|.*[a-z]Date"
)
_LABEL_NAMES = ("label", "target", "class")


def match_columns(column_names: Iterable[object], feature_names: Sequence[str]) -> list[int]:
    """Find each feature among a table's columns.

    An exact name takes precedence. Otherwise case and extra whitespace are ignored.

    Parameters
    ----------
    column_names : iterable
        Converted with `str`.
    feature_names : sequence of str

    Returns
    -------
    list of int
        The column index of each feature.

    Raises
    ------
    PointsError
        If a feature has no column or several, or a column matches two features.
    """
    names = [str(name) for name in column_names]
    if names == list(feature_names):
        return list(range(len(names)))
    features = set(feature_names)
    exact, normalized = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        if name in features:
            exact[name].append(index)
        else:
            normalized[normalize_name(name)].append(index)
    matches = [exact.get(name) or normalized[normalize_name(name)] for name in feature_names]
    if missing := [name for name, match in zip(feature_names, matches, strict=True) if not match]:
        noun = "column" if len(missing) == 1 else "columns"
        raise PointsError(
            f"missing {noun} {format_names(missing)}; the data has {format_names(names)}"
        )
    feature_by_index: dict[int, str] = {}
    for feature, indices in zip(feature_names, matches, strict=True):
        if len(indices) > 1:
            candidates = format_names([names[index] for index in indices])
            raise PointsError(f"columns {candidates} all match {feature!r}; rename all but one")
        if (index := indices[0]) in feature_by_index:
            raise PointsError(
                f"column {format_names([names[index]])} matches both {feature_by_index[index]!r} "
                f"and {feature!r}; give each its own column, spelled exactly"
            )
        feature_by_index[index] = feature
    return list(feature_by_index)


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with single spaces between its words."""
    return " ".join(name[:_MAX_NORMALIZED_LENGTH].casefold().split())


def deduplicate_names(names: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """Make `names` unique by appending "_2", "_3" and so on.

    Parameters
    ----------
    names : sequence of str
    reserved : sequence of str
        Distinct names that are already in use.

    Returns
    -------
    list of str
        One for each of `names`.
    """
    use_counts = dict.fromkeys(reserved, 1)
    for name in names:
        candidate = name
        while candidate in use_counts:
            use_counts[name] += 1
            candidate = f"{name}_{use_counts[name]}"
        use_counts[candidate] = 1
    return list(use_counts)[len(reserved) :]


def is_index_name(name: str) -> bool:
    """Return whether `name` is one that pandas, R or a spreadsheet gives to the row number."""
    return bool(_INDEX_NAME.fullmatch(normalize_name(name)))


def is_id_name(name: str) -> bool:
    """Return whether `name` is like `id`, `patient_id`, `PassengerId` or `Sample Number`."""
    return bool(_ID_NAME.fullmatch(name.strip()))


def is_date_name(name: str) -> bool:
    """Return whether `name` is like `order_date` or `created_at`. `sales_to_date` is not."""
    return bool(_DATE_NAME.fullmatch(name.strip()))


def is_label_name(name: str) -> bool:
    """Return whether `name` is `label`, `target` or `class`, in any case."""
    return normalize_name(name) in _LABEL_NAMES
