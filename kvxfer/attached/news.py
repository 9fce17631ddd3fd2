"""How a program's own threads hear that a transfer has ended, with no help from another thread."""

import threading
import time
from collections import deque
from contextlib import suppress

from kvxfer.control.local_connection import LocalConnection
from kvxfer.control.reactor import Reactor
from kvxfer.endpoint.completion import LONGEST_SLEEP_SECONDS
from kvxfer.native import _core
from kvxfer.util.cores import POLL_NS
from kvxfer.util.latch import Latch

FRESH_NS = 10_000
"""For how long a look at an empty socket counts, so that most calls of `done` need none."""


class News:
    """Reads the daemon's socket on the caller's thread.

    The control thread watches the socket too, so nothing is lost if a caller stops reading.
    """

    def __init__(self, reactor: Reactor, daemon: LocalConnection, watch: _core.SocketWatch) -> None:
        self._reactor, self._daemon, self._watch = reactor, daemon, watch
        # Only the first watches the socket, so that a message does not wake them all.
        self._waiters: deque[Latch] = deque()

    def poll(self) -> None:
        self._reactor.check_process()
        if self._watch.readable():
            self._read()

    def wait(self, completion: Latch, seconds: float) -> None:
        self.poll()  # which keeps the GIL
        if completion.is_set:
            return
        deadline, turn, waiters = time.monotonic() + seconds, Latch(), self._waiters
        try:
            waiters.append(turn)
            if waiters[0] is not turn and completion.add(turn.set):
                turn.wait(seconds)
            if waiters[0] is turn:
                self._watch_for(completion, deadline)
        finally:
            if turn in waiters:
                waiters.remove(turn)
            if waiters:
                with suppress(IndexError):  # the last has just left too
                    waiters[0].set()
            if not completion.is_set:
                completion.remove(turn.set)
        if not completion.is_set:
            Latch.wait(completion, max(deadline - time.monotonic(), 0))

    def _watch_for(self, completion: Latch, deadline: float) -> None:
        """Returns early once the socket has ended, as the control thread then does the rest."""
        watch, wake, spin = self._watch, self._watch.wake, POLL_NS
        watch.reset()
        try:
            completion.add(wake)  # as another thread may read our message
            while not (completion.is_set or self._daemon.at_end):
                left = min(deadline - time.monotonic(), LONGEST_SLEEP_SECONDS)
                if readable := watch.wait(spin, int(left * 1e9)):
                    self._read()
                if left <= 0:
                    return
                spin = POLL_NS if readable else 0
        finally:
            if not completion.is_set:
                completion.remove(wake)

    def _read(self) -> None:
        # A finalizer may ask in the middle of a step.
        if not (self._reactor.held or self._daemon.at_end):
            self._reactor.run(self._daemon.read_here)


class Completion(Latch):
    """An attached transfer's."""

    __slots__ = ("_news",)

    def __init__(self, news: News) -> None:
        super().__init__()
        self._news = news

    def wait(self, seconds: float = threading.TIMEOUT_MAX) -> bool:
        if not self.is_set:
            self._news.wait(self, seconds)
        return self.is_set
