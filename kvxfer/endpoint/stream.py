"""Keeps what an endpoint does to its blocks in order with the caller's CUDA stream."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import length_hint
from typing import Any

from kvxfer.gpu.device import open_device, stream_getter
from kvxfer.native import _core
from kvxfer.util import checks


class StreamOrder:
    """Waits for points of the stream. For a host pool, every point has been reached already."""

    def __init__(self, gpu: int | None) -> None:
        self.events = _core.EventQueue()
        self.device = None if gpu is None else open_device(gpu)
        self.watcher = _core.StreamWatcher(self.device, self.events)
        self.current = stream_getter(gpu)
        self.waiting: dict[int, Callable[[], object]] = {}
        """What to do when the stream gets to each mark."""
        self._marks = itertools.count(1)

    def mark(self) -> int:
        """Return 0 if the current stream is idle. Otherwise a PASSED event will name the mark."""
        mark = next(self._marks)
        return 0 if self.watcher.mark(self.current(), mark) else mark

    def passed(self, mark: int) -> None:
        if work := self.waiting.pop(mark, None):
            work()


class Progress:
    """Lends out some slots of a progress table, and publishes layers in them in stream order."""

    def __init__(
        self, table: _core.ProgressTable, slots: range, layers: Sequence[int], order: StreamOrder
    ) -> None:
        self._publisher = _core.Publisher(table, layers, order.watcher)
        self._stream = order.current
        self._unused = iter(slots)
        self._free: list[int] = []  # last in, first out, so that few pages are ever touched

    @property
    def exhausted(self) -> bool:
        return not (self._free or length_hint(self._unused))

    def add(self, slots: range) -> None:
        self._free.extend(reversed(slots))

    def open(self, upto: int) -> _core.ProgressSlot:
        """With no slot left, the one returned is closed already."""
        slot = self._free.pop() if self._free else next(self._unused, None)
        return _core.ProgressSlot() if slot is None else self._publisher.open(slot, upto)

    def close(self, slot: _core.ProgressSlot) -> None:
        if slot.is_open:
            self._publisher.close(slot)
            self._free.append(slot.slot)

    def publish(self, layer: int, slots: Iterable[Any]) -> None:
        try:
            self._publisher.publish(layer, slots, self._stream())  # type: ignore[arg-type]
        except TypeError:
            checks.integer("layer", layer, 0)
            raise ValueError("only a sender's transfers have layers to publish") from None
