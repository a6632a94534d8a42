"""Sparse rows on large sparse training data, which are searched without being made dense."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.manifold import Isomap

from converter import Embedder, PointsError
from tests.support import assert_within_bound, compute_expected_embedding

WORDS = 30_000


def make_documents(count, seed, weights):
    """Each has 30 words from around its own topic."""
    rng = np.random.default_rng(seed)
    words = (rng.integers(0, 600, (count, 1)) + rng.integers(0, 150, (count, 30))) * 37
    rows = np.repeat(np.arange(count), 30)
    return sparse.csr_matrix((weights(rng, rows.size), (rows, words.ravel())), (count, WORDS))


WEIGHTS = {"counts": lambda rng, n: np.ones(n, int), "real": lambda rng, n: rng.random(n)}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_sparse_rows_match_sklearn_without_densifying(metric, weights, monkeypatch, device):
    isomap = Isomap(n_neighbors=8, metric=metric).fit(make_documents(200, 0, weights))
    points = sparse.vstack(
        [make_documents(80, 1, weights), sparse.csr_matrix((1, WORDS), dtype=int)]
    )
    expected, embedder = compute_expected_embedding(isomap, points), Embedder(isomap, device=device)
    assert_within_bound(embedder.transform(points[:5].toarray()), expected[:5], isomap.embedding_)
    monkeypatch.setattr(sparse.csr_matrix, "toarray", None)
    assert_within_bound(embedder.transform(points), expected, isomap.embedding_)
    assert_within_bound(embedder.transform(points[:1].tocoo()), expected[:1], isomap.embedding_)


def test_bad_rows_are_named():
    embedder = Embedder(Isomap(n_neighbors=8).fit(make_documents(200, 0, WEIGHTS["real"])))
    points = make_documents(80, 1, WEIGHTS["real"])
    assert embedder.transform(points[:0]).shape == (0, 2)
    with pytest.raises(PointsError, match="row 0 has 9 values; the model takes 30000"):
        embedder.transform(points[:, :9])
    for value, cause in (np.nan, "has a missing value"), (1e200, "has no distance"):
        points.data[points.indptr[70]] = value
        with pytest.raises(PointsError, match=f"row 70 {cause}"):
            embedder.transform(points)


def test_sparse_rows_accept_int32_and_int64_indices():
    isomap = Isomap(n_neighbors=8).fit(make_documents(200, 0, WEIGHTS["real"]))
    points = sparse.csr_array(make_documents(20, 1, WEIGHTS["real"]))
    expected, embedder = compute_expected_embedding(isomap, points), Embedder(isomap)
    for dtype in np.int32, np.int64:
        points.indices, points.indptr = points.indices.astype(dtype), points.indptr.astype(dtype)
        assert_within_bound(embedder.transform(points), expected, isomap.embedding_)
