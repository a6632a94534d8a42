import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from converter.errors import PointsError
from converter.model.info import TextFeature
from converter.tables import (
    LimitError,
    Limits,
    Reply,
    Shape,
    encode_reply,
    format_of_path,
    read_batches,
    read_points,
)

CSV = format_of_path("points.csv")
NAMED_SHAPE, UNNAMED_SHAPE = Shape(3, ("x", "y", "z")), Shape(3)
EXPECTED_POINTS = [[1.5, -2, 3], [4, 5.25, 6000]]


def parse_table(text, shape=NAMED_SHAPE):
    return read_points(text if isinstance(text, bytes) else text.encode(), CSV, shape)


def parse_csv_rows(data):
    return list(csv.reader(io.StringIO(data.decode(), newline="")))


DIALECTS = {
    "no header": "1.5,-2,3\n4,5.25,6e3",
    "header": "x,y,z\n1.5,-2,3\n4,5.25,6000\n",
    "mark and CRLF": "\ufeffx,y,z\r\n1.5,-2,3\r\n4,5.25,6000\r\n",
    "mark and no header": "\ufeff1.5,-2,3\r\n4,5.25,6000\r\n",
    "CR": "x,y,z\r1.5,-2,3\r4,5.25,6000\r",
    "tabs": "x\ty\tz\n1.5\t-2\t3\n4\t5.25\t6000\n",
    "bars": "x|y|z\n1.5|-2|3\n4|5.25|6000\n",
    "decimal commas": "x;y;z\n1,5;-2;3\n4;5,25;6000\n",
    "decimal commas, no header": "1,5;-2,0;3,0\n4,0;5,25;6000,0\n",
    "decimal commas in quotes": 'x,y,z\n"1,5",-2,3\n4,"5,25",6000\n',
    "decimal commas and tabs": "1,5\t-2\t3\n4\t5,25\t6000\n",
    "Excel's hint": "sep=;\nx;y;z\n1.5;-2;3\n4;5.25;6000\n",
    "blank rows": "\nx,y,z\n\n1.5,-2,3\n  \n,,\n4,5.25,6000\n,,\n,\n\n",
    "title": "Survey, site Ä\n\nx,y,z\n1.5,-2,3\n4,5.25,6000\n",
    "padded title": "Survey 2024,,\n,,\nx,y,z\n1.5,-2,3\n4,5.25,6000\n",
    "title and no header": "Survey\n1.5,-2,3\n4,5.25,6000\n",
    "comments": "# From: a, b\n# Unit: m\n1.5,-2,3\n4,5.25,6000\n",
    "group names": "Place,,Height\nx,y,z\n1.5,-2,3\n4,5.25,6000\n",
    "spaces": "X , y, Z\n1.5 , \N{MINUS SIGN}2, 3\n4 , 5.25, 6000\n",
    "separator at the end": "x,y,z,\n1.5,-2,3,\n4,5.25,6000,\n",
    "separator at the end, no header": "1.5,-2,3,\n4,5.25,6000,\n",
    "saved index": ",x,y,z\n0,1.5,-2,3\n1,4,5.25,6000\n",
    "R's row names": '"","x","y","z"\n"1",1.5,-2,3\n"2",4,5.25,6000\n',
    "id and label": "ID,x,y,z,label\n7,1.5,-2,3,0\n8,4,5.25,6000,1\n",
    "text and no header": "a,1.5,-2,3\nb,4,5.25,6000\n",
    "text with other separators": 'x,y,z,n\n1.5,-2,3,"1;2;3;4;5;6"\n4,5.25,6000,"a\nb"\n',
    "savetxt": "# x y z\n1.5e+00 -2 3\n4 5.25 6e+03\n",
    "aligned": "   x     y     z\n 1.5    -2     3 \n   4  5.25  6000\n",
    "aligned, no header": "  1.5  -2  3\r\n  4  5.25  6000\r\n",
    "aligned, with quoted text": '1.5  -2    3\t"a, b c"\n4    5.25  6000\t"d"\n',
    "write.table": '"x" "y" "z"\n"1" 1.5 -2 3\n"2" 4 5.25 6000\n',
    "write.table with commas": '"x","y","z"\n"1",1.5,-2,3\n"2",4,5.25,6000\n',
    "write.table with tabs": "x\ty\tz\ns1\t1.5\t-2\t3\ns2\t4\t5.25\t6000\n",
    "UCI": "1.5,-2,3,Iris-setosa\n4,5.25,6000,Iris-virginica\n\n",
    "spaces in text": "when,x,y,z\n2024-01-02 10:00,1.5,-2,3\n1 2 3 4 5 6,4,5.25,6000\n",
    "savetxt with commas": "# x,y,z\n1.5,-2,3\n4,5.25,6000\n",
}


@pytest.mark.parametrize("shape", [NAMED_SHAPE, UNNAMED_SHAPE], ids=["named", "unnamed"])
@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_csv_dialect_gives_clean_points(text, shape):
    assert parse_table(text, shape).points.tolist() == EXPECTED_POINTS


