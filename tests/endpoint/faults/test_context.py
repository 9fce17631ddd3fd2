"""A receive from context-parallel senders succeeds only with each token once."""

from dataclasses import replace

from tests.endpoint.faults.support import DST, NEVER, SPEC, SRC, TOKENS, on, outcomes
from tests.harness.endpoints import until

pytestmark = on("shm", "tcp")


def rank(cluster, size, number, interleave=1):
    spec = replace(SPEC, tp_size=size, tp_rank=number, cp_size=size, cp_interleave=interleave)
    return cluster.sender(spec)


def send(sender, receiver, tokens=TOKENS, **options):
    sender.fill(SRC, tokens)
    sender.send("a", receiver.address, SRC, tokens, timeout=NEVER, **options)
    sender.ready("a")


def test_a_rank_that_deals_tokens_otherwise_or_repeats_another_cannot_stand_in(cluster):
    receiver = cluster.receiver(SPEC)
    receiver.expect("a", DST, TOKENS, timeout=NEVER)
    send(first := rank(cluster, 2, 0), receiver)
    assert first.outcome("a") == "ok"
    for shape in ((2, 0), (2, 1, 4), (4, 3), (1, 0)):
        send(other := rank(cluster, *shape), receiver)
        assert other.outcome("a") == "duplicate" and not receiver.on("a", "done")
    send(second := rank(cluster, 2, 1), receiver)
    assert outcomes("a", second, receiver) == ("ok", "ok") and receiver.holds_only((DST, TOKENS))


def test_a_rank_that_fails_fails_the_receive_though_its_sibling_has_delivered(cluster):
    receiver, first, second = cluster.receiver(SPEC), rank(cluster, 2, 0), rank(cluster, 2, 1)
    receiver.expect("a", DST, TOKENS, timeout=NEVER)
    send(first, receiver)
    assert first.outcome("a") == "ok"
    send(second, receiver, upto=16)
    until(lambda: receiver.metric("kvxfer_bytes_total") > TOKENS // 2 * SPEC.block_bytes // 16)
    second.on("a", "cancel")
    assert receiver.outcome("a") == "cancelled"


def test_a_rank_whose_tokens_all_lie_in_an_early_chunk_still_ends_with_the_last(cluster):
    """Or it could succeed while an engine may yet take the request's blocks away."""
    receiver, early = cluster.receiver(SPEC), rank(cluster, 2, 0, 32)
    receiver.expect("a", DST, TOKENS, timeout=NEVER)
    send(early, receiver, upto=32)
    until(lambda: receiver.metric("kvxfer_bytes_total") >= SPEC.block_bytes)
    assert not early.on("a", "done") and receiver.metric("kvxfer_bytes_total") == SPEC.block_bytes
    early.on("a", "extend", SRC, TOKENS)
    early.ready("a")
    assert early.outcome("a") == "ok"
    receiver.on("a", "cancel")  # its blocks may be read only once it has ended
    assert receiver.outcome("a") == "cancelled" and receiver.holds(DST[:2], 32)
