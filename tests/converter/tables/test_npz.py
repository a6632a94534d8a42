"""SciPy's sparse .npz format."""

import io
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from converter import PointsError
from converter.tables import LimitError, Limits, Shape, format_of_path, read_dataset, read_points

NPZ = format_of_path("points.npz")
DENSE = np.array([[0, 2, 0], [0, 0, 0], [1, 0, 3], [0, 0, 4]])
ARRAYS = {
    "format": b"csr",
    "shape": [4, 3],
    "data": [2, 1, 3, 4],
    "indices": [1, 0, 2, 2],
    "indptr": [0, 1, 1, 3, 4],
}
NO_INDICES = np.array([], int)


def serialize_matrix(matrix, compressed=True):
    sparse.save_npz(file := io.BytesIO(), matrix, compressed)
    return file.getvalue()


def serialize_arrays(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read_matrix(content, width=3, **limits):
    return read_points(content, NPZ, Shape(width), Limits(**limits)).points


@pytest.mark.parametrize("create", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_matrix_is_read_as_sparse_float64(create, dtype):
    points = read_matrix(serialize_matrix(create(DENSE.astype(dtype))))
    assert (points.format, points.dtype) == ("csr", np.float64)
    assert points.toarray().tolist() == DENSE.astype(dtype).tolist()


@pytest.mark.parametrize(
    "arrays",
    [
        {"format": b"coo", "coords": [[0, 2]]},
        {"format": "csr", "indices": np.array([0, 2], ">u2"), "indptr": [0, 2]},
    ],
)
def test_vector_is_one_point(arrays):
    content = serialize_arrays(shape=[3], data=[1.0, 3.0], **arrays)
    assert read_matrix(content).toarray().tolist() == [[1, 0, 3]]


def test_wide_and_long_matrix_is_limited_by_its_stored_values():
    matrix = sparse.eye_array(70_000, 2**20, format="csr")
    points = read_matrix(serialize_matrix(matrix), 2**20, unpacked_bytes=2**21)
    assert (points != matrix).nnz == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": [1, 0, 2, 3]}, "indices has a value outside"),
        ({"indices": [1, 0, 2, -1]}, "indices has a value outside"),
        ({"indices": [1, 0, 2, 2**32]}, "indices has a value outside"),
        ({"indices": [1, 0, 2]}, "indices has shape"),
        ({"indices": [1.0, 0.0, 2.0, 2.0]}, "indices has dtype"),
        ({"indptr": [0, 3, 1, 3, 4]}, "never decrease"),
        ({"indptr": [1, 1, 1, 3, 4]}, "start at 0"),
        ({"indptr": [0, 9, 0, 0, 0], "data": [], "indices": NO_INDICES}, "indptr has a value"),
        ({"indptr": [0, 1, 4]}, "indptr has shape"),
        ({"format": b"csc", "indptr": [0, 1, 2, 4], "indices": [0, 0, 0, 4]}, "outside"),
        ({"format": b"coo", "row": [0, 1, 2, 4], "col": [0] * 4}, "row has a value outside"),
        ({"format": b"coo", "coords": [[0] * 4] * 3}, "more than 2 axes"),
        ({"format": b"dia"}, r"save matrix\.tocsr\(\)"),
        ({"shape": [-4, 3]}, "has shape"),
        ({"shape": [4, 5]}, "5 values"),
        ({"data": [1j] * 4}, "data has dtype complex"),
        ({"data": np.array([{}] * 4)}, "data has dtype object"),
    ],
)
def test_invalid_array_is_rejected(changes, message):
    with pytest.raises(PointsError, match=message):
        read_matrix(serialize_arrays(**ARRAYS | changes))


@pytest.mark.parametrize("content", [b"", b"1,2,3\n", serialize_arrays(points=DENSE)], ids=len)
def test_other_content_names_the_remedy(content):
    with pytest.raises(PointsError, match=r"scipy\.sparse\.save_npz, or a dense array as \.npy"):
        read_matrix(content)


@pytest.mark.parametrize(
    ("matrix", "limits"),
    [
        (sparse.coo_array((10**6, 3)), {"rows": 1000}),
        (sparse.coo_array((10**6, 3)), {"unpacked_bytes": 10**6}),
        (sparse.csr_array(np.ones((50_000, 3), np.int8)), {"unpacked_bytes": 2 * 10**6}),
    ],
    ids=["rows", "empty rows", "values"],
)
def test_matrix_over_a_limit_is_rejected(matrix, limits):
    with pytest.raises(LimitError):
        read_matrix(serialize_matrix(matrix), **limits)


@settings(max_examples=200)
@given(st.data())
def test_corrupt_member_gives_a_valid_matrix_or_an_error(data):
    file = io.BytesIO()
    corrupt_name = f"{data.draw(st.sampled_from(list(ARRAYS)))}.npy"
    with (
        zipfile.ZipFile(io.BytesIO(serialize_arrays(**ARRAYS))) as original,
        zipfile.ZipFile(file, "w") as corrupt,
    ):
        for name in original.namelist():
            content = bytearray(original.read(name))
            if name == corrupt_name:
                content[-data.draw(st.integers(1, len(content)))] = data.draw(st.integers(0, 255))
            corrupt.writestr(name, content)
    try:
        points = read_matrix(file.getvalue(), rows=1000)
    except PointsError:
        return
    points.check_format(full_check=True)
    assert points.shape == (4, 3)


def test_corrupt_zip_gives_the_same_matrix_or_an_error(tmp_path):
    content, path = serialize_matrix(sparse.csr_array(DENSE)), tmp_path / "points.npz"
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :])
        with suppress(PointsError):
            assert read_matrix(path).toarray().tolist() == DENSE.tolist()


def test_dataset_is_dense(tmp_path):
    (path := tmp_path / "points.npz").write_bytes(serialize_matrix(sparse.csr_array(DENSE)))
    assert read_dataset(path).points.tolist() == DENSE.tolist()
    path.write_bytes(serialize_matrix(sparse.coo_array((50_000, 50_000))))
    with pytest.raises(LimitError, match=r"FastIsomap\.fit"):
        read_dataset(path)
