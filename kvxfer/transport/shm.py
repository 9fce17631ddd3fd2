"""Between processes of one host, through shared memory."""

import os
from functools import partial

from kvxfer.cache.hostmem import Mapping, SharedMemory
from kvxfer.transport.base import Channel, Talk, Transport, Unusable
from kvxfer.transport.fd_passing import Handover, meet
from kvxfer.transport.pull import offer_pool, pull_pool
from kvxfer.transport.stream import build_streams
from kvxfer.transport.threads import off_thread
from kvxfer.util.cores import CORES

_RING_BYTES = 4096 + (2 << 20)
_PIECE_BYTES = 1 << 20


class Shm(Transport):
    name = "shm"

    async def open(self, talk: Talk, channel: Channel) -> None:
        pool = self.local.memory.shared
        ours = {"mappable": pool is not None, "rings": min(max(CORES // 4, 1), 4)}
        theirs = await talk.swap(ours)
        sender = ours if self.local.sending else theirs
        handover = await meet(talk, channel)
        if channel.any_gpu or not sender["mappable"]:
            await self._open_rings(
                talk, channel, handover, max(1, min(ours["rings"], theirs["rings"]))
            )
            return
        channel.detail = "the receiver copies from the sender's pool"
        if self.local.sending:
            assert pool is not None
            await offer_pool(talk, channel, handover, lambda: handover.give(pool.read_only_fd()))
            return

        def map_pool() -> list[int]:
            mapping = handover.take_mapping(channel.resources)
            (size,) = channel.layout.src.region_sizes
            if mapping.size < size:
                raise Unusable("the sender's pool is smaller than it said")
            return [mapping.address]

        lanes = min(max(CORES // 2, 2), CORES, 8)
        spin_ns = 30_000 if CORES > 4 else 0
        await pull_pool(
            talk,
            channel,
            handover,
            map_pool,
            lanes=lanes,
            piece_bytes=_PIECE_BYTES,
            spin_ns=spin_ns,
        )

    async def _open_rings(
        self, talk: Talk, channel: Channel, handover: Handover, count: int
    ) -> None:
        def share() -> Mapping:
            if not self.local.sending:
                return handover.take_mapping(channel.resources, writable=True)
            ring = SharedMemory("ring", _RING_BYTES)
            channel.resources.callback(ring.close)
            ring.map[-16:] = os.urandom(16)
            handover.give(os.dup(ring.fd))
            return ring

        rings = await handover.run(lambda: [share() for _ in range(count)])
        marks = [ring.map[_RING_BYTES - 16 :] for ring in rings]
        if (await talk.swap({"marks": marks}))["marks"] != marks or {*map(len, marks)} != {16}:
            raise Unusable("a test read of the shared ring gave other bytes")
        channel.detail = "through a shared ring, as the pool cannot be mapped"
        native = build_streams(channel)
        for ring in rings:
            await off_thread(partial(native.add_ring_lane, ring.address, _RING_BYTES))
