"""The reference for a search by geodesic distance."""

import numpy as np


def assert_neighbors_match_sklearn(isomap, points, distances, indices, n_neighbors):
    """Assert that these are the nearest training rows, by scikit-learn's geodesic distances."""
    edge_lengths, adjacent_rows = isomap.nbrs_.kneighbors(points)
    geodesics = (edge_lengths[:, :, None] + isomap.dist_matrix_[adjacent_rows]).min(axis=1)
    assert all(len(set(row)) == n_neighbors for row in np.asarray(indices).tolist())
    np.testing.assert_allclose(distances, np.sort(geodesics)[:, :n_neighbors], 1e-5)
    np.testing.assert_allclose(distances, np.take_along_axis(geodesics, np.array(indices), 1), 1e-5)
