"""The sender's side of `send` and `ready` that needs no link: arguments, slots and stream order."""

from collections.abc import Callable, Iterable
from operator import length_hint
from typing import Any

import numpy as np

from kvxfer.cache.memory import Placement
from kvxfer.endpoint.transfer import Transfer
from kvxfer.native import _core
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import Blocks, read_tables, used_entries
from kvxfer.util import checks


class Announcing:
    """Leases out some slots of a board, and publishes layers in them in stream order."""

    def __init__(
        self,
        board: _core.ProgressTable,
        slots: range,
        pool: Placement,
        watcher: _core.StreamWatcher,
        stream: Callable[[], int],
    ) -> None:
        self._pool = pool
        self._announcer = _core.Publisher(board, pool.spec.held_layers, watcher)
        self._stream = stream
        self._retired = False
        self._unused = iter(slots)
        self._free: list[int] = []  # last in, first out, so that few pages are ever touched

    def open(self, upto: int) -> _core.ProgressSlot:
        """With no slot left the lease is closed already, and its `slot` is meaningless."""
        if self._retired:
            return _core.ProgressSlot()
        slot = self._free.pop() if self._free else next(self._unused, None)
        return _core.ProgressSlot() if slot is None else self._announcer.open(slot, upto)

    def add(self, slots: range) -> None:
        self._free.extend(reversed(slots))

    @property
    def exhausted(self) -> bool:
        return not (self._free or length_hint(self._unused))

    def retire(self) -> None:
        """Open no more leases, as the board is about to be unmapped."""
        self._retired = True

    def close(self, lease: _core.ProgressSlot) -> None:
        if lease.is_open:
            self._announcer.close(lease)
            self._free.append(lease.slot)

    def announce(self, layer: int, leases: Iterable[Any]) -> None:
        try:
            self._announcer.announce(layer, leases, self._stream())  # type: ignore[arg-type]
        except TypeError:
            checks.integer("layer", layer, 0)
            raise ValueError("only a sender's transfers have layers to announce") from None

    def next_chunk(
        self, transfer: Transfer, before: Tables, blocks: Blocks, num_tokens: int, upto: int
    ) -> Tables:
        """Check a call of `extend`, start the lease's next round, and return the longer tables."""
        lease = transfer._lease
        assert lease is not None
        if lease.upto == num_tokens:
            raise ValueError(f"transfer {transfer.id!r} covers all its {num_tokens} tokens already")
        upto = checks.integer("upto", upto, lease.upto + 1, num_tokens)
        if not lease.round_complete:
            raise ValueError(f"not every layer of {transfer.id!r} is announced up to {lease.upto}")
        tables = read_tables(self._pool, blocks, num_tokens, 0, upto)
        for group in self._pool.spec.held_groups:
            used = used_entries(group, num_tokens, 0, lease.upto)
            if not np.array_equal(before[group.name][used], tables[group.name][used]):
                raise ValueError(
                    f"blocks changes entries of {transfer.id!r} that were given before"
                )
        lease.upto = upto
        return tables
