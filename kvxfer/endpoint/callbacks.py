"""The thread that runs a program's callbacks."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from kvxfer.util.latch import Latch
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))
_PATIENCE_SECONDS = 5.0  # a callback may be waiting for a lock that the closing thread holds


class Callbacks:
    """Not the control thread, so a callback can make any call, `close` and `wait` included."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[Any], object], Any] | None] = SimpleQueue()
        self.put = self._queue.put
        """Takes a callback and its argument, as a pair."""
        self._ended = Latch()
        self._thread = threading.Thread(target=self._run, name="kvxfer-callbacks", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, after the callbacks that are due."""
        self.put(None)

    def join(self) -> None:
        if threading.current_thread() is not self._thread and self._ended.wait(_PATIENCE_SECONDS):
            self._thread.join()

    def _run(self) -> None:
        while due := self._queue.get():
            try:
                due[0](due[1])
            except BaseException:
                log.exception("a callback failed")
            del due  # which may be all that keeps a dropped endpoint open
        self._ended.set()
