import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler


@pytest.fixture(scope="session")
def data():
    """40 rows of 6 features, with different scales and nonzero means."""
    return np.random.default_rng(0).normal(3, 1, (40, 6)) * [1, 2, 3, 1, 2, 0.5]


@pytest.fixture(scope="session")
def frame(data):
    return pd.DataFrame(data, columns=["a", "b", "größe", "d", "e", "f"])


@pytest.fixture(scope="session")
def pipeline(frame):
    """A fitted pipeline with an object array, a dtype, a tuple, a KD-tree and nesting."""
    inner = make_pipeline(SimpleImputer(add_indicator=True), MinMaxScaler(clip=True))
    outer = make_pipeline(inner, "passthrough", PCA(3, whiten=True), Isomap(p=3))
    return outer.fit(frame.mask(frame > 12))
