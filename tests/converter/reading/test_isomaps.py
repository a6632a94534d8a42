"""Reading an Isomap or a FastIsomap."""

import numpy as np
import pytest
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from converter import Embedder, FastIsomap, ModelError
from converter.reading import read_model
from tests.converter.reading.support import MAIN_SAVERS, assert_same_model, save_model
from tests.support import assert_within_bound


@pytest.mark.parametrize("saver", MAIN_SAVERS)
def test_saved_fast_isomap_matches_its_model(frame, saver, tmp_path):
    isomap = FastIsomap(n_landmarks=12, conformal=True).fit(frame)
    assert_same_model(read_model(save_model(isomap, saver, tmp_path)), isomap.model_)


def test_fast_isomap_is_read_from_pipeline(frame, device, tmp_path):
    pipeline = make_pipeline(StandardScaler(), FastIsomap()).fit(frame)
    for source in pipeline, save_model(pipeline, "joblib-4", tmp_path):
        embedder = Embedder(source, device=device)
        assert embedder.info.feature_names == tuple(frame.columns)
        embedding = pipeline[-1].embedding_
        assert_within_bound(embedder.transform(frame), embedding, embedding)


def test_unfitted_fast_isomap_is_refused(tmp_path):
    with pytest.raises(ModelError, match="FastIsomap is not fitted"):
        read_model(save_model(FastIsomap(), "joblib-4", tmp_path))


def test_zero_eigenvalue_gives_zero_component(device):
    line = np.arange(20.0)[:, None] ** 1.5
    isomap = Isomap(n_components=4).fit(line)
    assert (isomap.kernel_pca_.eigenvalues_[1:] == 0).all()
    actual = Embedder(isomap, device=device).transform(line + 0.3)
    assert_within_bound(actual, isomap.transform(line + 0.3), isomap.embedding_)
    assert not actual[:, 1:].any()


@pytest.mark.parametrize("dtype", [float, int])
def test_braycurtis_uses_same_formula_as_fit(data, dtype, device):
    """scikit-learn has two formulas, which differ on negative values, and selects by dtype."""
    signed = (1000 * (data - 2.5)).astype(dtype)
    isomap = Isomap(metric="braycurtis", neighbors_algorithm="brute").fit(signed[:30])
    actual = Embedder(isomap, device=device).transform(signed[30:])
    assert_within_bound(actual, isomap.transform(signed[30:]), isomap.embedding_)
