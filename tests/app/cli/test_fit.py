"""`isomap fit`, `isomap sweep` and `isomap diagnose`."""

import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.manifold import Isomap

from app.cli import main
from converter import Embedder
from converter.reading import read_model
from tests import manifolds
from tests.support import assert_within_bound

POINTS, UNSEEN = np.split(manifolds.make_roll(620), [600])
TABLE = pd.DataFrame(POINTS, columns=list("xyz")).assign(kind=["a", "=b"] * 300)
CSV = TABLE.to_csv(index=False).encode()


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def reference():
    return Isomap(n_neighbors=6).fit(POINTS)


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(CSV)
    return path


@pytest.mark.parametrize("name", ["model.isomap", "model.onnx"])
def test_fit_writes_a_model_that_matches_sklearn(data, reference, name):
    result = run_command(
        "fit", data, "-o", data.with_name(name), "--neighbors", 6, "--columns", "x, y,z"
    )
    assert "Intrinsic dimension: 2" in result.stdout
    assert {path.name for path in data.parent.iterdir()} == {"data.csv", name}
    embedded = Embedder(data.with_name(name)).transform(UNSEEN)
    assert_within_bound(embedded, reference.transform(UNSEEN), reference.embedding_)


def test_fit_stores_labels_and_prints_warnings(data):
    model_path = data.with_name("model.isomap")
    result = run_command(
        "fit", data, "-o", model_path, "--label", "kind", "--radius", 1.5, "--landmarks", 40
    )
    assert "Warning: Every row is kept" in result.stdout
    model = read_model(model_path)
    assert (model.label_name, model.labels.tolist()) == ("kind", TABLE.kind.tolist())
    report = json.loads(run_command("diagnose", model_path, "--json").stdout)
    assert sum(report["part_sizes"]) == 600


def test_fit_lists_excluded_columns_and_writes_the_embedding(data, reference):
    TABLE.assign(plant_id=TABLE.index + 100).to_csv(data, index=False)
    table = data.with_name("map.parquet")
    result = run_command(
        "fit", data, "-o", data.with_name("m"), "--neighbors", 6, "--embedding", table
    )
    assert "'plant_id': its name is that of an id; kept as the id" in result.stdout
    written = pd.read_parquet(table)
    assert written.iloc[1, :2].to_dict() == {"plant_id": "101", "kind": "=b"}
    assert_within_bound(written.iloc[:, 2:], reference.embedding_, reference.embedding_)


@pytest.mark.parametrize(("flag", "row_count"), [("--header", 599), ("--no-header", 600)])
def test_fit_obeys_the_header_flag(data, flag, row_count):
    np.savetxt(data, POINTS)
    result = run_command("fit", data, "-o", data.with_name("m"), flag, "--landmarks", 20, "--json")
    assert sum(json.loads(result.stdout)["part_sizes"]) == row_count


def test_sweep_recommends_a_neighbor_count(data):
    result = run_command("sweep", data, "--label", "kind", "--values", "2,6,30")
    assert "Use --neighbors 6. " in result.stdout


@pytest.mark.parametrize(
    ("output_name", "options", "message"),
    [
        ("model.isomap", ["--columns", "kind"], "line 2 has 'a' in column 'kind'"),
        ("model.isomap", ["--components", "0"], "--components is '0'"),
        ("model.isomap", ["--neighbors", "5", "--radius", "2.5"], "radius=2.5"),
        ("absent/model.isomap", [], "does not exist"),
        ("data.csv", ["--label", "kind"], "would overwrite or lie inside the input"),
        ("model.isomap", ["--embedding", "e.xlsx"], "xlsx can be read but not written"),
    ],
)
def test_fit_rejects_invalid_arguments(data, output_name, options, message):
    result = run_command("fit", data, "-o", data.parent / output_name, *options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert list(data.parent.iterdir()) == [data]


def test_fit_shows_a_progress_bar_on_a_terminal(data):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [Path(sys.executable).with_name("isomap"), "fit", data, "--label=kind", "-o", "model"]
    output = b""
    with subprocess.Popen(command, cwd=data.parent, stdout=terminal, stderr=terminal):
        os.close(terminal)
        with suppress(OSError):  # Linux raises EIO once the other end is closed.
            while text := os.read(controller, 4096):
                output += text
    os.close(controller)
    assert b"shortest paths" in output
    assert b"% |" in output


def test_refit_adds_rows_and_keeps_the_omitted_options(data, reference):
    TABLE[:500].to_csv(first := data.with_name("first.csv"), index=False)
    TABLE[500:].to_csv(more := data.with_name("more.csv"), index=False)
    original, refitted = data.with_name("original.isomap"), data.with_name("refitted.isomap")
    run_command("fit", first, "-o", original, "--neighbors", 6, "--landmarks", 50)
    result = run_command("refit", original, more, "-o", refitted, "--landmarks", "none")
    assert "Intrinsic dimension: 2" in result.stdout, result.output
    model = read_model(refitted)
    assert_within_bound(model.embedding, reference.embedding_, reference.embedding_)
    assert [*model.labels] == [*TABLE.kind]

    options = "--drop-rows", "0,5", "--scale", "robust", "--conformal", "--align"
    result = run_command("refit", original, "-o", refitted, *options)
    model = read_model(refitted)
    assert (model.n_samples, len(model.landmarks), model.fit_options["scale"]) == (
        498,
        50,
        "robust",
    )
    assert "would overwrite" in run_command("refit", original, "-o", original).stderr


def test_sweep_takes_a_model_with_its_metric_and_radius(data):
    model_path = data.with_name("model.isomap")
    run_command("fit", data, "-o", model_path, "--radius", 6, "--metric", "manhattan")
    options = "--values", "5,6", "--json"
    result = json.loads(run_command("sweep", "--model", model_path, *options).stdout)
    expected = run_command("sweep", data, "--over", "radius", "--metric", "manhattan", *options)
    assert (result["current"], result["trials"]) == (6, json.loads(expected.stdout)["trials"])
    assert "either DATA or --model" in run_command("sweep").stderr
