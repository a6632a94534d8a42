"""Text features: the one mapping from a cell to a category, for every format and interface.

A point matrix holds a text feature as a *code*: the index of its category in
`TextFeature.categories`, `UNKNOWN_CATEGORY`, or NaN for a missing value.

Formats change a cell's type and spelling. The category "1" arrives as the integer 1 from a
DataFrame, and as "1.0" from the CSV file of a column that has missing values. A cell that equals no
category is therefore compared by value.
"""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from converter.errors import PointsError
from converter.model.info import UNKNOWN_CATEGORY, TextFeature
from converter.tables.batch import Matrix
from converter.tables.messages import format_names
from converter.tables.schema.missing import is_missing

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
# A number as programs print it. "007" and "1.10" are identifiers, and match only themselves.
_PRINTED_NUMBER = re.compile(r"-?(0|[1-9]\d*)([.,](0|\d*[1-9]))?([eE][-+]?\d{1,3})?", re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# A longer cell is compared only for equality, which bounds the time and memory that it takes.
_MAX_NORMALIZED_LENGTH = 4096


class EncodedPoints(np.ndarray[Any, np.dtype[np.float64]]):
    """A point matrix whose text features are codes already.

    In any other array, a number in a text feature is a category, such as "1".
    """

    __array_priority__ = 1  # np.concatenate then preserves the subclass.


def mark_encoded(points: Matrix, text_features: Sequence[TextFeature]) -> Matrix:
    """Declare that the text features of `points` are codes, so that they are not encoded twice.

    Parameters
    ----------
    points : ndarray of shape (n_rows, n_features)
    text_features : sequence of TextFeature
        The model's text features.

    Returns
    -------
    ndarray
        An `EncodedPoints` view, or `points` itself if there are no text features.
    """
    return points.view(EncodedPoints) if text_features else points


def encode_categories(
    cells: Iterable[object], feature: TextFeature, feature_names: Sequence[str] | None
) -> Matrix:
    """Convert one column of cells to category codes.

    Parameters
    ----------
    cells : iterable
        Strings, numbers, booleans, dates or None, as the caller sent them.
    feature : TextFeature
    feature_names : sequence of str or None
        The names of all the model's features, for error messages.

    Returns
    -------
    ndarray of shape (n_rows,)
        NaN for None, for NaN, and for a token such as "NA" or "None" that is not a category.

    Raises
    ------
    PointsError
        If a cell matches several categories, or none while `feature.allows_unknown` is false.
    """
    index = _build_index(feature.categories)
    exact_codes = index.exact_codes
    codes: list[float] = []
    for row, cell in enumerate(cells):
        if type(cell) is str and cell in exact_codes:
            codes.append(exact_codes[cell])
            continue
        matches = index.find_codes(cell)
        if len(matches) == 1 or (not matches and feature.allows_unknown):
            codes.append(matches[0] if matches else UNKNOWN_CATEGORY)
            continue
        column = feature_names[feature.position] if feature_names else feature.position
        cause = "matches several categories" if matches else "the model was not fitted on"
        choices = [feature.categories[int(code)] for code in matches] or feature.categories
        raise PointsError(
            f"has {str(cell)[:40]!r} in column {column!r:.42}, which {cause}; "
            f"use one of {format_names(choices)}",
            row,
        )
    return np.array(codes, np.float64)


def is_category(cell: str, feature: TextFeature) -> bool:
    """Return whether `cell` matches a category of `feature`."""
    return any(code >= 0 for code in _build_index(feature.categories).find_codes(cell))


def has_numeric_category(feature: TextFeature) -> bool:
    """Return whether a number can match a category of `feature`."""
    return any(_NUMBER.fullmatch(category.strip()) for category in feature.categories)


def decode_categories(codes: Matrix, feature: TextFeature) -> list[str | None]:
    """Convert one column of codes to categories.

    Parameters
    ----------
    codes : ndarray of shape (n_rows,)
        Rounded to the nearest integer.
    feature : TextFeature

    Returns
    -------
    list of str or None
        None for a missing value or an unknown category.
    """
    categories = dict(enumerate(feature.categories))
    return [categories.get(code) for code in np.rint(codes).tolist()]


def decode_points(points: Matrix, text_features: Sequence[TextFeature]) -> list[list[Any]]:
    """Convert a point matrix to rows as a caller would send them.

    Parameters
    ----------
    points : ndarray of shape (n_rows, n_features)
    text_features : sequence of TextFeature
        The columns of `points` that hold codes.

    Returns
    -------
    list of list
        Floats, and a string or None for each text feature.
    """
    rows = points.astype(object)
    for feature in text_features:
        rows[:, feature.position] = decode_categories(points[:, feature.position], feature)
    return rows.tolist()  # type: ignore[no-any-return]


class _CategoryIndex:
    """The codes of one feature's categories, by exact text, by normalized text and by value."""

    def __init__(self, categories: tuple[str, ...]) -> None:
        self.exact_codes = {category: code for code, category in enumerate(categories)}
        self._codes_by_text: dict[str, list[float]] = defaultdict(list)
        self._codes_by_value: dict[Hashable, list[float]] = defaultdict(list)
        for category, code in self.exact_codes.items():
            text = _normalize_text(category)
            self._codes_by_text[text].append(code)
            if (value := _parse_value(text, _NUMBER)) is not None:
                self._codes_by_value[value].append(code)

    def find_codes(self, cell: object) -> Sequence[float]:
        """Return the codes of the closest matches of `cell`, or [NaN] if it is missing."""
        if (text := _format_cell(cell)) is None:
            return [math.nan]
        if text in self.exact_codes:
            return [self.exact_codes[text]]
        if len(text) > _MAX_NORMALIZED_LENGTH:
            return []
        text = _normalize_text(text)
        if text in self.exact_codes:
            return [self.exact_codes[text]]
        if text in self._codes_by_text:
            return self._codes_by_text[text]
        if is_missing(text):
            return [math.nan]
        if not self._codes_by_value:
            return []
        value = _parse_value(text, _PRINTED_NUMBER)
        if isinstance(value, Decimal) and value not in self._codes_by_value:
            value = _undo_float32_widening(value)
        return self._codes_by_value.get(value, [])


_build_index = lru_cache(maxsize=1024)(_CategoryIndex)


def _normalize_text(text: str) -> str:
    """Return `text` with single spaces between its words, and with composed accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _format_cell(cell: object) -> str | None:
    """Return `cell` as text, or None for None, NaN, and pandas' NA and NaT."""
    if isinstance(cell, str):
        return str(cell)
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    text = str(cell)
    return None if text in ("None", "nan", "NaN", "<NA>", "NaT") else text


def _parse_value(text: str, number_pattern: re.Pattern[str]) -> Hashable:
    """Return the number, boolean or timestamp that `text` spells, or None."""
    if number_pattern.fullmatch(text):
        return Decimal(text.replace(",", "."))
    if text.lower() in ("true", "false"):
        return text.lower()  # A bool would equal the number 1 or 0.
    if _ISO_DATE.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    return None


def _undo_float32_widening(number: Decimal) -> Decimal:
    """Return 0.1 for 0.10000000149011612, and `number` if it is not a float32 fraction."""
    widened = float(number)
    if abs(widened) < 2**23 and float(np.float32(widened)) == widened:
        return Decimal(str(np.float32(widened)))
    return number
