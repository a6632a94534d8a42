import numpy as np
import pytest
from scipy.spatial.distance import cdist

from converter.model.metric import Metric
from converter.neighbors.discrete import create_distance_function

BOOLEAN_METRICS = ["dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]


@pytest.mark.parametrize("name", [*BOOLEAN_METRICS, "hamming"])
@pytest.mark.parametrize("feature_count", [3, 49, 300])
def test_distances_equal_scipy_bit_for_bit(name, feature_count):
    rng = np.random.default_rng(feature_count)
    rows = rng.integers(1, 4, (400, feature_count)) * (
        rng.random((400, 1)) > rng.random((400, feature_count))
    )
    rows[[0, -1]], rows[-2, 0] = 0, 9  # Rows of zeros, and a value that training lacks.
    training, queries = np.split(rows * 1.0 if name == "hamming" else rows != 0, [300])
    with np.errstate(invalid="ignore"):
        actual = create_distance_function(Metric(name), training)(queries)
    np.testing.assert_array_equal(actual, cdist(queries, training, name))
