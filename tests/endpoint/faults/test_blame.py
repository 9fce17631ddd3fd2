"""Both ends of a failed transfer learn its true reason, and other transfers go on."""

import dataclasses
import resource

import numpy as np
import pytest

from kvxfer import CacheSpec, TransferError
from kvxfer.protocol import codec, messages
from kvxfer.protocol.handshake import base, receiving
from tests.endpoint.faults.support import (
    DST,
    NEVER,
    SPEC,
    SRC,
    TOKENS,
    WITHOUT_GPU,
    begin,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import Path, until

LISTEN = "127.0.0.1:0"


def fail_once(end, step):
    """Make one step of the next transfer run out of memory."""
    module, name, concerns = {
        "planning": (base, "plan", lambda *_: True),
        "reading": (receiving.ReceiveHandshake, "_read_offer", lambda *_: True),
        "decoding": (codec, "_decode", lambda data: b"offer" in data),
        "encoding": (codec, "encode", lambda message: isinstance(message, messages.Offer)),
        "handling": (receiving.ReceiveHandshake, "record", lambda *_: True),
    }[step]
    original = getattr(module, name)

    def failing(*args):
        if not concerns(*args):
            return original(*args)
        setattr(module, name, original)
        raise KeyError("a bug") if step == "handling" else MemoryError

    setattr(module, name, failing)


def finish(sender, receiver, id):
    sender.ready(id, range(1, SPEC.num_layers))
    assert outcomes(id, sender, receiver) == ("ok", "ok")


@WITHOUT_GPU
def test_a_lack_of_memory_fails_one_transfer_as_internal(cluster, pair):
    sender, receiver = pair
    steps = [(receiver, step) for step in ("planning", "reading", "decoding")]
    steps.append((sender, "encoding"))
    if cluster.path.transport != "shm" or cluster.path.private:  # or only the receiver plans
        steps.append((sender, "planning"))
    begin(sender, receiver, "bystander", [10, 11, 12], [10, 11, 12])
    for number, (end, step) in enumerate(steps):
        end.run(fail_once, step)
        receiver.expect(id := f"victim {number}", DST, TOKENS, timeout=NEVER)
        sender.send(id, receiver.address, SRC, TOKENS, timeout=NEVER)
        sender.ready(id)
        assert outcomes(id, *pair) == ("internal", "internal"), step
        assert all("ran out of memory" in each.on(id, "error").message for each in pair)
    finish(sender, receiver, "bystander")
    assert receiver.holds([10, 11, 12], TOKENS)
    move(sender, receiver, "after")


def leave_little_memory(end):
    with open("/proc/self/statm") as statm:
        size = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (32 << 20), -1))


@on("tcp")
def test_a_job_too_large_for_memory_fails_alone(cluster):
    spec, count = CacheSpec(1, 1, 1, 1, "uint8", v_head_dim=0), 1 << 22
    sender, receiver = ends = [kind(spec, count + 1) for kind in (cluster.sender, cluster.receiver)]
    sender.api("connect", receiver.address)
    receiver.expect("large", table := np.arange(count, dtype=np.int32), count, timeout=NEVER)
    receiver.expect("bystander", [count], 1, timeout=NEVER)
    sender.send("bystander", receiver.address, [count], 1, timeout=NEVER)
    until(lambda: "moving" in str(receiver.api("status")))
    receiver.run(leave_little_memory)
    sender.send("large", receiver.address, table, count, timeout=NEVER)
    assert outcomes("large", *ends) == ("internal", "internal")
    sender.ready("bystander")
    assert outcomes("bystander", *ends) == ("ok", "ok")


@on("tcp")
def test_a_bug_of_ours_is_not_the_peers_breach(pair):
    sender, receiver = pair
    receiver.run(fail_once, "handling")
    sender.send("a", receiver.address, SRC, TOKENS, timeout=NEVER)
    assert sender.outcome("a") == "internal" and "a bug" in sender.on("a", "error").message
    move(sender, receiver, "after")


@on("tcp")
@pytest.mark.parametrize("dialer", ["sender", "receiver"])
def test_a_spec_that_differs_fails_both_ends_as_a_mismatch(cluster, dialer):
    receiver = cluster.receiver(SPEC)
    sender = cluster.sender(SPEC)
    for field, value in {"dtype": "float16", "model": "other", "num_layers": 3}.items():
        spec = dataclasses.replace(SPEC, **{field: value})
        sender.start("Sender", spec, 32, cluster.path, listen=LISTEN)
        to, source = (receiver.address, None) if dialer == "sender" else (None, sender.address)
        for first, second in (sender, receiver), (receiver, sender):
            id = f"{field} {first is sender}"
            for end in first, second:
                if end is sender:
                    sender.send(id, to, SRC, TOKENS, timeout=NEVER)
                else:
                    receiver.expect(id, DST, TOKENS, timeout=NEVER, source=source)
            for end in sender, receiver:
                assert end.outcome(id) == "mismatch"
                error = end.on(id, "error")
                assert f"{field} is {value!r} at the sender" in error.message
                assert not error.retryable
        with pytest.raises(TransferError, match=f"mismatch: .*{field}"):
            (sender if to else receiver).api("connect", to or source)
    until(lambda: not receiver.metric("kvxfer_peers"))
    move(cluster.sender(SPEC), receiver, "after")


@on("tcp")
def test_a_misfit_cannot_fail_what_other_peers_serve(cluster, pair):
    sender, receiver = pair
    misfit = cluster.sender(dataclasses.replace(SPEC, dtype="float16"))
    begin(sender, receiver, "a")
    receiver.expect("b", [20], 1, timeout=NEVER)
    for id in "ab":
        misfit.send(id, receiver.address, SRC, TOKENS)
        assert misfit.outcome(id) == "mismatch"
    assert receiver.outcome("b") == "mismatch"
    finish(sender, receiver, "a")


@on("tcp")
def test_with_no_transport_in_common_both_ends_say_so(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC, path=Path("shm"))
    for id in "abc":
        receiver.expect(id, DST, TOKENS, timeout=NEVER)
        sender.send(id, receiver.address, SRC, TOKENS, timeout=NEVER)
        assert outcomes(id, sender, receiver) == ("transport", "transport")
