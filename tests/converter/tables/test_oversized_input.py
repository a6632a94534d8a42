"""One huge line, cell or value is refused before it is turned into Python objects."""

import gzip
import io
import tracemalloc

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from converter.tables import LimitError, Shape, format_of_path, read_dataset, read_points

SHAPE = Shape(2, ("x", "y"))
MEBIBYTE = 2**20


def measure_peak_bytes_of_refusal(content, suffix, message):
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match=message):
            read_points(content, format_of_path(f"table.{suffix}"), SHAPE)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "csv", "csv.gz"])
def test_huge_line_is_refused_without_being_read_whole(suffix):
    first_line = b'{"x": 1, "y": 2}\n{"x": [' if "jsonl" in suffix else b"x,y\n"
    content = first_line + b"1.5," * (16 * MEBIBYTE)
    if suffix.endswith(".gz"):
        content = gzip.compress(content, 1)
    peak_bytes = measure_peak_bytes_of_refusal(content, suffix, "line 2 is longer than the limit")
    assert peak_bytes < 48 * MEBIBYTE


def test_huge_json_line_is_refused_for_fitting(tmp_path):
    (path := tmp_path / "table.jsonl").write_bytes(b'{"x": [' + b"1," * (5 * MEBIBYTE) + b"1]}")
    with pytest.raises(LimitError, match="line 1 is longer than the limit"):
        read_dataset(path)


@pytest.mark.parametrize("separator", [b",", b" ", b"  ", b'","'])
def test_csv_line_with_too_many_cells_is_refused_before_it_is_split(separator):
    content = (b"12" + separator) * MEBIBYTE
    assert measure_peak_bytes_of_refusal(content, "csv", "columns") < 40 * MEBIBYTE


@pytest.mark.parametrize("template", [b"[%b]", b'{"points": [%b]}', b'{"points": %b}'])
def test_json_record_with_huge_list_is_refused(template):
    content = template % (b'{"x": 1, "y": 2, "z": [' + b"1.5," * (3 * MEBIBYTE) + b"1]}")
    peak_bytes = measure_peak_bytes_of_refusal(content, "json", "row 0 is larger than the limit")
    assert peak_bytes < 2 * len(content)


@pytest.mark.parametrize(
    ("suffix", "write_table"), [("parquet", pq.write_table), ("feather", feather.write_feather)]
)
def test_huge_arrow_cell_is_refused(suffix, write_table):
    write_table(pa.table({"x": [1, 2], "y": ["1", "1" * 9 * MEBIBYTE]}), file := io.BytesIO())
    with pytest.raises(LimitError, match="row 1 has a value in column 'y' that is longer"):
        read_points(file.getvalue(), format_of_path(f"table.{suffix}"), SHAPE)
