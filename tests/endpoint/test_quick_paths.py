"""What makes a transfer on one host quick must not change what it does."""

import mmap
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvxfer import CacheSpec, Network
from kvxfer.control import reactor
from kvxfer.util.cores import usable_cores
from tests.harness.endpoints import PATIENCE, Cluster, Path, until

SPEC = CacheSpec(2, 1, 8, 1, "float16")


def poll_as_with_many_cores(end):
    reactor.POLL_NS = 2_000_000


def is_polling(end):
    return end.end._endpoint.reactor._polling


def send_and_wait(end, to, count):
    for number in range(count):
        end.send(str(number), to, [number], 1)
        end.ready(str(number))
        assert end.outcome(str(number)) == "ok"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_polling_ends_deliver_and_go_back_to_sleep(transport):
    with Cluster(Path(transport)) as cluster:
        ends = sender, receiver = cluster.sender(SPEC, 200), cluster.receiver(SPEC, 200)
        for end in ends:
            end.run(poll_as_with_many_cores)
        sender.fill(range(200), 200)
        for number in range(200):
            receiver.expect(str(number), [number], 1)
        sender.run(send_and_wait, receiver.address, 200)
        assert receiver.holds_only((range(200), 200))
        receiver.expect("never", [0], 1, timeout=0.2)
        assert receiver.outcome("never") == "expired"
        until(lambda: not any(end.run(is_polling) for end in ends))


def poll_and_keep_the_gil(end, how, polling):
    """Returns the thread that ended the transfer."""
    transfer, ended_on = end.transfers["a"], []
    transfer._completion.add(lambda: ended_on.append(threading.current_thread().name))
    deadline = time.monotonic() + PATIENCE / 2
    with polling.open("r+b") as file, mmap.mmap(file.fileno(), 1) as flag:
        sys.setswitchinterval(PATIENCE)  # no other thread runs, unless this one lets it
        flag[0] = 1
        while not (transfer.done if how == "done" else end.end.finished()):
            assert time.monotonic() < deadline
    return until(lambda: ended_on)


@pytest.mark.parametrize("how", ["done", "finished"])
def test_a_caller_that_polls_lets_the_control_thread_end_the_transfer(tmp_path, how):
    (polling := tmp_path / "polling").write_bytes(b"\0")
    with Cluster(Path("shm")) as cluster, ThreadPoolExecutor() as threads:
        patient = {"network": Network(peer_timeout=PATIENCE)}
        sender, receiver = cluster.sender(SPEC, **patient), cluster.receiver(SPEC, **patient)
        sender.fill([3], 1)
        receiver.expect("a", [5], 1, timeout=PATIENCE)
        sender.send("a", receiver.address, [3], 1, timeout=PATIENCE)
        until(lambda: receiver.api("status")["transfers"][0]["state"] == "moving")
        ended_on = threads.submit(receiver.run, poll_and_keep_the_gil, how, polling)
        until(lambda: polling.read_bytes() == b"\1")
        sender.ready("a")
        assert ended_on.result() == ["kvxfer-control"]
        assert (sender.outcome("a"), receiver.outcome("a")) == ("ok", "ok")
        assert receiver.holds_only(([5], 1))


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
    assert usable_cores(tmp_path / "cpu.max") == min(most, len(os.sched_getaffinity(0)))
