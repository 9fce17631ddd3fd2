"""The suite that every transport passes, between real processes."""

import dataclasses
import time

import pytest

from kvxfer import CacheSpec, Network, Offer
from tests.harness.endpoints import until

SPEC = CacheSpec(4, 2, 64, 16, "bfloat16", scales=True)
SRC, DST, TOKENS = [0, 1, 2], [7, 3, 9], 40
REQUEST_BYTES = 4 * TOKENS * 2 * (2 * 128 + 2 * 4)


@pytest.fixture
def pair(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    sender.fill(SRC, TOKENS)
    return sender, receiver


def test_send_and_expect_come_in_either_order(pair):
    sender, receiver = pair
    receiver.expect("a", DST, TOKENS)
    sender.send("a", receiver.address, SRC, TOKENS)
    sender.ready("a", [2, 0, 3, 1])
    assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")

    sender.send("b", receiver.address, [*SRC, 999], TOKENS, tag=b"hash")
    sender.ready("b")
    assert until(lambda: receiver.api("offers")) == [Offer("b", TOKENS, b"hash")]
    receiver.expect("b", [4, 5, 6, -1], TOKENS, tag=b"hash")
    assert (sender.outcome("b"), receiver.outcome("b")) == ("ok", "ok")

    assert receiver.holds_only((DST, TOKENS), ([4, 5, 6], TOKENS))
    assert receiver.api("offers") == []
    for end, direction in ((sender, "sent"), (receiver, "received")):
        assert end.on("a", "nbytes") == REQUEST_BYTES
        assert end.metric("kvxfer_bytes_total", direction=direction) == 2 * REQUEST_BYTES
        assert end.metric("kvxfer_transfers_total", direction=direction, outcome="ok") == 2
        assert end.metric("kvxfer_transfers_in_flight") == 0


def test_layer_0_lands_before_the_last_is_ready(pair):
    sender, receiver = pair
    receiver.expect("a", DST, TOKENS)
    sender.send("a", receiver.address, SRC, TOKENS)
    sender.ready("a", [0])
    until(lambda: receiver.metric("kvxfer_bytes_total") == REQUEST_BYTES // 4)
    assert receiver.holds_only((DST, TOKENS, 0, 0, None, [0]))
    assert not receiver.on("a", "done") and not sender.on("a", "done")
    sender.ready("a", [1, 2, 3])
    assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")


def hold_the_gil_after_ready(end):
    """Announce all but the last layer, then give no other Python thread a turn until told."""
    import ctypes

    end.ready("a", [1, 2])
    ctypes.PyDLL(None).pause()


def test_layers_move_while_the_senders_python_stands_still(pair):
    sender, receiver = pair
    receiver.expect("a", DST, TOKENS)
    sender.send("a", receiver.address, SRC, TOKENS)
    sender.ready("a", [0])
    until(lambda: receiver.holds(DST, TOKENS, layers=[0]))
    sender._pipe.send(("run", (hold_the_gil_after_ready,), {}))
    until(lambda: receiver.holds(DST, TOKENS, layers=[1, 2]))


def test_the_receiver_may_start_after_the_sender(cluster):
    receiver = cluster.receiver(SPEC)
    address = receiver.address
    receiver.close()
    sender = cluster.sender(SPEC)
    sender.fill(SRC, TOKENS)
    sender.send("a", address, SRC, TOKENS, timeout=50)
    sender.ready("a")
    receiver.start("Receiver", SPEC, 32, cluster.path, listen=address)
    receiver.expect("a", DST, TOKENS)
    assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
    assert receiver.holds_only((DST, TOKENS))


def test_a_receiver_may_dial_a_listening_sender(cluster):
    sender = cluster.sender(SPEC, listen="127.0.0.1:0")
    receiver = cluster.receiver(SPEC, listen=None)
    sender.fill(SRC, TOKENS)
    sender.send("a", None, SRC, TOKENS)
    sender.ready("a")
    receiver.expect("a", DST, TOKENS, source=sender.address)
    receiver.expect("b", [0, 1, 2], TOKENS, source=[sender.address])
    until(lambda: len(sender.api("status")["transfers"]) and sender.on("a", "done"))
    sender.send("b", None, SRC, TOKENS)
    sender.ready("b")
    assert {end.outcome(name) for end in (sender, receiver) for name in "ab"} == {"ok"}
    assert receiver.holds_only((DST, TOKENS), ([0, 1, 2], TOKENS))


def test_the_payload_arrives_with_the_cache(pair):
    sender, receiver = pair
    receiver.expect("a", DST, TOKENS)
    sender.send("a", receiver.address, SRC, TOKENS, has_payload=True)
    sender.ready("a")
    until(lambda: receiver.holds(DST, TOKENS))
    assert not receiver.on("a", "done")
    sender.on("a", "set_payload", b"first token")
    assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
    assert receiver.on("a", "payload") == b"first token"


def test_unequal_tags_or_lengths_fail_both_sides_and_write_nothing(pair):
    sender, receiver = pair
    for field, sent in (
        ("tag", {"num_tokens": 40, "tag": "x"}),
        ("num_tokens", {"num_tokens": 41}),
    ):
        receiver.expect(field, DST, TOKENS)
        sender.send(field, receiver.address, SRC, **sent)
        sender.ready(field)
        for end in pair:
            assert end.outcome(field) == "mismatch"
            assert f"{field} of" in str(end.on(field, "error"))
    assert receiver.holds_only()


def test_a_rejected_offer_fails_its_sender(pair):
    sender, receiver = pair
    sender.send("a", receiver.address, SRC, TOKENS)
    until(lambda: receiver.api("offers"))
    receiver.api("reject", "a", "the pool is full")
    assert sender.outcome("a") == "rejected"
    assert "the pool is full" in str(sender.on("a", "error"))
    assert receiver.api("offers") == []


def test_large_requests_cross_several_lanes_with_checksums(cluster):
    spec = CacheSpec(2, 8, 128, 16, "float16")
    options = {"network": Network(tcp_streams=3), "checksum": True}
    sender, receiver = cluster.sender(spec, 200, **options), cluster.receiver(spec, 200)
    src, dst, tokens = list(range(0, 200, 2)), list(range(199, 99, -1)), 1595
    sender.fill(src, tokens)
    receiver.expect("a", dst, tokens, timeout=55)
    sender.send("a", receiver.address, src, tokens, timeout=55)
    sender.ready("a")
    assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
    assert receiver.holds_only((dst, tokens))


@pytest.mark.parametrize("dtype", ["float32", "fp8"])
def test_both_ends_may_be_in_one_process(cluster, dtype):
    spec = dataclasses.replace(SPEC, dtype=dtype)
    receiver = cluster.receiver(spec)
    receiver.expect("a", DST, TOKENS)
    receiver.run(send_from_beside, cluster.path)
    assert receiver.outcome("a") == "ok"
    assert receiver.holds_only((DST, TOKENS))


def send_from_beside(end, path):
    sender = type(end)()
    sender.open("Sender", end.cache.spec, 8, path)
    sender.fill(SRC, TOKENS)
    sender.send("a", end.end.address, SRC, TOKENS)
    sender.ready("a")
    assert sender.outcome("a") == "ok"
    sender.close()


def test_copy_at_end_holds_layers_back(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC, copy_at_end=True, trace=True)
    sender.fill(SRC, TOKENS)
    receiver.expect("a", DST, TOKENS)
    sender.send("a", receiver.address, SRC, TOKENS)
    sender.ready("a", [0, 1, 2])
    until(lambda: receiver.api("status")["transfers"][0]["state"] == "moving")
    before_last = time.monotonic()
    sender.ready("a", [3])
    assert receiver.outcome("a") == "ok" and receiver.holds_only((DST, TOKENS))
    spans = receiver.on("a", "spans")
    assert [layer for layer, _, _ in spans] == [0, 1, 2, 3]
    if "the sender's pool" in receiver.api("status")["peers"][0]["why"]:
        assert min(start for _, start, _ in spans) >= before_last
