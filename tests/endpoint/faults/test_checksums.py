"""Checksums compare the source with what lies in the destination, where each lives."""

import dataclasses
from unittest import mock

from kvxfer import KVCache
from kvxfer.native import _core
from tests.endpoint.faults.support import (
    DST,
    SPEC,
    SRC,
    TOKENS,
    begin,
    move,
    on,
    outcomes,
    reopen,
)
from tests.harness.endpoints import until


def overlap_k_and_v(end, layer, transport):
    """A fault that no check on the wire could see. kvxfer would refuse such a pool."""
    memory = end.cache.memory
    views = memory.placement.views | {(layer, "v"): memory.placement.views[layer, "k"]}
    placement = dataclasses.replace(memory.placement, views=views)
    cache = KVCache(dataclasses.replace(memory, placement=placement))
    with mock.patch("kvxfer.cache.overlap._overlap", return_value=False):
        return reopen(end, cache, transport=transport)


def test_a_destination_that_differs_fails_both_ends_and_names_the_layer(cluster):
    sender, receiver = cluster.sender(SPEC, checksum=True), cluster.receiver(SPEC)
    move(sender, receiver, "sound")
    address = receiver.run(overlap_k_and_v, 2, cluster.path.transport)
    until(lambda: not sender.metric("kvxfer_peers"))
    receiver.expect("a", DST, TOKENS)
    sender.send("a", address, SRC, TOKENS)
    sender.ready("a")
    assert outcomes("a", sender, receiver) == ("checksum", "checksum")
    for end in sender, receiver:
        assert "layer 2 of 'a'" in end.on("a", "error").message
        assert end.metric("kvxfer_transfers_total", outcome="checksum") == 1


def has_confirmed(end, id):
    with end.end._endpoint._driver as machine:
        parts = machine.handshake.view(machine.live[id].state).parts
        return all(part.phase is _core.Phase.CONFIRMED for part in parts)


@on("shm", "cuda-ipc")
def test_a_source_that_changes_after_ready_is_caught(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC, checksum=True)
    begin(sender, receiver, "a")
    receiver.freeze()
    sender.ready("a", [1, 2, 3])
    until(lambda: sender.run(has_confirmed, "a"))
    sender.fill(SRC, TOKENS, seed=9, skip=TOKENS - 1, layers=[3])
    receiver.thaw()
    assert outcomes("a", sender, receiver) == ("checksum", "checksum")
    assert "layer 3 " in receiver.on("a", "error").message
