"""One frame gives one answer through every format and every Python interface."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings

from converter import Embedder, PointsError
from converter.bulk import embed_file
from converter.tables import JSON, read_points
from tests.converter.tables.support import (
    FORMAT_BY_NAME,
    convert_to_rows,
    draw_frames,
    fit_category_pipeline,
    make_frame,
    serialize_table,
)
from tests.support import assert_within_bound, compute_expected_embedding


@pytest.fixture(scope="module")
def embedder():
    return Embedder(fit_category_pipeline())


@pytest.fixture(scope="module")
def roll_embedder(converted_roll):
    return Embedder(converted_roll)


def assert_same_answer(embedder, inputs, canonical):
    pipeline = fit_category_pipeline()
    expected = compute_expected_embedding(pipeline, canonical)
    for name, points in inputs.items():
        np.testing.assert_array_equal(
            embedder.validate_points(points), embedder.validate_points(canonical), name
        )
        assert_within_bound(embedder.transform(points), expected, pipeline[-1].embedding_)


def read_formats(embedder, frame, format_names):
    return {
        name: read_points(serialize_table(frame, name), FORMAT_BY_NAME[name], embedder.info).points
        for name in format_names
    }


@settings(max_examples=25)
@given(frames=draw_frames())
def test_frame_gives_one_answer_through_every_format_and_interface(embedder, frames):
    frame, canonical = frames
    reordered, rows = frame.iloc[:, ::-1].assign(note="a"), convert_to_rows(frame)
    european_csv = frame.to_csv(sep=";", decimal=",").encode()
    inputs = {
        "DataFrame": reordered,
        "pyarrow": pa.table(reordered),
        "array": frame.to_numpy(),
        "rows": rows,
        "records": reordered.to_dict("records"),
        "JSON rows": read_points(json.dumps(rows).encode(), JSON, embedder.info).points,
        "decimal comma": read_points(european_csv, FORMAT_BY_NAME["csv"], embedder.info).points,
        **read_formats(embedder, reordered, FORMAT_BY_NAME.keys() - {"npy", "xlsx"}),
    }
    assert_same_answer(embedder, inputs, canonical)


@settings(max_examples=4)  # Each workbook starts a process.
@given(frames=draw_frames())
def test_workbook_gives_same_answer(embedder, frames):
    frame, canonical = (table.iloc[[0, *range(len(table))]].copy() for table in frames)
    for table in frame, canonical:
        table.iloc[0, table.columns.get_loc("city")] = "two\nlines"
    frame["dose"] = frame["dose"].map(
        lambda dose: round(dose, 6) if isinstance(dose, float) else dose
    )
    assert_same_answer(embedder, read_formats(embedder, frame, ["xlsx"]), canonical)


def test_numbers_of_array_are_categories_and_not_codes(embedder):
    array = np.array([[1, np.nan, 2.5, np.nan, 1, 0.5], [2, np.nan, 0.1, np.nan, 0, 1]])
    frame = pd.DataFrame(array, columns=embedder.info.feature_names)
    canonical = frame.astype(object).assign(children=["1", "2"], dose=["2.5", "0.1"])
    inputs = {"array": array, "float32": array.astype("f4"), "pyarrow": pa.table(frame)}
    encoded = embedder.validate_points(array)
    inputs["concatenated codes"] = np.concatenate([encoded[:1], encoded[1:]])
    assert_same_answer(embedder, inputs, canonical)


def test_record_errors_name_their_row(embedder, roll_embedder):
    record = dict.fromkeys(embedder.info.feature_names, 1)
    with pytest.raises(PointsError, match=r"row 1 .* missing columns 'smoker'"):
        embedder.transform([record, {"children": 1}])
    with pytest.raises(PointsError, match=r"row 1 is \[1\]; each row must be a record"):
        embedder.transform([record, [1]])
    with pytest.raises(PointsError, match="no feature names"):
        roll_embedder.transform([{"x": 1, "y": 2, "z": 3}])


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_label_of_frame_does_not_replace_missing_feature(roll_embedder, convert):
    frame = make_frame(2).assign(target=[0, 1])
    expected = roll_embedder.transform(frame.to_numpy()[:, :3])
    np.testing.assert_array_equal(roll_embedder.transform(convert(frame)), expected)
    with pytest.raises(PointsError, match="rename 'target' if it is a feature"):
        roll_embedder.transform(convert(frame.drop(columns="y")))


def test_json_lines_key_may_first_appear_in_later_block(roll_embedder, tmp_path):
    line = '{"point": [1, 2, 3], "note": "%s"}\n' % ("a" * 2**12)
    (tmp_path / "in.jsonl").write_text(line * 1100 + '{"point": [1, 2, 3], "late": 7}\n')
    embed_file(roll_embedder, tmp_path / "in.jsonl", tmp_path / "out.parquet")
    late = pd.read_parquet(tmp_path / "out.parquet")["late"]
    assert (len(late), late.dropna().to_dict()) == (1101, {1100: "7"})
