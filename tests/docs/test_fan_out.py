"""What docs/embedding.md says of one send to several decode instances."""

from contextlib import ExitStack

import pytest

import kvxfer

SPEC = kvxfer.CacheSpec(2, 2, 64, block_size=16, dtype="float16")
PATIENCE = 20


@pytest.fixture(params=["shm", "tcp"])
def endpoints(request):
    """A sender whose pool is all ones, and three receivers."""
    with ExitStack() as stack:
        made = [
            stack.enter_context(kind(kvxfer.KVCache.allocate(SPEC, 4), transport=request.param))
            for kind in [kvxfer.Sender, *3 * [kvxfer.Receiver]]
        ]
        for keys in made[0].cache.k:
            keys.fill_(1)
        yield made


def send(sender, receivers, id="req"):
    return sender.send(id, [each.address for each in receivers], [0], 16)


def reason(transfer):
    with pytest.raises(kvxfer.TransferError) as failure:
        transfer.wait(PATIENCE)
    return failure.value.reason


def test_the_senders_cancel_fails_only_the_unfinished(endpoints):
    sender, early, *late = endpoints
    outgoing, incoming = send(sender, [early, *late]), early.expect("req", [1], 16)
    for layer in range(2):
        outgoing.ready(layer)
    incoming.wait(PATIENCE)
    assert not outgoing.done

    outgoing.cancel()
    assert reason(outgoing) == "cancelled"
    assert [reason(each.expect("req", [1], 16)) for each in late] == ["cancelled"] * 2
    assert incoming.error is None and early.cache.k[1][1].eq(1).all()


@pytest.mark.parametrize("cause", ["cancelled", "rejected", "expired", "closed"])
def test_one_receivers_failure_fails_all_with_its_reason(endpoints, cause):
    sender, failing, *others = endpoints
    for each in failing, *others:
        sender.connect(each.address)
    transfers = [send(sender, [failing, *others]), *(r.expect("req", [1], 16) for r in others)]
    own = failing.expect("req", [1], 16)
    {
        "cancelled": own.cancel,
        "rejected": lambda: failing.reject("req"),
        "expired": lambda: own.renew(0.01),
        "closed": failing.close,
    }[cause]()
    assert [reason(transfer) for transfer in transfers] == [cause] * 3


def test_separate_sends_of_the_same_blocks_are_independent(endpoints):
    sender, first, second, _ = endpoints
    dropped, kept = send(sender, [first], "a"), send(sender, [second], "b")
    first.expect("a", [1], 16).cancel()
    assert reason(dropped) == "cancelled"

    incoming = second.expect("b", [1], 16)
    for layer in range(2):
        sender.ready(layer, [dropped, kept])
    kept.wait(PATIENCE)
    incoming.wait(PATIENCE)
    assert second.cache.k[1][1].eq(1).all()
