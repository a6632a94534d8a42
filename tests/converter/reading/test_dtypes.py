"""Pipelines whose encoder has a `dtype`, on categorical data where most neighbors are tied."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)

from converter import Embedder, ModelError
from converter.reading import read_model
from tests.converter.reading.support import MAIN_SAVERS, assert_same_model, save_model
from tests.support import assert_within_bound, compute_expected_embedding

LEVELS = np.random.default_rng(0).integers(0, 5, (300, 6))
TRAINING, POINTS = np.split(np.array(list("abcde"), object)[LEVELS], [200])
DENSE = OneHotEncoder(dtype=np.float32, sparse_output=False)
SPARSE = OneHotEncoder(dtype=np.float32)
ORDINAL = OrdinalEncoder(dtype=np.float32)
CASES = {
    "dense": [DENSE],
    "sparse": [SPARSE],
    "int8": [OneHotEncoder(dtype=np.int8, sparse_output=False)],
    "dense scaler": [DENSE, StandardScaler()],
    "sparse scaler": [SPARSE, StandardScaler(with_mean=False)],
    "tree search": [ORDINAL, MinMaxScaler((-0.3, 1))],
    "float32 and int8 branches": [
        make_column_transformer(
            (DENSE, [0, 1, 2, 3]), (OrdinalEncoder(dtype=np.int8), [4, 5])
        ).set_params(transformer_weights={"onehotencoder": 0.7})
    ],
    "float32 and float64 branches": [
        make_column_transformer(
            (make_pipeline(ORDINAL, StandardScaler()), [0, 1, 2]),
            (make_pipeline(OrdinalEncoder(), MaxAbsScaler()), [3, 4, 5]),
        )
    ],
}


def fit_pipeline(*steps, training=TRAINING):
    return clone(make_pipeline(*steps, Isomap(n_neighbors=10))).fit(training)


@pytest.mark.parametrize("name", CASES)
def test_encoder_dtype_selects_same_neighbors_as_sklearn(name):
    pipeline = fit_pipeline(*CASES[name])
    expected = compute_expected_embedding(pipeline, POINTS)
    assert_within_bound(Embedder(pipeline).transform(POINTS), expected, pipeline[-1].embedding_)


@pytest.mark.parametrize("dtype", [np.float32, "float32", np.dtype("f4"), int, float, bool])
def test_encoder_dtype_is_read_from_every_file_format(dtype, tmp_path):
    pipeline = fit_pipeline(clone(DENSE).set_params(dtype=dtype), training=TRAINING[:40])
    expected = read_model(pipeline)
    assert expected.search.dtype == ("float32" if np.dtype(dtype) == np.float32 else "float64")
    for saver in *MAIN_SAVERS, "dill", "isomap":
        assert_same_model(read_model(save_model(pipeline, saver, tmp_path)), expected)


def test_ordinal_codes_overflow_like_sklearn():
    training = np.arange(200.0)[:, None].repeat(2, axis=1)
    encoder = OrdinalEncoder(dtype=np.int8).fit(training)
    model = read_model(make_pipeline(encoder, Isomap().fit(encoder.transform(training)[:30])))
    np.testing.assert_array_equal(model.inputs.transform(training), encoder.transform(training))


@pytest.mark.parametrize(
    "steps",
    [
        [OrdinalEncoder(dtype=np.float16), StandardScaler()],
        [OrdinalEncoder(dtype=np.uint8), FunctionTransformer(np.log1p)],
    ],
)
def test_float16_arithmetic_is_refused(steps):
    with pytest.raises(ModelError, match=r"computes in float16.*dtype=numpy\.float64"):
        read_model(fit_pipeline(*steps, training=TRAINING[:40]))
