"""The latch of a transfer that native threads end."""

import threading
import time
from collections.abc import Callable

from kvxfer.control.reactor import Reactor
from kvxfer.native import _core
from kvxfer.util import cores
from kvxfer.util.latch import Hook, Latch

_SHORT_WAIT_SECONDS = 0.1  # polling first would make such a wait markedly longer
LONGEST_SLEEP_SECONDS = 0.1  # a signal that comes just before a sleep does not end it


class Completion(Latch):
    """The handshake sets `ending`, and whichever thread then calls `catch_up` sets the latch.

    That is the caller's own if it waits or polls. Only a hook has the control thread woken.
    """

    __slots__ = ("_catch_up", "_reactor", "ending")

    def __init__(self, reactor: Reactor, catch_up: Callable[[], None]) -> None:
        super().__init__()
        self._reactor, self._catch_up, self.ending = reactor, catch_up, _core.Ending()

    def set(self) -> None:
        self.is_set = True
        self.ending.set()
        super().set()

    def add(self, hook: Hook) -> bool:
        if (added := super().add(hook)) and self.ending.ask():
            self._reactor.soon(self._catch_up)
        return added

    def wait(self, seconds: float = threading.TIMEOUT_MAX) -> bool:
        deadline = time.monotonic() + seconds
        spin_ns = cores.POLL_NS if seconds > _SHORT_WAIT_SECONDS else 0
        first = True
        while not self.ending.wait(spin_ns, min(seconds, LONGEST_SLEEP_SECONDS), first):
            if (seconds := deadline - time.monotonic()) <= 0:
                return False
            first = False
        if not (self.is_set or self._reactor.held):
            self._reactor.run(self._catch_up)
        return self.is_set or super().wait(max(deadline - time.monotonic(), 0))
