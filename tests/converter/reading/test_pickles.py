"""No file runs code, and no file gives anything but a model or a ModelError."""

import copy
import io
import pickle
import random
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn.manifold import Isomap

from converter import ModelError
from converter.reading import pickles, read_model
from tests.converter.reading.support import SAVERS, assert_same_model, save_model

PICKLERS = [saver for saver in SAVERS if saver.startswith(("pickle", "joblib"))]


class FileCreator:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("saver", PICKLERS)
def test_reader_never_executes_calls(data, saver, tmp_path):
    marker = tmp_path / "marker"
    inner = np.array([FileCreator(marker)], object)
    isomap = Isomap().fit(data)
    isomap.notes = FileCreator(marker), np.array([inner, None], object)
    assert read_model(save_model(isomap, saver, tmp_path)).n_samples == len(data)
    isomap.feature_names_in_ = inner.repeat(6)
    for value in isomap, FileCreator(marker), inner:
        with pytest.raises(ModelError):
            read_model(save_model(value, saver, tmp_path))
    assert not marker.exists()
    pickle.loads(pickle.dumps(isomap))
    assert marker.exists()


def test_reader_never_imports_modules(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Model: pass")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "pickle").write_bytes(b"cplanted\nModel\n)R.")
    with zipfile.ZipFile(tmp_path / "skops", "w") as bundle:
        node = '{"__loader__": "ObjectNode", "__module__": "planted", "__class__": "Model"}'
        bundle.writestr("schema.json", node)
    for name in "pickle", "skops":
        with pytest.raises(ModelError, match=r"not an Isomap but a 'planted\.Model'"):
            read_model(tmp_path / name)
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        pytest.param(b"\x8e" + b"\xff" * 8, "too soon", id="bytes beyond the file"),
        pytest.param(b"\x8d" + (2**60).to_bytes(8, "little"), "damaged", id="text beyond the file"),
        pytest.param(b"Nr\xff\xff\xff\xff.", "LONG_BINPUT", id="huge memo"),
        pytest.param(b"\x82\x01.", "EXT1", id="registered extension"),
        pytest.param(b"P0\n.", "PERSID", id="persistent id"),
        pytest.param(b"})" + b"\x85" * 100_000 + b"Ns.", "not an Isomap", id="deep key"),
        pytest.param(b"})" + b"2\x86" * 200 + b"Ns.", "not an Isomap", id="doubling key"),
        pytest.param(b"\x8c\x01a\x8c\x03\xed\xa0\x80\x93.", "no valid name", id="unprintable name"),
    ],
)
def test_malformed_pickle_is_refused(instructions, message, tmp_path):
    (tmp_path / "model").write_bytes(b"\x80\x04" + instructions)
    with pytest.raises(ModelError, match=message):
        read_model(tmp_path / "model")


def test_reader_limits_instruction_count(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 500)
    with pytest.raises(ModelError, match="over 500 instructions"):
        read_model(save_model(pipeline, "joblib-4", tmp_path))


def test_reader_ignores_corrupt_search_tree(data, tmp_path):
    isomap = Isomap().fit(data)
    intact_model = read_model(isomap)
    expected = replace(intact_model, search=replace(intact_model.search, tree_order=None))
    isomap.nbrs_._tree.get_arrays()[1][:] = 2**40
    model = read_model(save_model(isomap, "joblib-4", tmp_path))
    assert model.search.tree_order is None
    assert_same_model(model, expected)


@pytest.mark.parametrize(("part", "value"), [("indices", 2**30), ("indices", -1), ("indptr", 200)])
def test_reader_validates_sparse_indices(data, part, value, tmp_path):
    isomap = Isomap().fit(csr_matrix(data))
    getattr(isomap.nbrs_._fit_X, part)[3] = value
    with pytest.raises(ModelError, match="sparse matrix"):
        read_model(save_model(isomap, "pickle-5", tmp_path))


def try_read_model(source):
    """Return whether `source` was read. An error message must be short and valid UTF-8."""
    try:
        read_model(source)
    except ModelError as error:
        if len(str(error).encode()) > 2000:
            raise
        return False
    return True


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset, source_offset, size = (
            *rng.choices(range(len(content)), k=2),
            rng.choice([1, 1, 4, 40]),
        )
        content[offset : offset + size] = rng.choice(
            [
                rng.randbytes(size),
                rng.randbytes(size),
                b"",
                content[source_offset : source_offset + size],
            ]
        )
    return bytes(content)


def mutate_zip_member(content, rng):
    """Return a valid zip in which one member is corrupted."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as target,
    ):
        names = source.namelist()
        target_name = rng.choice([rng.choice(names), *(name for name in names if "json" in name)])
        for name in names:
            member = source.read(name)
            target.writestr(name, mutate_bytes(member, rng) if name == target_name else member)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "saver", ["pickle-0", "pickle-5", "joblib-4", "joblib-lz4", "skops", "isomap"]
)
def test_fuzzed_file_gives_model_or_model_error(pipeline, frame, saver, tmp_path):
    small = copy.deepcopy(pipeline).fit(frame[:8])  # so that most bytes are structure
    path, rng = save_model(small, saver, tmp_path), random.Random(saver)
    content, outcomes = path.read_bytes(), set()
    for iteration in range(200):
        mutate = mutate_zip_member if content.startswith(b"PK") and iteration % 2 else mutate_bytes
        path.unlink()
        path.write_bytes(mutate(content, rng))
        outcomes.add(try_read_model(path))
    assert False in outcomes


INVALID_VALUES = [
    *(None, -1, 10**30, np.nan, "\ud800" * 5000, [], [[1], 2], {"a": {}}, len),
    *(np.zeros((0, 3)), np.ones((2, 2, 2)), np.array(["x"]), np.array([1j]), np.full(6, np.inf)),
]


def test_invalid_attribute_gives_model_or_model_error(pipeline):
    pipeline = copy.deepcopy(pipeline)
    isomap = pipeline[-1]
    owners = [pipeline, *pipeline[0], pipeline[0][0].indicator_, pipeline[2], isomap, isomap.nbrs_]
    outcomes = set()
    for owner in (*owners, isomap.kernel_pca_, isomap.kernel_pca_._centerer):
        for name, original in list(vars(owner).items()):
            for value in INVALID_VALUES:
                vars(owner)[name] = value
                outcomes.add(try_read_model(pipeline))
            vars(owner)[name] = original
    assert outcomes == {True, False}
