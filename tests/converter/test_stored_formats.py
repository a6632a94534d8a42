"""What users stored with an earlier release opens, and gives the answers that it gave then."""

import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest

from converter import Embedder, FastIsomap
from converter.embedder import Embedded
from tests.support import assert_within_bound

STORED = Path(__file__).with_name("stored")
ANSWERS = json.loads((STORED / "answers.json").read_text())
POINTS = np.array(ANSWERS["points"])


def assert_answers_as_recorded(embedder, name):
    recorded, actual = ANSWERS["files"][name], embedder.embed(POINTS)
    assert_within_bound(actual.embeddings, recorded["embeddings"], recorded["std"])
    if "novelty" in recorded:
        assert actual.novelty == pytest.approx(recorded["novelty"], rel=1e-4)
        back = embedder.inverse_transform(recorded["embeddings"])
        assert back == pytest.approx(np.array(recorded["inverse"]), abs=1e-4)


@pytest.mark.parametrize("name", sorted(ANSWERS["files"].keys() - {"embedder.pkl"}))
def test_stored_file_gives_recorded_answers(name):
    assert_answers_as_recorded(Embedder(STORED / name), name)


def test_an_old_converted_file_survives_pickling():
    embedder = pickle.loads(pickle.dumps(Embedder(STORED / "external.onnx")))
    assert_answers_as_recorded(embedder, "external.onnx")


def test_a_pickled_embedder_loads():
    embedder = pickle.loads((STORED / "embedder.pkl").read_bytes())
    assert embedder.info.feature_names == ("x", "y", "z")
    assert_answers_as_recorded(embedder, "embedder.pkl")


def test_a_pickled_fast_isomap_loads():
    isomap = pickle.loads((STORED / "fast-isomap.pkl").read_bytes())
    recorded = ANSWERS["files"]["fast-isomap.pkl"]
    assert isomap.get_params() == FastIsomap(n_neighbors=6).get_params()
    assert isomap.embedding_.std(axis=0) == pytest.approx(recorded["std"], rel=1e-4)
    assert_within_bound(isomap.transform(POINTS), recorded["embeddings"], recorded["std"])


@pytest.mark.parametrize("rows", [1, 40])
def test_a_converted_file_with_ties_and_a_predictor_opens(rows):
    recorded = json.loads((STORED / "tied.json").read_text())
    embedder, points = Embedder(STORED / "tied.onnx"), np.array(recorded["points"])
    actual = Embedded.concatenate_rows(
        [embedder.embed(p, predict=True) for p in np.split(points, 40 // rows)]
    )
    assert_within_bound(actual.embeddings, recorded["embeddings"], recorded["std"])
    assert actual.predictions.tolist() == recorded["predictions"]


@pytest.mark.parametrize("commit", ["6e0155e", "308c182"])
def test_files_of_later_revisions_give_recorded_answers(commit, tmp_path):
    def read_file(name):
        return lzma.decompress((STORED / commit / f"{name}.xz").read_bytes())

    recorded = json.loads((STORED / commit / "answers.json").read_text())
    points = np.array(json.loads((STORED / "tied.json").read_text())["points"])
    (tmp_path / "model.onnx").write_bytes(read_file("model.onnx"))
    for embedder in Embedder(tmp_path / "model.onnx"), pickle.loads(read_file("embedder.pkl")):
        assert_within_bound(embedder.transform(points), recorded["embeddings"], recorded["std"])
        assert embedder.predict(points).tolist() == recorded["predictions"]
        assert "predates release 0.4" in embedder.kernel_reason
    actual = pickle.loads(read_file("fast-isomap.pkl")).transform(points)
    assert_within_bound(actual, recorded["fast_embeddings"], recorded["std"])
