import pytest
from hypothesis import HealthCheck, settings
from sklearn.datasets import make_swiss_roll
from sklearn.manifold import Isomap

from converter import convert
from converter.kernels.machine_code import compile_kernels

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="for parity tests")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Fill the cache first, so that no test depends on when a background compilation ends."""
    compile_kernels()


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def roll():
    """An Isomap fitted on a swiss roll of 400. Tests share it, so leave it unchanged."""
    return Isomap(n_neighbors=10).fit(make_swiss_roll(400, random_state=0)[0])


@pytest.fixture(scope="session")
def converted_roll(roll, tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "roll.onnx"
    convert(roll, path)
    return path


@pytest.fixture(scope="session")
def roll_points():
    return make_swiss_roll(50, random_state=1)[0]
