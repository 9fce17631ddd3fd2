"""A channel's queue pairs: putting them to work, and replacing those that fail."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvxfer.errors import printable
from kvxfer.native import _core
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.messages import Lost
from kvxfer.transport import tuning
from kvxfer.transport.base import Builder, Channel, Exchange, Line, Unusable, Upkeep
from kvxfer.transport.rdma import gids
from kvxfer.transport.rdma.nics import Nics
from kvxfer.transport.rdma.probe import Candidate
from kvxfer.transport.rdma.search import Found, Names, Search
from kvxfer.transport.rdma.wiring import Wiring
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks

GPU_MEMORY = "GPU memory: "
"""In a channel's `why`, values of `Network.gpu_memory` follow this."""
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 1.0, 16.0
_REPLACED = "a better pair of NICs works"
_MOST_AHEAD = 1024  # paths that the peer may have added before we have
_MOST_PATHS = 4096  # in a channel's life, as each leaves its counters behind
_MOST_FRUITLESS = 3  # searches in a row, for a channel with no path, whose finds deliver nothing


@dataclass
class _Loss:
    """What is known of a path's end. The peer may tell of it before we have added the path."""

    known: asyncio.Event = field(default_factory=asyncio.Event)
    why: str = ""
    counted: asyncio.Event = field(default_factory=asyncio.Event)
    taken: int = 0


