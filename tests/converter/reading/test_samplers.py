"""imbalanced-learn's pipeline, whose samplers do nothing at prediction."""

import copy

import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from converter.reading import read_model
from tests.converter.reading.predictions import assert_converts_exactly, fit_seeded, make_isomap
from tests.converter.reading.support import assert_same_model

imblearn = pytest.importorskip("imblearn")


@pytest.fixture(scope="module")
def pipeline():
    steps = StandardScaler(), imblearn.over_sampling.SMOTE(), make_isomap()
    last_steps = imblearn.under_sampling.TomekLinks(), LogisticRegression()
    return fit_seeded(imblearn.pipeline.make_pipeline(*steps, *last_steps), "codes")


def test_resampling_pipeline_matches_imblearn(pipeline, tmp_path):
    assert assert_converts_exactly(pipeline, tmp_path).info.n_samples > 120


def test_every_sampler_is_skipped(pipeline):
    from imblearn.utils.testing import all_estimators

    modified, samplers = copy.deepcopy(pipeline), all_estimators(type_filter="sampler")
    assert len(samplers) > 20
    for name, sampler_class in samplers:
        modified.steps[1] = name, object.__new__(sampler_class)
        assert_same_model(read_model(modified), read_model(pipeline))
