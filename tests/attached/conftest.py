import pytest

from tests.attached.services import Services


@pytest.fixture
def services(tmp_path):
    """For a test that stops or kills its daemons."""
    with Services(tmp_path) as services:
        yield services


@pytest.fixture(scope="module")
def _pairs(tmp_path_factory):
    pairs = {}

    def pair(transport, device):
        if (transport, device) not in pairs:
            pairs[transport, device] = services = Services(tmp_path_factory.mktemp("sockets"))
            services.start_both(f"--transport {transport} --device {device}")
        return pairs[transport, device]

    yield pair
    for services in pairs.values():
        services.close()


def lend(services):
    yield services
    services.close_clients()
    services.until_empty()


@pytest.fixture
def pair(_pairs):
    """Two daemons that a module's tests share. Each test must leave their pools empty."""
    yield from lend(_pairs("shm", "cpu"))


@pytest.fixture(params=["shm", "tcp"])
def each_pair(_pairs, request):
    yield from lend(_pairs(request.param, "cpu"))


@pytest.fixture
def gpu_pair(_pairs):
    yield from lend(_pairs("cuda-ipc", "cuda"))
