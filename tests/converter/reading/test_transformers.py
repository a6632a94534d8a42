"""Each step of a pipeline, with each of its options, compared with scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from sklearn import feature_selection
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Lasso, Ridge
from sklearn.manifold import Isomap
from sklearn.neighbors import KNeighborsTransformer, RadiusNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    PowerTransformer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)

from converter import Embedder, ModelError, PointsError
from converter.model.steps.nonlinear import FUNCTIONS
from converter.reading import read_model
from tests.converter.reading.support import save_model
from tests.support import assert_within_bound

pytestmark = pytest.mark.filterwarnings("ignore:Skipping features without any observed values")

STEPS = [
    StandardScaler(),
    StandardScaler(with_mean=False),
    StandardScaler(with_std=False),
    StandardScaler(with_mean=False, with_std=False),
    RobustScaler(quantile_range=(10, 80), unit_variance=True),
    RobustScaler(with_centering=False),
    RobustScaler(with_scaling=False),
    MinMaxScaler(),
    MinMaxScaler((-2, 3), clip=True),
    MaxAbsScaler(),
    *([MaxAbsScaler(clip=True)] if "clip" in MaxAbsScaler().get_params() else []),
    Normalizer("l1"),
    Normalizer("l2"),
    Normalizer("max"),
    PCA(3),
    PCA(0.99, whiten=True),
    TruncatedSVD(3, random_state=0),
    VarianceThreshold(),
    make_pipeline("passthrough", make_pipeline(StandardScaler(), None, PCA(3))),
]


@pytest.fixture(scope="module")
def training(data):
    """With a constant column, which the scalers treat as a special case."""
    return np.column_stack([data, np.full(len(data), 2.0)])


@pytest.fixture(scope="module")
def points(training):
    """Spread wider than the training data, so that clipping shows."""
    return training[:20] + np.random.default_rng(1).normal(0, 2, (20, 7))


@pytest.fixture(scope="module")
def assert_pipeline_matches(device):
    def assert_pipeline_matches(steps, training, points):
        pipeline = clone(make_pipeline(*steps)).fit(training)
        actual = Embedder(pipeline, device=device).transform(points)
        assert_within_bound(actual, pipeline.transform(points), pipeline[-1].embedding_)
        return pipeline

    return assert_pipeline_matches


def insert_missing_values(values, marker=np.nan):
    is_missing = np.random.default_rng(len(values)).random(values.shape) < 0.1
    return np.where(is_missing, marker, values)


def assert_steps_match(step, training, points):
    """Compare the steps that are read with the transformer, without converting to ONNX."""
    pipeline = clone(make_pipeline(step, Isomap())).fit(training)
    actual = read_model(pipeline).inputs.transform(points)
    np.testing.assert_allclose(actual, pipeline[0].transform(points), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: "".join(repr(step).split())[:50])
def test_transformer_matches_sklearn(step, training, points):
    assert_steps_match(step, training, points)


def test_graph_of_every_transformer_matches_sklearn(assert_pipeline_matches, training, points):
    assert_pipeline_matches([make_parallel_branches(*STEPS), Isomap()], training, points)


@settings(max_examples=15)
@given(
    steps=st.lists(st.sampled_from(STEPS[:-1]), min_size=2, max_size=4),
    dtype=st.sampled_from([np.float32, np.float64]),
    k=st.integers(4, 12),
)
def test_transformers_match_sklearn_in_any_order(
    assert_pipeline_matches, training, points, steps, dtype, k
):
    projections = [step for step in steps if isinstance(step, PCA | TruncatedSVD)]
    steps = [step for step in steps if step not in projections[1:]]
    assert_pipeline_matches([*steps, Isomap(n_neighbors=k)], training.astype(dtype), points)


def test_variance_threshold_matches_sklearn(assert_pipeline_matches, training, points):
    pipeline = assert_pipeline_matches([VarianceThreshold(2), Isomap()], training, points)
    assert pipeline[-1].n_features_in_ == 3


def test_normalizer_accepts_zero_row(assert_pipeline_matches, training):
    assert_pipeline_matches([Normalizer(), Isomap(metric="manhattan")], training, np.zeros((1, 7)))


IMPUTERS = [
    SimpleImputer(),
    SimpleImputer(strategy="median", add_indicator=True),
    SimpleImputer(strategy="most_frequent", keep_empty_features=True),
    SimpleImputer(strategy="constant", fill_value=1.5, keep_empty_features=True),
    SimpleImputer(strategy=np.max, add_indicator=True, keep_empty_features=True),
    SimpleImputer(missing_values=-1, add_indicator=True),
    SimpleImputer(missing_values=0),
    SimpleImputer(missing_values=pd.NA),
]


def make_imputer_data(imputer, training, points):
    """Return training data and queries that contain the imputer's `missing_values`."""
    marker = np.nan if imputer.missing_values is pd.NA else imputer.missing_values
    incomplete = insert_missing_values(training, marker)
    incomplete[:, 1] = marker  # a column that is empty in the fit
    incomplete[:, 2] = training[:, 2]  # and one that has missing values only in queries
    if callable(imputer.strategy):
        incomplete[0, 1] = 1
    return incomplete, insert_missing_values(points, marker)


