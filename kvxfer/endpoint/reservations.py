"""Keeps two receives out of one block."""

import os
import weakref
from typing import Any

import numpy as np

from kvxfer.cache.memory import Memory, Placement
from kvxfer.cache.overlap import groups_sharing_memory
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import used_entries

_sharing: list[weakref.ref["Reservations"]] = []
"""Those of this process's receivers. A list, as threads change it with no common lock."""
os.register_at_fork(after_in_child=_sharing.clear)


class Reservations:
    """The blocks that live transfers may write.

    A block is also taken in each group that shares memory with its own. That does not chain: two
    groups may lie side by side in the pages of a third, and then use one block table.
    """

    def __init__(self, pool: Placement) -> None:
        self._groups = groups = pool.spec.held_groups
        self._marks = [np.zeros(pool.num_blocks, np.int32) for _ in groups]
        self._pool: object = None
        sharing = groups_sharing_memory(pool)
        self._rivals = [
            [i for i, other in enumerate(groups) if other is g or other.name in sharing[g.name]]
            for g in groups
        ]

    def share(self, memory: Memory) -> None:
        """Until `unshare`, keep clear of the other receivers of this pool, as they do of us."""
        self._pool = memory.addresses, memory.placement
        _sharing.append(weakref.ref(self, _sharing.remove))

    def unshare(self) -> None:
        self._pool = None

    def reserve(self, tables: Tables, num_tokens: int, skip_tokens: int) -> list[Any]:
        """Return what `release` takes. Raise ValueError, holding nothing, if a block is taken."""
        held: list[Any] = []
        try:
            for group, marks, rivals in zip(self._groups, self._marks, self._rivals, strict=True):
                used = used_entries(group, num_tokens, skip_tokens, num_tokens)
                ids = np.asarray(tables[group.name])[used].astype(np.intp)
                for rival in rivals:
                    if np.count_nonzero(taken := self._marks[rival][ids]):
                        raise self._taken(ids[taken != 0][0], rival, held)
                held.append(ids)
                marks[ids] = order = np.arange(1, len(ids) + 1, dtype=np.int32)
                twice = marks[ids] != order
                if np.count_nonzero(twice):
                    raise ValueError(f"blocks lists block {ids[twice][0]} twice")
            if len(_sharing) > 1:  # after marking, so that of two at once, one sees the other
                self._check_others(held)
            if 0 < skip_tokens < num_tokens:
                self._check_prefixes(tables, skip_tokens, held)
        except BaseException:
            self.release(held)
            raise
        return held

    def release(self, held: list[Any]) -> None:
        for marks, ids in zip(self._marks, held, strict=False):
            marks[ids] = 0

    def _taken(self, block: int, rival: int, held: list[Any]) -> ValueError:
        if rival < len(held) and block in held[rival]:
            names = f"{self._groups[rival].name!r} and {self._groups[len(held)].name!r}"
            return ValueError(f"blocks lists block {block} twice: {names} share memory")
        return ValueError(f"block {block} is being written by another transfer")

    def _check_others(self, held: list[Any]) -> None:
        for other in [each() for each in _sharing.copy()] if self._pool else ():
            if other is None or other is self or other._pool != self._pool:  # noqa: SLF001
                continue
            for ids, rivals in zip(held, self._rivals, strict=True):
                for rival in rivals:
                    if len(taken := ids[other._marks[rival][ids] != 0]):  # noqa: SLF001
                        raise ValueError(f"block {taken[0]} is being written by another receiver")

    def _check_prefixes(self, tables: Tables, skip_tokens: int, held: list[Any]) -> None:
        """A receive must not write over the tokens that it skips."""
        for group, rivals in zip(self._groups, self._rivals, strict=True):
            if group.state or group.window:
                continue
            prefix = np.asarray(tables[group.name])[: skip_tokens // group.block_size]
            written = np.concatenate([held[rival] for rival in rivals])
            if len(both := prefix[np.isin(prefix, written)]):
                raise ValueError(f"blocks lists block {both[0]} twice")
