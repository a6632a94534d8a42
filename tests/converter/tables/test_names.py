import pytest

from converter.errors import PointsError
from converter.tables.schema.names import match_columns


def test_match_columns_ignores_order_case_and_spaces():
    assert match_columns([0, " Petal  Width", "AGE"], ["age", "petal width"]) == [2, 1]


def test_match_columns_prefers_exact_name():
    assert match_columns(["A", "a ", "a"], ["a", "A"]) == [2, 0]


@pytest.mark.parametrize(
    ("columns", "features", "message"),
    [
        (["a", "c"], ["a", "b"], "missing column 'b'; the data has 'a', 'c'"),
        (["a"], ["a", "A"], "missing column 'A'"),
        (["a", "a"], ["a"], "columns 'a', 'a' all match 'a'"),
        (["AB", "Ab"], ["ab"], "columns 'AB', 'Ab' all match 'ab'"),
        (["AB"], ["ab", "Ab"], "column 'AB' matches both 'ab' and 'Ab'"),
        (range(1000), ["a"], "'7' and 992 more$"),
    ],
)
def test_match_columns_names_missing_or_ambiguous_column(columns, features, message):
    with pytest.raises(PointsError, match=message):
        match_columns(columns, features)
