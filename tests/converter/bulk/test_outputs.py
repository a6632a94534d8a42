"""Sparse input, and points without an embedding."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.manifold import Isomap

from converter import Embedder, PointsError
from converter.bulk import embed_file
from tests.support import assert_within_bound


def test_sparse_rows_stay_sparse(tmp_path):
    rng, width = np.random.default_rng(0), 2**17
    columns = rng.choice(width, 300)[rng.integers(300, size=(1200, 40))]
    rows = np.repeat(np.arange(1200), 40)
    coordinates = rows.astype(np.int32), columns.ravel().astype(np.int32)
    documents = sparse.csr_array((rng.random(rows.size), coordinates), (1200, width))
    isomap = Isomap(n_neighbors=8, metric="cosine").fit(documents[:200])
    embedder = Embedder(isomap, threads=1)
    sparse.save_npz(tmp_path / "in.npz", documents[200:])
    embedder.transform(documents[:1])
    tracemalloc.start()
    try:
        assert embed_file(embedder, tmp_path / "in.npz", tmp_path / "out.npy") == 1000
        assert tracemalloc.get_traced_memory()[1] < 12 * 8 * width  # Twelve dense rows.
    finally:
        tracemalloc.stop()
    expected = isomap.transform(documents[200:])
    assert_within_bound(np.load(tmp_path / "out.npy"), expected, isomap.embedding_)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "json"])
def test_partial_writes_nulls(classifier, penguins, tmp_path, suffix):
    pipeline, embedder = classifier
    table = penguins[1:7:2].drop(columns="species")
    expected = pipeline.predict(table).tolist()
    table.assign(bill_length_mm=table["bill_length_mm"] * [1, 1e200, 1]).to_parquet(
        tmp_path / "in.parquet"
    )
    path = tmp_path / f"out.{suffix}"
    embed_file(embedder, tmp_path / "in.parquet", path, predict=True, n_neighbors=1, partial=True)
    if suffix == "json":
        document = json.loads(path.read_text())
        assert document["predictions"] == [expected[0], None, expected[2]]
        assert document["indices"][1] is document["embeddings"][1] is None
        return
    readers = {"csv": pd.read_csv, "parquet": pd.read_parquet}
    result = readers[suffix](path) if suffix in readers else pd.read_json(path, lines=True)
    assert result["prediction"].dropna().tolist() == expected[::2]
    is_null = result[["isomap0", "prediction", "neighbor0_index", "neighbor0_distance"]].isna()
    assert is_null.to_numpy().tolist() == [[False] * 4, [True] * 4, [False] * 4]


def test_partial_npy_holds_nan_but_no_missing_integers(embedder, tmp_path):
    paths = tmp_path / "in.npy", tmp_path / "out.npy"
    np.save(paths[0], [[1.0, 10, 6], [1e200] * 3])
    embed_file(embedder, *paths, novelty=True, partial=True)
    assert np.isnan(np.load(paths[1])).tolist() == [[False] * 3, [True] * 3]
    with pytest.raises(PointsError, match="no missing value for neighbor_indices"):
        embed_file(embedder, *paths, n_neighbors=1, partial=True)
