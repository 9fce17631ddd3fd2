"""Done means safe: once a transfer has ended, nothing of it touches or delivers its blocks."""

import dataclasses
import random
import time

import pytest

from kvxfer import CacheSpec, Network
from tests.endpoint.faults.support import (
    DST,
    EMULATED,
    LAYER_BYTES,
    NEVER,
    PROMISED,
    SECOND,
    SPEC,
    SRC,
    TOKENS,
    WITHOUT_GPU,
    begin,
    finished_ids,
    go_deaf,
    hear_again,
    move,
    on,
    outcomes,
    reopen,
    timed,
)
from tests.harness.endpoints import until

SIX = list(range(6)), 6 * SPEC.block_size


def wake_and_write_late(sender, id):
    """Its workers get the remaining layers before its control thread hears what has happened."""
    sender.thaw()
    sender.ready(id, [1, 2, 3])
    time.sleep(0.2 * SECOND)
    sender.run(hear_again)


def test_a_frozen_senders_late_write_never_lands_in_the_next_request(cluster, record_property):
    patient = Network(peer_timeout=NEVER)
    late, other = (cluster.sender(SPEC, network=patient) for _ in "ab")
    receiver = cluster.receiver(SPEC, 6, network=patient)
    begin(late, receiver, "a", SIX[0], *SIX, seed=1)
    late.run(go_deaf)
    late.freeze()
    with pytest.raises(ValueError, match="being written by another transfer"):
        receiver.expect("b", *SIX)

    receiver.on("a", "cancel")
    outcome, seconds = timed(receiver.outcome, "a")
    record_property("seconds", seconds)
    assert outcome == "cancelled" and seconds < PROMISED
    move(other, receiver, "b", SIX[0], *SIX, seed=2)

    wake_and_write_late(late, "a")
    assert late.outcome("a") in ("cancelled", "link_lost")
    assert receiver.holds_only((*SIX, 2))
    move(late, receiver, "c", SIX[0], *SIX, seed=3)


@WITHOUT_GPU
def test_nor_does_it_after_a_pause_longer_than_every_timeout(cluster):
    late, other = cluster.sender(SPEC), cluster.sender(SPEC)
    receiver = cluster.receiver(SPEC, 6, network=Network(peer_timeout=SECOND))
    begin(late, receiver, "a", SIX[0], *SIX, seed=1)
    late.run(go_deaf)
    late.freeze()
    receiver.on("a", "renew", 0.1)
    assert receiver.outcome("a") == "expired"
    until(lambda: not receiver.metric("kvxfer_peers"))
    move(other, receiver, "b", SIX[0], *SIX, seed=2)

    wake_and_write_late(late, "a")
    assert late.outcome("a") != "ok" and late.on("a", "error").retryable
    assert receiver.holds_only((*SIX, 2))


def test_a_sender_that_gave_up_and_reused_its_blocks_causes_no_wrong_success(cluster, pair):
    sender, receiver = pair
    begin(sender, receiver, "a", seed=1)
    receiver.run(go_deaf)
    receiver.freeze()
    sender.ready("a", [1, 2, 3])
    sender.on("a", "cancel")
    outcome, seconds = timed(sender.outcome, "a")
    assert outcome == "cancelled" and seconds < PROMISED
    sender.fill(SRC, TOKENS, 2)

    receiver.thaw()
    time.sleep(0.2 * SECOND)  # its workers run, and a pulling one reads the reused blocks
    receiver.run(hear_again)
    if receiver.outcome("a") == "ok":  # all had left, and was confirmed, before the cancel
        assert cluster.path.transport == "tcp" or cluster.path.private
        assert receiver.holds(DST, TOKENS, 1)
    move(sender, receiver, "b", seed=3)


@WITHOUT_GPU
def test_a_lapsed_lease_is_never_delivered_but_a_renewed_one_is(pair):
    sender, receiver = pair
    sender.fill(SRC, TOKENS, 0x11)
    sender.send("a", receiver.address, SRC, TOKENS, timeout=0.2)
    sender.ready("a")
    assert sender.outcome("a") == "expired"
    sender.fill(SRC, TOKENS, 0x22)
    receiver.expect("a", DST, TOKENS, timeout=NEVER)
    assert receiver.outcome("a") == "expired"

    begin(sender, receiver, "b", seed=0x11, timeout=SECOND)
    receiver.on("b", "renew", NEVER)
    time.sleep(SECOND + 0.1)
    sender.ready("b", [1, 2, 3])
    assert outcomes("b", sender, receiver) == ("ok", "ok") and receiver.holds(DST, TOKENS, 0x11)


def shift_clocks(end, seconds):
    for name in ("monotonic", "time"):
        setattr(time, name, lambda real=getattr(time, name): real() + seconds)  # noqa: B008
    return reopen(end, end.cache)


