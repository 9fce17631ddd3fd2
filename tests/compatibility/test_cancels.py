"""Between the current code and a release, a cancel frees the blocks and spares later transfers."""

import pytest

from tests.compatibility.pair import LAYERS, PATHS, ROLES, TOKENS, Pair

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def cancel(end, request):
    """Cancel, and reuse the blocks as soon as the transfer is done."""
    end.on(request.id, "cancel")
    assert end.outcome(request.id).startswith("cancelled")
    end.poison()


def move_after(pair, cancelled):
    """On RDMA a peer that is slow to drain loses the channel, and perhaps one transfer with it."""
    request = pair.start(f"after {cancelled.id}")
    if pair.transport == "rdma" and pair.receiver.outcome(request.id).startswith("link_lost"):
        pair.check_ended(request, "link_lost")
        pair.receiver.poison()
        request = pair.start("after the cut")
    pair.check_arrived(request)


def check_cancelled(pair, request, role, late_layers):
    pair.sender.ready(request.id, late_layers)
    pair.check_ended(request, "cancelled")
    if role == "sender":  # a receiver that cancelled has reused its blocks already
        pair.receiver.poison()
    move_after(pair, request)


def cancel_before_the_peer_calls(pair, role):
    request = pair.request(f"the {role} cancels first")
    first, second = (pair.send, pair.expect) if role == "sender" else (pair.expect, pair.send)
    first(request)
    cancel(getattr(pair, role), request)
    second(request)
    check_cancelled(pair, request, role, LAYERS)


def cancel_after_layers(pair, role, count):
    """After the last layer, only a payload is missing."""
    name = f"the {role} cancels after {count} layers"
    request = pair.start(name, LAYERS[:count], has_payload=count == len(LAYERS))
    pair.wait_for_layers(request, LAYERS[:count])
    cancel(getattr(pair, role), request)
    check_cancelled(pair, request, role, LAYERS[count:])


def cancel_after_the_end(pair, role):
    request = pair.start(f"the {role} cancels too late")
    pair.check_ended(request, "ok")
    getattr(pair, role).on(request.id, "cancel")
    pair.check_arrived(request)


@pytest.mark.parametrize("listener", ROLES, ids="{}-listens".format)
@pytest.mark.parametrize("path", PATHS)
def test_either_side_cancels_in_each_phase(sides, path, listener):
    """One link serves all the steps, as opening one is slow on Soft-RoCE."""
    pair = Pair(*sides, path, listener, hybrid=listener == "sender")
    for role in ROLES:
        cancel_before_the_peer_calls(pair, role)
        for count in 1, 3, len(LAYERS):
            cancel_after_layers(pair, role, count)
        cancel_after_the_end(pair, role)
    # Without `stopped`, each of the four cancels between layers costs an RDMA channel.
    assert pair.sender.metric("kvxfer_reconnects_total") < 4


@pytest.mark.parametrize("path", PATHS)
def test_a_sender_that_wakes_after_a_cancel_writes_nothing(sides, path):
    pair = Pair(*sides, path, "receiver")
    request = pair.start("frozen sender", LAYERS[:1])
    pair.wait_for_layers(request, LAYERS[:1])
    with pair.sender.build.frozen():
        cancel(pair.receiver, request)
    pair.sender.ready(request.id, LAYERS[1:])
    pair.check_ended(request, "cancelled")
    move_after(pair, request)


@pytest.mark.parametrize("path", PATHS)
def test_a_receiver_that_wakes_after_a_cancel_accepts_no_reused_block(sides, path):
    pair = Pair(*sides, path, "receiver")
    request = pair.start("frozen receiver", LAYERS[:1])
    pair.wait_for_layers(request, LAYERS[:1])
    with pair.receiver.build.frozen():
        pair.sender.ready(request.id, LAYERS[1:])
        cancel(pair.sender, request)
    # A stream may have taken all the bytes, and their confirmation, before the cancel.
    if (outcome := pair.receiver.outcome(request.id)) == "ok":
        assert pair.receiver.holds_only(request.dst, TOKENS, request.seed)
    else:
        assert outcome.startswith("cancelled")
    pair.receiver.poison()
    move_after(pair, request)
