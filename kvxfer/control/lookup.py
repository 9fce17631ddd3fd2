"""The addresses of a peer's name, kept fresh while the peer is dialed."""

import asyncio
import math
import time

from kvxfer.control.address import is_ip, resolve_all
from kvxfer.errors import SetupError
from kvxfer.util.threads import in_thread

_FRESH_SECONDS = 0.5
_WAIT_SECONDS = 0.25
_OVERDUE_SECONDS = 1.5  # a resolver takes 5 s to notice a lost query, so we ask again beside it
_MOST_AT_ONCE = 16


class Lookup:
    """Used on the control thread. ZMQ's own look-up would hold up every other peer meanwhile."""

    def __init__(self, host: str) -> None:
        self.failure: str | None = None
        """Why the name has no fresh addresses."""
        self._host = host
        self._found = [host] if is_ip(host) else []
        self._pending: set[asyncio.Future[list[str] | str]] = set()
        self._asked_at = self._answer_asked_at = -math.inf

    async def addresses(self) -> list[str]:
        """Return the latest that were found, after a short wait for newer ones."""
        now = time.monotonic()
        due = now - self._asked_at >= (_OVERDUE_SECONDS if self._pending else _FRESH_SECONDS)
        if due and not is_ip(self._host) and len(self._pending) < _MOST_AT_ONCE:
            self._ask(now)
        if self._pending:
            await asyncio.wait(
                self._pending, timeout=_WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        return self._found

    def close(self) -> None:
        for future in self._pending:
            future.cancel()

    def _ask(self, now: float) -> None:
        def resolve() -> list[str] | str:
            try:
                return resolve_all(self._host)
            except SetupError as error:
                return str(error)

        def answered(future: asyncio.Future[list[str] | str]) -> None:
            self._pending.discard(future)
            if future.cancelled() or now < self._answer_asked_at:
                return
            if isinstance(answer := future.result(), str):
                self.failure = answer
            else:
                self._found, self.failure, self._answer_asked_at = answer, None, now

        self._asked_at = now
        try:
            future = in_thread(resolve)
        except RuntimeError as error:
            self.failure = f"cannot resolve the host {self._host!r}: {error}"
        else:
            self._pending.add(future)
            future.add_done_callback(answered)