@on("tcp")
@pytest.mark.parametrize("ahead", [0, 1], ids=["sender-ahead", "receiver-ahead"])
def test_a_lease_lasts_as_long_with_clocks_9000_s_apart(cluster, ahead):
    sender, receiver = ends = cluster.sender(SPEC), cluster.receiver(SPEC)
    ends[ahead].address = ends[ahead].run(shift_clocks, 9000)
    sender.api("connect", receiver.address)
    began = time.monotonic()
    sender.send("a", receiver.address, SRC, TOKENS, timeout=1)
    until(lambda: receiver.api("offers"))
    sender.freeze()  # so that the receiver goes by its own clock
    until(lambda: not receiver.api("offers"))
    assert 1 <= time.monotonic() - began < 8
    sender.thaw()
    assert sender.outcome("a") == "expired"


@WITHOUT_GPU
def test_a_request_of_three_senders_ends_with_the_last_and_one_failure_fences_all(cluster):
    spec = CacheSpec(6, 2, 64, 16, "uint8")
    stages = [cluster.sender(dataclasses.replace(spec, layers=[n, n + 1])) for n in (0, 2, 4)]
    receiver = cluster.receiver(spec)

    def start(id, seed):
        receiver.expect(id, DST, TOKENS, timeout=NEVER)
        for stage in stages:
            stage.fill(SRC, TOKENS, seed)
            stage.send(id, receiver.address, SRC, TOKENS, timeout=NEVER)

    start("a", 1)
    for stage in stages[1:]:
        stage.ready("a")
        assert stage.outcome("a") == "ok"
    assert not receiver.on("a", "done")
    with pytest.raises(ValueError, match="being written"):
        receiver.expect("next", DST, TOKENS)
    stages[0].ready("a")
    assert outcomes("a", stages[0], receiver) == ("ok", "ok")
    assert receiver.holds_only((DST, TOKENS, 1))
    assert receiver.metric("kvxfer_bytes_total") == 6 * LAYER_BYTES  # no byte came twice

    start("b", 2)
    stages[0].on("b", "cancel")
    assert outcomes("b", receiver, *stages) == ("cancelled",) * 4


@WITHOUT_GPU
def test_a_cancel_disturbs_another_transfer_only_if_its_path_had_to_be_cut(cluster, pair):
    sender, receiver = pair
    for number, id in enumerate(("answered", "unanswered", "bystander")):
        begin(sender, receiver, id, [number], [number], 16, seed=number)
    receiver.on("answered", "cancel")
    assert outcomes("answered", sender, receiver) == ("cancelled", "cancelled")
    assert not receiver.on("bystander", "done") and not sender.metric("kvxfer_reconnects_total")

    sender.freeze()
    receiver.on("unanswered", "cancel")
    assert receiver.outcome("unanswered") == "cancelled"
    sender.thaw()
    if cluster.path.transport == "rdma":
        assert receiver.outcome("bystander") == "link_lost"
        assert sender.outcome("bystander") == "link_lost"
        assert receiver.on("bystander", "error").retryable
    else:
        sender.ready("bystander", [1, 2, 3])
        assert receiver.outcome("bystander") == "ok" and receiver.holds([2], 16, 2)


def test_cancels_at_every_phase_free_everything_without_waiting_for_a_deadline(pair):
    sender, receiver = pair
    rng, ids = random.Random(0), [str(n) for n in range(30 if EMULATED else 300)]
    sender.fill(SRC, TOKENS)
    succeeded = 0
    for id in ids:
        steps = [
            lambda id=id: sender.send(id, receiver.address, SRC, TOKENS, timeout=NEVER),
            *(lambda id=id, layer=layer: sender.ready(id, [layer]) for layer in range(4)),
            lambda id=id: outcomes(id, sender, receiver),
        ]
        expect_at, canceller = rng.randrange(len(steps)), rng.choice(pair)
        steps.insert(expect_at, lambda id=id: receiver.expect(id, DST, TOKENS, timeout=NEVER))
        first = expect_at if canceller is receiver else int(expect_at == 0)
        for _ in range(rng.randint(1, 2)):
            steps.insert(rng.randint(first + 1, len(steps)), lambda: canceller.on(id, "cancel"))  # noqa: B023
        for step in steps:
            step()
        sent, received = outcomes(id, sender, receiver)
        assert (sent, received) in {("ok", "ok"), ("cancelled", "ok"), ("cancelled", "cancelled")}
        if received == "ok":
            assert receiver.holds(DST, TOKENS)
            receiver.poison()
            succeeded += 1
    assert 0 < succeeded < len(ids)
    for end in pair:
        assert end.run(finished_ids) == ids
        assert end.api("status")["transfers"] == [] and not end.metric("kvxfer_transfers_in_flight")
    move(sender, receiver, "all", range(32), range(32), 32 * SPEC.block_size)
