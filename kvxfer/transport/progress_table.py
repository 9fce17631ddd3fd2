"""The shared memory in which a sender announces layers; `native/board.h` has the format."""

import os
from collections import deque
from contextlib import ExitStack

from kvxfer.cache.hostmem import Mapping, SharedMemory
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.util.limits import MAX_TRANSFERS

_BELLS_BYTES = _core.NUM_BELLS * _core.BELL_BYTES


class ProgressTable:
    """A sender's board. Each channel has a bell on it, which wakes the channel's lanes."""

    def __init__(self, num_layers: int) -> None:
        size = MAX_TRANSFERS * _core.ProgressTable.slot_bytes(num_layers)
        self.slots = SharedMemory("board", size, reserve=False)
        self.bells = SharedMemory("bells", _BELLS_BYTES + 16)
        self.bells.map[_BELLS_BYTES:] = os.urandom(16)
        self.native = view_board(self.slots, self.bells, num_layers)
        # First in, first out: a frozen peer may still be waiting on a bell that was given back.
        self._free_bells = deque(range(_core.NUM_BELLS))

    def take_bell(self, resources: ExitStack) -> int:
        if not self._free_bells:
            raise TransferError("limit", "this sender has too many channels")
        bell = self._free_bells.popleft()
        resources.callback(self._free_bells.append, bell)
        return bell

    def close(self) -> None:
        self.slots.close()
        self.bells.close()


def view_board(slots: Mapping, bells: Mapping, num_layers: int) -> _core.ProgressTable:
    """Return the native view of a board's mappings, which must outlive its use."""
    if bells.size < _BELLS_BYTES:
        raise ValueError("the board's bells are too few")
    num_slots = slots.size // _core.ProgressTable.slot_bytes(num_layers)
    return _core.ProgressTable(slots.address, bells.address, num_slots, num_layers)


def read_mark(bells: Mapping) -> bytes:
    """Return the random bytes behind the bells, by which a peer proves that it sees the board."""
    return bells.map[_BELLS_BYTES : _BELLS_BYTES + 16]
