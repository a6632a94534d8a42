import datetime
import decimal
import gzip
import io
import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from converter.errors import PointsError
from converter.model.info import TextFeature
from converter.tables import (
    LimitError,
    Limits,
    Reply,
    Shape,
    encode_reply,
    find_format_by_media_type,
    format_of_path,
    open_writer,
    read_batches,
    read_points,
)
from tests.converter.tables.support import (
    ARROW_FORMATS,
    FORMAT_BY_NAME,
    deserialize_table,
    make_frame,
    serialize_table,
)

NAMED_SHAPE = Shape(3, ("x", "y", "z"))
SMALL_LIMITS = Limits(unpacked_bytes=2**20)


@pytest.mark.parametrize(
    ("format_name", "rows"),
    [
        *product(FORMAT_BY_NAME, [0, 1]),
        *product(["npy", *ARROW_FORMATS], [70_000]),
        ("csv.gz", 20_000),
        ("jsonl", 3000),
        ("json", 1000),
    ],
)
def test_every_format_gives_same_points(format_name, rows, tmp_path):
    table = make_frame(rows).round(14)  # Excel keeps 15 digits.
    path = tmp_path / "points"
    content = serialize_table(table, format_name)
    if format_name == "jsonl":  # Padding fills a block faster than more rows would.
        content = content.replace(b"\n", b" " * 2000 + b"\n")
    path.write_bytes(content)
    batches = list(read_batches(path, FORMAT_BY_NAME[format_name], NAMED_SHAPE))
    assert len(batches) > (rows > 1 and format_name != "json")
    assert [b.start_row for b in batches[1:]] == [b.start_row + len(b.points) for b in batches[:-1]]
    points = read_points(path.read_bytes(), FORMAT_BY_NAME[format_name], NAMED_SHAPE).points
    assert points.flags.c_contiguous
    np.testing.assert_array_equal(points, table.to_numpy(), strict=True)


@pytest.mark.parametrize("source", ["json", "csv", *ARROW_FORMATS])
@pytest.mark.parametrize("format_name", ["csv", "tsv", "csv.gz", "jsonl", *ARROW_FORMATS])
def test_reply_includes_passthrough_columns(source, format_name):
    table = make_frame(2)[["z", "x", "y"]].assign(note=["a", "b"], isomap0=["c", "d"])
    batch = read_points(serialize_table(table, source), FORMAT_BY_NAME[source], NAMED_SHAPE)
    reply = deserialize_table(
        encode_reply(FORMAT_BY_NAME[format_name], Reply(batch.points, np.array([0.5, 2]), batch)),
        format_name,
    )
    assert reply.columns.tolist()[-6:] == [
        *("note", "isomap0_2", "isomap0", "isomap1", "isomap2", "novelty")
    ]
    assert reply.iloc[:, -6:-4].to_numpy().tolist() == [["a", "c"], ["b", "d"]]
    np.testing.assert_allclose(reply.iloc[:, -4:], np.c_[table[[*"xyz"]], [0.5, 2]], rtol=1e-13)


@pytest.mark.parametrize("format_name", ["json", "npy"])
def test_matrix_writer_concatenates_replies(format_name):
    file, matrix = io.BytesIO(), make_frame(1001).to_numpy()
    with open_writer(file, FORMAT_BY_NAME[format_name]) as write:
        for part in matrix[:1], matrix[1:]:
            write(Reply(part[:, :2], part[:, 2]))
    file.seek(0)
    actual = np.load(file) if format_name == "npy" else np.column_stack([*json.load(file).values()])
    assert np.array_equal(actual, matrix)


@pytest.mark.parametrize("format_name", ARROW_FORMATS)
def test_arrow_types_are_read_and_passed_through(format_name):
    table = {
        "x": pa.array([1, None], pa.int8()),
        "y": [decimal.Decimal("1.5"), decimal.Decimal("2")],
        "z": pa.array([" 3", "4"]).dictionary_encode(),
        "key": [2**62 + 1, 2],
        "day": [datetime.date(2024, 1, 2), None],
        "hash": [b"\xff", b"\x00"],
        "view": pa.array(["=1", "b"], pa.string_view()),
        "nested": [[1], []],
    }
    batch = read_points(
        serialize_table(table, format_name), FORMAT_BY_NAME[format_name], NAMED_SHAPE, SMALL_LIMITS
    )
    np.testing.assert_array_equal(batch.points, [[1, 1.5, 3], [np.nan, 2, 4]])
    reply = Reply(np.zeros((2, 1)), source=batch)
    assert (
        deserialize_table(encode_reply(FORMAT_BY_NAME[format_name], reply), format_name)[
            "key"
        ].tolist()
        == table["key"]
    )
    line = encode_reply(FORMAT_BY_NAME["csv"], reply).splitlines()[1]
    assert line == b'4611686018427387905,"2024-01-02","ff","\'=1",0'


