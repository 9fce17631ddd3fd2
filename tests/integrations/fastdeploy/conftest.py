import pytest

from tests.integrations.fastdeploy.nodes import Nodes

PATHS = [
    pytest.param(("shm", "cpu"), id="shm"),
    pytest.param(("tcp", "cpu"), id="tcp"),
    pytest.param(("rdma", "cpu"), id="rdma", marks=pytest.mark.rdma),
    pytest.param(("cuda-ipc", "cuda"), id="cuda-ipc", marks=pytest.mark.gpu),
]


@pytest.fixture(params=PATHS)
def nodes(request):
    """Runs the test once on each transport."""
    with Nodes(*request.param) as nodes:
        yield nodes


@pytest.fixture
def local():
    """For what no transport has a part in."""
    with Nodes("auto") as nodes:
        yield nodes
