"""A flag that is set once."""

import threading
from collections.abc import Callable
from contextlib import suppress

Hook = Callable[[], object]


class Latch:
    """Unlike `threading.Event` it shares no lock, so an interrupted thread holds nobody up."""

    __slots__ = ("_hooks", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._hooks: list[Hook] = []

    def set(self) -> None:
        """Call the hooks, in order. A second call finishes what an exception has cut short."""
        self.is_set = True
        while self._hooks:
            with suppress(IndexError):  # its owner has taken it back
                self._hooks.pop(0)()

    def add(self, hook: Hook) -> bool:
        """Return False if it is too late. The hook must be quick, and must not raise."""
        self._hooks.append(hook)
        return not (self.is_set and self.remove(hook))

    def remove(self, hook: Hook) -> bool:
        try:
            self._hooks.remove(hook)
        except ValueError:
            return False
        return True

    def wait(self, seconds: float = threading.TIMEOUT_MAX) -> bool:
        if not self.is_set:
            gate = threading.Lock()
            gate.acquire()
            try:
                if self.add(gate.release):
                    gate.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))
            finally:
                if not self.is_set:
                    self.remove(gate.release)
        return self.is_set
