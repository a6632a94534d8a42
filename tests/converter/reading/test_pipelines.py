"""An unsupported pipeline is refused with its cause and a remedy."""

import copy

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, KernelPCA
from sklearn.ensemble import BaggingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.manifold import TSNE, Isomap
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler

from converter import Embedder, ModelError
from converter.reading import read_model
from tests.converter.reading.support import save_model
from tests.support import assert_within_bound


class IsomapSubclass(Isomap):
    pass


class ScalerSubclass(StandardScaler):
    pass


def halve_values(x):
    return x / 2


def compute_l1_distance(a, b):
    return abs(a - b).sum()


def make_fitter(*steps):
    return lambda X: make_pipeline(*steps).fit(X, X[:, 0])


def fit_search_without_refit(X):
    search = GridSearchCV(
        make_pipeline(Isomap(), Ridge()), {"ridge__alpha": [1]}, cv=2, refit=False
    )
    return search.fit(X, X[:, 0])


REFUSALS = {
    "the Isomap is not fitted.*call fit": lambda X: Isomap(),
    "the PCA is not fitted": lambda X: make_pipeline(PCA(), Isomap().fit(X)),
    "metric is a callable.*precomputed": make_fitter(Isomap(metric=compute_l1_distance)),
    r"KernelPCA' is not supported; save pipeline\[1:\].*docs/models.md#steps$": make_fitter(
        KernelPCA(3), Isomap()
    ),
    "function 'sin' is not supported.*log1p": make_fitter(FunctionTransformer(np.sin), Isomap()),
    "function '.*halve_values' is not supported": make_fitter(
        FunctionTransformer(halve_values), Isomap()
    ),
    "step.*KernelPCA'": make_fitter(make_column_transformer((KernelPCA(), [0, 1])), Isomap()),
    r"step.*\.ScalerSubclass' is not supported": make_fitter(ScalerSubclass(), Isomap()),
    r"last step.*KernelRidge.*pipeline\[:-1\]": make_fitter(Isomap(), KernelRidge()),
    r"KernelPCA' is not supported; save pipeline\[:2\]": make_fitter(
        PCA(), Isomap(), KernelPCA(2), Ridge()
    ),
    "has more than one Isomap": make_fitter(make_union(Isomap(), Isomap())),
    "more than one Isomap": make_fitter(Isomap(), Isomap()),
    "mode='distance'": make_fitter(KNeighborsTransformer(), Isomap()),
    "not an Isomap but.*TSNE": lambda X: TSNE(),
    "no step is an Isomap.*StandardScaler.*PCA": make_fitter(StandardScaler(), PCA()),
    "IsomapSubclass' is a subclass": lambda X: IsomapSubclass().fit(X),
    "an array.*save the estimator": lambda X: Isomap().fit_transform(X),
    r"holds a model at \['isomap'\]": lambda X: {"k": 5, "isomap": Isomap().fit(X)},
    r"StandardScaler at \['prep'\].*make_pipeline\(saved\['prep'\], saved\['map'\]\)": lambda X: {
        "map": Isomap().fit(X),
        "prep": StandardScaler().fit(X),
    },
    r"holds a model at \[1\]": lambda X: (StandardScaler(), Isomap().fit(X)),
    "GridSearchCV has refit=False": fit_search_without_refit,
    "fitted on 6 columns, and.* gives 3": lambda X: make_pipeline(PCA(3).fit(X), Isomap().fit(X)),
    "mixes text and numbers.*missing_values": lambda X: make_pipeline(
        SimpleImputer(missing_values="?", strategy="most_frequent"), Isomap()
    ).fit(X.astype(object)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_unsupported_model_is_refused_with_cause(data, message, tmp_path):
    value = REFUSALS[message](abs(data))
    with pytest.raises(ModelError, match=message):
        read_model(value)
    for saver in "joblib-4", "skops":
        with pytest.raises(ModelError, match=message):
            read_model(save_model(value, saver, tmp_path))


@pytest.mark.parametrize(
    ("attribute", "change", "message"),
    [
        ("dist_matrix_", lambda D: D[:-1], r"geodesic matrix has shape \(399, 400\)"),
        ("dist_matrix_", lambda D: np.where(D > 30, np.inf, D), "geodesic matrix holds NaN or inf"),
        ("dist_matrix_", lambda D: D.astype(complex), "complex128"),
        ("embedding_", lambda Y: Y * np.nan, "embedding holds NaN"),
        ("feature_names_in_", lambda _: ["x", "y"], "2 names for 3 features"),
    ],
)
def test_invalid_array_is_refused(roll, attribute, change, message):
    isomap = copy.copy(roll)
    setattr(isomap, attribute, change(getattr(roll, attribute, None)))
    with pytest.raises(ModelError, match=message):
        read_model(isomap)


def test_unsupported_wrapper_refusal_does_not_advise_unwrapping(data, tmp_path):
    wrapper = BaggingRegressor(make_pipeline(Isomap(), Ridge()), 2).fit(data, data[:, 0])
    nested = make_pipeline(Normalizer(), wrapper)
    for source in wrapper, nested, save_model(wrapper, "joblib-4", tmp_path):
        with pytest.raises(ModelError, match="different answers without it") as raised:
            read_model(source)
        assert "BaggingRegressor' wraps a model" in str(raised.value)
        assert "on its own" not in str(raised.value)


def test_unsupported_first_step_is_refused_with_slice_that_converts():
    rng = np.random.default_rng(0)
    words = [f"word{index}" for index in range(12)]
    documents = [" ".join(rng.choice(words, 30)) for _ in range(60)]
    pipeline = make_pipeline(TfidfVectorizer(), Isomap()).fit(documents[:40])
    with pytest.raises(ModelError, match=r"save pipeline\[1:\], which needs no refit") as raised:
        read_model(pipeline)
    assert len(str(raised.value)) < 250
    actual = Embedder(pipeline[1:]).transform(pipeline[:1].transform(documents[40:]))
    assert_within_bound(actual, pipeline.transform(documents[40:]), pipeline[-1].embedding_)


def test_recursive_pipeline_is_refused(roll, tmp_path):
    recursive = Pipeline([("isomap", roll)])
    recursive.steps.insert(0, ("again", recursive))
    with pytest.raises(ModelError, match="over 256 steps"):
        read_model(save_model(recursive, "pickle-5", tmp_path))


def test_feature_names_come_from_first_fitted_step(frame):
    isomap = Isomap().fit(Normalizer().set_output(transform="pandas").fit_transform(frame))
    model = read_model(make_pipeline(None, Normalizer(), isomap))
    assert model.inputs.feature_names == tuple(frame.columns)


def test_read_model_returns_converted_model_unchanged(roll):
    model = read_model(roll)
    assert read_model(model) is model
