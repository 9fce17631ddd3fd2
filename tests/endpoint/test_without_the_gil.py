"""Once `send` and `expect` have returned, a transfer ends though no other Python thread runs."""

import ctypes
import mmap
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from kvxfer import CacheSpec, Network
from tests.harness.endpoints import PATIENCE, until
from tests.harness.lines import Lines

SPEC = CacheSpec(2, 2, 512, 16, "float16")
SRC, DST, TOKENS = [5, 1, 3], [2, 7, 4], 48
PATIENT = Network(peer_timeout=10 * PATIENCE)  # heartbeats are Python's
SENDER, RECEIVER = 0, 1
_pause_with_the_gil = ctypes.PyDLL(None).usleep


@contextmanager
def shared(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 2) as stages:
        yield stages


def hold_the_gil_until(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < deadline
        _pause_with_the_gil(1000)


def take_part(end, path, side, first, address, how):
    """Each side counts its stages: it keeps the GIL, has called, and is done."""
    with shared(path) as stages, end.end._endpoint.reactor:
        pass
    with shared(path) as stages:

        def reach(stage):
            stages[side] = stage

        with end.end._endpoint.reactor:  # so that the control thread is not stopped inside it
            sys.setswitchinterval(10 * PATIENCE)
        reach(1)
        hold_the_gil_until(lambda: stages[1 - side] >= (1 if side == first else 2))
        if side == SENDER:
            transfer = end.end.send("a", address, SRC[:1], TOKENS, upto=16, has_payload=True)
        else:
            transfer = end.end.expect("a", DST, TOKENS, skip_tokens=3, source=address)
        reach(2)
        hold_the_gil_until(lambda: stages[1 - side] >= 2)
        if side == SENDER:
            for layer in range(SPEC.num_layers):
                transfer.ready(layer)
            transfer.extend(SRC, TOKENS)
            for layer in range(SPEC.num_layers):
                transfer.ready(layer)
            transfer.set_payload(b"token")
        if side != first:  # the other side's end must not need us to look either
            hold_the_gil_until(lambda: stages[1 - side] >= 3)
        hold_the_gil_until(end.end.finished if how == "finished" else lambda: transfer.done)
        reach(3)
        hold_the_gil_until(lambda: stages[1 - side] >= 3)
        sys.setswitchinterval(0.005)
    return transfer.error, transfer.payload
