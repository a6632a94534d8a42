"""Stores that earlier releases wrote."""

import asyncio
import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.manifold import Isomap

from app.container import Service
from app.serving.descriptions import describe_models
from app.storage.store import PublishTarget
from converter.model.info import GRAPH_REVISION
from tests.support import assert_within_bound, compute_expected_embedding


def extract_store(name, directory):
    """Extract an archived models directory to `directory`, and return the path of its store."""
    with tarfile.open(Path(__file__).with_name("stores") / f"{name}.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (directory / member.name).parent.mkdir(parents=True, exist_ok=True)
            (directory / member.name).write_bytes(archive.extractfile(member).read())
    return directory / "models" / ".store"


@pytest.mark.parametrize("commit", ["b2a24a1", "3392023", "308c182"])
def test_old_store_returns_its_recorded_answers(settings, tmp_path, commit, roll_file):
    store_directory = extract_store(commit, tmp_path)
    recorded = json.loads((tmp_path / "answers.json").read_text())
    points, answers = np.array(recorded["points"], np.float64), recorded["answers"]
    service = Service(replace(settings, models=store_directory.parent, store=store_directory))
    store = service.store
    store.initialize_layout()
    assert (store_directory / "format").read_text() == "2\n"

    async def main():
        async with service.run_background_tasks():
            models = await describe_models(service.models)
            assert [(model.name, number) for model in models for number in model.versions] == [
                (answer["model"], answer["version"]) for answer in answers
            ]
            assert all(model.active and model.version == model.versions[-1] for model in models)

            for answer in answers:
                version, batcher = await service.models.resolve_and_load(
                    answer["model"], answer["version"]
                )
                expected = np.array(answer["embeddings"])
                actual = (await batcher.embed_points(points)).embeddings
                assert_within_bound(actual, expected, expected)
                entries = {path.name for path in version.directory.glob("cache/model.onnx.r*")}
                assert entries == {f"model.onnx.r{GRAPH_REVISION}"}  # It was converted again.

            async with store.open_workspace() as workspace:
                (path := workspace / "roll").write_bytes(roll_file)
                version, _ = await service.publisher.publish_file(PublishTarget("gone"), path)
            assert version.number == 2

    asyncio.run(main())
    jobs = service.jobs.list_jobs(50)
    assert [job.model for job in jobs if job.created] == ["fitted"] * (commit == "3392023")
    store.activate_version(store.find_version("curve", 2))
    assert store.find_version("curve").number == 2


def test_old_store_returns_sklearn_answers_for_tied_rows(server, tmp_path):
    """The graphs in this store's caches differ from scikit-learn for 41 of the 100 rows."""
    models_directory = extract_store("3392023-tied", tmp_path) / "models"
    points = np.random.default_rng(0).integers(1, 6, (200, 4)).astype(float)
    isomap = Isomap(n_neighbors=10, eigen_solver="dense").fit(points[:100])
    expected = compute_expected_embedding(isomap, points[100:])
    for name in "survey", "fitted":
        shutil.move(models_directory / name, server.store_directory / "models" / f"old-{name}")
        actual = server.embed_points(f"old-{name}", points[100:]).json()["embeddings"]
        assert_within_bound(actual, expected, isomap.embedding_)
        assert server.http.get(f"/models/old-{name}").json()["tied_share"] > 0.3
