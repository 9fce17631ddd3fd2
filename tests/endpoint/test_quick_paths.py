"""What makes a transfer on one host quick must not change what it does."""

import os
from pathlib import Path as File

import pytest

from kvxfer import CacheSpec, KVCache, Receiver, Sender
from kvxfer.util import cores
from tests.harness.endpoints import PATIENCE, Cluster, Path, until

SPEC = CacheSpec(2, 1, 8, 1, "float16")


def poll_as_with_many_cores(end):
    cores.POLL_NS = 2_000_000


def is_polling(end):
    tasks = File("/proc/self/task").iterdir()
    (ours,) = (task for task in tasks if (task / "comm").read_text() == "kvxfer-messages\n")
    return (ours / "stat").read_text().rpartition(")")[2].split()[0] != "S"


def send_and_wait(end, to, count):
    for number in range(count):
        end.send(str(number), to, [number], 1)
        end.ready(str(number))
        assert end.outcome(str(number)) == "ok"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_polling_ends_deliver_and_go_back_to_sleep(transport):
    with Cluster(Path(transport)) as cluster:
        ends = sender, receiver = cluster.sender(SPEC, 200), cluster.receiver(SPEC, 200)
        for end, kind in zip(ends, ("Sender", "Receiver"), strict=True):
            end.run(poll_as_with_many_cores)
            end.start(kind, SPEC, 200, cluster.path)
        sender.fill(range(200), 200)
        for number in range(200):
            receiver.expect(str(number), [number], 1)
        sender.run(send_and_wait, receiver.address, 200)
        assert {receiver.outcome(str(number)) for number in range(200)} == {"ok"}
        assert receiver.holds_only((range(200), 200))
        receiver.expect("never", [0], 1, timeout=0.2)
        assert receiver.outcome("never") == "expired"
        until(lambda: not any(end.run(is_polling) for end in ends))


def test_a_short_message_never_overtakes_a_long_one():
    """The offer is too long for the Unix socket, which carries the confirmation behind it."""
    count = 20_000
    with Cluster(Path("shm")) as cluster:
        sender, receiver = cluster.sender(SPEC, count), cluster.receiver(SPEC, count)
        sender.api("connect", receiver.address)
        sender.fill(range(count), count)
        receiver.expect("long", range(count), count)
        receiver.freeze()
        sender.send("long", receiver.address, range(count), count, has_payload=True)
        sender.on("long", "set_payload", b"first token")
        sender.ready("long")
        receiver.thaw()
        assert (sender.outcome("long"), receiver.outcome("long")) == ("ok", "ok")
        assert receiver.on("long", "payload") == b"first token"
        assert receiver.holds_only((range(count), count))


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_runs_of_small_adjacent_blocks(cluster, layout):
    """A GPU joins these into fewer segments, where the layout lets it."""
    spec = CacheSpec(2, 2, 8, 4, "float16", layout=layout, scales=True)
    sender, receiver = cluster.sender(spec, 1000), cluster.receiver(spec, 1000)
    src = [*range(300), *range(999, 799, -1), *range(400, 700)]
    dst = [*range(500, 900), *range(100, 500)]
    sender.fill(src, 3199)
    receiver.expect("a", dst, 3199, skip_tokens=5)
    sender.send("a", receiver.address, src, 3199)
    sender.ready("a")
    assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
    assert receiver.holds_only((dst, 3199, 0, 5))


@pytest.mark.parametrize(("quota", "most"), [("50000 100000\n", 1), ("max 100000\n", 4096)])
def test_a_containers_cpu_limit_counts_as_its_cores(tmp_path, quota, most):
    (tmp_path / "cpu.max").write_text(quota)
    assert cores.usable_cores(tmp_path / "cpu.max") == min(most, len(os.sched_getaffinity(0)))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_once_its_sender_has_succeeded_a_receives_blocks_can_be_expected_again(transport):
    """The acknowledgement wakes the sender, which may run before the thread that sent it."""
    pools = [KVCache.allocate(SPEC, 1) for _ in "ab"]
    with Sender(pools[0], transport) as sender, Receiver(pools[1]) as receiver:
        for id in map(str, range(500)):
            received, sent = receiver.expect(id, [0], 1), sender.send(id, receiver.address, [0], 1)
            for layer in range(SPEC.num_layers):
                sent.ready(layer)
            sent.wait(PATIENCE)
        received.wait(PATIENCE)
        assert [each.error for each in receiver.finished()] == [None] * 500
