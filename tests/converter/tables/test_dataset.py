import numpy as np
import pandas as pd
import pytest

from converter.errors import PointsError
from converter.tables import read_dataset

TABLE = pd.DataFrame(
    {
        "Sample ID": [5, 6, 7],
        "a": [1.5, 2, 0],
        "Kind": ["cat", "dog", "cat"],
        "day": pd.date_range("2024-01-01", periods=3),
        "b": [3, 4, 5],
        "patient_id": [1, 1, 2],
        "note": None,
    }
)
WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "csv.gz": lambda table, path: table.to_csv(path, index=False, sep=";", decimal=","),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "parquet": pd.DataFrame.to_parquet,
    "feather": pd.DataFrame.to_feather,
    "json": lambda table, path: table.to_json(path, orient="split", index=False, date_format="iso"),
    "jsonl": lambda table, path: table.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
}


@pytest.fixture
def save_table(tmp_path):
    def save_table(table, suffix="csv"):
        path = tmp_path / f"table.{suffix}"
        if isinstance(table, str):
            path.write_text(table)
        else:
            WRITERS[suffix](table, path)
        return path

    return save_table


@pytest.mark.parametrize("suffix", WRITERS)
def test_dataset_selects_only_numeric_features(save_table, suffix):
    data = read_dataset(save_table(TABLE, suffix))
    assert (data.points.tolist(), data.feature_names) == ([[1.5, 3], [2, 4], [0, 5]], ("a", "b"))
    assert (data.labels.tolist(), data.label_name) == (["cat", "dog", "cat"], "Kind")
    assert (data.ids.tolist(), data.id_name) == (["5", "6", "7"], "Sample ID")
    assert [(column.name, column.role, column.reason) for column in data.left_out] == [
        ("Sample ID", "id", "its name is that of an id"),
        ("Kind", "label", "it holds text"),
        ("day", "other", "it holds dates or times"),
        ("patient_id", "other", "its name is that of an id"),
        ("note", "other", "it is empty"),
    ]


