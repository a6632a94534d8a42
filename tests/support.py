"""Assertions of the accuracy bound, and the scikit-learn references that they compare with."""

import os
import pickle
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

from converter import Embedder


def assert_within_bound(actual, expected, std):
    """Assert `|actual - expected| <= 1e-4 * (std + |expected|)` for each component.

    `std` is the standard deviation of each component, or the training embedding to compute it from.
    """
    std = np.asarray(std, np.float64)
    std = std.std(axis=0) if std.ndim == 2 else std
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    is_significant = std > 1e-6 * std.max()  # The other components are rounding noise.
    error = abs(actual - expected)[:, is_significant] / (std + abs(expected))[:, is_significant]
    assert error.max(initial=0) <= 1e-4


def compute_expected_embedding(model, points):
    """Return `model.transform(points)` on one thread, with NaN for rows that have no neighbor."""
    *steps, isomap = [step for _, step in model.steps] if hasattr(model, "steps") else [model]
    with threadpool_limits(1):
        if isomap.radius is None or steps:
            return model.transform(points)
        connected_rows = np.flatnonzero(list(map(len, isomap.nbrs_.radius_neighbors(points)[1])))
        expected = np.full((points.shape[0], isomap.embedding_.shape[1]), np.nan)
        expected[connected_rows] = isomap.transform(points[connected_rows])
    return expected


def open_with_and_without_kernels(model, device="cpu"):
    """Return an `Embedder` on `device` and, on the CPU, another that runs the function bodies."""
    embedder = Embedder(model, device=device)
    if device == "cuda":
        assert embedder.provider == "CUDAExecutionProvider"
        return [embedder]
    with mock.patch.dict(os.environ, ISOMAP_DISABLE_KERNELS="1"):
        without_kernels = pickle.loads(pickle.dumps(embedder))
    assert embedder.kernel_reason is None
    assert "ISOMAP_DISABLE_KERNELS" in without_kernels.kernel_reason
    return [embedder, without_kernels]


def assert_matches_sklearn(model, points, device="cpu"):
    """Assert that `model` is within the bound: with kernels and without, in a batch and by row.

    Returns the default `Embedder`, for further assertions.
    """
    embedders = open_with_and_without_kernels(model, device)
    expected = compute_expected_embedding(model, points)
    training_embedding = (model[-1] if hasattr(model, "steps") else model).embedding_
    points, is_isolated = embedders[0].validate_points(points), np.isnan(expected[:, 0])
    assert not is_isolated.all()
    for embedder in embedders:
        row_by_row = np.vstack([embedder.embed_validated(row[None]).embeddings for row in points])
        for actual in embedder.embed_validated(points).embeddings, row_by_row:
            assert np.isnan(actual[is_isolated]).all()
            assert_within_bound(actual[~is_isolated], expected[~is_isolated], training_embedding)
    return embedders[0]
