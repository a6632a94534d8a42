"""Every supported file format gives the same model, and any other file gives a ModelError."""

import gzip
import io
import json
import pickle
import tarfile
import tracemalloc
import zipfile

import joblib
import numpy as np
import pytest
from scipy.sparse import csr_array, csr_matrix
from sklearn.impute import SimpleImputer
from sklearn.manifold import Isomap
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from converter import ModelError
from converter.reading import join_files, read_model
from tests.converter.reading.support import MAIN_SAVERS, SAVERS, assert_same_model, save_model


@pytest.mark.parametrize("saver", SAVERS)
def test_file_matches_live_estimator(pipeline, saver, tmp_path):
    model = read_model(str(save_model(pipeline, saver, tmp_path)))
    assert model.inputs.feature_names == ("a", "b", "größe", "d", "e", "f")
    assert_same_model(model, read_model(pipeline))


ESTIMATORS = {
    "sparse matrix": lambda X: Isomap(metric="cosine").fit(csr_matrix(X * (X > 3))),
    "sparse array": lambda X: Isomap().fit(csr_array((X * (X > 3)).astype(int))),
    "float32": lambda X: Isomap().fit(X.astype(np.float32)),
    "big-endian": lambda X: Isomap().fit(X.astype(">f8")),
    "boolean": lambda X: Isomap(metric="jaccard").fit(np.median(X, axis=0) < X),
    "radius": lambda X: Isomap(n_neighbors=None, radius=np.float32(9)).fit(X),
    "NumPy integer": lambda X: Isomap(n_neighbors=np.int64(7)).fit(X),
    "list of weights": lambda X: Isomap(p=3, metric_params={"w": [1, 2, 3, 4, 5, 6.0]}).fit(X),
    "Fortran order": lambda X: Isomap(
        metric="mahalanobis", metric_params={"VI": np.asfortranarray(np.triu(np.ones((6, 6))))}
    ).fit(X),
    "objects": lambda X: make_pipeline(SimpleImputer(strategy="most_frequent"), Isomap()).fit(
        X.astype(object)
    ),
    "graph": lambda X: make_pipeline(KNeighborsTransformer(), Isomap(metric="precomputed")).fit(X),
}


