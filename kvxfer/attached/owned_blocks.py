"""Which blocks one program holds, and which of those its transfers use.

The program keeps these books to raise at the call, and the daemon keeps them to protect the others.
"""

from collections import Counter
from typing import Any

from kvxfer.cache.memory import Placement
from kvxfer.native import _core
from kvxfer.plan.segments import Table, Tables
from kvxfer.plan.tables import read_ids, used_entries


class OwnedBlocks:
    def __init__(self, pool: Placement) -> None:
        self._pool, self._groups = pool, pool.spec.held_groups
        self._held = _core.BlockCounts(pool.num_blocks)
        self._users = _core.BlockCounts(pool.num_blocks)
        self._used_by: dict[str, list[Table]] = {}

    @property
    def blocks(self) -> list[int]:
        return self._held.counted()

    def add(self, blocks: Any) -> None:
        self._held.add(read_ids(self._pool, blocks))

    def check_free(self, blocks: Any) -> Table:
        """Return a copy for `remove`, or raise ValueError if any of the blocks cannot be freed."""
        ids = read_ids(self._pool, blocks)
        self._check_held(ids)
        if (busy := self._users.first_counted(ids)) is not None:
            raise ValueError(f"block {busy} belongs to a transfer that is not done yet")
        if len(set(ids)) < len(ids):
            twice = min(block for block, count in Counter(ids).items() if count > 1)
            raise ValueError(f"blocks lists block {twice} twice")
        return ids

    def remove(self, ids: Table) -> None:
        self._held.clear(ids)

    def check_tables(self, tables: Tables, num_tokens: int, skip: int, upto: int) -> list[Table]:
        """Return the blocks that a transfer would touch, or raise ValueError if one is not held."""
        used = []
        for group in self._groups:
            used.append(ids := tables[group.name][used_entries(group, num_tokens, skip, upto)])
            self._check_held(ids)
        return used

    def use(self, transfer_id: str, used: list[Table]) -> None:
        """Note all the blocks that a transfer uses from now on."""
        self.release(transfer_id)
        self._used_by[transfer_id] = counted = []
        for ids in used:
            self._users.add(ids)
            counted.append(ids)

    def release(self, transfer_id: str) -> None:
        for ids in self._used_by.pop(transfer_id, ()):
            self._users.subtract(ids)

    def _check_held(self, ids: Table) -> None:
        if (block := self._held.first_uncounted(ids)) is not None:
            raise ValueError(f"block {block} is not this program's: `allocate` it first")
