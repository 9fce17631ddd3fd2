"""Between GPU pools of one host: the receiver's kernel reads the sender's pool."""

import secrets
import weakref
from collections.abc import Sequence

from kvxfer.cache.memory import Memory
from kvxfer.errors import SetupError
from kvxfer.gpu.driver import call, context, driver, on_device
from kvxfer.gpu.memory import Export, map_export, read_back
from kvxfer.transport.base import Builder, Channel, Exchange, Resources, Transport, Unusable
from kvxfer.transport.fd_passing import meet
from kvxfer.transport.pull import offer_pool, pull_pool
from kvxfer.transport.threads import off_thread

_DETAIL = "the receiver's kernel reads the sender's pool, shared "
# CUDA cannot open a handle in the process that made it, so such a receiver looks here.
_in_this_process: weakref.WeakValueDictionary[bytes, Memory] = weakref.WeakValueDictionary()


class CudaIpc(Transport):
    def __init__(self, resources: Resources) -> None:
        if resources.memory.gpu is None:
            raise SetupError("the pool is on the CPU, not on a GPU")
        super().__init__(resources)
        self._gpu = resources.memory.gpu
        self._uuid = bytes(call("cuDeviceGetUuid", self._gpu).bytes)
        self._key = secrets.token_bytes(16)
        _in_this_process[self._key] = resources.memory

    async def open(self, exchange: Exchange, builder: Builder) -> Channel:
        passer = await meet(exchange, builder)
        if builder.sending:
            memory = self.resources.memory
            sizes = memory.placement.region_sizes
            export = await off_thread(lambda: Export(self._gpu, memory.addresses, sizes))
            ours = {"key": self._key, "kind": export.kind, "export": export.description}
            await exchange(ours | {"gpu": self._uuid})
            fds = () if (await exchange({}))["same_process"] else export.descriptors()
            return await offer_pool(exchange, builder, passer, _DETAIL + export.kind, fds)

        theirs = await exchange({})
        neighbour = _in_this_process.get(theirs["key"])
        await exchange({"same_process": neighbour is not None})

        def map_pool() -> Sequence[int]:
            sizes = builder.layout.src.region_sizes
            if neighbour is None:
                addresses: Sequence[int] = map_export(
                    self._gpu, theirs["export"], sizes, passer.take, builder.undo
                )
            else:
                addresses = self._borrow(neighbour, builder)
            read_back(self._gpu, addresses[:8])
            return addresses

        kind = "by descriptor" if theirs["kind"] == "by descriptor" else "by legacy IPC handle"
        if self.resources.copy_at_end is None:
            builder.copy_at_end = theirs.get("gpu") == self._uuid
        detail = _DETAIL + kind + ", once after the last layer" * builder.copy_at_end
        return await pull_pool(exchange, builder, passer, detail, map_pool)

    def _borrow(self, memory: Memory, builder: Builder) -> Sequence[int]:
        if memory.placement != builder.layout.src or memory.gpu is None:
            raise Unusable("the sender's pool is not the one that it described")
        builder.undo.callback(lambda: memory)  # keeps it alive
        if memory.gpu == self._gpu:
            return memory.addresses
        export = Export(memory.gpu, memory.addresses, memory.placement.region_sizes)
        if export.kind == "by descriptor":  # peer access does not cover virtual memory
            fds, sizes = export.descriptors(), memory.placement.region_sizes
            return map_export(self._gpu, export.description, sizes, fds.__next__, builder.undo)
        with on_device(self._gpu):
            (status,) = driver().cuCtxEnablePeerAccess(context(memory.gpu), 0)
        if status and status.name != "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED":
            raise Unusable(f"cuda:{self._gpu} cannot read cuda:{memory.gpu}: {status.name}")
        return memory.addresses
