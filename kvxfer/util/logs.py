"""Logging from the middle of a step, which the program's hooks must not cut short or hold up."""

import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from kvxfer.util.latch import Latch

_PATIENCE_SECONDS = 0.5
_MOST_WAITING = 10_000


class Shielded(logging.LoggerAdapter[logging.Logger]):
    """An exception from a record factory, a filter or a handler goes to stderr, and no further."""

    def log(  # type: ignore[override]
        self,
        level: int,
        msg: object,
        *args: object,
        exc_info: Any = None,
        extra: Mapping[str, object] | None = None,
    ) -> None:
        logger = self.logger
        try:
            if not logger.isEnabledFor(level):
                return
            error = sys.exception() if exc_info is True else exc_info
            raised: Any = error and (type(error), error, error.__traceback__)
            file, line, function, _ = logger.findCaller(stacklevel=2)
            record = logger.makeRecord(logger.name, level, file, line, msg, args, raised, function)
            vars(record).update(extra or {})  # `makeRecord` refuses what the factory has set
            _courier.deliver(partial(copy_context().run, logger.handle, record))
        except BaseException as failure:
            on_main_thread = threading.current_thread() is threading.main_thread()
            if on_main_thread and isinstance(failure, KeyboardInterrupt):
                raise
            _report()


class _Courier:
    """Runs the handlers on a thread that lasts while there are records, and waits briefly for it.

    A handler's lock may be held by a thread that a signal has interrupted, and whose signal handler
    now waits for ours.
    """

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._waiting: deque[tuple[Callable[[], None], Latch]] = deque(maxlen=_MOST_WAITING)
        self._busy = threading.Lock()
        self._patient_until = 0.0

    def deliver(self, handle: Callable[[], None]) -> None:
        self._waiting.append((handle, handled := Latch()))
        mine = False
        try:
            if mine := self._busy.acquire(blocking=False):
                self._patient_until = time.monotonic() + _PATIENCE_SECONDS
                threading.Thread(target=self._run, name="kvxfer-log", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting, or threads have run out
            self._run()
        except BaseException:
            if mine:
                with suppress(RuntimeError):
                    self._busy.release()
            raise
        handled.wait(max(self._patient_until - time.monotonic(), 0))

    def _run(self) -> None:
        while True:
            with suppress(IndexError):
                while True:
                    self._handle(*self._waiting.popleft())
            with suppress(RuntimeError):  # an interrupted `deliver` has released it
                self._busy.release()
            if not (self._waiting and self._busy.acquire(blocking=False)):
                return

    def _handle(self, handle: Callable[[], None], handled: Latch) -> None:
        try:
            handle()
        except BaseException:
            _report()
        self._patient_until = time.monotonic() + _PATIENCE_SECONDS
        handled.set()


def _report() -> None:
    with suppress(Exception):
        if logging.raiseExceptions:
            traceback.print_exc()


_courier = _Courier()
os.register_at_fork(after_in_child=_courier.start_afresh)
