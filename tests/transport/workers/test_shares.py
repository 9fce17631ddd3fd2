"""How a receiver with one worker divides its turns between two senders.

A path that waits for its peer leaves its turns to the others. So the shares are counted on `shm`,
where the receiver copies and never waits.
"""

import itertools

import pytest

from kvxfer import CacheSpec, Network
from tests.endpoint.faults.support import NEVER, WITHOUT_GPU, on
from tests.transport.workers.support import offer, settle, start

LAYERS, BLOCK = 48, 128
SPEC = CacheSpec(LAYERS, 4, 128, BLOCK, "uint8")
WHOLE = 8 * BLOCK  # a layer of so many tokens has 1 MiB, and is one slice
NETWORK = Network(tcp_streams=1, peer_timeout=NEVER)


def race(cluster, a, b):
    """Move a transfer from each sender: (tokens, its priority, the receiver's), `a` first.

    Returns a letter for each layer, in the order of their ends, from when both had begun.
    """
    receiver = start(cluster, "Receiver", SPEC, 17, {"WORKERS": 1}, network=NETWORK, trace=True)
    senders = [start(cluster, "Sender", SPEC, 17, {}, network=NETWORK) for _ in "ab"]
    # The kernel decides when each sender is first heard, so a false start is run again.
    for attempt in range(20):
        ids = f"a{attempt}", f"b{attempt}"
        for sender, id, first, transfer in zip(senders, ids, (0, 8), (a, b), strict=True):
            offer(sender, receiver, id, range(first, first + -(-transfer[0] // BLOCK)), *transfer)
            settle(sender, receiver, f"settle-{id}", 16)
        receiver.freeze()
        for sender, id in zip(senders, ids, strict=True):
            sender.ready(id)
        receiver.thaw()
        assert {receiver.outcome(id) for id in ids} == {"ok"}
        ends = sorted((span[2], id[0]) for id in ids for span in receiver.on(id, "spans"))
        order = "".join(letter for _, letter in ends)
        lead = len(order) - len(order.lstrip(order[0]))
        if lead <= LAYERS // 2:
            return order[lead:]
    pytest.fail(f"one peer always waited for half of the other's transfer: {order}")


def until_one_ends(order):
    return order[: min(order.rindex("a"), order.rindex("b")) + 1]


@WITHOUT_GPU
def test_a_short_transfer_passes_a_long_one_of_another_peer(cluster):
    assert race(cluster, (WHOLE,), (BLOCK // 2,)).endswith("a")


@on("shm")
def test_two_peers_get_equal_bytes_though_their_slices_differ(cluster):
    order = until_one_ends(race(cluster, (WHOLE,), (5 * BLOCK,)))
    assert 8 * order.count("a") == pytest.approx(5 * order.count("b"), rel=0.2)


@on("shm")
@pytest.mark.parametrize("priorities", [(1, 0), (0, 1)], ids=["the sender's", "the receiver's"])
def test_a_higher_priority_passes_another_peer_and_leaves_it_one_turn_in_eight(cluster, priorities):
    order = race(cluster, (5 * BLOCK,), (WHOLE, *priorities))
    assert order.endswith("a")
    shared = until_one_ends(order)
    assert shared.count("a") == pytest.approx(len(shared) / 8, abs=1.5)


@on("shm")
def test_the_lowest_priority_has_only_one_of_two_workers_at_a_time(cluster):
    numbers = {"WORKERS": 2, "PULL_PATHS": 2}
    receiver = start(cluster, "Receiver", SPEC, 17, numbers, network=NETWORK, trace=True)
    senders = [start(cluster, "Sender", SPEC, 17, {}, network=NETWORK) for _ in "ab"]
    for sender, id, first in zip(senders, "ab", (0, 8), strict=True):
        offer(sender, receiver, id, range(first, first + 8), WHOLE, sent=-(2**63))
        settle(sender, receiver, f"settle-{id}", 16)
    receiver.freeze()
    for sender, id in zip(senders, "ab", strict=True):
        sender.ready(id)
    receiver.thaw()
    assert {receiver.outcome(id) for id in "ab"} == {"ok"}
    spans = sorted(span[1:] for id in "ab" for span in receiver.on(id, "spans"))
    assert len(spans) == 2 * LAYERS and all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