@pytest.mark.parametrize("format_name", ["csv", "parquet"])
def test_unwritable_passthrough_column_is_refused(format_name):
    table = {
        "x": [1],
        "y": [2],
        "z": [3],
        "span": pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
    }
    batch = read_points(serialize_table(table, "arrow"), FORMAT_BY_NAME["arrow"], NAMED_SHAPE)
    with pytest.raises(PointsError, match="an unused column cannot be written"):
        encode_reply(FORMAT_BY_NAME[format_name], Reply(batch.points, source=batch))


def test_dictionary_of_views_is_passed_through():
    kinds = pa.array(["a"], pa.string_view()).dictionary_encode()
    content = serialize_table({"x": [1], "y": [2], "z": [3], "kind": kinds}, "arrow")
    assert read_points(content, FORMAT_BY_NAME["arrow"], NAMED_SHAPE, SMALL_LIMITS).passthrough[
        "kind"
    ].to_pylist() == ["a"]


def test_saved_index_is_not_feature():
    table = make_frame(2).set_axis(pd.Index([7, 3], name="sample"))
    batch = read_points(table.to_parquet(), FORMAT_BY_NAME["parquet"], Shape(3))
    assert batch.passthrough["sample"].to_pylist() == [7, 3]
    with pytest.raises(PointsError, match=r"3 columns of numbers .* the model takes 4"):
        read_points(table.to_parquet(), FORMAT_BY_NAME["parquet"], Shape(4))


@pytest.mark.parametrize("dtype", [">f4", "u1", "?", "f2"])
def test_npy_reader_accepts_real_dtypes(dtype):
    points = read_points(
        serialize_table(np.eye(3, dtype=dtype)[1], "npy"), FORMAT_BY_NAME["npy"], NAMED_SHAPE
    ).points
    assert points.tolist() == [[0, 1, 0]]


class FailingPickle:
    def __reduce__(self):
        return pytest.fail, ("the pickle was loaded",)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[FailingPickle()] * 3]), "holds object, not plain numbers"),
        (np.ones((2, 3), complex), "holds complex128"),
        (np.ones((2, 3, 3)), r"shape \(2, 3, 3\)"),
        (np.ones((2, 4)), "row 0 has 4 values; the model takes 3"),
    ],
)
def test_npy_reader_refuses_other_dtypes_and_shapes(array, message):
    with pytest.raises(PointsError, match=message):
        read_points(serialize_table(array, "npy"), FORMAT_BY_NAME["npy"], NAMED_SHAPE)


@pytest.mark.parametrize("format_name", FORMAT_BY_NAME)
@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(rows=99), "rows"),
        (Limits(columns=2), "columns"),
        (Limits(unpacked_bytes=2000), "unpacks"),
    ],
)
def test_reader_enforces_limits(format_name, limits, message):
    content = serialize_table(make_frame(100), format_name)
    assert (
        len(
            read_points(
                content, FORMAT_BY_NAME[format_name], NAMED_SHAPE, Limits(100, 4, 10_000)
            ).points
        )
        == 100
    )
    with pytest.raises(LimitError, match=message):
        read_points(content, FORMAT_BY_NAME[format_name], NAMED_SHAPE, limits)


def make_repeated_column(text, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])


@pytest.mark.parametrize("format_name", ARROW_FORMATS)
@pytest.mark.parametrize(
    "text",
    [lambda: ["a" * 2**24], lambda: make_repeated_column("a" * 2**16, 2**12)],
    ids=["long", "repeated"],
)
def test_size_limit_applies_before_decompression(format_name, text):
    notes = text()
    content = serialize_table(
        {"note": notes, **dict.fromkeys("xyz", np.zeros(len(notes)))}, format_name
    )
    assert len(content) < 10_000
    assert measure_peak_bytes_of_refusal(content, format_name) < 2**22


