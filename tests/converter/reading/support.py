"""Model serializers, and an equality assertion for the models that are read."""

import pickle
import zipfile
from functools import partial

import cloudpickle
import dill
import joblib
import numpy as np
import skops.io

from converter import archive
from converter.reading import read_model


def _dump_pickle(value, path, protocol):
    path.write_bytes(pickle.dumps(value, protocol))


SAVERS = {
    **{f"pickle-{n}": partial(_dump_pickle, protocol=n) for n in range(6)},
    **{f"joblib-{n}": partial(joblib.dump, protocol=n) for n in (2, 4, 5)},
    **{
        f"joblib-{method}": partial(joblib.dump, compress=(method, 3))
        for method in ("zlib", "gzip", "bz2", "lzma", "xz", "lz4")
    },
    "dill": lambda value, path: path.write_bytes(dill.dumps(value)),
    "cloudpickle": lambda value, path: path.write_bytes(cloudpickle.dumps(value)),
    "skops": skops.io.dump,
    "skops-deflated": partial(skops.io.dump, compression=zipfile.ZIP_DEFLATED),
    "isomap": lambda value, path: archive.save(read_model(value), path),
}
# One saver for each way of encoding an estimator.
MAIN_SAVERS = ["pickle-2", "pickle-5", "joblib-4", "skops"]


def save_model(value, saver, directory):
    """Save `value` under a file name that has no extension, and return the path."""
    SAVERS[saver](value, directory / "model")
    return directory / "model"


def assert_same_model(model, expected):
    (manifest, arrays), (expected_manifest, expected_arrays) = map(
        archive.serialize_value, (model, expected)
    )
    assert manifest == expected_manifest
    for array, expected_array in zip(arrays, expected_arrays, strict=True):
        assert array.dtype == expected_array.dtype
        np.testing.assert_allclose(array, expected_array, rtol=1e-12, atol=1e-14)
