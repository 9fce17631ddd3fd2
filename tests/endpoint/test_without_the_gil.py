"""Once `send` and `expect` have returned, a transfer ends though no other Python thread runs."""

import ctypes
import mmap
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kvxfer import CacheSpec, Network
from tests.harness.endpoints import PATIENCE, Cluster, Path, until

SPEC = CacheSpec(2, 2, 1024, 16, "float16")  # too large to be copied by the messenger
SRC, DST, TOKENS, SKIP = [5, 1, 3], [2, 7, 4], 48, 3
PATIENT = Network(peer_timeout=10 * PATIENCE)  # heartbeats are Python's
SENDER, RECEIVER = 0, 1
ALONE, CALLED, DONE = 1, 2, 3
_pause_with_the_gil = ctypes.PyDLL(None).usleep


@contextmanager
def alone(end):
    """The control thread stands still, and no other thread gets the GIL unless we give it up."""
    stopped, over = threading.Event(), threading.Event()
    end.end._endpoint.reactor.loop.call_soon_threadsafe(lambda: (stopped.set(), over.wait()))
    interval = sys.getswitchinterval()
    try:
        assert stopped.wait(PATIENCE)
        sys.setswitchinterval(10 * PATIENCE)
        yield
    finally:
        sys.setswitchinterval(interval)
        over.set()


def hold_the_gil_until(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline
        _pause_with_the_gil(1000)


def send_in_two_chunks(transfer):
    for upto in 16, TOKENS:
        if upto == TOKENS:
            transfer.extend(SRC, TOKENS)
        for layer in range(SPEC.num_layers):
            transfer.ready(layer)
    transfer.set_payload(b"token")


def keep_the_stream_busy():
    import torch

    torch.cuda._sleep(100_000_000)


def take_part(end, path, side, first, address):
    """The `first` side calls first, and the other looks at its transfer only after it is done."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 2) as stages, alone(end):

        def other_side_is(stage):
            hold_the_gil_until(lambda: stages[1 - side] >= stage)

        end.end.finished()
        stages[side] = ALONE
        other_side_is(ALONE if side == first else CALLED)
        if end.cache.memory.gpu is not None:
            keep_the_stream_busy()
        if side == SENDER:
            transfer = end.end.send("a", address, SRC[:1], TOKENS, upto=16, has_payload=True)
            send_in_two_chunks(transfer)
        else:
            transfer = end.end.expect("a", DST, TOKENS, skip_tokens=SKIP, source=address)
        stages[side] = CALLED
        if side == first:
            hold_the_gil_until(lambda: transfer.done)
        else:
            other_side_is(DONE)
            hold_the_gil_until(lambda: end.end.finished() == [transfer])
        stages[side] = DONE
        other_side_is(DONE)
    return transfer.error, transfer.payload


@pytest.mark.parametrize("first", [SENDER, RECEIVER], ids=["send-first", "expect-first"])
@pytest.mark.parametrize(
    "dialer", [SENDER, RECEIVER], ids=["sender-dials", "receiver-dials-with-checksums-and-a-secret"]
)
def test_a_transfer_ends_while_both_programs_hold_the_gil(cluster, tmp_path, first, dialer):
    options = {"network": PATIENT, "listen": "127.0.0.1:0"}
    if dialer == RECEIVER:
        options |= {"checksum": True, "secret": "sixteen characters"}
    ends = sender, receiver = cluster.sender(SPEC, **options), cluster.receiver(SPEC, **options)
    addresses = (receiver.address, None) if dialer == SENDER else (None, sender.address)
    sender.fill(SRC, TOKENS)
    # Python sets the connection and its channel up.
    receiver.expect("before", DST, TOKENS, source=addresses[RECEIVER])
    sender.send("before", addresses[SENDER], SRC, TOKENS)
    sender.ready("before")
    assert (sender.outcome("before"), receiver.outcome("before")) == ("ok", "ok")
    receiver.poison()
    (path := tmp_path / "stages").write_bytes(bytes(2))
    with ThreadPoolExecutor() as threads:
        parts = [
            threads.submit(end.run, take_part, path, side, first, addresses[side])
            for side, end in enumerate(ends)
        ]
        assert [part.result() for part in parts] == [(None, None), (None, b"token")]
    assert receiver.holds_only((DST, TOKENS, 0, SKIP))


def wait_alone(end, id):
    with alone(end):
        return end.outcome(id)


def note_the_end(end, id):
    end.ended = []
    end.transfers[id].add_done_callback(end.ended.append)


def noted_ends(end):
    return len(end.ended)


def stop_the_timer(end):
    endpoint = end.end._endpoint
    endpoint.reactor.soon(lambda: endpoint._timer.cancel())
    endpoint._wake_in = lambda seconds: None


def test_a_wait_needs_no_other_thread_and_a_callback_no_poll_or_timer():
    with Cluster(Path("shm")) as cluster, ThreadPoolExecutor() as threads:
        sender, receiver = (
            kind(SPEC, network=PATIENT) for kind in (cluster.sender, cluster.receiver)
        )
        sender.api("connect", receiver.address)
        receiver.expect("a", DST, TOKENS)
        sender.send("a", receiver.address, SRC, TOKENS)
        until(lambda: receiver.api("status")["transfers"][0]["state"] == "moving")
        sender.run(stop_the_timer)
        sender.run(note_the_end, "a")
        waited = threads.submit(receiver.run, wait_alone, "a")
        sender.ready("a")
        assert waited.result() == "ok"
        until(lambda: sender.run(noted_ends))
