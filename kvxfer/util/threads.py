"""Blocking work for an event loop, on threads that end with it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Start `work` on a new thread, which keeps no process from exiting.

    A pool would keep as many threads as its busiest moment needed. Raises RuntimeError if no thread
    can be started.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kvxfer-setup", daemon=True).start()
    return asyncio.wrap_future(outcome)
