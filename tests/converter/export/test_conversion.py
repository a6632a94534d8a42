"""The files that conversion writes, and the models that it rejects."""

import copy
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import onnx
import onnxruntime
import pytest
from sklearn.manifold import Isomap

from converter import Embedder, ModelError, convert, to_onnx
from converter.export import conversion
from converter.graph import build_graph
from converter.runtime.probes import verify_session
from tests.manifolds import make_roll
from tests.support import assert_within_bound


def open_plain_session(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def iterate_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iterate_nodes(attribute.g)


@pytest.fixture(scope="module")
def roll_proto(roll):
    return to_onnx(roll)


@pytest.fixture(scope="module")
def three_component_isomap():
    return Isomap(n_neighbors=10, n_components=3).fit(make_roll(150))


def test_graph_is_standard_and_runs_in_plain_onnxruntime(roll, roll_proto, capfd):
    points = make_roll(500, seed=2) * np.geomspace(1, 50, 500)[:, None]
    onnx.checker.check_model(roll_proto, full_check=True)
    # A node may call a function that the file itself defines, in standard operators.
    functions = {(function.domain, function.name) for function in roll_proto.functions}
    for graph in roll_proto.graph, *roll_proto.functions:
        for node in iterate_nodes(graph):
            assert node.domain == "" or (node.domain, node.op_type) in functions
    session, expected = open_plain_session(roll_proto), roll.transform(points)
    assert [graph_input.name for graph_input in session.get_inputs()] == ["points"]
    for row_count in 0, 1, 500:
        actual = session.run(None, {"points": points[:row_count]})[0]
        assert_within_bound(actual, expected[:row_count], roll.embedding_)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("radius", [None, 6])
def test_graph_returns_nan_for_row_without_embedding(radius, roll_proto):
    training, proto = make_roll(300), roll_proto
    invalid_rows = [[np.nan, 0, 0], [0, np.inf, 0], [1e300, 0, 0]]
    if radius is not None:
        proto = to_onnx(Isomap(n_neighbors=None, radius=radius).fit(training))
        invalid_rows.append([99, 0, 0])
    session = open_plain_session(proto)
    for valid_count in 1, 300:
        actual = session.run(None, {"points": np.vstack([invalid_rows, training[:valid_count]])})[0]
        assert np.isnan(actual[: len(invalid_rows)]).all()
        assert np.isfinite(actual[len(invalid_rows) :]).all()


def test_to_onnx_is_deterministic(roll, roll_proto):
    assert to_onnx(roll) == roll_proto


def test_convert_records_error_and_probes(roll, tmp_path):
    info = convert(roll, tmp_path / "roll.onnx")
    assert 0 < info.verified_error < 2e-5
    assert Embedder(tmp_path / "roll.onnx").info == info
    assert 0 < verify_session(open_plain_session(onnx.load(tmp_path / "roll.onnx"))) < 2e-5


def test_convert_rejects_inaccurate_graph_and_keeps_existing_file(roll, tmp_path, monkeypatch):
    def build_inaccurate_graph(model, dtype):
        return build_graph(replace(model, geodesics=model.geodesics * 1.001), dtype)

    monkeypatch.setattr(conversion, "build_graph", build_inaccurate_graph)
    (tmp_path / "roll.onnx").write_text("old")
    with pytest.raises(ModelError, match="differs from scikit-learn"):
        convert(roll, tmp_path / "roll.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_to_onnx_rejects_inconsistent_training_points(roll):
    modified = copy.deepcopy(roll)
    modified.nbrs_.fit(roll.nbrs_._fit_X[::-1] * [1, 3, 1])
    modified.dist_matrix_ = roll.dist_matrix_[::-1]
    with pytest.raises(ModelError, match="embedding_ does not follow"):
        to_onnx(modified)


@pytest.mark.parametrize("factor", [-0.5, -1, 1.2])
@pytest.mark.parametrize("component", [0, 1, 2])
def test_to_onnx_rejects_inconsistent_component(three_component_isomap, component, factor):
    modified = copy.deepcopy(three_component_isomap)
    modified.embedding_[:, component] *= factor
    with pytest.raises(ModelError, match=f"component {component} of the model's embedding_"):
        to_onnx(modified)


def test_model_over_protobuf_limit_uses_external_data(roll, roll_points, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "ONE_FILE_BYTES", 100_000)
    with pytest.raises(ModelError, match="limit of 2 GB"):
        to_onnx(roll)
    convert(roll, tmp_path / "roll.onnx")
    conversion.pack_model(tmp_path / "roll.onnx", tmp_path / "roll.zip")
    with zipfile.ZipFile(tmp_path / "roll.zip") as archive:
        assert archive.namelist() == ["roll.onnx", "roll.onnx.data"]
        archive.extractall(tmp_path / "extracted")
    actual = Embedder(tmp_path / "extracted" / "roll.onnx").transform(roll_points)
    assert_within_bound(actual, roll.transform(roll_points), roll.embedding_)


def test_convert_command_writes_graph_and_validates_output_path(roll, roll_points, tmp_path):
    def run_convert(output):
        executable = Path(sys.executable).with_name("isomap")
        command = [executable, "convert", "roll.joblib", "-o", output]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    joblib.dump(roll, tmp_path / "roll.joblib")
    assert run_convert("roll.onnx").stdout.startswith("roll.onnx: 400 training points")
    actual = Embedder(tmp_path / "roll.onnx").transform(roll_points)
    assert_within_bound(actual, roll.transform(roll_points), roll.embedding_)
    assert "would overwrite or lie inside the input" in run_convert("./roll.joblib").stderr
    assert "does not exist" in run_convert("none/roll.onnx").stderr
