import numpy as np
import pytest
from sklearn.datasets import make_swiss_roll
from sklearn.linear_model import Ridge
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler

from converter import Embedder, FastIsomap, ModelError
from converter.responses import find_training_row_neighbors

POINTS, TARGET = make_swiss_roll(120, random_state=0)


def test_row_neighbors_keep_duplicates_but_not_the_row():
    isomap = Isomap(n_neighbors=12)
    pipeline = make_pipeline(make_union(isomap, StandardScaler()), Ridge())
    pipeline.fit(np.vstack([POINTS[:1], POINTS[:1], POINTS]), np.r_[0, 0, TARGET])
    embedder, geodesics = Embedder(pipeline), pipeline[0].transformer_list[0][1].dist_matrix_
    for row in 0, 2, 50:
        for count in 1, 5:
            reply = find_training_row_neighbors(embedder, row, count)
            assert row not in reply.neighbor_indices
            expected = np.sort(geodesics[row])[1 : count + 1]
            np.testing.assert_allclose(reply.neighbor_distances[0], expected, 1e-5)
            np.testing.assert_allclose(geodesics[row, reply.neighbor_indices[0]], expected, 1e-5)


def test_row_neighbors_of_a_landmark_model_give_the_reason():
    embedder = Embedder(FastIsomap(n_neighbors=12, n_landmarks=20).fit(POINTS))
    with pytest.raises(ModelError, match="a landmark model does not hold"):
        find_training_row_neighbors(embedder, 0, 5)
