"""Which columns of a table are a model's features, and which pass through to the reply."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from converter.errors import PointsError
from converter.model.info import ModelInfo, TextFeature
from converter.tables.messages import format_count, format_names
from converter.tables.schema.names import (
    deduplicate_names,
    is_date_name,
    is_id_name,
    is_index_name,
    is_label_name,
    match_columns,
)


@dataclass(frozen=True)
class Shape:
    """The columns that a reader must find.

    Parameters
    ----------
    n_features : int or None
        None for fitting, where no model exists yet.
    feature_names : tuple of str or None
        For fitting, the columns that the caller named.
    allows_missing : bool
        Whether a point may have missing values.
    text_features : tuple of TextFeature
    header : bool or None
        Whether a CSV file or a sheet has a header. None detects it.
    allows_only_text : bool
        Whether the table may have no numbers, as one of ids and labels does.
    """

    n_features: int | None
    feature_names: tuple[str, ...] | None = None
    allows_missing: bool = False
    text_features: tuple[TextFeature, ...] = ()
    header: bool | None = None
    allows_only_text: bool = False

    @classmethod
    def from_model(cls, model: Self | ModelInfo, header: bool | None = None) -> Self:
        """Return the shape that `model` takes, with `header` set unless it is None."""
        if isinstance(model, Shape):
            return model if header is None else replace(model, header=header)
        return cls(
            model.n_features, model.feature_names, model.allows_missing, model.text_features, header
        )


def check_row_width(value_count: int, feature_count: int | None, row: int) -> None:
    """Check that a row has one value for each feature. Every reader and interface calls this.

    Parameters
    ----------
    value_count : int
    feature_count : int
    row : int
        The row's index, for the error.

    Raises
    ------
    PointsError
        If the counts differ.
    """
    if value_count != feature_count:
        problem = f"has {format_count(value_count, 'value')}; the model takes {feature_count}"
        raise PointsError(problem, row)


@dataclass(frozen=True)
class ColumnSelection:
    """The result of `select_columns`.

    Parameters
    ----------
    features : list of int
        The column index of each feature, or of the one column of lists that holds them all.
    passthrough : dict of str to int
        The index of each other flat column, by a unique name.
    feature_names : list of str or None
        As the header spells them. None without a header, or for a column of lists.
    """

    features: list[int]
    passthrough: dict[str, int]
    feature_names: list[str] | None


def select_columns(
    shape: Shape,
    header: Sequence[str] | int,
    text_columns: Collection[int] = (),
    index_names: Collection[str] = (),
    list_lengths: Mapping[int, int | None] = {},
    counter_columns: Collection[int] = (),
) -> ColumnSelection:
    """Select a model's features: by name if both sides have names, and otherwise by position.

    Parameters
    ----------
    shape : Shape
    header : sequence of str, or int
        The column names, or the column count of a table that has none.
    text_columns : collection of int
        The columns that hold no numbers.
    index_names : collection of str
        The columns that the file declares as its index.
    list_lengths : mapping of int to int or None
        For each column of numeric lists, their length if it is known.
    counter_columns : collection of int
        The columns that number the rows.

    Returns
    -------
    ColumnSelection

    Raises
    ------
    PointsError
        If features are missing, or can be selected in more than one way.
    """
    has_header = not isinstance(header, int)
    names = list(map(str, range(header))) if isinstance(header, int) else list(header)
    flat_columns = [index for index in range(len(names)) if index not in list_lengths]
    point_lists = [i for i, length in list_lengths.items() if length in (shape.n_features, None)]
    if shape.text_features:
        text_columns, point_lists = (), []
    try:
        if shape.feature_names and has_header:
            matches = match_columns([names[index] for index in flat_columns], shape.feature_names)
            features, point_lists = [flat_columns[match] for match in matches], []
        else:
            candidates = {i: names[i] for i in flat_columns if names[i] not in index_names}
            features = _select_by_position(
                shape.n_features or 0, candidates, text_columns, counter_columns, has_header
            )
    except PointsError as error:
        if list_lengths and not point_lists:
            index, length = next(iter(list_lengths.items()))
            raise PointsError(f"{error} ({names[index]!r:.42} holds lists of {length})") from None
        if not point_lists:
            raise
        features = []
    feature_names = [names[index] for index in features]
    if len(point_lists) + bool(features) > 1:
        alternative = f" or the columns {format_names(feature_names)}" if features else ""
        raise PointsError(
            f"the model's {shape.n_features} features may be the lists in "
            f"{format_names([names[index] for index in point_lists])}{alternative}; "
            "send only the right ones"
        )
    unused = sorted(set(flat_columns) - set(features))
    unused_names = deduplicate_names([names[index] or "index" for index in unused])
    return ColumnSelection(
        features or point_lists,
        dict(zip(unused_names, unused, strict=True)),
        feature_names if has_header and features else None,
    )


def _select_by_position(
    feature_count: int,
    names: dict[int, str],
    text_columns: Collection[int],
    counter_columns: Collection[int],
    has_header: bool,
) -> list[int]:
    # Such a column must never take the position of a feature that the table lacks.
    reserved = {
        index
        for index, name in names.items()
        if has_header and (is_id_name(name) or is_label_name(name) or is_date_name(name))
    }
    features = [i for i, name in names.items() if i not in reserved and not is_index_name(name)]
    if len(features) != feature_count:
        features = [index for index in features if index not in text_columns]
    if len(features) > feature_count:
        features = [index for index in features if index not in counter_columns]
    if not has_header:
        check_row_width(len(features), feature_count, 0)
    if len(features) == feature_count:
        return features
    message = (
        f"the data has {format_count(len(features), 'column')} of numbers "
        f"({format_names([names[index] for index in features])}), and the model takes "
        f"{feature_count}; it has no feature names, so give exactly its columns, in order"
    )
    skipped_names = [names[index] for index in sorted(reserved) if index not in text_columns]
    if skipped_names and len(features) < feature_count:
        message += (
            ". A column that is named like an id, a label or a date is skipped: "
            f"rename {format_names(skipped_names)} if it is a feature"
        )
    raise PointsError(message)
