"""Listing and copying model files, in a directory and in mock S3 and GCS buckets."""

import asyncio
import gzip
import os
import random
import threading
from contextlib import nullcontext

import click
import pytest

from app.cli.serve import parse_location, serve
from app.errors import ConflictError
from app.settings import Settings
from app.storage.repository import RepositoryError, open_repository
from tests.app.buckets import GcsBucket, S3Bucket


class LocalDirectory:
    def __init__(self, path):
        self.uri, self.env = path, {}

    def write_file(self, path, content):
        (self.uri / path).parent.mkdir(parents=True, exist_ok=True)
        (self.uri / path).write_bytes(content)


@pytest.fixture(params=["local", "s3", "gcs"])
def location(request, tmp_path, monkeypatch):
    bucket_type = {"s3": S3Bucket, "gcs": GcsBucket}.get(request.param)
    with bucket_type() if bucket_type else nullcontext(LocalDirectory(tmp_path / "in")) as location:
        for name, value in location.env.items():
            monkeypatch.setenv(name, value)
        yield location


def list_files(location):
    return asyncio.run(open_repository(location.uri).list_files())


def copy_file(location, file, output_directory):
    return asyncio.run(open_repository(location.uri).copy_file(file, output_directory))


def test_repository_lists_files_and_mlflow_directories(location, caplog):
    paths = """
        a.pkl.gz  é+b=1.joblib  .hidden.pkl  README.md  other/model.pkl
        wine.v2/MLmodel  wine.v2/model.pkl  wine.v2/conda.yaml  wine.v2/code/model.skops
        safe/MLmodel  safe/model.skops  both/MLmodel  both/model.pkl  both/model.skops
        pyfunc/MLmodel  pyfunc/python_model.pkl
    """
    for path in paths.split():
        location.write_file(path, b"content")
    files = list_files(location)
    assert {file.model_name: file.path for file in files if not file.error} == {
        "a": "a.pkl.gz",
        "é+b=1": "é+b=1.joblib",
        "safe": "safe/model.skops",
        "wine.v2": "wine.v2/model.pkl",
    }
    errors = {file.path: file.error for file in files if file.error}
    assert errors.keys() == {"both", "pyfunc"}
    assert "has both" in errors["both"]
    assert "mlflow.sklearn" in errors["pyfunc"]
    assert "'other' is ignored" in caplog.text


def test_repository_copies_exact_bytes(location, tmp_path):
    contents = {
        "compressed.pkl.gz": gzip.compress(b"content"),
        "empty.pkl": b"",
        "two chunks.pkl": random.Random(0).randbytes(2**24 + 5),
    }
    for name, content in contents.items():
        location.write_file(name, content)
    copies = [copy_file(location, file, tmp_path) for file in list_files(location)]
    assert {path.name: path.read_bytes() for path in copies} == contents


def test_repository_rejects_a_file_that_changed_after_the_listing(location, tmp_path):
    location.write_file("a.pkl", b"first")
    [file] = list_files(location)
    location.write_file("a.pkl", b"second")
    with pytest.raises(ConflictError, match="changed while it was copied"):
        copy_file(location, file, tmp_path)


@pytest.mark.parametrize("location", ["s3", "gcs"], indirect=True)
def test_repository_reports_a_missing_prefix_and_denied_access(location):
    with pytest.raises(RepositoryError, match=r"cannot be read: .*/models"):
        list_files(location)
    location.write_file("a.pkl", b"content")
    location.intercept = lambda request: 403
    with pytest.raises(RepositoryError, match=r"ACCESS_DENIED|PERMISSION_DENIED"):
        list_files(location)


@pytest.mark.parametrize("location", ["s3", "gcs"], indirect=True)
def test_repository_times_out_on_an_unresponsive_bucket(location):
    location.write_file("a.pkl", b"content")
    is_released = threading.Event()
    location.intercept = lambda request: is_released.wait() and None
    try:
        with pytest.raises(RepositoryError, match=r"timeout of 0\.2 s"):
            asyncio.run(open_repository(location.uri, listing_timeout=0.2).list_files())
    finally:
        is_released.set()
    assert [file.path for file in list_files(location)] == ["a.pkl"]


def test_repository_lists_a_missing_directory_and_unusual_entries(tmp_path):
    location = LocalDirectory(tmp_path / "in")
    assert list_files(location) == []
    location.write_file(name := os.fsdecode(b"caf\xe9.pkl"), b"content")
    (location.uri / "link.pkl").symlink_to(name)
    (location.uri / "broken.pkl").symlink_to("missing")
    os.mkfifo(location.uri / "pipe.pkl")
    assert [file.path for file in list_files(location)] == [name, "link.pkl"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://host/models", "not supported"),
        ("s3:///models", "not supported"),
        ("s3://id:top/secret@bucket/models", "contains credentials"),
        (__file__, "is a file"),
    ],
)
def test_parse_location_rejects_unsupported_values(text, expected):
    with pytest.raises(click.BadParameter, match=expected) as error:
        parse_location(text)
    assert "secret" not in str(error.value)


def test_store_is_local_for_a_bucket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = serve.make_context("serve", ["--models", "S3://bucket/a@b"]).params
    settings = Settings.from_options(**options)
    assert (settings.models, settings.store) == ("s3://bucket/a@b", tmp_path / ".store")
    with pytest.raises(click.BadParameter, match="local directory"):
        serve.make_context("serve", ["--store", "s3://bucket/store"])
