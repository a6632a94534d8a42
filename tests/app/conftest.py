"""Shared servers. A start and its first conversion take seconds, so prefer these to a new one."""

import shutil

import pytest
from sklearn.datasets import make_swiss_roll
from sklearn.manifold import Isomap

from app.cli.serve import serve
from app.settings import Settings
from app.storage.store import Store
from tests.app.servers import ADMIN_KEY, EMBED_KEY, LISTED_ORIGIN, METRICS_KEY, Server, dump_model


@pytest.fixture(scope="session")
def roll_file(roll):
    return dump_model(roll)


@pytest.fixture(scope="session")
def other_roll():
    """A model that takes the same points as `roll`, and gives different embeddings."""
    return Isomap(n_neighbors=8).fit(make_swiss_roll(300, random_state=7)[0])


@pytest.fixture
def settings(tmp_path):
    """The default settings, with an empty store."""
    settings = Settings.from_options(
        **serve.make_context("serve", ["--models", str(tmp_path)]).params
    )
    Store(settings.store).initialize_layout()
    return settings


@pytest.fixture(scope="session")
def server(tmp_path_factory, roll_file):
    """A server with default settings and the model "roll", which tests must not change."""
    server = Server(tmp_path_factory.mktemp("server")).start()
    try:
        server.upload_model(roll_file, "roll").raise_for_status()
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="session")
def create_server_with_roll(server, tmp_path_factory):
    """A factory of unstarted servers whose store has a copy of "roll"."""

    def create_server(*options, env=None):
        new_server = Server(tmp_path_factory.mktemp("server"), *options, env=env)
        new_server.copy_model("roll", source=server)
        shutil.copy(server.store_directory / "format", new_server.store_directory)
        return new_server

    return create_server


@pytest.fixture(scope="session")
def keyed_server(create_server_with_roll):
    """A server with every key, gRPC, an allowed origin and "roll". Its `http` sends the API key."""
    keys = {
        "ISOMAP_API_KEY": ADMIN_KEY,
        "ISOMAP_EMBED_KEY": EMBED_KEY,
        "ISOMAP_METRICS_KEY": METRICS_KEY,
    }
    server = create_server_with_roll(
        "--allow-origin", LISTED_ORIGIN, "--grpc-port", 0, env=keys
    ).start()
    yield server
    server.stop()


@pytest.fixture
def start_server(tmp_path_factory, request):
    """A function that starts a server for one test: empty, or with "roll" if `with_roll`."""

    def start_server(*options, env=None, with_roll=False):
        if with_roll:
            server = request.getfixturevalue("create_server_with_roll")(*options, env=env)
        else:
            server = Server(tmp_path_factory.mktemp("server"), *options, env=env)
        request.addfinalizer(server.kill)
        return server.start()

    return start_server
