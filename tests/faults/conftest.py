import pytest

from tests.faults.support import SPEC
from tests.harness.ends import CONTEXT

CONTEXT.set_forkserver_preload(
    ["kvxfer.sender", "kvxfer.receiver", "tests.faults.support", "tests.faults.preload"]
)


@pytest.fixture
def pair(cluster):
    """A sender and a receiver whose link and transport are up."""
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    sender.api("connect", receiver.address)
    return sender, receiver
