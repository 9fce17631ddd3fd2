"""Between GPU pools of one host: the receiver's kernel reads the sender's pool."""

import secrets
import weakref
from collections.abc import Sequence

from kvxfer.cache.memory import Memory
from kvxfer.errors import SetupError
from kvxfer.gpu.driver import call, context, driver, on_device
from kvxfer.gpu.memory import Export, map_export, read_back
from kvxfer.transport.base import Channel, Resources, Talk, Transport, Unusable
from kvxfer.transport.fd_passing import meet
from kvxfer.transport.pull import offer_pool, pull_pool
from kvxfer.transport.threads import off_thread
from kvxfer.util.cores import POLL_NS

# Large, so that all announced layers leave together; bounded, so that a cancel is prompt.
_PIECE_BYTES = 256 << 20
_SPIN_NS = max(POLL_NS, 300_000)

# CUDA cannot open a handle in the process that made it, so such a receiver looks here.
_in_this_process: weakref.WeakValueDictionary[bytes, Memory] = weakref.WeakValueDictionary()


class CudaIpc(Transport):
    name = "cuda-ipc"

    def __init__(self, local: Resources) -> None:
        if local.memory.gpu is None:
            raise SetupError("the pool is on the CPU, not on a GPU")
        super().__init__(local)
        self._gpu = local.memory.gpu
        self._uuid = bytes(call("cuDeviceGetUuid", self._gpu).bytes)
        self._key = secrets.token_bytes(16)
        _in_this_process[self._key] = local.memory

    async def open(self, talk: Talk, channel: Channel) -> None:
        handover = await meet(talk, channel)
        if self.local.sending:
            memory = self.local.memory
            sizes = memory.placement.region_sizes
            export = await off_thread(lambda: Export(self._gpu, memory.addresses, sizes))
            ours = {"key": self._key, "kind": export.kind, "export": export.description}
            ours["gpu"] = self._uuid
            same_process = (await talk.swap(ours), await talk.swap({}))[1]["same_process"]

            def give_pool() -> None:
                for fd in () if same_process else export.descriptors():
                    handover.give(fd)

            channel.detail = f"the receiver's kernel reads the sender's pool, shared {export.kind}"
            await offer_pool(talk, channel, handover, give_pool)
            return

        theirs = await talk.swap({})
        neighbour = _in_this_process.get(theirs["key"])
        await talk.swap({"same_process": neighbour is not None})

        def map_pool() -> Sequence[int]:
            sizes = channel.layout.src.region_sizes
            if neighbour is None:
                addresses: Sequence[int] = map_export(
                    self._gpu, theirs["export"], sizes, handover.take, channel.resources
                )
            else:
                addresses = self._borrow(neighbour, channel)
            read_back(self._gpu, addresses[:8])
            return addresses

        kind = "by descriptor" if theirs["kind"] == "by descriptor" else "by legacy IPC handle"
        channel.detail = f"the receiver's kernel reads the sender's pool, shared {kind}"
        if self.local.copy_at_end is None:
            channel.copy_at_end = theirs.get("gpu") == self._uuid
        if channel.copy_at_end:
            channel.detail += ", once after the last layer"
        await pull_pool(
            talk, channel, handover, map_pool, lanes=1, piece_bytes=_PIECE_BYTES, spin_ns=_SPIN_NS
        )

    def _borrow(self, memory: Memory, channel: Channel) -> Sequence[int]:
        if memory.placement != channel.layout.src or memory.gpu is None:
            raise Unusable("the sender's pool is not the one that it described")
        channel.resources.callback(lambda: memory)  # keeps it alive
        if memory.gpu == self._gpu:
            return memory.addresses
        export = Export(memory.gpu, memory.addresses, memory.placement.region_sizes)
        if export.kind == "by descriptor":  # peer access does not cover virtual memory
            fds, sizes = export.descriptors(), memory.placement.region_sizes
            return map_export(self._gpu, export.description, sizes, fds.__next__, channel.resources)
        with on_device(self._gpu):
            (status,) = driver().cuCtxEnablePeerAccess(context(memory.gpu), 0)
        if status and status.name != "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED":
            raise Unusable(f"cuda:{self._gpu} cannot read cuda:{memory.gpu}: {status.name}")
        return memory.addresses
