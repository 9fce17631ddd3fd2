"""Both ends of a failed transfer learn its true reason, and other transfers go on."""

import dataclasses
import resource

import numpy as np
import pytest

from kvxfer import CacheSpec, TransferError
from kvxfer.protocol.peer import Peer
from tests.endpoint.faults.support import (
    DST,
    NEVER,
    SPEC,
    SRC,
    TOKENS,
    begin,
    move,
    on,
    outcomes,
)
from tests.harness.endpoints import Cluster, Path, until

LISTEN = "127.0.0.1:0"


def finish(sender, receiver, id):
    sender.ready(id, range(1, SPEC.num_layers))
    assert outcomes(id, sender, receiver) == ("ok", "ok")


def leave_little_memory(end, more):
    with open("/proc/self/statm") as statm:
        size = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + more, -1))


def give_memory_back(end):
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))


@pytest.mark.parametrize(
    ("transport", "victim"),
    [("tcp", 0), ("tcp", 1), ("shm", 1)],
    ids=["sender", "receiver", "pull"],
)
def test_a_job_too_large_for_memory_fails_alone(transport, victim):
    spec, count = CacheSpec(1, 1, 1, 1, "uint8", v_head_dim=0), 1 << 22
    with Cluster(Path(transport)) as cluster:
        ends = [kind(spec, count + 1) for kind in (cluster.sender, cluster.receiver)]
        (sender, receiver), table = ends, np.arange(count, dtype=np.int32)
        receiver.expect("bystander", [count], 1, timeout=NEVER)
        sender.send("bystander", receiver.address, [count], 1, timeout=NEVER)
        sender.send("large", receiver.address, table, count, timeout=NEVER)
        until(lambda: receiver.api("offers") == [("large", count, None)])
        ends[victim].run(leave_little_memory, 100 << 20)  # enough for a table, but not its segments
        receiver.expect("large", table, count, timeout=NEVER)
        assert outcomes("large", *ends) == ("internal", "internal")
        assert all("ran out of memory" in end.on("large", "error").message for end in ends)
        ends[victim].run(give_memory_back)
        sender.ready("bystander")
        assert outcomes("bystander", *ends) == ("ok", "ok")


def fail_at_the_next_channel(end):
    def failing(*_):
        Peer.on_open = original
        raise KeyError("a bug")

    original, Peer.on_open = Peer.on_open, failing


@on("tcp")
def test_a_bug_of_ours_is_not_the_peers_breach(cluster):
    sender, receiver = cluster.sender(SPEC), cluster.receiver(SPEC)
    receiver.run(fail_at_the_next_channel)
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
