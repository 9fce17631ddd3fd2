"""Keeps a daemon's control thread awake for a moment when news is due."""

import os
import time

from kvxfer.control.reactor import Reactor
from kvxfer.util.cores import POLL_NS


class Polling:
    """A transfer's start and its end each pass through that thread, which is slow to wake.

    It polls in Python, which only a daemon can afford: no engine there needs the GIL.
    """

    def __init__(self, reactor: Reactor) -> None:
        self._reactor, self._until = reactor, 0

    def renew(self) -> None:
        """Under the lock."""
        if POLL_NS:
            if not self._until:
                self._reactor.soon(self._poll)
            self._until = time.monotonic_ns() + POLL_NS

    def _poll(self) -> None:
        os.sched_yield()
        with self._reactor:
            if time.monotonic_ns() < self._until:
                self._reactor.loop.call_soon(self._poll)  # a loop that has work does not sleep
            else:
                self._until = 0
