"""Keeps two receives out of one block."""

from typing import Any

import numpy as np

from kvxfer.cache.memory import Placement
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import used_entries


class Reservations:
    """The blocks that live transfers may write."""

    def __init__(self, pool: Placement) -> None:
        self._groups = pool.spec.held_groups
        self._marks = [np.zeros(pool.num_blocks, np.int32) for _ in self._groups]

    def reserve(self, tables: Tables, num_tokens: int, skip_tokens: int) -> list[Any]:
        """Return what `release` takes. Raise ValueError, holding nothing, if a block is taken."""
        held: list[Any] = []
        try:
            for group, marks in zip(self._groups, self._marks, strict=True):
                table = np.asarray(tables[group.name])
                used = used_entries(group, num_tokens, skip_tokens, num_tokens)
                ids = table[used].astype(np.intp)
                if np.count_nonzero(marks[ids]):
                    block = ids[marks[ids] != 0][0]
                    raise ValueError(f"block {block} is being written by another transfer")
                held.append(ids)
                marks[ids] = order = np.arange(1, len(ids) + 1, dtype=np.int32)
                twice = marks[ids] != order
                if np.count_nonzero(twice):
                    raise ValueError(f"blocks lists block {ids[twice][0]} twice")
                if used.start and skip_tokens and not group.state and not group.window:
                    prefix = table[: used.start]
                    if len(both := prefix[np.isin(prefix, ids)]):
                        raise ValueError(f"blocks lists block {both[0]} twice")
        except ValueError:
            self.release(held)
            raise
        return held

    def release(self, held: list[Any]) -> None:
        for marks, ids in zip(self._marks, held, strict=False):
            marks[ids] = 0
