import pytest

from converter import FastIsomap
from tests.manifolds import make_roll


@pytest.fixture(scope="session")
def exact():
    """An exact model of `make_roll(1600)`. Tests share it and must not modify it."""
    return FastIsomap(n_neighbors=10).fit(make_roll(1600))
