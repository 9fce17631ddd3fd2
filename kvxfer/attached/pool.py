"""The daemon's pool, handed to a program as descriptors."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from kvxfer.cache.hostmem import Mapping
from kvxfer.cache.memory import Memory, Placement
from kvxfer.errors import SetupError
from kvxfer.gpu.driver import call, on_device
from kvxfer.gpu.memory import Export, map_export


class SharedPool:
    """The daemon's side. `description` and `descriptors` go to `map_pool`."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.description: dict[str, Any] = {"placement": memory.placement.to_dict()}
        if memory.gpu is not None:
            self._export = Export(memory.gpu, memory.addresses, memory.placement.region_sizes)
            self.description |= {"gpu": _uuid(memory.gpu), "export": self._export.description}

    def descriptors(self) -> list[int]:
        """The caller closes each."""
        shared = self._memory.shared
        return [os.dup(shared.fd)] if shared else list(self._export.descriptors())


def map_pool(description: dict[str, Any], next_descriptor: Callable[[], int]) -> Memory:
    """Map a pool for writing. It stays mapped while its cache or any of its tensors is used."""
    placement = Placement.from_dict(description["placement"])
    if not placement.on_gpu:
        mapping = map_host(next_descriptor())
        return Memory(placement, (mapping.address,), None, mapping)
    # The two processes may number their GPUs differently.
    gpus = [n for n in range(call("cuDeviceGetCount")) if _uuid(n) == description["gpu"]]
    if not gpus:
        raise SetupError("this process cannot see the daemon's GPU: check CUDA_VISIBLE_DEVICES")
    export, sizes = description["export"], placement.region_sizes
    with ExitStack() as undo:
        addresses = map_export(gpus[0], export, sizes, next_descriptor, undo, writable=True)
        return Memory(placement, tuple(addresses), gpus[0], _GpuMapping(gpus[0], undo.pop_all()))


def map_host(fd: int) -> Mapping:
    """Map a memfd for writing, and close the descriptor."""
    try:
        return Mapping(fd, writable=True)
    finally:
        os.close(fd)


def finish_work(gpu: int | None) -> None:
    """Return once nothing that this process has queued on the device can still run."""
    if gpu is not None:
        with suppress(SetupError), on_device(gpu):  # a context that has faulted runs nothing
            call("cuCtxSynchronize")


class _GpuMapping:
    def __init__(self, gpu: int, undo: ExitStack) -> None:
        weakref.finalize(self, _unmap, gpu, undo, os.getpid()).atexit = False


def _unmap(gpu: int, undo: ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        finish_work(gpu)  # unmapping does not wait for kernels
        undo.close()


def _uuid(gpu: int) -> bytes:
    return bytes(call("cuDeviceGetUuid", gpu).bytes)