def test_parquet_size_check_ignores_false_footer():
    def encode_varint(number):
        return bytes(number >> shift & 127 | 128 * (shift < 21) for shift in range(0, 28, 7))

    def read_declared_size(content):
        return pq.read_metadata(io.BytesIO(content)).row_group(0).column(0).total_uncompressed_size

    content = serialize_table({"note": ["a" * 2**24], **{name: [0] for name in "xyz"}}, "parquet")
    forged = content.replace(encode_varint(2 * read_declared_size(content)), encode_varint(2 * 100))
    assert read_declared_size(forged) == 100
    assert measure_peak_bytes_of_refusal(forged, "parquet") < 2**22


@pytest.mark.parametrize(
    "options",
    [{"data_page_version": "1.0"}, {"write_page_checksum": True}, {"write_page_index": True}],
)
def test_parquet_size_check_accepts_many_pages(options):
    table = make_frame(3000).assign(note="a")
    content = table.to_parquet(row_group_size=2000, data_page_size=100, **options)
    assert (
        len(read_points(content, FORMAT_BY_NAME["parquet"], NAMED_SHAPE, SMALL_LIMITS).points)
        == 3000
    )


def measure_peak_bytes_of_refusal(content, format_name, pools=[]):  # noqa: B006 (a pool must outlive its buffers)
    default_pool = pa.default_memory_pool()
    pools.append(pa.proxy_memory_pool(default_pool))
    pa.set_memory_pool(pools[-1])
    try:
        with pytest.raises(LimitError, match="unpacks to at least"):
            read_points(content, FORMAT_BY_NAME[format_name], NAMED_SHAPE, SMALL_LIMITS)
    finally:
        pa.set_memory_pool(default_pool)
    return pools[-1].max_memory()


@pytest.mark.parametrize("format_name", FORMAT_BY_NAME)
def test_corrupt_file_gives_points_or_points_error(format_name):
    table = (
        make_frame(5)
        if format_name == "npy"
        else make_frame(5).assign(note=pd.Categorical([*"abcab"]))
    )
    content, rng = serialize_table(table, format_name), np.random.default_rng(0)
    if format_name not in ("csv", "tsv"):
        with pytest.raises(PointsError, match=r"cannot be read|not valid|declares|not one JSON"):
            read_points(content[:-20], FORMAT_BY_NAME[format_name], NAMED_SHAPE, SMALL_LIMITS)
    for _ in range(3 if format_name == "xlsx" else 200):
        corrupted = bytearray(content)
        corrupted[rng.integers(len(content))] = rng.integers(256)
        with suppress(PointsError):
            batch = read_points(
                bytes(corrupted), FORMAT_BY_NAME[format_name], NAMED_SHAPE, SMALL_LIMITS
            )
            assert batch.points.shape[1] == 3
            assert encode_reply(FORMAT_BY_NAME["csv"], Reply(batch.points, source=batch))


def test_formats_are_found_by_media_type_and_suffix():
    assert find_format_by_media_type("Text/CSV; charset=utf-8") is format_of_path("a.b.CSV")
    assert format_of_path("a.2024.Data.GZ") is FORMAT_BY_NAME["csv.gz"]
    assert find_format_by_media_type("image/png") is None
    with pytest.raises(PointsError, match=r"'a\.png\.gz' .* use one of \.json, \.csv"):
        format_of_path("a.png.gz")


