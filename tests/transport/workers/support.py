"""Endpoints with the tuning that a test needs, and transfers that lack only their layers."""

from kvxfer.transport import shm, tuning
from tests.endpoint.faults.support import NEVER
from tests.harness.endpoints import Remote


def tune(end, numbers):
    shm.RINGS = 1
    for name, value in numbers.items():
        assert hasattr(tuning, name)
        setattr(tuning, name, value)


def start(cluster, kind, spec, num_blocks, numbers, **options):
    """Start an endpoint with one ring for each peer, and these `numbers` in `tuning`."""
    cluster.remotes.append(remote := Remote())
    remote.run(tune, numbers)
    return remote.start(kind, spec, num_blocks, cluster.path, **options)


def offer(sender, receiver, id, blocks, tokens, sent=0, expected=0):
    """`sent` and `expected` are the two sides' priorities."""
    receiver.expect(id, blocks, tokens, timeout=NEVER, priority=expected)
    sender.send(id, receiver.address, blocks, tokens, timeout=NEVER, priority=sent)


def settle(sender, receiver, id, block):
    """Return once the workers have every earlier transfer, as messages keep their order."""
    offer(sender, receiver, id, [block], 1)
    sender.ready(id)
    assert (sender.outcome(id), receiver.outcome(id)) == ("ok", "ok")
