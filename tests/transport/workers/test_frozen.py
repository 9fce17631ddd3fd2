"""A peer that freezes in the middle of a frame holds no worker."""

import os

from kvxfer import CacheSpec, Network
from tests.endpoint.faults.support import NEVER, move, on
from tests.harness.endpoints import until
from tests.harness.pools import POISON
from tests.transport.workers.support import offer, settle, start

pytestmark = on("tcp", "shm-ring")
WORKERS, FROZEN = 2, 3
BLOCK = 8192
SPEC = CacheSpec(1, 8, 128, BLOCK, "uint8")  # a block is one frame, and more than a pipe holds
NETWORK = Network(tcp_streams=1, peer_timeout=NEVER)


def start_all(cluster, kind, other):
    """Return the endpoint under test, a healthy peer, and those that will freeze."""
    return [
        start(cluster, each, SPEC, FROZEN + 1, {"WORKERS": WORKERS}, network=NETWORK)
        for each in [kind] + [other] * (FROZEN + 1)
    ]


def begin_frame(sender, id):
    """Its receiver is frozen, so the frame cannot end."""
    before = sender.metric("kvxfer_writes_total")
    sender.ready(id)
    until(lambda: sender.metric("kvxfer_writes_total") > before)


def has_begun(end, block):
    """Reads through the kernel, as ThreadSanitizer would report a look at blocks in flight."""
    address = end.cache.memory.array(0, "k")[block].ctypes.data
    with open("/proc/self/mem", "rb") as memory:
        return os.pread(memory.fileno(), 1, address)[0] != POISON


def cancel_all(end):
    for block in range(FROZEN):
        assert not end.on(f"stuck-{block}", "done")
        end.on(f"stuck-{block}", "cancel")
        assert end.outcome(f"stuck-{block}") == "cancelled"


def test_frozen_receivers_delay_neither_another_peer_nor_their_cancels(cluster):
    sender, healthy, *frozen = start_all(cluster, "Sender", "Receiver")
    for block, receiver in enumerate(frozen):
        offer(sender, receiver, f"stuck-{block}", [block], BLOCK)
        settle(sender, receiver, f"settle-{block}", FROZEN)
        receiver.freeze()
    for block in range(FROZEN):
        begin_frame(sender, f"stuck-{block}")
    move(sender, healthy, "healthy", [FROZEN], [0], 100)
    cancel_all(sender)
    for block, receiver in enumerate(frozen):
        receiver.thaw()
        assert receiver.outcome(f"stuck-{block}") == "cancelled"
        move(sender, receiver, f"after-{block}", [FROZEN], [FROZEN], 100, seed=block)
    assert sender.metric("kvxfer_reconnects_total") == 0


def test_frozen_senders_delay_neither_another_peer_nor_their_cancels(cluster):
    receiver, healthy, *frozen = start_all(cluster, "Receiver", "Sender")
    for block, sender in enumerate(frozen):
        sender.fill([block], 1)
        offer(sender, receiver, f"stuck-{block}", [block], BLOCK)
        settle(sender, receiver, f"settle-{block}", FROZEN)
    receiver.freeze()
    for block, sender in enumerate(frozen):
        begin_frame(sender, f"stuck-{block}")
        sender.freeze()
    receiver.thaw()
    until(lambda: all(receiver.run(has_begun, block) for block in range(FROZEN)))
    move(healthy, receiver, "healthy", [0], [FROZEN], 100)
    cancel_all(receiver)
    receiver.poison()
    for block, sender in enumerate(frozen):
        sender.thaw()
        assert sender.outcome(f"stuck-{block}") == "cancelled"
        move(sender, receiver, f"after-{block}", [FROZEN], [FROZEN], 100)
        assert sender.metric("kvxfer_reconnects_total") == 0
    assert receiver.holds_only(([FROZEN], 100))