@pytest.mark.parametrize("shape", [NAMED_SHAPE, UNNAMED_SHAPE], ids=["named", "unnamed"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("hello", "has no numbers: line 1 is 'hello'"),
        ("x,y,z\n1,2,3\n\n4,5\n", "line 4 has 2 values, and the header has 3"),
        ("x,y,z\n1,2,3,4\n5,6,7,8\n", "line 2 has 4 values"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 has 2 values; the model takes 3"),
        ("1;2;3\n3,4,5\n6,7,8\n", "line 1 has"),
        ("1,oops,3\n4,5,6\n", "line 1 has 'oops' in column 1"),
        ("x,y,z\nm,m,s\n1,2,3\n", "line 2 has 'm' in column 'x'"),
        ('T\n\nx,y,z,n\n1,2,3,"a\nb"\n\n4,5,6kg,c\n7,8,9,d', "line 7 has '6kg' in column 'z'"),
        ("x,y,z\n1,2,3\nx,y,z\n4,5,6\n", "line 3 has 'x'"),
        ("x,y,z\n1,2,3\nTotal,2,3\n", "line 3 has 'Total'"),
        ("id,x,y,z\na,1,2,3\nb,1,2,4\nTotal,2,4,7\n", "line 4 holds the columns' totals"),
        ('x,y,z,n\n1,2,3,"5 inch\n4,5,6,b\n', "line 2 .* quote"),
        ('x,y,z,n\n1,2,3,"a\n4,5,6,"b\n', "line 2 .* quote"),
        ("x;y;z\n1,5;2,5;3\n1.234;5;6\n", "line 3 has '1.234'.* decimal mark"),
        ("x;y;z\n1.234,5;2;3\n1;2;3", "line 2 has '1.234,5'"),
        ('x,y,z\n"1,234",2,3\n', "line 2 has '1,234'.* thousands or decimals"),
        ("x,y,z,\n" + "1,2,3,\n" * 99 + "1,5,2,3\n", "line 101 has '3' after the last column"),
        ("0,1,2\n1.5,2.5,3.5\n", "line 1 .* may be a header or a point"),
        ("x,y,z\n1,2,3\n".encode("utf-16"), "line 1 is not UTF-8"),
        (b"x,y,z,n\n" + b"1,2,3,a\n" * 99 + b"1,2,3,caf\xe9\n", "line 101 is not UTF-8"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_malformed_csv_error_names_line(text, message, shape):
    with pytest.raises(PointsError, match=message):
        parse_table(text, shape)


def test_blank_lines_of_aligned_file_count_toward_row_limit():
    with pytest.raises(LimitError, match="the limit is 9"):
        read_points(b"1  2  3" + b"\n" * 10**6, CSV, UNNAMED_SHAPE, Limits(rows=9))


def test_header_without_rows_gives_empty_matrix():
    assert parse_table("x,y,z\n").points.shape == (0, 3)
    assert parse_table("x,y,z\n\n\n").points.shape == (0, 3)


def test_numeric_header_matches_feature_names():
    batch = parse_table("500,400\n1,2\n", Shape(2, ("400", "500")))
    assert batch.points.tolist() == [[2, 1]]


def make_spectra_csv(rows, width=3, scale=1, prefix=""):
    values = scale * np.random.default_rng(0).uniform(size=(rows, width))
    return "".join(f"{prefix}{','.join(map(str, row))}\n" for row in values)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("400,410,420\n" + make_spectra_csv(60), "400 410 420"),
        ("450,550,670\n" + make_spectra_csv(60), "450 550 670"),
        ("4000.5,3999.5,3998.5\n" + make_spectra_csv(60), "4000.5 3999.5 3998.5"),
        ("leaf,550,560,570\n" + make_spectra_csv(60, prefix="a,"), "550 560 570"),
        ("id,1,2,5\n" + make_spectra_csv(60, prefix="7,"), "1 2 5"),
        ("Na,K,Ca\n" + make_spectra_csv(60), "Na K Ca"),
        ("NA,K,CA\n" + make_spectra_csv(60), "NA K CA"),
        ("age,height,2020\n" + make_spectra_csv(60), "age height 2020"),
    ],
    ids=lambda value: value[:12],
)
def test_numeric_header_is_detected(text, names):
    batch = parse_table(text, UNNAMED_SHAPE)
    assert (len(batch.points), batch.feature_names) == (60, names.split())


@pytest.mark.parametrize(
    "text",
    [
        "550,560,570\n" + make_spectra_csv(1),
        "400.5,410.2,419.8\n" + make_spectra_csv(60),
        "400,410,420\n" + make_spectra_csv(60, scale=1000),
        "2001,2002,2003\n310,4400,520\n7300,950,2600\n",
        "7157,672,1956\n" + make_spectra_csv(60),
    ],
    ids=["one row", "uneven", "within the range", "years above counts", "gene ids"],
)
def test_header_option_resolves_ambiguous_first_row(text):
    with pytest.raises(PointsError, match=r"line 1 .* may be a header or a point; set header"):
        parse_table(text, UNNAMED_SHAPE)
    rows = [
        len(read_points(text.encode(), CSV, UNNAMED_SHAPE, header=h).points) for h in (True, False)
    ]
    assert rows == [text.count("\n") - 1, text.count("\n")]


@pytest.mark.parametrize("width", [2, 3, 5, 20])
def test_headerless_file_keeps_first_row(width):
    rng = np.random.default_rng(width)
    for rows in [2, 3, 10, 60] * 5:
        normal = rng.normal(size=(rows, width))
        for points in normal, np.exp(normal), rng.integers(1, 6, normal.shape), np.sort(normal):
            text = "\n".join(",".join(map(str, row)) for row in points)
            assert np.array_equal(parse_table(text, Shape(width)).points, points)


@pytest.mark.parametrize(("width", "index"), [(3, True), (10, True), (10, False)])
def test_pandas_default_header_is_detected(width, index):
    points = np.random.default_rng(0).normal(size=(4, width))
    text = pd.DataFrame(points).to_csv(index=index)
    assert np.array_equal(parse_table(text, Shape(width)).points, points)


def test_missing_tokens_in_first_row_are_nan():
    points = parse_table("NA,n/a,null\n,NaN,TRUE\n", UNNAMED_SHAPE).points
    np.testing.assert_array_equal(points, [[np.nan] * 3, [np.nan, np.nan, 1]])


def test_empty_row_is_refused_if_model_allows_missing():
    with pytest.raises(PointsError, match="line 3 has only empty cells"):
        parse_table("x,y,z\n1,2,3\n,,\n4,5,6\n", Shape(3, allows_missing=True))


def test_later_batch_names_line_and_keeps_decimal_mark(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("Title\nx;y;z\n\n" + "1,2500000000;2;3\n" * 70_000 + "1.250;2;3\n")
    batches = read_batches(path, CSV, NAMED_SHAPE)
    first = next(batches)
    with pytest.raises(PointsError, match="line 9 is odd"), first.locate_row_errors():
        raise PointsError("is odd", 5)
    with pytest.raises(PointsError, match=r"line 70004 has '1\.250'"):
        list(batches)


def test_csv_writer_preserves_ids_and_escapes_formulas():
    ids = ["007", "-5", "1e3", "a,b", 'say "hi"', "Zoë", "", "two\nlines"]
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1"]
    file = io.StringIO()
    csv.writer(file).writerows([["=id", *"xyz"], *([text, 1, 2, 3] for text in ids + formulas)])
    batch = parse_table(file.getvalue())
    written = parse_csv_rows(encode_reply(CSV, Reply(batch.points[:, :1], source=batch)))
    assert [row[0] for row in written] == ["'=id", *ids, *(f"'{text}" for text in formulas)]


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(
            st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6),
            st.lists(st.floats(allow_nan=False), min_size=3, max_size=3),
        ),
        min_size=1,
        max_size=5,
    ),
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n"]),
    title=st.booleans(),
)
def test_csv_round_trips_exactly(rows, separator, ending, title):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator=ending, quoting=csv.QUOTE_ALL)
    mark = "," if separator == ";" else "."
    writer.writerows([["My data"], []] * title + [["note", "Z", "y", "x"]])
    writer.writerows([note, *(repr(v).replace(".", mark) for v in point)] for note, point in rows)
    batch = parse_table(file.getvalue())
    assert batch.points.tolist() == [point[::-1] for _, point in rows]
    assert batch.passthrough["note"].to_pylist() == [note for note, _ in rows]


