"""Which blocks one program holds, and which of those its transfers use.

The program keeps these books to raise at the call, and the daemon keeps them to protect the others.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvxfer.cache.memory import Placement
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import read_integers, used_entries

Ids = NDArray[np.int64]


class OwnedBlocks:
    def __init__(self, pool: Placement) -> None:
        self._groups = pool.spec.held_groups
        self._held = np.zeros(pool.num_blocks, bool)
        self._users = np.zeros(pool.num_blocks, np.int32)
        self._used_by: dict[str, Ids] = {}

    @property
    def blocks(self) -> Ids:
        return np.flatnonzero(self._held)

    def add(self, blocks: Any) -> None:
        self._held[blocks] = True

    def check_free(self, blocks: Any) -> Ids:
        """Return the blocks for `remove`, or raise ValueError if any of them cannot be freed."""
        ids: Ids = read_integers("blocks", blocks)
        if len(outside := ids[ids.view(np.uint64) >= len(self._held)]):
            last = len(self._held) - 1
            raise ValueError(f"blocks has block {outside[0]}, but the pool has 0 to {last}")
        self._check_held(ids)
        if len(busy := ids[self._users[ids] != 0]):
            raise ValueError(f"block {busy[0]} belongs to a transfer that is not done yet")
        ordered = np.sort(ids)
        if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(f"blocks lists block {twice[0]} twice")
        return ids

    def remove(self, ids: Ids) -> None:
        self._held[ids] = False

    def check_tables(self, tables: Tables, num_tokens: int, skip: int, upto: int) -> Ids:
        """Return the blocks that a transfer would touch, or raise ValueError if one is not held."""
        used = [tables[g.name][used_entries(g, num_tokens, skip, upto)] for g in self._groups]
        ids: Ids = np.concatenate(used, dtype=np.int64)
        self._check_held(ids)
        return ids

    def use(self, transfer_id: str, ids: Ids) -> None:
        """Note all the blocks that a transfer uses from now on."""
        self.release(transfer_id)
        self._used_by[transfer_id] = ids
        self._users[ids] += 1

    def release(self, transfer_id: str) -> None:
        if (ids := self._used_by.pop(transfer_id, None)) is not None:
            self._users[ids] -= 1

    def _check_held(self, ids: Ids) -> None:
        held = self._held[ids]
        if np.count_nonzero(held) < len(ids):
            raise ValueError(f"block {ids[~held][0]} is not this program's: `allocate` it first")
