import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from converter import ModelError, archive
from converter.model.fitted import Inputs, LearnedMap, Neighborhood
from converter.model.info import Approximation
from converter.model.predictors import DecisionFunction
from converter.model.scores import Composition, Expression, Formula
from converter.model.steps import Impute, Normalize, Step
from converter.reading import read_model
from converter.reading.files import read_files

APPROXIMATION = Approximation(
    method="mlp", tolerance=0.05, median_error=0.01, p99_error=0.04, max_error=0.1
)


@pytest.fixture
def path(roll, tmp_path):
    archive.save(read_model(roll), tmp_path / "roll.isomap")
    return tmp_path / "roll.isomap"


def test_released_tags_are_registered():
    released_tags = """
        Approximation Branch Columns DiscreteFeature FittedIsomap Function Gaussians Impute Inputs
        LearnedMap Lookup Metric NeighbourVote Neighbourhood Network Normalize OneHot OutputSteps
        Power Prediction Predictor Project Quantile Rescale RoundToFloat32 SearchSettings Select
        Sparse Standardize SupportVectors TextFeature Trees
        Activation Affine Chain Concatenation FeatureJoin PairwiseMargins PiecewiseLinear Products
        Transform WeightedMedian
    """
    assert set(released_tags.split()) <= archive.CLASSES_BY_TAG.keys()


def test_every_step_and_decision_function_has_a_tag():
    bases = Step, DecisionFunction, Expression, Composition, Formula
    classes = {
        cls
        for base in bases
        for cls in base.__subclasses__()
        if cls not in bases and cls.__module__.startswith("converter.model.")
    }
    assert classes <= set(archive.CLASSES_BY_TAG.values())


def test_serialize_value_writes_tag_instead_of_class_name():
    manifest, arrays = archive.serialize_value(Neighborhood(3))
    assert json.loads(manifest)["value"] == {"Neighbourhood": {"k": 3, "radius": None}}
    assert archive.deserialize_value(manifest, arrays) == Neighborhood(3)


def test_serialize_value_rejects_class_without_tag():
    with pytest.raises(TypeError, match="the class slice has no tag"):
        archive.serialize_value([slice(3)])


def test_save_preserves_optional_fields(roll, path):
    model = read_model(roll)
    landmarks, labels = np.arange(0, 400, 8), np.array(["größe", "=1+1"] * 200)
    changes = {
        "landmarks": landmarks,
        "geodesics": model.geodesics[:, ::8],
        "weights": model.weights[landmarks],
        "local_scale": np.linspace(1, 2, 400),
        "labels": labels,
        "label_name": "kind",
        "neighbourhood": Neighborhood(np.int64(3), np.inf),
        "approximation": APPROXIMATION,
    }
    archive.save(replace(model, **changes), path)
    loaded = read_model(path)
    for name, value in changes.items():
        np.testing.assert_array_equal(getattr(loaded, name), value)


def test_save_preserves_learned_map(path):
    layers = ((np.ones((4, 5), np.float32), np.zeros(5)), (np.eye(5, 2), np.ones(2)))
    steps = Impute(np.nan, np.ones(3), np.array([1])), Normalize("max")
    learned_map = LearnedMap(
        inputs=Inputs(3, ("x", "y", "z"), steps),
        layers=layers,
        spread=np.ones(2),
        n_samples=400,
        metric="cosine",
        approximation=APPROXIMATION,
    )
    archive.save(learned_map, path)
    loaded = read_model(path)
    assert repr(loaded) == repr(learned_map)


def test_save_is_deterministic(path, tmp_path):
    archive.save(read_model(path), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_archive_opens_with_numpy(roll, path):
    with np.load(path) as members:
        fields = json.loads(members["isomap.json"])["value"]["FittedIsomap"]
        np.testing.assert_array_equal(members[str(fields["geodesics"]["array"])], roll.dist_matrix_)


def test_read_maps_large_array_aligned(path):
    archive.save((np.ones(3), np.ones((1500, 1500))), path)
    [(_, large_array)] = read_files([path], 2**30)
    assert not large_array.flags.writeable
    assert large_array.ctypes.data % 64 == 0


def test_failed_save_keeps_existing_file(path):
    original_content = path.read_bytes()
    with pytest.raises(ValueError, match="pickle"):
        archive.save((np.ones(3), np.array([None])), path)
    assert path.read_bytes() == original_content
    assert list(path.parent.iterdir()) == [path]


def test_read_detects_flipped_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ModelError, match="checksum"):
        read_model(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "format 2.*upgrade"),
        ('"Neighbourhood"', '"Path"', "'Path' that this release does not know"),
        ('"radius"', '"reach"', "does not know; upgrade"),
        ('"k": 10', '"k": "10"', r"Neighbourhood\.k"),
        ('"k": 10', '"k": 401', "n_neighbors is 401"),
        ('{"array": 2}', '{"array": 1}', "used twice"),
    ],
)
def test_read_validates_manifest(path, tmp_path, old, new, message):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "edited", "w") as target:
        target.writestr("isomap.json", source.read("isomap.json").decode().replace(old, new))
        for name in source.namelist()[1:]:
            target.writestr(name, source.read(name))
    with pytest.raises(ModelError, match=message):
        read_model(tmp_path / "edited")