YES_NO_FEATURES = tuple(
    TextFeature(position=index, categories=("no", "yes"), allows_unknown=True) for index in (0, 1)
)


@pytest.mark.parametrize("names", [None, ("a", "b")])
@pytest.mark.parametrize("preamble", ["", "a,b\n", "Survey\n", "Survey\na,b\n"])
def test_first_row_of_categories_is_point(preamble, names):
    shape = Shape(2, names, text_features=YES_NO_FEATURES)
    assert parse_table(preamble + "yes,no\nno,no\n", shape).points.tolist() == [[1, 0], [0, 0]]


def test_first_row_of_partly_known_categories_is_ambiguous():
    with pytest.raises(PointsError, match="line 1 is yes, maybe, which may be a header or a point"):
        parse_table("yes,maybe\nno,no\n", Shape(2, text_features=YES_NO_FEATURES))


def test_first_row_of_missing_values_is_not_title():
    points = parse_table("first,,\nsecond,1,2\n", Shape(2, allows_missing=True)).points
    np.testing.assert_array_equal(points, [[np.nan, np.nan], [1, 2]])


@pytest.mark.parametrize("categories", [(" ?", " Private"), ("?", "Private")])
def test_categories_match_with_or_without_leading_space(categories):
    work = TextFeature(position=1, categories=categories, allows_unknown=True)
    points = parse_table("39, Private, 40\n50, ?, 13\n", Shape(3, text_features=(work,))).points
    assert points.tolist() == [[39, 1, 40], [50, 0, 13]]