@pytest.mark.parametrize("saver", MAIN_SAVERS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_reader_decodes_every_value_type(data, name, saver, tmp_path):
    estimator = ESTIMATORS[name](data)
    assert_same_model(read_model(save_model(estimator, saver, tmp_path)), read_model(estimator))


@pytest.mark.parametrize("saver", ["pickle-5", "joblib-4"])
def test_reader_decodes_pandas_metric_params(frame, saver, tmp_path):
    for metric, name, value in [
        ("seuclidean", "V", frame.var()),
        ("mahalanobis", "VI", frame.cov()),
    ]:
        isomap = Isomap(metric=metric, metric_params={name: value}).fit(frame)
        for source in isomap, save_model(isomap, saver, tmp_path):
            np.testing.assert_array_equal(read_model(source).metric.params[name], value)


def test_reader_accepts_memory_mapped_arrays(roll, tmp_path):
    joblib.dump(roll, tmp_path / "first")
    mapped = joblib.load(tmp_path / "first", mmap_mode="r")
    assert_same_model(read_model(mapped), read_model(roll))
    assert_same_model(read_model(save_model(mapped, "pickle-4", tmp_path)), read_model(roll))


def build_zip(name, content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as bundle:
        bundle.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"x,y\r\n1,2\r\n", "it is text.*isomap fit"),
        (gzip.compress(b"x,y\n1,2\n"), "it is text"),
        (b"\x93NUMPY\x01\x00", "a NumPy array"),
        (b"PAR1\x15\x04", "Parquet"),
        (b"\x08\x08\x12\x06isomap", "already converted"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"\x89PNG\r\n\x1a\n\0", "unknown format"),
        (build_zip("model.joblib", b""), "a zip of other files, such as 'model.joblib'"),
        (build_zip("schema.json", b"{}", zipfile.ZIP_LZMA), "ZIP_DEFLATED"),
        (build_zip("schema.json", b"[" * 100_000), "nested too deeply"),
        (build_zip("isomap.json", json.dumps({"format": 1, "value": 3})), "not an Isomap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_identifies_other_file_formats(content, message, tmp_path):
    (tmp_path / "model.joblib").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_model(tmp_path / "model.joblib")


def write_archive(archive_type, members, directory):
    if archive_type == "zip":
        with zipfile.ZipFile(directory / "write_archive", "w", zipfile.ZIP_DEFLATED) as bundle:
            for name, content in members.items():
                bundle.writestr(name, content)
        return directory / "write_archive"
    with tarfile.open(directory / "write_archive", f"w:{archive_type}") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return directory / "write_archive"


@pytest.mark.parametrize("archive_type", ["zip", "gz", ""])
def test_reader_extracts_single_model_from_archive(pipeline, archive_type, tmp_path):
    others = {"requirements.txt": b"cloudpickle\nnumpy\npandas\n", "a.csv.gz": gzip.compress(b"1")}
    for saver in "joblib-zlib", "pickle-0", "skops":
        content = save_model(pipeline, saver, tmp_path).read_bytes()
        path = write_archive(
            archive_type, {**others, "../up/model": content, "empty": b""}, tmp_path
        )
        assert_same_model(read_model(path), read_model(pipeline))
    assert not (tmp_path.parent / "up").exists()
    with pytest.raises(ModelError, match=r"several saved objects \('a.pkl', 'b.pkl'\)"):
        read_model(write_archive(archive_type, {"a.pkl": content, "b.pkl": content}, tmp_path))
    with pytest.raises(ModelError, match="limit of 1,000,000 bytes"):
        read_model(
            write_archive(archive_type, {"a": content + bytes(10**6)}, tmp_path),
            max_unpacked_bytes=10**6,
        )
    with pytest.raises(ModelError, match="over 1,000 members"):
        read_model(write_archive(archive_type, dict.fromkeys(map(str, range(1001)), b""), tmp_path))


def test_reader_joins_several_files_into_pipeline(pipeline, tmp_path):
    first, pca, isomap = paths = [tmp_path / name for name in ("first", "pca", "isomap")]
    for path, step in zip(paths, (pipeline[0], pipeline[2], pipeline[3]), strict=True):
        joblib.dump(step, path)
    join_files([pca, isomap], inner := tmp_path / "inner")
    join_files([first, inner], outer := tmp_path / "outer")
    for source in paths, [first, inner], outer:
        assert_same_model(read_model(source), read_model(pipeline))
    with pytest.raises(ModelError, match=r"Isomap was fitted on 3 columns.*in the order"):
        read_model([first, isomap])
    with pytest.raises(ModelError, match="over 64 files"):
        read_model([first] * 65)
    pca.write_bytes(b"")
    join_files(paths, outer)
    for source in paths, outer:
        with pytest.raises(ModelError, match=r"^'pca': .* it is empty"):
            read_model(source)


@pytest.mark.parametrize("saver", ["dill", "cloudpickle"])
def test_code_saved_by_value_is_refused(data, saver, tmp_path):
    class CustomIsomap(Isomap):
        pass

    for model, message in [
        (CustomIsomap(), "CustomIsomap' is a subclass"),
        (make_pipeline(FunctionTransformer(lambda x: x), Isomap()), "function '.*' is not supp"),
    ]:
        with pytest.raises(ModelError, match=message):
            read_model(save_model(model.fit(data), saver, tmp_path))


def test_error_names_missing_file(tmp_path):
    with pytest.raises(ModelError, match=r"No such file.*absent\.pkl"):
        read_model(tmp_path / "absent.pkl")


@pytest.mark.parametrize("saver", SAVERS)
def test_truncated_file_is_refused(pipeline, saver, tmp_path):
    path = save_model(pipeline, saver, tmp_path)
    content = path.read_bytes()
    for fraction in 0.1, 0.5, 0.95:
        path.write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(ModelError, match="truncated or damaged"):
            read_model(path)


@pytest.mark.parametrize("saver", ["pickle-5", "joblib-zlib", "skops-deflated", "isomap"])
def test_reader_enforces_max_unpacked_bytes(pipeline, saver, tmp_path):
    with pytest.raises(ModelError, match="more than the limit of 10,000 bytes"):
        read_model(save_model(pipeline, saver, tmp_path), max_unpacked_bytes=10_000)


@pytest.fixture(scope="module")
def large_isomap(roll):
    """The array shapes of a model of 2,000 points, whose two square matrices take 32 MB each."""
    isomap = pickle.loads(pickle.dumps(roll))
    isomap.dist_matrix_ = np.zeros((2000, 2000))
    isomap.kernel_pca_.X_fit_ = np.zeros((2000, 2000))
    for owner, name in [
        (isomap, "embedding_"),
        (isomap.nbrs_, "_fit_X"),
        (isomap.kernel_pca_, "eigenvectors_"),
        (isomap.kernel_pca_._centerer, "K_fit_rows_"),
    ]:
        setattr(owner, name, np.repeat(getattr(owner, name), 5, axis=0))
    return isomap


@pytest.mark.parametrize(
    "saver", ["pickle-4", "pickle-5", "joblib-4", "joblib-lz4", "skops", "isomap"]
)
def test_reader_does_not_copy_square_matrices(large_isomap, saver, tmp_path):
    path = save_model(large_isomap, saver, tmp_path)
    tracemalloc.start()
    try:
        model = read_model(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert model.geodesics.shape == (2000, 2000)
    assert peak < model.geodesics.nbytes / 4


def test_model_shares_geodesics_with_live_estimator(roll):
    assert np.shares_memory(read_model(roll).geodesics, roll.dist_matrix_)
