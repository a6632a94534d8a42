import joblib
import numpy as np
import pandas as pd
from click.testing import CliRunner
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from app.cli import main
from converter import Embedder
from tests.app.cli.test_embed import run_embed
from tests.neighbors import assert_neighbors_match_sklearn


def test_convert_joins_several_files_into_one_pipeline(tmp_path):
    answers = np.random.default_rng(0).integers(1, 5, (150, 5)).astype(float)
    pipeline = make_pipeline(MaxAbsScaler(), Isomap(n_neighbors=10), LogisticRegression())
    pipeline.fit(answers[:100], answers[:100, 0] > 2)
    files = [joblib.dump(step, tmp_path / name)[0] for name, step in pipeline.steps]
    result = CliRunner().invoke(main, ["convert", *files, "-o", str(tmp_path / "out.onnx")])
    assert result.exit_code == 0, result.output
    embedder = Embedder(tmp_path / "out.onnx")
    assert "LogisticRegression adds the outputs: prediction, probabilities" in result.output
    assert f"About {embedder.info.tied_share:.0%} of rows have tied neighbours" in result.output
    assert embedder.predict(answers[100:]).tolist() == pipeline.predict(answers[100:]).tolist()


def test_converted_labels_appear_in_bulk_neighbors(roll, roll_points, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    joblib.dump(roll, "roll.joblib")
    table = pd.DataFrame({"name": [f"n{row}" for row in range(400)], "turn": np.arange(400) % 3})
    table.to_csv("rows.csv", index=False)
    arguments = ["convert", "roll.joblib", "-o", "roll.onnx", "--label", "turn"]
    assert "require --labels" in CliRunner().invoke(main, arguments).output
    result = CliRunner().invoke(main, [*arguments, "--labels", "rows.csv"])
    assert result.exit_code == 0, result.output
    np.save("in.npy", roll_points)
    assert run_embed("roll.onnx", "in.npy", "-o", "out.csv", "--neighbors", 3).exit_code == 0
    output = pd.read_csv("out.csv")
    distances, indices, ids, labels = (
        output.filter(regex=f"_{name}$").to_numpy() for name in ("distance", "index", "id", "label")
    )
    assert_neighbors_match_sklearn(roll, roll_points, distances, indices, 3)
    assert (ids == table["name"].to_numpy()[indices]).all()
    assert (labels == indices % 3).all()
