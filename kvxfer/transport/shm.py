"""Between processes of one host, through shared memory."""

import os

from kvxfer.cache.hostmem import Mapping, SharedMemory
from kvxfer.native import _core
from kvxfer.transport.base import Builder, Channel, Exchange, Transport, Unusable
from kvxfer.transport.fd_passing import FdPasser, meet
from kvxfer.transport.pull import offer_pool, pull_pool
from kvxfer.transport.tuning import RING_BYTES, RINGS


class Shm(Transport):
    async def open(self, exchange: Exchange, builder: Builder) -> Channel:
        pool, layout = self.resources.memory.shared, builder.layout
        ours = {"mappable": pool is not None, "rings": RINGS}
        theirs = await exchange(ours)
        sender = ours if builder.sending else theirs
        passer = await meet(exchange, builder)
        if layout.src.on_gpu or layout.dst.on_gpu or not sender["mappable"]:
            return await _open_rings(exchange, builder, passer, max(1, min(RINGS, theirs["rings"])))
        detail = "the receiver copies from the sender's pool"
        if builder.sending:
            assert pool is not None
            fds = map(SharedMemory.read_only_fd, [pool])
            return await offer_pool(exchange, builder, passer, detail, fds)

        def map_pool() -> list[int]:
            mapping, (size,) = passer.take_mapping(), layout.src.region_sizes
            if mapping.size < size:
                raise Unusable("the sender's pool is smaller than it said")
            return [mapping.address]

        return await pull_pool(exchange, builder, passer, detail, map_pool)


async def _open_rings(
    exchange: Exchange, builder: Builder, passer: FdPasser, count: int
) -> Channel:
    def open_ring() -> Mapping:
        if not builder.sending:
            return passer.take_mapping(writable=True)
        ring = SharedMemory("ring", RING_BYTES)
        builder.undo.callback(ring.close)
        ring.map[-16:] = os.urandom(16)
        passer.give(os.dup(ring.fd))
        return ring

    rings = await passer.run(lambda: [open_ring() for _ in range(count)])
    marks = [ring.map[RING_BYTES - 16 :] for ring in rings]
    if (await exchange({"marks": marks}))["marks"] != marks or {*map(len, marks)} != {16}:
        raise Unusable("a test read of the shared ring gave other bytes")
    detail = "through a shared ring, as the pool cannot be mapped"
    pipes = (_core.ring_pipe(ring.map, builder.sending) for ring in rings)
    return await builder.build_stream(detail, pipes, control_socket=passer.socket)