@pytest.mark.parametrize("suffix", WRITERS)
def test_dataset_excludes_numeric_dates_and_row_counters(save_table, suffix):
    rows = np.arange(25)
    kept = {"sales_to_date": rows * 2, "rank": rows[::-1] * 7 % 25 + rows // 24 * 24, "1007_at": 1}
    table = pd.DataFrame({"obs": rows + 1, "orderDate": 19750101 + rows, "timestamp": 1e12, **kept})
    data = read_dataset(save_table(table, suffix))
    assert (data.feature_names, data.id_name) == (tuple(kept), "obs")
    reasons = ["it is an index of the rows", *["its name is that of a date"] * 2]
    assert [column.reason for column in data.left_out] == reasons


def test_dataset_reads_single_column_after_unnamed_index(save_table):
    data = read_dataset(save_table('"","velocity"\n"1",850\n"2",740\n'))
    assert (data.feature_names, data.points.tolist()) == (("velocity",), [[850], [740]])


def test_column_oriented_json_is_refused(tmp_path):
    TABLE[["a", "b"]].to_json(tmp_path / "table.json")
    with pytest.raises(PointsError, match="no 'points', only 'a', 'b'; put the rows there"):
        read_dataset(tmp_path / "table.json")


def test_column_options_override_inferred_roles(save_table):
    data = read_dataset(save_table(TABLE), columns=["B", "patient_id"], label="a", id="day")
    assert (data.points[0].tolist(), data.feature_names) == ([3, 1], ("b", "patient_id"))
    assert (data.labels[0], data.ids[0]) == ("1.5", "2024-01-01")
    data = read_dataset(save_table(TABLE), exclude=["a", "kind"])
    assert (data.feature_names, data.labels) == (("b",), None)


def test_dataset_prefers_named_label_and_unique_text_id(save_table):
    data = read_dataset(save_table(",site,name,x,Target\n0,p,a,1,0\n1,q,b,2,1\n2,p,c,3,1\n"))
    assert (data.feature_names, data.label_name, data.id_name) == (("x",), "Target", "name")


@pytest.mark.parametrize(
    ("text", "lines"),
    [("x,y\n1,2\n3,1\n", ["2", "3"]), ('T\nx,y,n\n1,2,"a\nb"\n\n3,1,"a\nb"', ["3", "6"])],
)
def test_line_numbers_are_default_ids(save_table, text, lines):
    data = read_dataset(save_table(text))
    assert (data.ids.tolist(), data.id_name) == (lines, "line")


@pytest.mark.parametrize("suffix", ["csv", "npy", "json"])
def test_headerless_columns_are_named_by_index(suffix, tmp_path):
    rows, path = [[2, 0, 7], [1, 3, 8]], tmp_path / f"table.{suffix}"
    if suffix == "npy":
        np.save(path, rows)
    else:
        path.write_text(str(rows) if suffix == "json" else "2,0,7\n1,3,8\n")
    data = read_dataset(path, columns=["1", "0"], label="2")
    assert (data.points.tolist(), data.feature_names) == ([[0, 2], [3, 1]], None)
    assert data.labels.tolist() == ["7", "8"]


def test_dataset_reads_uci_and_r_files(save_table):
    data = read_dataset(
        save_table("5.1,3.5,setosa\n4.9,?,setosa\n7,3.2,other\n", "data"), allows_missing=True
    )
    np.testing.assert_array_equal(data.points, [[5.1, 3.5], [4.9, np.nan], [7, 3.2]])
    assert data.labels.tolist() == ["setosa", "setosa", "other"]
    data = read_dataset(save_table('"mpg" "cyl"\n"Mazda RX4" 21 6\n"Datsun 710" 22.8 4\n', "txt"))
    assert (data.feature_names, data.ids.tolist()) == (("mpg", "cyl"), ["Mazda RX4", "Datsun 710"])


@pytest.mark.parametrize("suffix", ["parquet", "feather", "json", "jsonl"])
def test_list_column_holds_dataset_features(save_table, suffix):
    vectors = [[1.5, 2], [3, 4], [5, 6]]
    table = pd.DataFrame({"year": [1, 2, 3], "vector": vectors, "tokens": [[1], [1, 2], []]})
    data = read_dataset(save_table(table.assign(meta=[{"a": 1}] * 3), suffix))
    assert (data.points.tolist(), data.feature_names) == (vectors, None)
    kinds = [(column.name, column.kind) for column in data.left_out]
    assert kinds == [("year", "numbers"), ("tokens", "nested"), ("meta", "nested")]
    with pytest.raises(PointsError, match="'vector', 'other'; name one in columns"):
        read_dataset(save_table(table.assign(other=vectors), suffix))
    with pytest.raises(PointsError, match=r"(row 2|line 3) has 1 value in column 'vector'"):
        read_dataset(save_table(table.assign(vector=[*vectors[:2], [5]]), suffix))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,\n", r"^line 4 has a missing value .* in column 'b'; set impute"),
        ("a,b\nN/A,2\n3,4\n", r"^line 2 has a missing value .* in column 'a'; set impute"),
        ("a,b\n1,oops\n3,4\n5,6\n", "^line 2 has 'oops' in column 'b'"),
        ("a,b\n1,5%\n3,4%\n", "^line 2 has '5%' in column 'b'"),
        ('a,b\n1,"1,200.5"\n3,"4,000.5"\n', "^line 2 has '1,200.5' in column 'b'"),
        ("1,2\ninf,4\n", "^line 2 has infinity in column 0"),
        ("a,a\n1,2\n", "^two columns are named 'a'"),
        ("id\n1\n", "no column to fit on"),
        ("n,a\np,1\nq,2\nTotal,3\n", "^line 4 holds the columns' totals"),
    ],
)
def test_dataset_error_names_cause(save_table, text, message):
    with pytest.raises(PointsError, match=message):
        read_dataset(save_table(text))


def test_dataset_error_lists_every_cause(save_table):
    causes = [
        "missing column 'sort'",
        "line 3 has 'x' in column 'b'",
        "line 4 has '2kg' in column 'a'",
        "line 2 has a missing value .* 2 rows, in 'c', 'd': set impute",
    ]
    with pytest.raises(PointsError, match=".*".join(causes)):
        read_dataset(save_table("a,b,c,d\n1,2,,4\n1,x,3,4\n2kg,2,3,NA\n"), label="sort")
