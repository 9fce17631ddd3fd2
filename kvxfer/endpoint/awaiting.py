"""What asyncio needs of a transfer."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress

from kvxfer.util.latch import Hook, Latch

ASYNCIO_WAIT = asyncio.wait.__module__


def on_this_loop(callback: Callable[..., object], *args: object) -> Hook:
    """Return a hook that has the running loop call `callback`."""
    loop = asyncio.get_running_loop()

    def hook() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback, *args)

    return hook


async def until_set(latch: Latch) -> None:
    ended = asyncio.Event()
    try:
        if latch.add(hook := on_this_loop(ended.set)):
            await ended.wait()
    finally:
        latch.remove(hook)


def asked_by_asyncio_wait() -> bool:
    """Whether that is who has called our caller.

    It takes anything for a future and calls `done()`, while a transfer's `done` is a plain bool.
    """
    return sys._getframe(2).f_globals.get("__name__") == ASYNCIO_WAIT  # noqa: SLF001
