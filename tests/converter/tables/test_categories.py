import datetime

import numpy as np
import pandas as pd
import pytest

from converter.errors import PointsError
from converter.model.info import UNKNOWN_CATEGORY, TextFeature
from converter.tables import Shape, encode_categories, read_points
from tests.converter.tables.support import FORMAT_BY_NAME, serialize_table


def make_feature(*categories):
    return TextFeature(position=0, categories=categories, allows_unknown=True)


@pytest.mark.parametrize(
    ("categories", "cells", "expected"),
    [
        (("3+", "1"), [1, 1.0, "1.0", " 1 ", np.int8(1), b"1"], 1),
        (("1", "1.0"), [1.0, "1.0"], 1),
        (("a", "007"), [7, "7", "007"], 1),
        (("7", "1.1"), ["007", "1.10", True, "7" * 10**4], UNKNOWN_CATEGORY),
        (("a", "True"), [True, np.True_, "true", "TRUE"], 1),
        (("a", "0.1"), [np.float32(0.1), float(np.float32(0.1)), "0,1"], 1),
        (("a", "2024-01-02"), [datetime.date(2024, 1, 2), pd.Timestamp("2024-01-02")], 1),
        (("a", "Zoë"), ["Zoe\u0308"], 1),
        (("a", " a"), [" a"], 1),
        (("a", "b\nc"), ["b\r\nc"], 1),
        (("a", "None"), ["None", " None"], 1),
        (("nan", "None"), [None, np.nan, pd.NA, pd.NaT, "", "NA", "<NA>"], np.nan),
        (("a",), ["None", "nan"], np.nan),
    ],
)
def test_cell_matches_category_by_text_then_by_value(categories, cells, expected):
    codes = encode_categories(cells, make_feature(*categories), None)
    np.testing.assert_array_equal(codes, [expected] * len(cells))


def test_cell_that_matches_several_categories_is_refused():
    with pytest.raises(PointsError, match=r"row 1 has '1' in column 'zip'.* one of '01', '001'$"):
        encode_categories(["01", 1], make_feature("01", "001", "2"), ["zip"])


def test_npy_holds_numeric_categories():
    shape = Shape(2, text_features=(make_feature("1", "2", "3+"),))
    content = serialize_table(np.array([[1.0, 5], [2, 6]]), "npy")
    assert read_points(content, FORMAT_BY_NAME["npy"], shape).points.tolist() == [[0, 5], [1, 6]]
