import pytest

from converter.tables.annotations import read_annotations

IDS, LABELS = ["007", "008", "009"], ["Iris setosa", "other", "Iris setosa"]


@pytest.mark.parametrize(
    ("text", "options", "ids", "labels"),
    [
        ("x,id,kind\n1,007,Iris setosa\nn/a,008,other\n2,009,Iris setosa\n", {}, IDS, LABELS),
        ("kind\nIris setosa\nother\nIris setosa\n", {}, None, LABELS),
        ("Iris setosa\nother\nIris setosa\n", {"header": False}, None, LABELS),
        (",kind\nab,Iris setosa\ncd,other\nef,Iris setosa\n", {}, ["ab", "cd", "ef"], LABELS),
        ("name\nab\ncd\nef\n", {}, ["ab", "cd", "ef"], None),
        ("digit\n7\n1\n7\n", {}, None, ["7", "1", "7"]),
        ("007;5\n008;3\n009;5\n", {"id": "0", "label": "1"}, IDS, ["5", "3", "5"]),
    ],
)
def test_read_annotations_finds_ids_and_labels(tmp_path, text, options, ids, labels):
    (path := tmp_path / "rows.csv").write_text(text)
    result = read_annotations(path, **options)
    actual = [None if column is None else column.tolist() for column in (result.ids, result.labels)]
    assert actual == [ids, labels]
