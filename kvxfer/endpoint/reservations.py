"""Keeps a receive out of the blocks that another transfer writes, or that a duplex reads."""

import os
import weakref

from kvxfer.cache.memory import Memory, Placement
from kvxfer.cache.overlap import groups_sharing_memory
from kvxfer.native import _core
from kvxfer.plan.segments import Table, Tables
from kvxfer.plan.tables import used_entries

_sharing: list[weakref.ref["Reservations"]] = []
"""Those of this process's receivers. A list, as threads change it with no common lock."""
os.register_at_fork(after_in_child=_sharing.clear)


class Reservations:
    """The blocks that a receiver's live transfers may write, or that a duplex's sends may read.

    A block is also taken in each group that shares memory with its own. That does not chain: two
    groups may lie side by side in the pages of a third, and then use one block table.
    """

    def __init__(self, pool: Placement) -> None:
        self._groups = groups = pool.spec.held_groups
        self._marks = [_core.BlockCounts(pool.num_blocks) for _ in groups]
        self._pool: object = None
        self._opposite: Reservations | None = None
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

    def oppose(self, writers: "Reservations") -> None:
        """From now on count readers, and keep them apart from these writers."""
        self._opposite, writers._opposite = writers, self  # noqa: SLF001

    def read(self, tables: Tables, num_tokens: int, upto: int) -> list[Table]:
        """As `reserve`, for a send. Only after `oppose` does it hold anything."""
        if not self._opposite:
            return []
        held = [tables[g.name][used_entries(g, num_tokens, 0, upto)] for g in self._groups]
        for marks, ids in zip(self._marks, held, strict=True):
            marks.add(ids)
        if (taken := self._opposite._first_of(held)) is not None:  # noqa: SLF001
            self.stop_reading(held)
            raise ValueError(f"block {taken} is being written by a receive")
        return held

    def stop_reading(self, held: list[Table]) -> None:
        for marks, ids in zip(self._marks, held, strict=False):
            marks.subtract(ids)

    def reserve(self, tables: Tables, num_tokens: int, skip_tokens: int) -> list[Table]:
        """Return what `release` takes. Raise ValueError, holding nothing, if a block is taken."""
        held: list[Table] = []
        try:
            for group, marks, rivals in zip(self._groups, self._marks, self._rivals, strict=True):
                ids = tables[group.name][used_entries(group, num_tokens, skip_tokens, num_tokens)]
                for rival in rivals:
                    if (taken := self._marks[rival].first_counted(ids)) is not None:
                        raise self._taken(taken, rival, held)
                held.append(ids)
                if (twice := marks.add(ids)) is not None:
                    raise ValueError(f"blocks lists block {twice} twice")
            if len(_sharing) > 1:  # after marking, so that of two at once, one sees the other
                self._check_others(held)
            if self._opposite and (taken := self._opposite._first_of(held)) is not None:  # noqa: SLF001
                raise ValueError(f"block {taken} is being read by a send")
            if 0 < skip_tokens < num_tokens:
                self._check_prefixes(tables, skip_tokens, held)
        except BaseException:
            self.release(held)
            raise
        return held

    def release(self, held: list[Table]) -> None:
        for marks, ids in zip(self._marks, held, strict=False):
            marks.clear(ids)

    def _taken(self, block: int, rival: int, held: list[Table]) -> ValueError:
        if rival < len(held) and block in held[rival]:
            names = f"{self._groups[rival].name!r} and {self._groups[len(held)].name!r}"
            return ValueError(f"blocks lists block {block} twice: {names} share memory")
        return ValueError(f"block {block} is being written by another transfer")

    def _check_others(self, held: list[Table]) -> None:
        for other in [each() for each in _sharing.copy()] if self._pool else ():
            if other is None or other is self or other._pool != self._pool:  # noqa: SLF001
                continue
            if (taken := other._first_of(held)) is not None:  # noqa: SLF001
                raise ValueError(f"block {taken} is being written by another receiver")

    def _first_of(self, held: list[Table]) -> int | None:
        """Return one of another endpoint's blocks that we hold too."""
        for ids, rivals in zip(held, self._rivals, strict=True):
            for rival in rivals:
                if (taken := self._marks[rival].first_counted(ids)) is not None:
                    return taken
        return None

    def _check_prefixes(self, tables: Tables, skip_tokens: int, held: list[Table]) -> None:
        """A receive must not write over the tokens that it skips."""
        for group, rivals in zip(self._groups, self._rivals, strict=True):
            if group.state or group.window:
                continue
            prefix = tables[group.name][: group.context.held(skip_tokens) // group.block_size]
            if all(self._marks[rival].first_counted(prefix) is None for rival in rivals):
                continue
            written = set().union(*(held[rival] for rival in rivals))  # as others have marks too
            for block in prefix:
                if block in written:
                    raise ValueError(f"blocks lists block {block} twice")
