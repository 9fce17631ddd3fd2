"""What the fault tests share: one small request, and ways to look into an end or to harm it."""

import io
import logging
import os
import time
from pathlib import Path as File

import pytest
from prometheus_client import generate_latest

from kvxfer import CacheSpec
from tests.harness.endpoints import PATHS, until

SPEC = CacheSpec(4, 2, 64, 16, "uint8")
SRC, DST, TOKENS = [0, 1, 2], [7, 3, 9], 40
LAYER_BYTES = TOKENS * 2 * 2 * 64
NEVER = 600  # a timeout that no test waits for
EMULATED = File("/sys/class/net/fabric").exists()  # in scripts/with-softroce
SECOND = 3.0 if EMULATED else 1.0
PROMISED = 2 * SECOND  # for a cancel, or for the news of a death


def on(*names):
    """Run a test on these paths of the `cluster` fixture only."""
    return pytest.mark.parametrize("cluster", [p for p in PATHS if p.id in names], indirect=True)


WITHOUT_GPU = on("shm", "shm-ring", "tcp", "rdma")
WITHOUT_NIC = on("shm", "shm-ring", "tcp")  # for what is decided before any data path is used


def begin(sender, receiver, id, src=SRC, dst=DST, tokens=TOKENS, seed=0, timeout=NEVER, to=None):
    """Start a transfer, and return once its first layer has landed."""
    before = receiver.metric("kvxfer_bytes_total")
    sender.fill(src, tokens, seed)
    receiver.expect(id, dst, tokens, timeout=timeout)
    sender.send(id, to or receiver.address, src, tokens, timeout=timeout)
    sender.ready(id, [0])
    until(lambda: receiver.metric("kvxfer_bytes_total") > before)


def move(sender, receiver, id, src=SRC, dst=DST, tokens=TOKENS, seed=0, to=None):
    """Make a whole transfer, which must succeed with the right bytes."""
    sender.fill(src, tokens, seed)
    receiver.expect(id, dst, tokens)
    sender.send(id, to or receiver.address, src, tokens)
    sender.ready(id)
    assert sender.outcome(id) == "ok", sender.on(id, "error")
    assert receiver.outcome(id) == "ok" and receiver.holds(dst, tokens, seed)


def outcomes(id, *ends):
    return tuple(end.outcome(id) for end in ends)


def timed(call, *args):
    began = time.monotonic()
    return call(*args), time.monotonic() - began


# These run inside an end's process, by `remote.run`.


def go_deaf(end):
    """Stop the control thread, but not the workers: the worst order in which threads can wake."""
    end.end._endpoint.reactor.__enter__()


def hear_again(end):
    end.end._endpoint.reactor.__exit__()


def finished_ids(end):
    return [transfer.id for transfer in end.end.finished()]


def resources(end):
    """What a peer could leave behind in this process."""

    def name(task):
        try:
            return (task / "comm").read_text()
        except OSError:  # the thread has ended
            return ""

    threads = [*map(name, File("/proc/self/task").iterdir())]
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": File("/proc/self/maps").read_text().count("memfd:kvxfer"),
        "workers": threads.count("kvxfer-worker\n") + threads.count("kvxfer-sleeper\n"),
        "channels": len(end.end._endpoint._channels._open),
        "peers": len(end.end.status()["peers"]),
    }


def reopen(end, cache, **options):
    """Start the same kind of end on another pool. Returns its address."""
    end.close()
    end.cache = cache
    end.end = type(end.end)(cache, registry=end.registry, **options)
    return end.end.address


def capture_log(end):
    """Keep every record's text, at every level, from now on."""
    end.log = io.StringIO()
    logging.getLogger().addHandler(logging.StreamHandler(end.log))
    logging.getLogger().setLevel(logging.DEBUG)


def log_text(end):
    return end.log.getvalue()


def metrics_text(end):
    return generate_latest(end.registry).decode()
