"""Slow work, kept off the control thread."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from kvxfer.util.threads import in_thread

T = TypeVar("T")


async def off_thread(work: Callable[[], T], interrupt: Callable[[], None] | None = None) -> T:
    """Run `work` on another thread. If cancelled, wait for it, so that clean-up comes after it."""
    try:
        future = in_thread(work)
    except RuntimeError:  # the interpreter is exiting, or threads have run out
        return work()
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if interrupt:
            interrupt()
        while not future.done():
            with suppress(asyncio.CancelledError):  # a second one must not cut the wait short
                await asyncio.wait([future])
        future.exception()
        raise
