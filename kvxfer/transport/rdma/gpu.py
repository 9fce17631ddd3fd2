"""What a NIC needs to know of a GPU."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvxfer.errors import SetupError
from kvxfer.gpu.device import can_flush, needs_flush
from kvxfer.gpu.driver import attribute, call, driver, on_device
from kvxfer.gpu.memory import DeviceMemory as DeviceMemory


class CannotFlush(SetupError):
    pass


def bus_id(gpu: int) -> str:
    """Return the GPU's PCI address as sysfs spells it."""
    domain, bus, device = (attribute(gpu, f"PCI_{part}_ID") for part in ("DOMAIN", "BUS", "DEVICE"))
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def check_flush(gpu: int) -> None:
    """Raise CannotFlush if kernels might not see what a NIC has written."""
    if needs_flush(gpu) and not can_flush(gpu):
        raise CannotFlush("the GPU does not order a NIC's writes, and its driver cannot flush them")


def flush_writes(gpu: int) -> None:
    """Return once all that NICs have written to the GPU is visible there."""
    if can_flush(gpu):
        cu = driver()
        target = (
            cu.CUflushGPUDirectRDMAWritesTarget.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX
        )
        scope = cu.CUflushGPUDirectRDMAWritesScope.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER
        with on_device(gpu):
            call("cuFlushGPUDirectRDMAWrites", target, scope)


def split_at_allocations(gpu: int, address: int, size: int) -> list[tuple[int, int]]:
    """Cut a range into (address, size) parts that each lie in one allocation or mapping."""
    parts, end = [], address + size
    with on_device(gpu):
        while address < end:
            base, length = call("cuMemGetAddressRange", address)
            stop = min(end, int(base) + length)
            parts.append((address, stop - address))
            address = stop
    return parts


@contextmanager
def export_dmabuf(gpu: int, address: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield a dma-buf of the pages that hold a range of one allocation, and its offset there."""
    if not attribute(gpu, "DMA_BUF_SUPPORTED"):
        raise SetupError("the GPU's driver exports no dma-buf")
    offset = address % mmap.PAGESIZE
    length = -(-(offset + size) // mmap.PAGESIZE) * mmap.PAGESIZE
    kind = driver().CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
    with on_device(gpu):
        fd = int(call("cuMemGetHandleForAddressRange", address - offset, length, kind, 0))
    try:
        yield fd, offset
    finally:
        os.close(fd)  # a registration holds a reference of its own
