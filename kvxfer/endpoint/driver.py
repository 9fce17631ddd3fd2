"""Gives a machine its inputs under the lock, and carries out its actions."""

import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kvxfer.control.reactor import Reactor
from kvxfer.protocol.machine import Machine

M = TypeVar("M", bound=Machine)


class Driver(Generic[M]):
    """`with driver as machine:` takes the lock and catches up. Leaving runs the actions.

    They run on the calling thread, so that a message leaves at once, and does not wait for the
    control thread to win the GIL. An action may enter the driver again. What happens inside is
    `Reactor.whole`.
    """

    def __init__(self, reactor: Reactor, machine: M) -> None:
        self.handlers: dict[type, Callable[[Any], object]] = {}
        """What carries out each class of action."""
        self._reactor, self.machine = reactor, machine

    def __enter__(self) -> M:
        self._reactor.__enter__()
        try:
            self.catch_up()
        except BaseException:
            self._reactor.__exit__()
            raise
        return self.machine

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self._reactor.whole.__exit__(kind, error, traceback)
            self.machine.carry_out(self.handlers)
        except BaseException as failure:
            self._reactor.whole.__exit__(None, failure, None)
            raise
        finally:
            self._reactor.__exit__()

    def catch_up(self) -> None:
        """Under the lock: tell the machine the time, and what the handshake has done meanwhile."""
        self.machine.set_time(time.monotonic())
        if self.machine.handshake.has_notices:
            with self._reactor.whole:
                self.machine.carry_out(self.handlers)

    def give(self, input: Callable[..., object], *args: object) -> None:
        """Like one call inside `with`, but quicker, for those who hold the lock already."""
        self.catch_up()
        try:
            input(*args)
        finally:
            self.machine.carry_out(self.handlers)
