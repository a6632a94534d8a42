"""The routes that serve the explorer's files and its plot data."""

import httpx
import numpy as np
import orjson
import pytest
from scipy.sparse import csr_array
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from app.tasks import training
from tests.app.servers import EMBED_KEY, make_auth_header


def test_index_page_is_public_with_strict_csp(keyed_server):
    page = httpx.get(keyed_server.url, trust_env=False)
    assert "<title>Isomap explorer</title>" in page.text
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy


@pytest.mark.parametrize("path", ["absent.js", "%2e%2e/api.py", "%00"])
def test_static_route_rejects_unknown_paths(server, path):
    assert server.http.get(f"/static/{path}").status_code == 404


def test_training_routes_return_embedding_features_and_points(server, roll):
    def get_training(path=""):
        return server.http.get(f"/models/roll/training{path}")

    plot = get_training().json()
    assert plot["rows"] == list(range(400))
    np.testing.assert_array_equal(plot["components"], roll.embedding_.T)
    assert get_training("/features/2").json()["values"] == roll.nbrs_._fit_X[:, 2].tolist()
    assert get_training("/points/7").json()["values"] == roll.nbrs_._fit_X[7].tolist()
    assert (
        get_training("/points/-1").json()["detail"] == "there is no point -1; use one from 0 to 399"
    )


@pytest.mark.parametrize("path", ["", "/features/0", "/points/0"])
def test_training_routes_reject_embed_key(keyed_server, path):
    response = keyed_server.http.get(
        f"/models/roll/training{path}", headers=make_auth_header(EMBED_KEY)
    )
    assert response.status_code == 403


@pytest.mark.parametrize("is_sparse", [False, True])
def test_plot_sample_aligns_embedding_with_input_points(
    is_sparse, roll_points, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "MAX_ROWS", 20)
    pipeline = make_pipeline(StandardScaler(with_mean=not is_sparse), Isomap(n_neighbors=10))
    pipeline.fit(csr_array(roll_points) if is_sparse else roll_points)
    training.write_plot_data(pipeline, tmp_path / "plot")
    plot = orjson.loads((tmp_path / "plot").read_bytes())
    assert len(set(plot["rows"])) == 20
    np.testing.assert_array_equal(plot["components"], pipeline[-1].embedding_[plot["rows"]].T)
    np.testing.assert_allclose(
        np.load(tmp_path / training.POINTS_FILENAME), roll_points[plot["rows"]]
    )


def test_plot_of_precomputed_model_has_no_points(roll_points, tmp_path):
    model = Isomap(n_neighbors=10, metric="precomputed").fit(pairwise_distances(roll_points))
    training.write_plot_data(model, tmp_path / "plot")
    plot = orjson.loads((tmp_path / "plot").read_bytes())
    assert (len(plot["rows"]), plot["has_points"]) == (50, False)
