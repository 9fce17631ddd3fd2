"""The shared memory in which a sender publishes layers. `native/progress_table.h` lays it out."""

import os
from collections import deque
from contextlib import ExitStack

from kvxfer.cache.hostmem import SharedMemory
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.util.limits import MAX_TRANSFERS

_MARK_AT = _core.NUM_DOORBELLS * _core.DOORBELL_BYTES
MARK = slice(_MARK_AT, _MARK_AT + 16)
"""Random bytes behind the doorbells, by which a peer proves that it sees the table."""


class ProgressTable:
    """A sender's table. It has a doorbell for our own workers, and one for each peer that pulls."""

    def __init__(self, num_layers: int) -> None:
        size = MAX_TRANSFERS * _core.slot_bytes(num_layers)
        self.slots = SharedMemory("progress", size, reserve=False)
        self.doorbells = SharedMemory("doorbells", _core.DOORBELLS_BYTES)
        self.doorbells.map[MARK] = os.urandom(16)
        self.native = _core.view_table(self.slots.map, self.doorbells.map, num_layers)
        # First in, first out: a frozen peer may still be waiting on one that was given back.
        self._free = deque(range(_core.NUM_DOORBELLS))

    def take_doorbell(self, undo: ExitStack) -> int:
        if not self._free:
            raise TransferError("limit", "this sender has too many channels")
        doorbell = self._free.popleft()
        undo.callback(self._free.append, doorbell)
        return doorbell

    def close(self) -> None:
        """Release the memory. From then on `native`, and any publisher on it, does nothing."""
        self.native.close()
        self.slots.close()
        self.doorbells.close()
