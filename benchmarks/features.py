"""Each case of model beside scikit-learn: python -m benchmarks.features [NAME...]"""

import sys
import warnings

import numpy as np
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.common import DEVICE, BenchmarkCase, compute_relative_error, print_table, time_calls
from converter import Embedder

SAMPLE_COUNT, POINT_COUNT = 2_000, 4_096
SWISS, WIDE = BenchmarkCase("swiss", SAMPLE_COUNT), BenchmarkCase((64, 3), SAMPLE_COUNT)


def make_data(case, transform=lambda points: points):
    return transform(case.make_training_points()), transform(case.make_queries(POINT_COUNT))


def make_isomap(metric="minkowski", **settings):
    return Isomap(**{"n_neighbors": 10, "metric": metric} | settings)


def add_missing_values(points):
    return np.where(np.random.default_rng(len(points)).random(points.shape) < 0.05, np.nan, points)


def make_sparse_rows(points):
    """Return rows that store about 0.2% of 30,000 columns, as text features are."""
    directions = np.random.default_rng(0).normal(size=(points.shape[1], 30_000))
    parts = (np.sin(part @ directions / 8) for part in np.array_split(points, 16))
    return sparse.vstack([sparse.csr_matrix((part - 0.9998).clip(0)) for part in parts]) * 1e4


def make_survey(levels, features):
    """Return integers, as from a survey. Most rows have tied neighbors."""
    rows = np.random.default_rng(0).integers(levels, size=(SAMPLE_COUNT + POINT_COUNT, features))
    return rows[:SAMPLE_COUNT], rows[SAMPLE_COUNT:]


def make_digits():
    images = load_digits().data
    return images[:1_400], np.resize(images[1_400:], (POINT_COUNT, 64))


def make_distances():
    training, points = make_data(SWISS)
    return pairwise_distances(training), pairwise_distances(points, training)


def list_cases():
    """Yield a name, an estimator, and a function that returns training points and queries."""
    for label, case in ("3 features", SWISS), ("64 features", WIDE):
        training = case.make_training_points()
        variances = {"V": training.var(axis=0)}
        inverse = {"VI": np.linalg.inv(np.cov(training.T))}
        estimators = {
            **{
                name: make_isomap(name)
                for name in ("manhattan", "chebyshev", "cosine", "correlation")
            },
            "canberra": make_isomap("canberra"),
            "braycurtis": make_isomap("braycurtis", neighbors_algorithm="brute"),
            "minkowski p=3": make_isomap(p=3),
            "minkowski p=1.5": make_isomap(p=1.5),
            "seuclidean": make_isomap("seuclidean", metric_params=variances),
            "mahalanobis": make_isomap("mahalanobis", metric_params=inverse),
            "radius": make_isomap(n_neighbors=None, radius=2.6 if case is SWISS else 3.0),
        }
        for name, estimator in estimators.items():
            yield f"{name}, {label}", estimator, lambda case=case: make_data(case)
    yield "haversine", make_isomap("haversine"), lambda: make_data(SWISS, lambda x: x[:, :2] / 30)
    yield (
        "nan_euclidean, 64 features",
        make_isomap("nan_euclidean"),
        lambda: make_data(WIDE, add_missing_values),
    )
    yield (
        "hamming, 64 features",
        make_isomap("hamming"),
        lambda: make_data(WIDE, lambda x: (2 * x).round()),
    )
    for name in "jaccard", "dice", "yule":
        yield f"{name}, 64 features", make_isomap(name), lambda: make_data(WIDE, lambda x: x > 0)
    yield "precomputed", make_isomap("precomputed"), make_distances
    for name in "euclidean", "cosine", "manhattan":
        yield (
            f"{name}, sparse, 30,000 features",
            make_isomap(name),
            lambda: make_data(WIDE, make_sparse_rows),
        )
    yield "ties, 5 answers of 5 levels", make_isomap(), lambda: make_survey(5, 5)
    yield "ties, 30 binary features", make_isomap(), lambda: make_survey(2, 30)
    yield "ties, digits", make_isomap(), make_digits
    steps = make_pipeline(SimpleImputer(), StandardScaler(), PCA(10), make_isomap())
    yield "pipeline, 64 features", steps, lambda: make_data(WIDE, add_missing_values)


def measure_case(name, estimator, load_data):
    training, points = load_data()
    embedding = estimator.fit_transform(training)
    embed_points = Embedder(estimator, device=DEVICE).transform
    with threadpool_limits(1):  # Its choice among tied neighbors can depend on the threads.
        expected = estimator.transform(points[:512])
    error = compute_relative_error(embed_points(points[:512]), expected, embedding)
    assert error <= 1e-4, (name, error)
    our_seconds, sklearn_seconds = time_calls(
        lambda: embed_points(points), lambda: estimator.transform(points), budget=0.3, rounds=2
    )
    return (
        name,
        our_seconds / POINT_COUNT * 1e6,
        sklearn_seconds / POINT_COUNT * 1e6,
        sklearn_seconds / our_seconds,
        f"{error:.0e}",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name_parts = sys.argv[1:] or [""]
    print_table(
        f"{SAMPLE_COUNT:,} training points, {POINT_COUNT:,} points a call, microseconds per point",
        ["Model", "Ours", "scikit-learn", "x scikit-learn", "Error"],
        (
            measure_case(*case)
            for case in list_cases()
            if any(word in case[0] for word in name_parts)
        ),
    )
