"""The order in which transfers to one peer end.

With one worker and one path, that order does not depend on which thread gets a core.
"""

import pytest

from kvxfer import CacheSpec, Network
from tests.endpoint.faults.support import WITHOUT_GPU, finished_ids
from tests.transport.workers.support import offer, settle, start

BLOCK = 512
SPEC = CacheSpec(1, 8, 128, BLOCK, "uint8")  # a block has 1 MiB
NUM_BLOCKS = 40


def publish_together(end, ids):
    end.end.ready(0, [end.transfers[id] for id in ids])


def order_of_ends(cluster, **transfers):
    """Each transfer is (tokens, the sender's priority, the receiver's), the oldest first."""
    nics = "rxe0" if cluster.path.transport == "rdma" else ()
    network = Network(tcp_streams=1, queue_pairs=1, nics=nics)
    sender, receiver = (
        start(cluster, kind, SPEC, NUM_BLOCKS, {"WORKERS": 1}, network=network)
        for kind in ("Sender", "Receiver")
    )
    free = iter(range(NUM_BLOCKS))
    for id, (tokens, *priorities) in transfers.items():
        blocks = [next(free) for _ in range(0, tokens, BLOCK)]
        offer(sender, receiver, id, blocks, tokens, *priorities)
    settle(sender, receiver, "settle", next(free))
    sender.run(publish_together, [*transfers])
    assert {receiver.outcome(id) for id in transfers} == {"ok"}
    return receiver.run(finished_ids)[1:]


def test_a_short_transfer_passes_a_long_one(cluster):
    assert order_of_ends(cluster, long=(16 * BLOCK,), short=(4 * BLOCK,)) == ["short", "long"]


@pytest.mark.parametrize(
    ("low", "high"),
    [((0, 0), (1, 0)), ((0, 0), (0, 1)), ((9, -1), (0, 0))],
    ids=["the sender's", "the receiver's", "the receiver's overrides"],
)
def test_a_higher_priority_ends_first_though_it_is_larger_and_later(cluster, low, high):
    order = order_of_ends(cluster, low=(6 * BLOCK, *low), high=(12 * BLOCK, *high))
    assert order == ["high", "low"]


@WITHOUT_GPU
def test_a_flow_of_higher_priorities_does_not_starve_a_low_one(cluster):
    flow = {f"high-{number}": (1, 1) for number in range(24)}
    assert 0 < order_of_ends(cluster, low=(1, 0), **flow).index("low") < 8
