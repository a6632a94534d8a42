"""Every route works for a wrapper around a pipeline whose Isomap is beside other features."""

import copy
import hashlib
import shutil

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.manifold import Isomap
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from tests.app.servers import dump_model
from tests.manifolds import make_curved_surface
from tests.support import assert_within_bound

TRAINING, POINTS = make_curved_surface(120, 4), make_curved_surface(10, 4, seed=1)


def fit_model(n_neighbors):
    union = make_column_transformer(
        (Isomap(n_neighbors=n_neighbors), [0, 1, 2]), remainder="passthrough"
    )
    calibrated = CalibratedClassifierCV(make_pipeline(union, SVC()), cv=2, ensemble=False)
    return calibrated.fit(TRAINING, TRAINING[:, 3] > np.median(TRAINING[:, 3]))


def test_routes_serve_calibrated_union(start_server):
    server, model = start_server(), fit_model(8)
    description = server.upload_model(model, "union").raise_for_status().json()
    assert (description["n_components"], description["side_features"]) == (2, [3])
    isomap = model.calibrated_classifiers_[0].estimator[0].named_transformers_["isomap"]
    embeddings = server.embed_points("union", POINTS).json()["embeddings"]
    assert_within_bound(embeddings, isomap.transform(POINTS[:, :3]), isomap.embedding_)
    request = {"model": "union", "points": POINTS.tolist()}
    predictions = server.http.post("/predict", json=request).json()["predictions"]
    assert predictions == model.predict(POINTS).tolist()

    assert server.http.get("/models/union/diagnostics").json()["n_components"] == 2
    plot = server.http.get("/models/union/training").json()
    np.testing.assert_allclose(np.transpose(plot["components"]), isomap.embedding_)
    request = {"model": "union", "embeddings": isomap.embedding_[:3].tolist()}
    restored = np.array(server.http.post("/inverse", json=request).json()["points"])
    np.testing.assert_allclose(restored[:, :3], TRAINING[:3, :3], atol=1e-4)

    response = server.upload_model(fit_model(10), "union", align="true").raise_for_status()
    assert response.json()["alignment"]["onto"] == 1
    assert "predictions cannot be compared" in response.json()["changes"]["summary"]


def test_stored_file_with_user_attribute_is_converted_again(start_server, roll, roll_points):
    server, annotated = start_server(with_roll=True), copy.copy(roll)
    annotated.version = "1"
    assert "unknown parameter 'version'" in server.upload_model(annotated, "new").text
    server.stop()
    # Make the store look as if an earlier release had accepted the file.
    directory = server.store_directory / "models" / "roll" / "1"
    [source], [record] = directory.glob("source*"), directory.glob("*.json")
    old_checksum, content = hashlib.sha256(source.read_bytes()).hexdigest(), dump_model(annotated)
    source.unlink()
    source.write_bytes(content)
    record.write_text(record.read_text().replace(old_checksum, hashlib.sha256(content).hexdigest()))
    shutil.rmtree(directory / "cache")
    embeddings = server.start().embed_points("roll", roll_points).json()["embeddings"]
    assert_within_bound(embeddings, roll.transform(roll_points), roll.embedding_)