@pytest.mark.parametrize("imputer", IMPUTERS)
def test_imputer_matches_sklearn(imputer, training, points):
    assert_steps_match(imputer, *make_imputer_data(imputer, training, points))


def test_graph_of_every_imputer_matches_sklearn(assert_pipeline_matches, training, points):
    blocks = [make_imputer_data(imputer, training, points) for imputer in IMPUTERS]
    columns = np.arange(len(IMPUTERS) * training.shape[1]).reshape(len(IMPUTERS), -1)
    branches = make_column_transformer(*zip(IMPUTERS, columns, strict=True))
    assert_pipeline_matches([branches, Isomap()], *map(np.hstack, zip(*blocks, strict=True)))


def test_imputer_that_fills_with_nan_is_refused(training):
    imputer = SimpleImputer(strategy="constant", fill_value=np.nan, keep_empty_features=True)
    with pytest.raises(ModelError, match="SimpleImputer that fills a column with NaN"):
        read_model(make_pipeline(imputer, Isomap()).fit(training))


def test_scaler_passes_missing_values_to_imputer(assert_pipeline_matches, training, points):
    steps = [MinMaxScaler(clip=True), VarianceThreshold(), SimpleImputer(), Isomap()]
    assert_pipeline_matches(steps, insert_missing_values(training), insert_missing_values(points))


def test_missing_value_is_rejected_without_imputer(training, points):
    embedder = Embedder(make_pipeline(StandardScaler(), Isomap()).fit(training))
    with pytest.raises(PointsError, match="row 0"):
        embedder.transform(points * np.nan)


@pytest.mark.parametrize(
    "steps",
    [
        [MaxAbsScaler(), Normalizer(), Isomap(metric="cosine")],
        [StandardScaler(with_mean=False), TruncatedSVD(3), Isomap()],
        [PCA(3, svd_solver="arpack"), Isomap()],
    ],
    ids=["cosine", "svd", "pca"],
)
def test_transformers_match_sklearn_on_sparse_data(
    assert_pipeline_matches, steps, training, points
):
    assert_pipeline_matches(
        steps,
        csr_matrix(insert_missing_values(training, 0)),
        csr_matrix(insert_missing_values(points, 0)),
    )


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (KNeighborsTransformer(n_neighbors=8), {}),
        (KNeighborsTransformer(n_neighbors=5, metric="cosine"), {}),
        (KNeighborsTransformer(n_neighbors=8, p=1), {"n_neighbors": None, "radius": 50}),
        (RadiusNeighborsTransformer(radius=20), {}),
        (RadiusNeighborsTransformer(radius=20), {"n_neighbors": None, "radius": 5}),
        (RadiusNeighborsTransformer(radius=5), {"n_neighbors": None, "radius": 20}),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.EfficiencyWarning")
