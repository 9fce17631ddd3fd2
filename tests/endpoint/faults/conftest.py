import pytest

from tests.endpoint.faults.support import SPEC
from tests.harness.endpoints import CONTEXT

CONTEXT.set_forkserver_preload(
    [
        "kvxfer.api.sender",
        "kvxfer.api.receiver",
        "tests.endpoint.faults.support",
        "tests.endpoint.faults.preload",
    ]
)


@pytest.fixture
def pair(cluster):
    """A sender and a receiver whose link and transport are up."""
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    sender.api("connect", receiver.address)
    return sender, receiver
