"""An id names one attempt, and a request succeeds whole or not at all."""

import pytest

from kvxfer import CacheGroup, CacheSpec
from kvxfer.protocol import machine
from tests.endpoint.faults.support import (
    DST,
    LAYER_BYTES,
    NEVER,
    SPEC,
    SRC,
    TOKENS,
    WITHOUT_GPU,
    WITHOUT_NIC,
    begin,
    go_deaf,
    hear_again,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import until

GROUPED = CacheSpec(
    4, 2, 64, 16, "uint8", groups=[CacheGroup("one", [0, 1]), CacheGroup("two", [2, 3])]
)
TABLES = {"one": [1, 2, 3], "two": [6, 5, 4]}


@WITHOUT_GPU
def test_each_fault_fails_the_whole_request_with_its_own_reason(cluster):
    sender, stale, receiver = *(cluster.sender(GROUPED) for _ in "ab"), cluster.receiver(GROUPED)
    for block in 32, -1:
        wrong = TABLES | {"two": [6, block, 4]}
        with pytest.raises(ValueError, match=f"'two'.* has block {block},"):
            receiver.expect("wrong", wrong, TOKENS)
        with pytest.raises(ValueError, match=f"'two'.* has block {block},"):
            sender.send("wrong", receiver.address, wrong, TOKENS)

    receiver.expect("reassigned", TABLES, TOKENS)
    receiver.on("reassigned", "cancel")
    assert receiver.outcome("reassigned") == "cancelled"
    move(sender, receiver, "used", TABLES, TABLES, seed=1)
    with pytest.raises(ValueError, match="a retry takes a new one"):
        receiver.expect("used", TABLES, TOKENS)
    stale.fill(TABLES, TOKENS, 2)
    for id, reason in ("used", "duplicate"), ("reassigned", "cancelled"):
        stale.send(id, receiver.address, TABLES, TOKENS)
        stale.ready(id)
        assert stale.outcome(id) == reason
        assert stale.metric("kvxfer_transfers_total", outcome=reason) == 1
    assert receiver.holds_only((TABLES, TOKENS, 1))

    begin(sender, receiver, "half", TABLES, TABLES, seed=3)
    sender.ready("half", [1, 2])
    until(lambda: receiver.metric("kvxfer_bytes_total") == (4 + 3) * LAYER_BYTES)
    assert receiver.holds(TABLES, TOKENS, 3, layers=[0, 1, 2])
    receiver.on("half", "renew", 0.05)
    assert outcomes("half", sender, receiver) == ("expired", "expired")
    counted = {"ok": 1, "cancelled": 1, "expired": 1}
    assert {o: receiver.metric("kvxfer_transfers_total", outcome=o) for o in counted} == counted


@WITHOUT_NIC
def test_of_two_senders_with_one_id_the_first_is_taken_and_an_old_try_cannot_touch_a_retry(cluster):
    first, second, receiver = cluster.sender(SPEC), cluster.sender(SPEC), cluster.receiver(SPEC)
    begin(first, receiver, "shared", seed=1)
    second.fill(SRC, TOKENS, 2)
    second.send("shared", receiver.address, SRC, TOKENS)
    second.ready("shared")
    assert second.outcome("shared") == "duplicate"
    first.ready("shared", [1, 2, 3])
    assert outcomes("shared", first, receiver) == ("ok", "ok") and receiver.holds(DST, TOKENS, 1)

    receiver.expect("unsent", DST, TOKENS, timeout=0.05)
    assert receiver.outcome("unsent") == "expired"
    assert "'unsent'" in receiver.on("unsent", "error").message

    first.run(go_deaf)  # its try is offered, but delayed
    first.send("try-1", receiver.address, SRC, TOKENS, timeout=NEVER)
    first.ready("try-1", [0, 1, 2])
    receiver.expect("try-1", DST, TOKENS)
    receiver.on("try-1", "cancel")
    assert receiver.outcome("try-1") == "cancelled"
    move(second, receiver, "try-2", seed=3)
    first.ready("try-1", [3])
    first.run(hear_again)
    assert first.outcome("try-1") != "ok" and receiver.holds_only((DST, TOKENS, 3))


def lose_the_reasons(end):
    def run_out_of_memory(*_):
        raise MemoryError

    machine.handshake_error = run_out_of_memory


@on("tcp")
def test_a_failure_whose_reason_is_lost_in_a_crash_is_still_a_failure(pair):
    sender, receiver = pair
    receiver.run(lose_the_reasons)
    receiver.expect("a", DST, TOKENS, tag=1)
    sender.send("a", receiver.address, SRC, TOKENS, tag=2)
    assert outcomes("a", sender, receiver) == ("internal", "internal")
