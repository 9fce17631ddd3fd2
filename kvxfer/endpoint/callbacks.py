"""The thread that runs a program's callbacks."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from kvxfer.util.latch import Latch
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_PATIENCE_SECONDS = 5.0  # for one callback, which may need a lock that the closing thread holds
_THREAD_NAME = "kvxfer-callbacks"


class Callbacks:
    """Not the control thread, so a callback can make any call, `close` and `wait` included."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[Any], object], Any] | None] = SimpleQueue()
        self.put = self._queue.put
        """Takes a callback and its argument, as a pair."""
        self._ended, self._calls = Latch(), 0
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, after the callbacks that are due."""
        self.put(None)

    def flush(self, seconds: float) -> None:
        """Wait for the callbacks that are due."""
        self.put((Latch.set, flushed := Latch()))
        if not _in_a_callback() and self._ended.add(flushed.set):
            flushed.wait(seconds)
            self._ended.remove(flushed.set)

    def join(self) -> None:
        """After `stop`: wait for the thread, for as long as it gets on."""
        while not _in_a_callback():
            calls = self._calls
            if self._ended.wait(_PATIENCE_SECONDS):
                return self._thread.join()
            if calls == self._calls:
                return log.warning("closing without waiting any longer for a callback that blocks")

    def _run(self) -> None:
        while due := self._queue.get():
            try:
                due[0](due[1])
            except BaseException:
                log.exception("a callback failed")
            self._calls += 1
            del due  # which may be all that keeps a dropped endpoint open
        self._ended.set()


def _in_a_callback() -> bool:
    """Of any endpoint, as two callbacks may each close the other's."""
    return threading.current_thread().name == _THREAD_NAME