def test_json_reader_does_not_import_pyarrow():
    script = (
        "import sys; from converter.tables import *;"
        "read_points(b'[[1]]', JSON, Shape(1)); sys.exit('pyarrow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


PREDICTION_REPLY = Reply(
    None,
    predictions=np.array(["=a", "long"], object),
    probabilities=np.array([[0.75, 0.25], [0, 1]]),
    classes=("=a", "long"),
)


@pytest.mark.parametrize("format_name", ["csv", *ARROW_FORMATS])
def test_table_writer_gives_prediction_columns(format_name):
    assert deserialize_table(
        encode_reply(FORMAT_BY_NAME[format_name], PREDICTION_REPLY), format_name
    ).to_dict("list") == {
        "prediction": ["'=a" if format_name == "csv" else "=a", "long"],
        "probability_=a": [0.75, 0],
        "probability_long": [0.25, 1],
    }


def test_json_and_npy_writers_give_predictions():
    assert json.loads(encode_reply(FORMAT_BY_NAME["json"], PREDICTION_REPLY)) == {
        "predictions": ["=a", "long"],
        "probabilities": [[0.75, 0.25], [0, 1]],
        "classes": ["=a", "long"],
    }
    records = np.load(io.BytesIO(encode_reply(FORMAT_BY_NAME["npy"], PREDICTION_REPLY)))
    assert records.tolist() == [("=a", 0.75, 0.25), ("long", 0, 1)]
    with open_writer(file := io.BytesIO(), FORMAT_BY_NAME["npy"]) as write:
        for label in PREDICTION_REPLY.classes:
            write(Reply(None, predictions=np.array([label]), classes=PREDICTION_REPLY.classes))
    assert np.load(io.BytesIO(file.getvalue())).tolist() == ["=a", "long"]


KIND_FEATURE = TextFeature(position=0, categories=("None", "a", "b"), allows_unknown=False)
MIXED_SHAPE = Shape(2, ("kind", "x"), text_features=(KIND_FEATURE,))
TEXT_FORMATS = ["json", "jsonl", "csv", "xlsx", *ARROW_FORMATS]


@pytest.mark.parametrize("format_name", TEXT_FORMATS)
def test_text_features_are_encoded(format_name):
    table = pd.DataFrame({"x": [1.5, 2, 3, 4], "id": [*"pqrs"], "kind": ["b", None, "None", "b"]})
    batch = read_points(
        serialize_table(table, format_name), FORMAT_BY_NAME[format_name], MIXED_SHAPE
    )
    np.testing.assert_array_equal(batch.points, [[2, 1.5], [np.nan, 2], [0, 3], [2, 4]])
    assert "kind" not in batch.passthrough


@pytest.mark.parametrize("format_name", ["json", "csv", "parquet"])
def test_unknown_category_is_refused_unless_allowed(format_name):
    content = serialize_table(pd.DataFrame({"kind": ["a", "a", "B"], "x": [1, 2, 3]}), format_name)
    location = "line 4" if format_name == "csv" else "row 2"
    with pytest.raises(
        PointsError, match=f"{location} has 'B' in column 'kind'.* 'None', 'a', 'b'"
    ):
        read_points(content, FORMAT_BY_NAME[format_name], MIXED_SHAPE)
    lenient = replace(
        MIXED_SHAPE, text_features=(KIND_FEATURE.model_copy(update={"allows_unknown": True}),)
    )
    assert read_points(content, FORMAT_BY_NAME[format_name], lenient).points[:, 0].tolist() == [
        1,
        1,
        -1,
    ]


def test_text_features_are_selected_by_position():
    for format_name, content in ("json", b'[["b", 1], [null, 2]]'), ("csv", b"b, 1\nNA, 2\n"):
        points = read_points(
            content, FORMAT_BY_NAME[format_name], replace(MIXED_SHAPE, feature_names=None)
        ).points
        np.testing.assert_array_equal(points, [[2, 1], [np.nan, 2]])
    with pytest.raises(PointsError, match="the model takes text"):
        read_points(serialize_table(np.eye(2), "npy"), FORMAT_BY_NAME["npy"], MIXED_SHAPE)


@pytest.mark.parametrize("format_name", ["json", "jsonl", *ARROW_FORMATS])
def test_list_column_holds_points(format_name):
    def parse_table(shape, **columns):
        return read_points(
            serialize_table(pd.DataFrame(columns), format_name),
            FORMAT_BY_NAME[format_name],
            shape,
            SMALL_LIMITS,
        )

    vectors = [[1.0, 2, 3], [4.0, 5, 6]]
    for shape in Shape(3), NAMED_SHAPE:
        batch = parse_table(shape, id=["a", "b"], year=[1, 2], vector=vectors, tokens=[[1], [2, 3]])
        assert (batch.points.tolist(), list(batch.passthrough)) == (vectors, ["id", "year"])
    with pytest.raises(PointsError, match=r"(row 2|line 3) has 1 value"):
        parse_table(Shape(3), vector=[*vectors, [7.0]])
    with pytest.raises(PointsError, match="may be the lists in 'title', 'body'"):
        parse_table(Shape(3), title=vectors, body=vectors)
    with pytest.raises(PointsError, match="'vector' holds lists of 3"):
        parse_table(Shape(4), vector=vectors)


@pytest.mark.parametrize("format_name", ARROW_FORMATS)
def test_constant_lists_are_refused_before_decompression(format_name):
    lists = pa.FixedSizeListArray.from_arrays(np.zeros(2**22), 2**10).cast(pa.list_(pa.float64()))
    assert (
        measure_peak_bytes_of_refusal(serialize_table({"vector": lists}, format_name), format_name)
        < 2**22
    )


@pytest.mark.parametrize("format_name", ARROW_FORMATS)
def test_named_range_index_is_passed_through(format_name):
    table = pa.table(make_frame(3).set_axis(pd.RangeIndex(101, 104, name="id")))
    assert table.column_names == [*"xyz"]
    batch = read_points(serialize_table(table, format_name), FORMAT_BY_NAME[format_name], Shape(3))
    assert batch.passthrough["id"].to_pylist() == [101, 102, 103]
    assert not read_points(
        serialize_table(table[1:], format_name), FORMAT_BY_NAME[format_name], Shape(3)
    ).passthrough


def test_json_lines_errors_name_line_and_keys_may_be_added():
    def parse_table(*lines):
        return read_points("\r\n".join(lines).encode(), FORMAT_BY_NAME["jsonl"], Shape(1, ("x",)))

    for line in '{"x": 2', '{"x": 2}, {"x": 3}', "2":
        with pytest.raises(PointsError, match="line 3 is not one JSON record"):
            parse_table('{"x": 1}', "", line)
    padding = " " * 2**22  # Ends the block of lines.
    batch = parse_table('{"x": 1}' + padding, '{"x": 2, "n": "a"}' + padding, '{"x": 3}')
    assert batch.passthrough == {"n": [None, "a", None]}
    with pytest.raises(PointsError, match='line 3 has "b" in column'):
        parse_table('{"x": 1}' + padding, "", '{"x": "b"}')


def make_workbook(**cells):
    book = openpyxl.Workbook()
    for address, value in cells.items():
        book.active[address] = value
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_sheet_is_read_like_csv():
    cells = {"B1": "Survey", "B3": "id", "C3": 400, "B4": 7, "C4": 0.5, "B5": "a\nb", "C5": True}
    batch = read_points(make_workbook(**cells), FORMAT_BY_NAME["xlsx"], Shape(1, ("400",)))
    assert (batch.points.tolist(), batch.passthrough["id"].to_pylist()) == (
        [[0.5], [1]],
        ["7", "a\nb"],
    )
    with pytest.raises(PointsError, match="line 6 has '#DIV/0!' in column '400'"):
        read_points(
            make_workbook(**cells, C6="#DIV/0!"), FORMAT_BY_NAME["xlsx"], Shape(1, ("400",))
        )


def test_single_column_sheet_is_skipped():
    with pd.ExcelWriter(file := io.BytesIO(), "openpyxl") as book:
        pd.Series(["Survey", "2024"]).to_excel(book, sheet_name="Read me", index=False)
        make_frame(2).to_excel(book, sheet_name="Data")
    assert read_points(file.getvalue(), FORMAT_BY_NAME["xlsx"], NAMED_SHAPE).points.shape == (2, 3)


def test_sheet_with_distant_cell_is_refused():
    with pytest.raises(LimitError, match="the sheet unpacks to more than"):
        read_points(
            make_workbook(A1=1, CV500000=2), FORMAT_BY_NAME["xlsx"], NAMED_SHAPE, SMALL_LIMITS
        )


@pytest.mark.parametrize("format_name", ["csv.gz", "jsonl.gz"])
def test_gzip_limit_applies_during_decompression(format_name):
    content = gzip.compress(b"\n" * 2**23)
    for limits, message in (
        (SMALL_LIMITS, "unpacks to at least 2,097,152"),
        (Limits(rows=9), "limit is 9"),
    ):
        with pytest.raises(LimitError, match=message):
            read_points(content, FORMAT_BY_NAME[format_name], NAMED_SHAPE, limits)


def test_decompressed_temporary_file_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (path := tmp_path / "points").write_bytes(serialize_table(make_frame(2), "csv.gz"))
    batch = read_points(path, FORMAT_BY_NAME["csv.gz"], NAMED_SHAPE)
    assert batch.line_finder(1) == 3
    del batch
    assert list(tmp_path.iterdir()) == [path]