def test_neighbors_transformer_matches_sklearn(
    assert_pipeline_matches, graph, options, training, points
):
    isomap = Isomap(metric="precomputed", **options)
    assert_pipeline_matches([RobustScaler(), graph, isomap], training, (points + training[:20]) / 2)


def test_embedder_matches_columns_by_name(pipeline, frame, device):
    actual = Embedder(pipeline, device=device).transform(frame.iloc[:, ::-1])
    assert_within_bound(actual, pipeline.transform(frame), pipeline[-1].embedding_)


def make_parallel_branches(*steps):
    """Apply each step to all columns, so that one conversion tests them all."""
    return make_column_transformer(*((step, slice(0, None)) for step in steps))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nonlinear_transformers_match_sklearn(assert_pipeline_matches, data, dtype):
    training = (abs(data) / 4).round(1) + 0.1  # with ties among the quantiles
    steps = make_parallel_branches(
        *(FunctionTransformer(getattr(np, name)) for name in FUNCTIONS),
        PowerTransformer("box-cox"),
        make_pipeline(StandardScaler(), PowerTransformer(standardize=False)),
        QuantileTransformer(n_quantiles=30),
        QuantileTransformer(n_quantiles=9, output_distribution="normal"),
    )
    points = np.vstack([training[::-1] * [1, 0.5, 1.3, 1, 1, 2], training.astype(dtype)[:5]])
    assert_pipeline_matches([steps, MaxAbsScaler(), Isomap()], training.astype(dtype), points)


def test_function_rejects_point_outside_domain(data):
    embedder = Embedder(make_pipeline(FunctionTransformer(np.log), Isomap()).fit(abs(data)))
    with pytest.raises(PointsError, match=r"row 1 .*logarithm"):
        embedder.transform([abs(data[0]), -abs(data[0])])


@pytest.mark.parametrize(
    "selector",
    [
        feature_selection.SelectKBest(k=2),
        feature_selection.SelectPercentile(percentile=50),
        feature_selection.SelectFdr(),
        feature_selection.GenericUnivariateSelect(mode="fwe", param=0.1),
        feature_selection.RFE(Ridge()),
        feature_selection.SequentialFeatureSelector(Ridge(), n_features_to_select=2, cv=2),
        feature_selection.SelectFromModel(Lasso(0.1)),
        feature_selection.SelectFromModel(Ridge(), threshold=-np.inf, max_features=4),
        feature_selection.SelectFromModel(RandomForestClassifier(4, random_state=0)),
        feature_selection.SelectFromModel(GradientBoostingClassifier(n_estimators=3)),
    ],
    ids=lambda step: "".join(repr(step).split())[:50],
)
def test_selector_matches_sklearn(selector, data, tmp_path):
    pipeline = make_pipeline(selector, Isomap()).fit(data, (data[:, 1] + data[:, 4] > 12) * 1)
    inputs = read_model(save_model(pipeline, "joblib-4", tmp_path)).inputs
    assert inputs.width < inputs.n_features
    np.testing.assert_array_equal(inputs.transform(data), selector.transform(data))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_imputer_matches_sentinel_in_both_dtypes(data, dtype):
    incomplete = insert_missing_values(data, -99.9)
    pipeline = make_pipeline(SimpleImputer(missing_values=-99.9), Isomap()).fit(
        incomplete.astype(dtype)
    )
    embedder = Embedder(pipeline)
    for points in incomplete, incomplete.astype(np.float32):
        expected = pipeline.transform(points)
        assert_within_bound(embedder.transform(points), expected, pipeline[-1].embedding_)
    assert embedder.embed(np.full((1, 6), -99.900001)).novelty > 10


def test_encoder_matches_float32_category_by_decimal_value(data):
    training = np.column_stack([data, np.arange(40) % 3 / 10])
    columns = make_column_transformer((OneHotEncoder(), [6]), remainder="passthrough")
    pipeline = make_pipeline(columns, Isomap()).fit(float32_training := training.astype(np.float32))
    for points in training, float32_training:
        actual = Embedder(pipeline).transform(points)
        assert_within_bound(actual, pipeline.transform(float32_training), pipeline[-1].embedding_)
