"""Registering a pool with NICs, by the best way that works."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

from kvxfer.cache.memory import Memory
from kvxfer.errors import SetupError
from kvxfer.native import _core
from kvxfer.transport.rdma import gpu
from kvxfer.transport.rdma.nic import Nic, VerbsError, host_memory_advice
from kvxfer.transport.rdma.nic_info import merge_overlaps

_ADVICE = {
    "dmabuf": "it needs Linux 5.12, NVIDIA's open kernel modules and a NIC that supports it",
    "peermem": "it needs `modprobe nvidia-peermem`, and memory that CUDA can pin",
}


class Pool:
    """A pool's registrations. The constructor settles `way`, or raises SetupError."""

    def __init__(self, memory: Memory, nics: Sequence[Nic], asked: str, *, writable: bool) -> None:
        self._memory, self._writable = memory, writable
        self._spans: dict[Nic, list[_core.Span]] = {}
        self._undo = ExitStack()
        self.refusals: list[str] = []
        """Why better ways than the one in use failed."""
        ways = ("dmabuf", "peermem", "staged") if asked == "auto" else (asked,)
        for way in ("host",) if memory.gpu is None else ways:
            self.way = way
            try:
                for nic in nics:
                    self.spans(nic)
                return
            except RuntimeError as error:
                self.close()
                self.refusals.append(str(error))
        where = "host memory" if memory.gpu is None else f"cuda:{memory.gpu}"
        size = sum(memory.placement.region_sizes)
        other = "" if memory.gpu is None else ". gpu_memory=staged works without GPUDirect"
        raise SetupError(f"a pool of {size} bytes in {where}: {self.refusals[-1]}{other}")

    def spans(self, nic: Nic) -> list[_core.Span]:
        """Return the pool's ranges on a NIC, in order, registering them if that is still to do."""
        if nic not in self._spans:
            with ExitStack() as undo:
                self._spans[nic] = [] if self.way == "staged" else self._explained(nic, undo)
                self._undo.enter_context(undo.pop_all())
        return self._spans[nic]

    def close(self) -> None:
        self._spans.clear()
        self._undo.close()

    def _explained(self, nic: Nic, undo: ExitStack) -> list[_core.Span]:
        try:
            return self._register(nic, undo)
        except RuntimeError as error:
            if self.way in _ADVICE:
                raise SetupError(f"{self.way} failed ({error}); {_ADVICE[self.way]}") from None
            if isinstance(error, VerbsError):
                raise SetupError(f"{error}. {host_memory_advice(error)}") from None
            raise

    def _register(self, nic: Nic, undo: ExitStack) -> list[_core.Span]:
        memory, device = self._memory, self._memory.gpu
        ranges = merge_overlaps(zip(memory.addresses, memory.placement.region_sizes, strict=True))
        if device is not None:
            ranges = [part for each in ranges for part in gpu.split_at_allocations(device, *each)]
        spans: list[_core.Span] = []
        for start, length in ranges:
            for address in range(start, start + length, nic.max_region):
                size = min(nic.max_region, start + length - address)
                with self._exported(address, size) as dmabuf:
                    if device is not None and not spans:
                        nic.prove_readable(address, size, dmabuf)
                    spans.append(
                        nic.register(undo, address, size, writable=self._writable, dmabuf=dmabuf)
                    )
        return spans

    def _exported(self, address: int, size: int) -> AbstractContextManager[tuple[int, int] | None]:
        if self._memory.gpu is None or self.way != "dmabuf":
            return nullcontext()
        return gpu.export_dmabuf(self._memory.gpu, address, size)
