"""One endpoint sends from its pool and receives into it."""

from dataclasses import replace

import pytest

from kvxfer import CacheGroup, CacheSpec, Duplex, KVCache, Receiver, Sender
from tests.harness.endpoints import PATHS, Cluster, until

SPEC = CacheSpec(2, 4, 16, 4, "float16")


@pytest.mark.parametrize("path", PATHS)
def test_two_endpoints_send_to_each_other_at_once(path):
    with Cluster(path) as cluster:
        a, b = (cluster.start("Duplex", s, 16) for s in (SPEC, replace(SPEC, block_size=5)))
        for seed, (one, other) in enumerate([(a, b), (b, a)]):
            one.fill([1, 3, 5], 11, seed)
            one.send(f"from {seed}", None, [1, 3, 5], 11)
            other.expect(f"from {seed}", [8, 2, 9], 11, source=one.address)
        a.ready("from 0"), b.ready("from 1")
        for seed, end in enumerate([b, a]):
            assert end.outcome("from 0") == end.outcome("from 1") == "ok"
            assert end.holds([8, 2, 9], 11, seed) and end.holds([1, 3, 5], 11, 1 - seed)
        assert len(a.api("status")["peers"]) == 2


@pytest.fixture
def duplex():
    with Duplex(KVCache.allocate(SPEC, 16), transport="tcp") as duplex:
        yield duplex


def test_a_block_has_many_readers_or_one_writer(duplex):
    source = {"source": duplex.address}
    first, second = (duplex.send(id, None, [0, 1], 8) for id in ("first", "second"))
    for reader in (first, second):
        with pytest.raises(ValueError, match="block 1 is being read by a send"):
            duplex.expect("write", [2, 1], 8, **source)
        reader.cancel()
        until(lambda: reader.done)  # noqa: B023
    writer = duplex.expect("write", [2, 1], 8, **source)
    with pytest.raises(ValueError, match="block 2 is being written by a receive"):
        duplex.send("third", None, [3, 2], 8)
    duplex.expect("block 3 is free", [3], 4, **source)
    writer.cancel()
    until(lambda: writer.done)
    duplex.send("third", None, [1, 2], 8)


def test_a_receive_may_skip_blocks_that_are_being_sent(duplex):
    sent = duplex.send("prefix", None, [0, 1], 8)
    duplex.expect("more", [0, 1, 2], 12, skip_tokens=8, source=duplex.address)
    assert not sent.done and len(duplex.status()["transfers"]) >= 2


def test_each_chunk_of_a_send_takes_its_blocks(duplex):
    sent, source = duplex.send("chunks", None, [0], 12, upto=4), {"source": duplex.address}
    duplex.expect("write", [1], 4, **source)
    for layer in range(2):
        duplex.ready(layer, [sent])
    with pytest.raises(ValueError, match="block 1 is being written"):
        sent.extend([0, 1], 8)
    sent.extend([0, 2], 8)
    for block in (0, 2):
        with pytest.raises(ValueError, match=f"block {block} is being read"):
            duplex.expect("clash", [block], 4, **source)
    sent.cancel()
    until(lambda: sent.done)
    duplex.expect("clash", [0, 2], 8, **source)


def test_only_a_windows_own_blocks_are_read():
    spec = replace(SPEC, groups=[CacheGroup("local", [0, 1], window=4)])
    with Duplex(KVCache.allocate(spec, 16)) as duplex:
        duplex.send("window", None, {"local": [0, 1, 2]}, 12)
        duplex.expect("before it", {"local": [0]}, 4, source=duplex.address)
        with pytest.raises(ValueError, match="block 2 is being read"):
            duplex.expect("in it", {"local": [2]}, 4, source=duplex.address)


def test_a_sender_and_a_receiver_may_still_relay_through_the_same_blocks():
    cache = KVCache.allocate(SPEC, 4)
    with Receiver(cache) as receiver, Sender(cache, listen="127.0.0.1:0") as sender:
        transfers = receiver.expect("in", [0], 4), sender.send("out", None, [0], 4)
        assert not any(transfer.done for transfer in transfers)


def test_both_directions_finish_drain_and_close_together(duplex):
    with pytest.raises(ValueError, match="expect needs `source`"):
        duplex.expect("nowhere", [0], 4)
    sent = duplex.send("own", None, [0], 4)
    received = duplex.expect("own", [1], 4, source=duplex.address)
    assert not duplex.drain(0) and duplex.draining
    for late in (duplex.send("a", None, [2], 4), duplex.expect("b", [3], 4, source=duplex.address)):
        until(lambda: late.done)  # noqa: B023
        assert late.error.reason == "closed"
    sent.cancel()
    assert duplex.drain(30) and {sent, received} <= set(duplex.finished())
    duplex.close()
    assert not duplex.healthy
