"""Between GPU pools of one host: the receiver's kernel reads the sender's pool."""

import itertools
import secrets
import weakref
from collections.abc import Sequence
from functools import partial

from kvxfer.cache.memory import Memory
from kvxfer.errors import SetupError
from kvxfer.gpu.driver import call, context, driver, on_device
from kvxfer.gpu.memory import MARKER_BYTES, Export, map_export, marker_beside, read_back
from kvxfer.native import _core
from kvxfer.transport.base import Builder, Channel, Exchange, Resources, Transport, Unusable
from kvxfer.transport.fd_passing import FdPasser, meet
from kvxfer.transport.pull import offer_pool, pull_pool
from kvxfer.transport.samples import Samples
from kvxfer.transport.threads import off_thread

_DETAIL = "the receiver's kernel reads the sender's pool, shared "
# CUDA cannot open a handle in the process that made it, so such a receiver looks here.
_in_this_process: weakref.WeakValueDictionary[bytes, Memory] = weakref.WeakValueDictionary()


class CudaIpc(Transport):
    """The test copy compares samples of the sender's pool, and a marker that is shared likewise.

    The marker is needed because a new pool is all zeros, as a broken mapping may be too. A peer
    that names no marker, or asks for none, is of a release that does not compare.
    """

    def __init__(self, resources: Resources) -> None:
        memory = resources.memory
        if memory.gpu is None:
            raise SetupError("the pool is on the CPU, not on a GPU")
        super().__init__(resources)
        self._gpu = memory.gpu
        self._uuid = bytes(call("cuDeviceGetUuid", self._gpu).bytes)
        self._key = secrets.token_bytes(16)
        _in_this_process[self._key] = memory
        # Made now, as the engine may fill the GPU before peers come.
        sends = resources.progress_table is not None
        self._marker = marker_beside(self._gpu, memory.addresses[0]) if sends else 0

    async def open(self, exchange: Exchange, builder: Builder) -> Channel:
        passer = await meet(exchange, builder)
        return await (self._offer if builder.sending else self._pull)(exchange, builder, passer)

    async def _offer(self, exchange: Exchange, builder: Builder, passer: FdPasser) -> Channel:
        memory = self.resources.memory
        sizes = memory.placement.region_sizes
        pool = await off_thread(lambda: Export(self._gpu, memory.addresses, sizes))
        marker = await off_thread(lambda: Export(self._gpu, [self._marker], [MARKER_BYTES]))
        ours = {"key": self._key, "kind": pool.kind, "export": pool.description}
        await exchange(ours | {"gpu": self._uuid, "marker": marker.description})
        theirs = await exchange({})
        exports = [pool, marker] if theirs.get("marker") else [pool]
        fds = itertools.chain.from_iterable(map(Export.descriptors, exports))
        channel = await offer_pool(
            exchange, builder, passer, _DETAIL + pool.kind, () if theirs["same_process"] else fds
        )
        if theirs.get("marker"):
            addresses, read = (*memory.addresses, self._marker), partial(read_back, self._gpu)
            await Samples(addresses, (*sizes, MARKER_BYTES), read).judge(exchange)
        return channel

    async def _pull(self, exchange: Exchange, builder: Builder, passer: FdPasser) -> Channel:
        theirs = await exchange({})
        neighbour, compares = _in_this_process.get(theirs["key"]), "marker" in theirs
        await exchange({"same_process": neighbour is not None, "marker": compares})
        sizes = builder.layout.src.region_sizes
        mapped: list[int] = []  # the pool's regions, and then the marker

        def map_pool() -> Sequence[int]:
            if neighbour is not None:
                mapped.extend(self._borrow(neighbour, builder))
            else:
                take, undo = passer.take, builder.undo
                mapped.extend(map_export(self._gpu, theirs["export"], sizes, take, undo))
                if compares:
                    marker = map_export(self._gpu, theirs["marker"], [MARKER_BYTES], take, undo)
                    mapped.extend(marker)
            # A kernel that could not reach them would end the engine's context.
            read_back(self._gpu, mapped, 1)
            return mapped[: len(sizes)]

        kind = "by descriptor" if theirs["kind"] == "by descriptor" else "by legacy IPC handle"
        if self.resources.copy_at_end is None:
            builder.copy_at_end = theirs.get("gpu") == self._uuid
        detail = _DETAIL + kind + ", once after the last layer" * builder.copy_at_end
        channel = await pull_pool(exchange, builder, passer, detail, map_pool)
        if compares:
            read = partial(_core.gather, self.resources.device)
            await Samples(mapped, (*sizes, MARKER_BYTES), read).show(exchange)
        return channel

    def _borrow(self, memory: Memory, builder: Builder) -> Sequence[int]:
        """Return where we find the regions of a pool in this process, and then its marker."""
        if memory.placement != builder.layout.src or memory.gpu is None:
            raise Unusable("the sender's pool is not the one that it described")
        builder.undo.callback(lambda: memory)  # keeps it alive
        addresses = (*memory.addresses, marker_beside(memory.gpu, memory.addresses[0]))
        if memory.gpu == self._gpu:
            return addresses
        sizes = (*memory.placement.region_sizes, MARKER_BYTES)
        export = Export(memory.gpu, addresses, sizes)
        if export.kind == "by descriptor":  # peer access does not cover virtual memory
            fds = export.descriptors()
            return map_export(self._gpu, export.description, sizes, fds.__next__, builder.undo)
        with on_device(self._gpu):
            (status,) = driver().cuCtxEnablePeerAccess(context(memory.gpu), 0)
        if status and status.name != "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED":
            raise Unusable(f"cuda:{self._gpu} cannot read cuda:{memory.gpu}: {status.name}")
        return addresses
