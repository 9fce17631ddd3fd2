"""A program whose calling thread keeps the GIL, or whose control thread is held up."""

import gc
import sys
import threading
import time
from contextlib import contextmanager

from tests.harness.endpoints import PATIENCE


@contextmanager
def gil_held():
    """No other thread runs unless this one lets it.

    Yields a function that says whether it has, since that function's last call.
    """
    interval, turns, over = sys.getswitchinterval(), [], threading.Event()

    def witness():
        while not over.wait(0.0002):
            turns.append(None)

    def others_ran():
        ran = bool(turns)
        turns.clear()
        return ran

    sys.setswitchinterval(10 * PATIENCE)
    (thread := threading.Thread(target=witness)).start()
    try:
        gc.disable()  # as a finalizer may let go of the GIL
        time.sleep(2 * interval)  # a thread that waits for the GIL already has the old interval
        turns.clear()
        yield others_ran
    finally:
        gc.enable()
        sys.setswitchinterval(interval)
        over.set()
        thread.join()


@contextmanager
def control_threads_held(*clients):
    held, over = threading.Barrier(len(clients) + 1), threading.Event()

    def hold():
        held.wait(PATIENCE)
        over.wait(10 * PATIENCE)

    try:
        for client in clients:
            client._endpoint.reactor.loop.call_soon_threadsafe(hold)
        held.wait(PATIENCE)
        yield
    finally:
        over.set()


def spin_until(condition):
    """Unlike `until`, it keeps the GIL."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
