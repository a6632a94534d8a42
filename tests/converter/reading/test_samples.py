"""Files saved by older scikit-learn releases give the embeddings that those releases gave."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from converter import Embedder
from tests.support import assert_within_bound

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.*.json")), ids=lambda path: path.stem)
def test_old_file_matches_its_release(path, device):
    expected = json.loads(path.read_text())
    points = expected["points"]
    points = pd.DataFrame(points) if isinstance(points, dict) else np.array(points, float)
    actual = Embedder(path.with_suffix(""), device=device).transform(points)
    assert_within_bound(actual, expected["embeddings"], expected["std"])


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("predictors/*.json")), ids=lambda p: p.stem)
def test_old_predictor_matches_its_release(path):
    expected = json.loads(path.read_text())
    actual = Embedder(path.with_suffix("")).embed(expected["points"], predict=True)
    np.testing.assert_allclose(actual.predictions, expected["predictions"], rtol=1e-5)
    assert (actual.probabilities is not None) == ("probabilities" in expected)
    if "probabilities" in expected:
        np.testing.assert_allclose(actual.probabilities, expected["probabilities"], atol=1e-5)
