"""Registering a pool with each NIC, by the best way that works for that one."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

from kvxfer.cache.memory import Memory
from kvxfer.errors import SetupError
from kvxfer.native import _core
from kvxfer.transport.rdma import gpu
from kvxfer.transport.rdma.nic import Nic, VerbsError, host_memory_advice
from kvxfer.transport.rdma.nic_info import merge_overlaps
from kvxfer.transport.rdma.rings import Rings
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer.rdma"))
_ADVICE = {
    "dmabuf": "it needs Linux 5.12, NVIDIA's open kernel modules and a NIC that supports it",
    "peermem": "it needs `modprobe nvidia-peermem`, and memory that CUDA can pin",
}


class Registration(NamedTuple):
    """What one NIC reaches. If the way is `staged`, that is nothing."""

    way: str
    """`host`, or a value of `Network.gpu_memory`."""
    spans: list[_core.Span]
    """The pool's, in order."""
    ring_spans: list[_core.Span]

    def ring(self, address: int, size: int) -> _core.Span | None:
        """None if no one key covers it."""
        for span in self.ring_spans:
            if 0 <= (offset := address - span.address) <= span.size - size:
                return _core.Span(address, size, span.iova + offset, span.key)
        return None


class Pool:
    """A pool's registrations. One thread at a time uses it."""

    def __init__(self, memory: Memory, rings: Rings, asked: str, *, writable: bool) -> None:
        self._memory, self._rings, self._writable = memory, rings, writable
        ways = ("dmabuf", "peermem", "staged") if asked == "auto" else (asked,)
        self._ways = ("host",) if memory.gpu is None else ways
        self._registered: dict[Nic, tuple[Registration, ExitStack]] = {}

    def on(self, nic: Nic) -> Registration:
        """Register the pool with a NIC, if that is still to do. Raises SetupError."""
        if nic not in self._registered:
            self._registered[nic] = self._best_way(nic)
        return self._registered[nic][0]

    def forget(self, nic: Nic) -> None:
        if found := self._registered.pop(nic, None):
            found[1].close()

    def close(self) -> None:
        for nic in list(self._registered):
            self.forget(nic)

    def _best_way(self, nic: Nic) -> tuple[Registration, ExitStack]:
        refusals, device = list[str](), self._memory.gpu
        for way in self._ways:
            try:
                with ExitStack() as undo:
                    registration = self._register(nic, way, undo)
                    if way == "staged" and refusals:
                        why = ". ".join(dict.fromkeys(refusals))
                        log.warning("%s stages GPU memory through the host: %s", nic.port.name, why)
                    return registration, undo.pop_all()
            except RuntimeError as error:
                refusals.append(_explain(way, error))
        where = "host memory" if device is None else f"cuda:{device}"
        size = sum(self._memory.placement.region_sizes)
        other = "" if device is None else ". gpu_memory=staged works without GPUDirect"
        raise SetupError(f"a pool of {size} bytes in {where}: {refusals[-1]}{other}")

    def _register(self, nic: Nic, way: str, undo: ExitStack) -> Registration:
        memory = self._memory
        if way == "staged":
            return Registration(way, [], [])
        if memory.gpu is not None and self._writable:
            gpu.check_flush(memory.gpu)
        regions = merge_overlaps(zip(memory.addresses, memory.placement.region_sizes, strict=True))
        pool, rings = self._cover(nic, way, regions, undo), []
        try:
            rings = self._cover(nic, way, self._rings.ranges, undo)
        except RuntimeError as error:
            log.warning("%s packs small fragments in host memory: %s", nic.port.name, error)
        return Registration(way, pool, rings)

    def _cover(
        self, nic: Nic, way: str, ranges: Iterable[tuple[int, int]], undo: ExitStack
    ) -> list[_core.Span]:
        spans: list[_core.Span] = []
        for address, size in self._split(nic, ranges):
            with self._exported(way, address, size) as dmabuf:
                if self._memory.gpu is not None and not spans:
                    nic.prove_readable(address, size, dmabuf)
                spans.append(
                    nic.register(undo, address, size, writable=self._writable, dmabuf=dmabuf)
                )
        return spans

    def _split(self, nic: Nic, ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        if (device := self._memory.gpu) is not None:
            ranges = [part for each in ranges for part in gpu.split_at_allocations(device, *each)]
        for start, length in ranges:
            for address in range(start, start + length, nic.max_region):
                yield address, min(nic.max_region, start + length - address)

    def _exported(
        self, way: str, address: int, size: int
    ) -> AbstractContextManager[tuple[int, int] | None]:
        if self._memory.gpu is None or way != "dmabuf":
            return nullcontext()
        return gpu.export_dmabuf(self._memory.gpu, address, size)


def _explain(way: str, error: RuntimeError) -> str:
    if isinstance(error, gpu.CannotFlush):
        return str(error)
    if way in _ADVICE:
        return f"{way} failed ({error}); {_ADVICE[way]}"
    return f"{error}. {host_memory_advice(error)}" if isinstance(error, VerbsError) else str(error)
