"""The boolean metrics and Hamming distance, from counts that one matrix product gives.

Each distance is a correctly rounded ratio of two integers, so it equals SciPy's bit for bit, and
scikit-learn selects the same neighbors from it. Most rows tie under these metrics, and SciPy's loop
over all pairs would dominate their time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from converter.model.arrays import Floats
from converter.model.metric import Metric

_MAX_MEAN_LEVELS = 20  # With more distinct values per feature, one-hot rows are the slower way.
_BLOCK_ENTRIES = 2**15  # The intermediate arrays of a formula then stay in the cache.

# From the counts of features that are true in both points, that differ, and that are true only in
# the query, and from the number of features. `maximum` is NumPy's, or the graph's.
BOOLEAN_FORMULAS: dict[str, Callable[..., Any]] = {
    "dice": lambda both, unequal, **_: unequal / (2 * both + unequal),
    "jaccard": lambda both, unequal, maximum, **_: unequal / maximum(both + unequal, 1),
    "kulsinski": lambda both, unequal, n, **_: (unequal - both + n) / (unequal + n),
    "matching": lambda unequal, n, **_: unequal / n,
    "rogerstanimoto": lambda unequal, n, **_: 2 * unequal / (unequal + n),
    "russellrao": lambda both, n, **_: (n - both) / n,
    "sokalmichener": lambda unequal, n, **_: 2 * unequal / (unequal + n),
    "sokalsneath": lambda both, unequal, **_: unequal / (0.5 * both + unequal),
    "yule": lambda both, unequal, query_only, n, maximum: (
        2
        * (mixed := query_only * (unequal - query_only))
        / maximum(both * (n - both - unequal) + mixed, 1)
    ),
}


def apply_boolean_formula(
    name: str, both: Any, query_counts: Any, point_counts: Any, feature_count: int, maximum: Any
) -> Any:
    """Return the distances (n, M) under the metric `name`, as an array or a traced tensor.

    Parameters
    ----------
    both, query_counts, point_counts
        The numbers of true features: in both points (n, M), each query (n, 1) and each point (M,).
    feature_count
        The number of features.
    maximum
        The element-wise maximum for the type of `both`.
    """
    query_only = query_counts - both
    unequal = query_only + (point_counts - both)
    return BOOLEAN_FORMULAS[name](
        both=both, unequal=unequal, query_only=query_only, n=feature_count, maximum=maximum
    )


def create_distance_function(metric: Metric, points: Floats) -> Callable[[Floats], Floats] | None:
    """Return a function from queries (n, F) to distances (n, M), or None if `metric` has none."""
    if not metric.traits.discrete or metric.params:
        return None
    feature_count = points.shape[1]
    levels = [np.unique(column) for column in points.T]
    if not metric.traits.boolean and sum(map(len, levels)) > _MAX_MEAN_LEVELS * feature_count:
        return None
    features = np.repeat(np.arange(feature_count), list(map(len, levels)))

    def encode_rows(x: Floats) -> Floats:
        indicators = x != 0 if metric.traits.boolean else x[:, features] == np.concatenate(levels)
        return np.asarray(indicators, np.float32)  # Counts below 2**24 are exact.

    encoded = encode_rows(points)
    point_counts, block_size = (
        encoded.sum(axis=1, dtype=np.float64),
        _BLOCK_ENTRIES // len(points) + 1,
    )

    def compute_distances(queries: Floats) -> Floats:
        queries = encode_rows(queries)
        distances = (queries @ encoded.T).astype(np.float64)
        if not metric.traits.boolean:
            return np.divide(
                np.subtract(feature_count, distances, distances), feature_count, distances
            )
        query_counts = queries.sum(axis=1, keepdims=True, dtype=np.float64)
        for start in range(0, len(queries), block_size):
            rows = slice(start, start + block_size)
            distances[rows] = apply_boolean_formula(
                metric.name,
                distances[rows],
                query_counts[rows],
                point_counts,
                feature_count,
                np.maximum,
            )
        return distances

    return compute_distances
