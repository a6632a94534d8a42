import numpy as np
import pandas as pd
import pytest

from converter import IsomapError, ModelError, PointsError
from converter.bulk import embed_file
from tests.support import assert_within_bound


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npy"])
def test_embed_file_preserves_row_order_and_ids(suffix, embedder, roll, table, tmp_path):
    points, output_path = tmp_path / f"in.{suffix}", tmp_path / "out.parquet"
    if suffix == "npy":
        np.save(points, table[[*"xyz"]])
    else:
        getattr(table, f"to_{suffix}")(points, index=False)
    reports = []

    def record_progress(completed_rows, total_rows):
        reports.append((completed_rows, total_rows, output_path.exists()))

    assert embed_file(embedder, points, output_path, progress=record_progress) == len(table)
    result = pd.read_parquet(output_path)
    if suffix != "npy":
        assert result.pop("id").astype(int).tolist() == table["id"].tolist()
    sample = table[[*"xyz"]].to_numpy()[::101]
    assert_within_bound(result.to_numpy()[::101], roll.transform(sample), roll.embedding_)
    assert len(reports) > 2
    assert reports[-1] == (len(table), pytest.approx(len(table), rel=0.1), False)


@pytest.mark.parametrize("suffix", ["csv.gz", "jsonl", "xlsx"])
def test_embed_file_predicts_from_text_columns(suffix, classifier, penguins, tmp_path):
    (pipeline, embedder), points = classifier, tmp_path / f"in.{suffix}"
    if suffix == "jsonl":
        penguins.to_json(points, orient="records", lines=True)
    else:
        (penguins.to_excel if suffix == "xlsx" else penguins.to_csv)(points, index=False)
    embed_file(embedder, points, tmp_path / "out.csv.gz", probabilities=True)
    result = pd.read_csv(tmp_path / "out.csv.gz")
    assert result["id"].equals(penguins["id"])
    assert result["prediction"].tolist() == pipeline.predict(penguins).tolist()
    actual = result[[f"probability_{name}" for name in pipeline.classes_]]
    np.testing.assert_allclose(actual, pipeline.predict_proba(penguins), atol=1e-4)
    assert_within_bound(
        result[["isomap0", "isomap1"]], pipeline[:-1].transform(penguins), pipeline[1].embedding_
    )


def test_unsupported_output_is_rejected_before_reading(embedder, tmp_path):
    with pytest.raises(ModelError, match="has no predictor"):
        embed_file(embedder, tmp_path / "absent.csv", tmp_path / "out.csv", predict=True)
    with pytest.raises(PointsError, match="xlsx can be read but not written"):
        embed_file(embedder, tmp_path / "absent.parquet", tmp_path / "out.xlsx")


@pytest.mark.parametrize(("header", "rows"), [(True, 1), (False, 2)])
def test_header_option_controls_numeric_first_row(header, rows, embedder, tmp_path):
    (tmp_path / "in.csv").write_text("400,500,600\n1,2,3\n")
    assert embed_file(embedder, tmp_path / "in.csv", tmp_path / "out.csv", header=header) == rows


def test_invalid_row_is_named_and_existing_output_kept(embedder, tmp_path):
    (tmp_path / "in.csv").write_text("x,y,z\n\n" + "1.000000000000,2,3\n" * 60_000 + "1,,3\n")
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(PointsError, match=r"^line 60003 .*NaN"):
        embed_file(embedder, tmp_path / "in.csv", tmp_path / "out.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "old"


def test_output_cannot_replace_input(embedder, tmp_path):
    (tmp_path / "in.csv").write_text("1,2,3\n")
    with pytest.raises(IsomapError, match="would replace"):
        embed_file(embedder, tmp_path / "in.csv", tmp_path / "." / "in.csv")
    assert (tmp_path / "in.csv").read_text() == "1,2,3\n"


def test_empty_table_gives_header_only(embedder, tmp_path):
    (tmp_path / "in.csv").write_text("id,x,y,z\n")
    assert embed_file(embedder, tmp_path / "in.csv", tmp_path / "out.csv", novelty=True) == 0
    assert (tmp_path / "out.csv").read_text() == '"id","isomap0","isomap1","novelty"\n'


def test_dataset_keeps_order_and_partition_columns(embedder, table, tmp_path):
    small = table[:24].assign(site=[f"a/{i // 2}" for i in range(24)])
    for site, rows in small.groupby("site"):
        directory = tmp_path / "in" / f"site={site.replace('/', '%2F')}"
        directory.mkdir(parents=True)
        rows.drop(columns="site").to_parquet(directory / "part", index=False)
    (tmp_path / "in" / "_SUCCESS").touch()
    embed_file(embedder, tmp_path / "in", tmp_path / "out.csv")
    result = pd.read_csv(tmp_path / "out.csv")
    assert result[["id", "site"]].equals(small[["id", "site"]])


@pytest.mark.parametrize(
    ("modify_rows", "message"),
    [
        (lambda rows: rows[["y", "x", "z", "id"]], "same columns, in the same order"),
        (lambda rows: rows.drop(columns="id"), "the columns change from 'id: int64'"),
        (lambda rows: rows.assign(x=[1, np.inf]), r"^'b\.parquet': row 1 "),
    ],
)
def test_inconsistent_file_in_dataset_is_rejected(modify_rows, message, embedder, table, tmp_path):
    (tmp_path / "in").mkdir()
    table[:2].to_parquet(tmp_path / "in" / "a.parquet")
    modify_rows(table[:2]).to_parquet(tmp_path / "in" / "b.parquet")
    with pytest.raises(PointsError, match=message):
        embed_file(embedder, tmp_path / "in", tmp_path / "out.parquet")
