import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from converter import FastIsomap
from converter.diagnostics.axes import find_axis_features
from converter.reading import read_model
from tests.manifolds import make_cube


def test_axis_features_match_pandas_correlations():
    wine = load_wine(as_frame=True).data.assign(constant=0.1)
    pipeline = make_pipeline(StandardScaler(), Isomap(n_neighbors=10)).fit(wine)
    axes = find_axis_features(read_model(pipeline), 2)
    for features, coordinate in zip(axes, pipeline[-1].embedding_.T, strict=True):
        correlations = wine.iloc[:, :-1].corrwith(pd.Series(coordinate))
        expected = correlations[correlations.abs().nlargest(3).index]
        assert [feature.name for feature in features] == [*expected.index]
        actual = [feature.correlation for feature in features]
        assert actual == pytest.approx([*expected], abs=1e-3)


def test_text_feature_is_ranked_whatever_the_order_of_its_categories():
    x = np.linspace(0, 30, 300)
    table = pd.DataFrame({"x": x, "zone": np.array([*"bcab"])[(x // 7.6).astype(int)]})
    columns = make_column_transformer((OneHotEncoder(), ["zone"]), remainder="passthrough")
    pipeline = make_pipeline(columns, Isomap(n_components=1)).fit(table)
    [features] = find_axis_features(read_model(pipeline), 1)
    coordinate = pd.Series(pipeline[-1].embedding_[:, 0])
    expected = coordinate.groupby(table.zone).transform("mean").std() / coordinate.std()
    assert [(each.name, each.is_text) for each in features] == [("x", False), ("zone", True)]
    assert features[1].correlation == pytest.approx(expected, abs=0.02)


def test_missing_values_and_unrelated_features_are_ignored():
    points = np.random.default_rng(0).random((400, 3)) * [10, 0.1, 0.1]
    points[::9, 1] = np.nan
    model = FastIsomap(n_neighbors=10, metric="nan_euclidean").fit(points).model_
    [[feature]] = find_axis_features(model, 1)
    assert (feature.position, feature.name) == (0, None)


def test_precomputed_model_has_no_axis_features():
    isomap = Isomap(metric="precomputed").fit(pairwise_distances(make_cube(50)))
    assert find_axis_features(read_model(isomap), 32) == [[], []]
