import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from converter.errors import PointsError
from converter.tables import JsonBody, Shape

NAMED_SHAPE = Shape(2, ("x", "y"))


def parse_table(points, shape=NAMED_SHAPE):
    return JsonBody(f'{{"model": "m", "points": {points}}}'.encode()).read_points(shape)


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ("[[1, 2.5], [-3e2, 18446744073709551615]]", [[1, 2.5], [-300, 2.0**64]]),
        ("[[1, 2], [true, false]]", [[1, 2], [1, 0]]),
        ("[1, 2]", [[1, 2]]),
        ('{"y": 2, "x": 1}', [[1, 2]]),
        ('[{"x": 1, "y": 2}, {"Y ": 4, "id": [1], "X": 3}]', [[1, 2], [3, 4]]),
        ("[[1, null]]", [[1, np.nan]]),
        ("[[NaN, 1], [-Infinity, 1e999]]", [[np.nan, 1], [-np.inf, np.inf]]),
        ("[[1, 100000000000000000000000]]", [[1, 1e23]]),
        ("[]", np.empty((0, 2))),
    ],
)
def test_json_rows_and_records_give_points(points, expected):
    np.testing.assert_array_equal(
        parse_table(points).points, np.array(expected, float), strict=True
    )


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ("[[1, 2], [3], [4, 5, 6]]", "row 1 has 1 value; the model takes 2"),
        ('[[1, 2], [3, "4"]]', 'row 1 has "4" in column 1, which is not a number'),
        ("[[1, 2], [[3], 4]]", "row 1 has a list in column 0"),
        ("[[1, 2], [[], [3, 4]]]", "row 1 has a list in column 0"),
        ("[[1, 2], [{}, 4]]", "row 1 has an object"),
        ('[[1, 2], "ab"]', 'row 1 is "ab"'),
        ("[[1, 2], 3, 4]", "row 1 is 3"),
        ('[[1, 2], {"x": 1, "y": 2}]', "row 1 is an object"),
        ('[{"x": 1, "y": 2}, [1, 2]]', "row 1 is a list"),
        ('[{"x": 1, "y": 2}, {"x": 1}]', "row 1 .* missing column 'y'"),
        ('[{"x": 1, "y": "2"}]', "row 0 has \"2\" in column 'y'"),
        ('[{"x": 1, "y": 2, "x": 3}]', "row 0 has the same key twice"),
        (f"[[1, {'9' * 400}]]", "row 0 has a number too large"),
        ("null", "'points' is missing"),
        ("[[1, 2],]", "not valid: .* line 1 column"),
        ('[[NaN, "\\ud800"]]', "not valid"),
        ("[" * 10**6 + "]" * 10**6, "nested too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_json_error_names_row(points, message):
    with pytest.raises(PointsError, match=message):
        parse_table(points)


def test_json_records_require_feature_names():
    with pytest.raises(PointsError, match="no feature names"):
        parse_table('[{"x": 1, "y": 2}]', Shape(2))


def test_unused_record_keys_are_passed_through_as_text():
    batch = parse_table('[{"x": 1, "y": 2, "id": 7}, {"x": 1, "y": 2, "note": "a"}]')
    assert batch.passthrough == {"id": ["7", None], "note": [None, "a"]}


def test_json_fields_exclude_rows():
    raw = b'{"model": "[m]", "start": [1, 2], "end": {"x": 1}, "embeddings": [[1, 2]]}'
    body = JsonBody(raw, rows=["embeddings"])
    assert body.fields == {"model": "[m]", "start": [1, 2], "end": {"x": 1}}
    assert body.read_points(Shape(2), key="embeddings").points.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("document", "passthrough"),
    [
        ({"instances": [[1, 2]]}, {}),
        ({"instances": [[1, 2]], "signature_name": "a", "parameters": {"b": {"c": [1]}}}, {}),
        ({"dataframe_records": [{"y": 2, "x": True}]}, {}),
        ({"columns": ["y", "x"], "data": [[2, 1]]}, {}),
        ({"columns": [0, 1], "index": [7], "data": [[1, 2]]}, {"index": ["7"]}),
        ({"dataframe_split": {"columns": ["y", "id", "x"], "data": [[2, 7, 1]]}}, {"id": ["7"]}),
    ],
)
def test_json_body_reads_pandas_and_server_forms(document, passthrough):
    body = JsonBody(json.dumps({"model": "m", **document}).encode())
    batch = body.read_points(NAMED_SHAPE)
    assert (body.fields, batch.points.tolist(), batch.passthrough) == (
        {"model": "m"},
        [[1, 2]],
        passthrough,
    )


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "not valid"),
        (b"\xff", "not valid"),
        (b"3", "not an object"),
        (b'{"model": [[1]], "points": []}', "'model' is nested too deeply"),
        (b'{"model": "a", "model": "b"}', "'model' is given twice"),
        (b'{"model": NaN, "model": "b"}', "'model' is given twice"),
        (b'{"points": [[1, 2]], "instances": [[3, 4]]}', "under 'points', 'instances'; keep one"),
        (b'{"columns": ["x", "y", "z"], "data": [[1, 2]]}', "row 0 has 2 values; the table has 3"),
        (b'{"columns": "xy", "data": [[1, 2]]}', "give a list of names"),
        (b'{"index": [1, 2], "data": [[1, 2]]}', "'index' is not a list of 1 value"),
    ],
)
def test_malformed_json_body_is_refused(raw, message):
    with pytest.raises(PointsError, match=message):
        JsonBody(raw).read_points(NAMED_SHAPE)


json_values = st.recursive(
    st.integers(-9, 9) | st.floats(-9, 9) | st.sampled_from([True, "1", "["]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=3,
)


@settings(max_examples=150)
@given(st.lists(st.lists(json_values, min_size=1, max_size=3), min_size=1, max_size=3))
def test_json_body_accepts_only_numeric_matrix(rows):
    is_invalid = [
        len(row) != 2 or not {int, float, bool}.issuperset(map(type, row)) for row in rows
    ]
    if any(is_invalid):
        with pytest.raises(PointsError) as caught:
            parse_table(json.dumps(rows))
        assert caught.value.row == is_invalid.index(True)
    else:
        assert parse_table(json.dumps(rows)).points.tolist() == rows
