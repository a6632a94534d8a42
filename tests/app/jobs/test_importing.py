"""Importing the models directory at startup, and repairing the store from it."""

import asyncio
import errno
import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from app.container import Service
from app.storage.store import PublishTarget, Store
from converter.reading import read_model
from tests.app.servers import dump_model


def run_startup(settings):
    """Import the models directory and load every model, then return the registry."""

    async def main():
        service = Service(settings)
        await service.import_models()
        for name in service.store.list_model_names():
            await service.models.load_model(service.store.find_version(name))
        return service.models

    return asyncio.run(main())


def get_active_versions(store):
    return {name: store.find_version(name).number for name in store.list_model_names()}


def read_model_files(settings):
    return {path.name: path.read_bytes() for path in settings.models.glob("[!.]*")}


async def upload_model(settings, name, model):
    service = Service(settings)
    async with service.store.open_workspace() as workspace:
        (workspace / "upload").write_bytes(dump_model(model))
        await service.publisher.publish_file(PublishTarget(name), workspace / "upload")


def test_importer_publishes_only_new_and_changed_files(settings, roll_file, other_roll, caplog):
    directory, store = settings.models, Store(settings.store)
    for name, content in {
        "a.joblib": roll_file,
        "a.pkl": roll_file,
        "bad.pkl": b"\x80\x04?",
    }.items():
        (directory / name).write_bytes(content)
    with tarfile.open(directory / "b.tar.gz", "w:gz") as archive:
        archive.add(directory / "a.pkl", "model.pkl")
    originals = read_model_files(settings)
    failures = run_startup(settings).failed_files
    assert get_active_versions(store) == {"a": 1, "b": 1}
    assert [failure.file for failure in failures] == ["a.pkl", "bad.pkl"]
    assert "a.pkl is not served: a.joblib has the name" in caplog.text
    assert "bad.pkl is not served: the model is truncated" in caplog.text

    asyncio.run(upload_model(settings, "a", other_roll))
    store.delete_versions("b")
    assert read_model_files(settings) == originals

    (directory / "bad.pkl").unlink()
    os.utime(directory / "a.joblib")
    failures = run_startup(replace(settings, convert_timeout=0)).failed_files  # No conversion.
    assert [failure.file for failure in failures] == ["a.pkl"]
    assert get_active_versions(store) == {"a": 2}

    (directory / "a.joblib").write_bytes(dump_model(other_roll, compress=1))
    os.utime(directory / "b.tar.gz")
    run_startup(settings)
    assert get_active_versions(store) == {"a": 3, "b": 2}


def test_importer_publishes_the_demos_once(settings):
    run_startup(replace(settings, demo=True))
    registry = run_startup(replace(settings, demo=True))
    store = registry.store
    assert get_active_versions(store) == {"digits": 1, "swiss-roll": 1}
    embedder = registry.get_loaded_embedder(store.find_version("swiss-roll"))
    assert embedder.info.feature_names == ("x", "y", "z")
    assert embedder.transform([[1, 2, 3]]).shape == (1, 2)
    assert {*read_model(store.find_version("digits").source).labels} == {*"0123456789"}


def test_importer_reports_every_file_if_the_store_is_read_only(settings, roll_file, monkeypatch):
    def reject_open(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    (settings.models / "roll.joblib").write_bytes(roll_file)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", reject_open)
        [failure] = run_startup(settings).failed_files
    assert (failure.name, "read-only" in failure.error) == ("roll", True)


def corrupt_source_silently(directory):
    """Corrupt the source without changing its size or mtime."""
    stat = (directory / "source").stat()
    (directory / "source").write_bytes(bytes(stat.st_size))
    os.utime(directory / "source", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    shutil.rmtree(directory / "cache")


CORRUPTIONS = {
    "source overwritten": lambda directory: (directory / "source").write_bytes(b"?"),
    "source lost": lambda directory: (directory / "source").unlink(),
    "source silently corrupt": corrupt_source_silently,
    "record damaged": lambda directory: (directory / "record.json").write_bytes(b"{"),
    "version lost": shutil.rmtree,
    "model lost": lambda directory: shutil.rmtree(directory.parent),
}


def test_importer_repairs_a_version_under_its_number(settings, roll_file, caplog):
    (settings.store / "models" / "roll").mkdir()
    (settings.store / "models" / "roll" / "4.deleted").touch()
    (settings.models / "roll.joblib").write_bytes(roll_file)
    version = run_startup(settings).store.find_version("roll")
    for name, corrupt in CORRUPTIONS.items():
        corrupt(version.directory)
        assert run_startup(settings).store.list_version_numbers("roll") == (5,), name
        assert version.source.read_bytes() == roll_file, name
    assert "deleted through the API" not in caplog.text


@pytest.mark.parametrize("number", [1, None])
def test_importer_does_not_restore_a_deleted_version(settings, roll_file, caplog, number):
    (settings.models / "roll.joblib").write_bytes(roll_file)
    run_startup(settings)
    Store(settings.store).delete_versions("roll", number)
    assert run_startup(settings).store.list_model_names() == []
    assert "deleted through the API" in caplog.text