class Paths(Upkeep):
    """One side of an RDMA channel. Both sides number the paths alike, as they add them."""

    def __init__(self, nics: Nics, builder: Builder) -> None:
        self._rings, self._builder, self._sending = nics.rings, builder, builder.sending
        self._search = Search(nics, builder)
        builder.undo.callback(self._search.close)
        self._live: dict[int, Candidate] = {}
        self._nics: list[str] = []  # by number
        self._pairs: list[Names] = []
        self._losses: dict[int, _Loss] = defaultdict(_Loss)
        self._any_lost = asyncio.Event()
        self._complete = False
        self._pause, self._fruitless = _FIRST_PAUSE_SECONDS, 0
        self._native: _core.Channel
        self._peer_regions: list[tuple[int, int]] = []

    async def open(self, exchange: Exchange) -> Channel:
        builder, found = self._builder, await self._search.run(exchange)
        targets = await exchange({}) if self._sending else {}
        addresses = [
            checks.integer("an address", a, 0, 2**63) for a in targets.get("addresses", ())
        ]
        if addresses:
            self._peer_regions = list(zip(addresses, builder.layout.dst.region_sizes, strict=True))
        channel = builder.build(
            Mode.WRITE,
            tuning.rdma(builder.layout, found.packed_bytes),
            peer_addresses=addresses or None,
            nics=self._nics,
            upkeep=self,
            # The first release adds no path to a channel, so only a new one can be better.
            num_nics=0
            if builder.peer_mends
            else len({n for p in found.chosen for n in enumerate(p)}),
            degraded=not (builder.peer_mends or found.complete),
        )
        self._native = channel.native
        wiring = await self._wire(found)
        if not self._sending:
            await exchange(wiring.targets())
        await self._start(found, wiring, targets)
        return channel

    def describe(self) -> str:
        pairs: dict[str, list[Candidate]] = defaultdict(list)
        for path in (paths := list(self._live.values())):
            pairs[str(path)].append(path)
        parts = []
        for name, (path, *others) in pairs.items():
            matched = gids.match(path.ours.gids, path.theirs.gids)
            assert matched, "a connected pair has GIDs"
            count = f", {len(others) + 1} queue pairs" if others else ""
            mtu = min(path.ours.mtu, path.theirs.mtu)
            parts.append(f"{name} ({matched[0].kind}, MTU {mtu}{count})")
        for index, side in enumerate(("sender", "receiver")):
            if ways := dict.fromkeys(p.sides[index].way for p in paths).keys() - {"host"}:
                parts += (f"the {side}'s {GPU_MEMORY}{way}" for way in sorted(ways))
        direct = [path for path in paths if path.ours.way in ("dmabuf", "peermem")]
        if others := [path for path in direct if not path.has_ring]:
            parts.append(f"{len(others)} queue pairs pack in host memory (see gpu_packing_mib)")
        return ", ".join(parts) or "no pair of NICs at the moment"

    def carried(self) -> list[tuple[Names, _core.Counters]]:
        """What each path that the channel has had has moved, with its pair of NICs."""
        return list(zip(self._pairs, self._native.counters(), strict=False))

    async def run(self, line: Line) -> None:
        async with asyncio.TaskGroup() as tasks:
            for number in self._live:
                tasks.create_task(self._outlive(number, line))
            tasks.create_task(self._mend(line, tasks))
            while True:
                self._note(await line.losses.get())

    def _note(self, lost: Lost) -> None:
        if lost.path > len(self._nics) + _MOST_AHEAD:
            raise ValueError("the peer has lost a path that never was")
        if lost.path < len(self._nics) and lost.path not in self._losses | self._live:
            return
        loss = self._losses[lost.path]
        loss.why = loss.why or printable(lost.message)
        loss.known.set()
        if lost.taken is not None:
            loss.taken = lost.taken
            loss.counted.set()

    async def _outlive(self, number: int, line: Line) -> None:
        """Wait for a path's end, and have the others carry what it has not delivered."""
        loss = self._losses[number]
        await loss.known.wait()
        path = self._live.pop(number)
        level = logging.INFO if loss.why == _REPLACED else logging.WARNING
        line.log(level, f"gave up a queue pair from {path}: {loss.why}")
        taken = await off_thread(partial(self._native.retire, number))
        if self._sending:
            line.send(Lost(line.channel, number, loss.why))
            if self._native.counters()[number].nbytes:
                self._pause, self._fruitless = _FIRST_PAUSE_SECONDS, 0
            self._any_lost.set()
            await loss.counted.wait()
            await off_thread(partial(self._native.remove, number, loss.taken))
            await off_thread(path.close)
        else:
            await off_thread(partial(self._native.remove, number, taken))
            # Only once no write can land, or a slice could come again after its transfer's end.
            await off_thread(path.close)
            line.send(Lost(line.channel, number, loss.why, taken))
        del self._losses[number]

    async def _mend(self, line: Line, tasks: asyncio.TaskGroup) -> None:
        while True:
            if self._sending:
                await self._until_search_is_due()
            try:
                with line.next_round():
                    await line.exchange({})  # in which a receiver waits
                    live = [path.names for path in self._live.values()]
                    found = await self._search.run(line.exchange, live)
                    wiring = await self._wire(found)
                    targets = await line.exchange(wiring.targets())
            except (RuntimeError, OSError, Unusable) as error:
                await self._search.abandon()
                if self._sending and not self._live:
                    raise
                line.log(logging.DEBUG, f"could not search for more queue pairs: {error}")
                continue
            first = len(self._nics)
            await self._start(found, wiring, targets)
            for number in range(first, len(self._nics)):
                tasks.create_task(self._outlive(number, line))
            for number, path in self._live.items():
                if self._sending and path.names not in found.chosen:
                    self._note(Lost(line.channel, number, _REPLACED))
            if found.new:
                line.log(logging.INFO, f"added queue pairs, and has {self.describe()}")

    async def _until_search_is_due(self) -> None:
        """That is at once if no path is left, and after a growing pause while any is missing.

        So a pair that passes its probe and then delivers nothing seldom holds a transfer up.
        """
        if self._complete:
            await self._any_lost.wait()
        self._complete = False
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pause):
                while self._live:
                    self._any_lost.clear()
                    await self._any_lost.wait()
        self._any_lost.clear()
        self._pause = min(2 * self._pause, _LAST_PAUSE_SECONDS)
        self._fruitless += not self._live
        if self._fruitless > _MOST_FRUITLESS or len(self._nics) > _MOST_PATHS:
            raise Unusable("its queue pairs keep failing")

    async def _wire(self, found: Found) -> Wiring:
        return await off_thread(
            partial(Wiring, found.new, self._native, self._builder, self._rings)
        )

    async def _start(self, found: Found, wiring: Wiring, targets: dict[str, Any]) -> None:
        self._search.keep()
        self._complete = found.complete
        if found.new:
            await off_thread(partial(wiring.add, targets, self._peer_regions))
        self._live.update(enumerate(found.new, len(self._nics)))
        self._nics += (path.ours.name for path in found.new)
        self._pairs += (path.names for path in found.new)
