"""The limits lie far above real use, and past them the refusal is quick and says which."""

from contextlib import ExitStack

import pytest

from kvxfer import CacheSpec, Network
from kvxfer.control import manager, zmq_socket
from kvxfer.util import limits
from tests.endpoint.faults.script import Script
from tests.endpoint.faults.support import (
    DST,
    NEVER,
    SPEC,
    SRC,
    TOKENS,
    begin,
    go_deaf,
    hear_again,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import until

TINY = CacheSpec(1, 1, 1, 16, "uint8")


@on("shm", "tcp")
def test_a_request_of_a_million_tokens_moves(cluster):
    tokens, blocks = 1 << 20, 1 << 16
    sender, receiver = cluster.sender(TINY, blocks), cluster.receiver(TINY, blocks)
    move(sender, receiver, "a", range(blocks), range(blocks)[::-1], tokens)
    with pytest.raises(ValueError, match=f"num_tokens .* to {limits.MAX_TOKENS}, not"):
        receiver.expect("b", range(blocks), limits.MAX_TOKENS + 1)


def send_each_block(end, to):
    for block in range(end.cache.num_blocks):
        end.send(str(block), to, [block], 16, timeout=NEVER)


def expect_each_block(end):
    for block in range(end.cache.num_blocks):
        end.expect(str(block), [block], 16, timeout=NEVER)


def ready_each_block(end):
    end.end.ready(0, end.transfers.values())
    return {end.outcome(id) for id in end.transfers}


@on("shm", "tcp")
def test_ten_thousand_transfers_are_in_flight_at_once(cluster):
    sender, receiver = cluster.sender(TINY, 10_000), cluster.receiver(TINY, 10_000)
    sender.fill(range(10_000), 160_000)
    receiver.run(expect_each_block)
    sender.run(send_each_block, receiver.address)
    assert sender.metric("kvxfer_transfers_in_flight") == 10_000
    assert sender.run(ready_each_block) == {"ok"}
    assert receiver.holds(range(10_000), 160_000)


def lower(end, module, name, value):
    setattr({"limits": limits, "manager": manager, "socket": zmq_socket}[module], name, value)


@on("tcp")
def test_256_peers_are_served_and_one_past_the_limit_is_told_so(cluster):
    receiver = cluster.receiver(SPEC, network=Network(peer_timeout=NEVER))
    sender, late = cluster.sender(SPEC), cluster.sender(SPEC)
    receiver.run(lower, "manager", "MAX_PEERS", 257)
    with ExitStack() as stack:
        for _ in range(256):
            assert stack.enter_context(Script(receiver.address)).hello(SPEC)["type"] == "hello"
        move(sender, receiver, "a")
        late.send("b", receiver.address, SRC, TOKENS, timeout=NEVER)
        assert late.outcome("b") == "limit" and "257 peers" in late.on("b", "error").message
    until(lambda: receiver.metric("kvxfer_peers") == 1)
    move(late, receiver, "c")


@on("tcp")
def test_hundreds_of_peers_may_vanish_between_two_heartbeats(cluster):
    sender = cluster.sender(SPEC)
    receiver = cluster.receiver(SPEC, network=Network(peer_timeout=NEVER))
    with ExitStack() as stack:
        for _ in range(300):
            assert stack.enter_context(Script(receiver.address)).hello(SPEC)["type"] == "hello"
        receiver.run(go_deaf)
    receiver.run(hear_again)
    until(lambda: not receiver.metric("kvxfer_peers"))
    move(sender, receiver, "a")


@on("tcp")
@pytest.mark.parametrize("full", [0, 1], ids=["sender", "receiver"])
def test_a_transfer_past_the_limit_is_refused_and_the_others_carry_on(pair, full):
    sender, receiver = pair
    pair[full].run(lower, "limits", "MAX_TRANSFERS", 1)
    begin(sender, receiver, "a")
    sender.send("b", receiver.address, SRC, TOKENS, timeout=NEVER)
    assert sender.outcome("b") == "limit" and "at most 1 " in sender.on("b", "error").message
    sender.ready("a", [1, 2, 3])
    assert outcomes("a", sender, receiver) == ("ok", "ok")
    move(sender, receiver, "c")


def renew_often(end, id):
    for _ in range(200_000):
        end.transfers[id].renew(NEVER)
        if end.transfers[id].done:
            return


@on("tcp")
@pytest.mark.parametrize("talker", [0, 1], ids=["dialer", "listener"])
def test_the_queue_to_a_peer_that_reads_nothing_is_bounded(cluster, talker):
    ends, id = (cluster.sender(SPEC), cluster.receiver(SPEC)), "x" * limits.MAX_ID_CHARS
    ends[talker].run(lower, "socket", "MAX_QUEUED_MESSAGES", 100)
    kind = ("Sender", "Receiver")[talker]
    ends[talker].start(kind, SPEC, 32, cluster.path, network=Network(peer_timeout=NEVER))
    begin(*ends, id)
    ends[1 - talker].freeze()
    ends[talker].run(renew_often, id)
    assert ends[talker].outcome(id) == "peer_lost"


@on("tcp")
def test_a_message_past_the_limit_ends_its_link_unread(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    receiver.run(lower, "socket", "MAX_MESSAGE_BYTES", 1 << 20)
    receiver.start("Receiver", SPEC, 32, cluster.path, network=Network(peer_timeout=NEVER))
    with Script(receiver.address) as script:
        script.hello(SPEC)
        script.offer("a", TOKENS, padding=bytes(1 << 20))
        until(lambda: not receiver.metric("kvxfer_peers"))
    assert receiver.api("offers") == []
    move(sender, receiver, "a", dst=DST)
