import pytest

from benchmarks.machine import free_port
from tests import installing
from tests.ray_cluster import ray_head


@pytest.fixture(scope="session")
def cluster():
    with ray_head(cpus=2) as cluster:
        yield cluster


@pytest.fixture
def one_cpu_cluster():
    with ray_head(cpus=1) as cluster:
        yield cluster


@pytest.fixture
def port():
    return free_port()


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return installing.copy_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def install(tmp_path_factory, pytestconfig):
    """Installs a wheel or a URL into a new environment, and gives its `bin`."""
    download = pytestconfig.getoption("download")
    return lambda what: installing.install(what, tmp_path_factory.mktemp("environment"), download)
