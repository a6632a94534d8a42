import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler, StandardScaler

from converter import Embedder, FastIsomap, ModelError
from converter.fitting.from_table import fit_table
from tests.manifolds import make_curved_surface
from tests.support import assert_within_bound

TABLE = pd.DataFrame(make_curved_surface(260, 4) * [1, 10, 100, 1000], columns=[*"abcd"]).assign(
    constant=0.1
)
TABLE = TABLE.mask(np.random.default_rng(0).uniform(size=TABLE.shape) < 0.03)


@pytest.mark.parametrize(
    ("scale", "scaler", "impute"),
    [("standard", StandardScaler(), "mean"), ("robust", RobustScaler(), "median")],
)
def test_scale_and_impute_match_sklearn(scale, scaler, impute, tmp_path):
    TABLE[:200].to_csv(path := tmp_path / "table.csv")
    model, left_out = fit_table(path, FastIsomap(n_neighbors=10), scale=scale, impute=impute)
    assert [(column.name, column.role) for column in left_out] == [("index", "id")]
    pipeline = make_pipeline(SimpleImputer(strategy=impute), scaler, Isomap(n_neighbors=10))
    expected = pipeline.fit(TABLE[:200]).transform(TABLE[200:])
    assert_within_bound(Embedder(model).transform(TABLE[200:]), expected, model.embedding)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": "minmax"}, "scale must be one of none, standard, robust; got 'minmax'"),
        ({"impute": "mean", "columns": ["a", "b"]}, "column 'b' has only missing values"),
    ],
)
def test_fit_table_reports_invalid_options(options, message, tmp_path):
    (path := tmp_path / "table.csv").write_text("a,b\n1,\n2,\n")
    with pytest.raises(ModelError, match=message):
        fit_table(path, FastIsomap(), **options)
