"""GPU memory that another process can map: by descriptor if it is virtual, else by legacy IPC."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from kvxfer.errors import SetupError
from kvxfer.gpu.driver import attribute, call, driver, on_device

MARKER_BYTES = 64
_LEGACY_HANDLE_BYTES = 64
_LEGACY_PAGE_BYTES = 2 << 20  # a handle to less would share its neighbours too
_marker_lock = threading.Lock()  # of two made at once, one would be freed while in use


class DeviceMemory:
    """A zeroed allocation, freed when the last tensor or cache that uses it goes."""

    def __init__(self, gpu: int, size: int) -> None:
        cu = driver()
        with on_device(gpu), ExitStack() as undo:
            wanted = cu.CUmemAllocationProp()
            wanted.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            wanted.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            wanted.location.id = gpu
            wanted.requestedHandleTypes = _descriptor_type()
            rdma = attribute(gpu, "GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")
            wanted.allocFlags.gpuDirectRDMACapable = rdma
            least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            unit = call("cuMemGetAllocationGranularity", wanted, least)
            self.size = -(-size // unit) * unit
            try:
                handle = call("cuMemCreate", self.size, wanted, 0)
            except SetupError as error:
                free = call("cuMemGetInfo")[0]
                raise SetupError(
                    f"cannot allocate {size} bytes on cuda:{gpu}, which has {free} free: {error}"
                ) from None
            self.address = _map(gpu, [self.size], iter([handle]), True, undo)
            call("cuMemsetD8", self.address, 0, self.size)
            call("cuStreamSynchronize", 0)
            weakref.finalize(self, _free, gpu, undo.pop_all(), os.getpid()).atexit = False


class DeviceBytes:
    """Lets `torch.as_tensor` view GPU memory, and keep its owner alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class Export:
    """The allocations behind some regions. `description` and `descriptors` go to `map_export`."""

    def __init__(self, gpu: int, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        self._gpu = gpu
        self._virtual: list[int] = []
        spans: list[dict[str, Any]] = []  # allocations that lie end to end are mapped so, too
        places = {}
        start = end = 0
        with on_device(gpu):
            for address, size in sorted(zip(addresses, sizes, strict=True)):
                at = max(address, end)
                while at < address + size:
                    base, length = map(int, call("cuMemGetAddressRange", at))
                    if _is_virtual(base):
                        if base != end or "handle" in spans[-1]:
                            spans.append({"sizes": []})
                            start = base
                        spans[-1]["sizes"].append(length)
                        self._virtual.append(base)
                    else:
                        legacy = call("cuIpcGetMemHandle", base)
                        handle = ctypes.string_at(legacy.getPtr(), _LEGACY_HANDLE_BYTES)
                        spans.append({"sizes": [length], "handle": handle})
                        start = base
                    at = end = base + length
                if address < start:
                    raise SetupError("a tensor spans allocations that cannot be shared together")
                places[address] = (len(spans) - 1, address - start)
        self.description = {"spans": spans, "places": [places[address] for address in addresses]}
        self.kind = "by descriptor" if self._virtual else "by legacy IPC handle"

    def descriptors(self) -> Iterator[int]:
        """Yield a new descriptor for each virtual allocation. The caller closes each."""
        for base in self._virtual:
            with on_device(self._gpu):
                handle = call("cuMemRetainAllocationHandle", base)
                try:
                    fd = call("cuMemExportToShareableHandle", handle, _descriptor_type(), 0)
                except SetupError as error:
                    raise SetupError(
                        f"the pool's virtual memory cannot be shared by descriptor ({error}); "
                        "with expandable_segments, set TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1"
                    ) from None
                finally:
                    call("cuMemRelease", handle)
            yield int(fd)


def map_export(
    gpu: int,
    description: dict[str, Any],
    sizes: Sequence[int],
    next_descriptor: Callable[[], int],
    resources: ExitStack,
    *,
    writable: bool = False,
) -> list[int]:
    """Map another process's Export until `resources` closes, and return each region's address.

    The description is not trusted: each of `sizes` is checked against what the driver mapped.
    """

    def imported() -> Iterator[Any]:
        while True:
            fd = next_descriptor()
            try:
                handle = call("cuMemImportFromShareableHandle", fd, _descriptor_type())
            finally:
                os.close(fd)
            yield handle

    undo = ExitStack()
    resources.callback(_unmap, gpu, undo)
    mapped = []
    with on_device(gpu):
        for span in description["spans"]:
            if "handle" in span:
                mapped.append(_open_legacy(span["handle"], undo))
            else:
                address = _map(gpu, span["sizes"], imported(), writable, undo)
                mapped.append((address, sum(span["sizes"])))
    addresses = []
    for (index, offset), size in zip(description["places"], sizes, strict=True):
        address, length = mapped[index]
        if type(offset) is not int or not 0 <= offset <= length - size:
            raise ValueError("a region reaches beyond the memory that was shared")
        addresses.append(address + offset)
    return addresses


def marker_beside(gpu: int, address: int) -> int:
    """Return where MARKER_BYTES random bytes lie, in memory that is shared as `address` is."""
    with _marker_lock, on_device(gpu):
        return _marker(gpu, _is_virtual(address))[0]


@cache  # never freed, as that would wait for all of the engine's kernels
def _marker(gpu: int, virtual: bool) -> tuple[int, object]:
    owner = DeviceMemory(gpu, MARKER_BYTES) if virtual else None
    address = owner.address if owner else int(call("cuMemAlloc", _LEGACY_PAGE_BYTES))
    noise = ctypes.create_string_buffer(os.urandom(MARKER_BYTES))
    call("cuMemcpyHtoD", address, ctypes.addressof(noise), MARKER_BYTES)
    call("cuStreamSynchronize", 0)
    return address, owner


def read_back(gpu: int, addresses: Sequence[int], size: int) -> bytes:
    """Return the `size` bytes at each address. Unlike a kernel's, a failed read harms nothing."""
    with on_device(gpu), ExitStack() as undo:
        stream = call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        undo.callback(call, "cuStreamDestroy", stream)
        pieces = [bytearray(size) for _ in addresses]
        for piece, address in zip(pieces, addresses, strict=True):
            call("cuMemcpyDtoHAsync", piece, address, size, stream)
        call("cuStreamSynchronize", stream)
    return b"".join(pieces)


def _descriptor_type() -> Any:
    return driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _is_virtual(address: int) -> bool:
    status, handle = driver().cuMemRetainAllocationHandle(address)
    if not status:
        call("cuMemRelease", handle)
    return not status


def _map(
    gpu: int, sizes: list[int], handles: Iterator[Any], writable: bool, undo: ExitStack
) -> int:
    """Map allocations end to end. The mapping is all that holds each one afterwards."""
    cu, total = driver(), sum(sizes)
    address = at = int(call("cuMemAddressReserve", total, 0, 0, 0))
    undo.callback(cu.cuMemAddressFree, address, total)
    for size, handle in zip(sizes, handles, strict=False):
        try:
            call("cuMemMap", at, size, 0, handle, 0)
        finally:
            call("cuMemRelease", handle)
        undo.callback(cu.cuMemUnmap, at, size)
        at += size
    access, flags = cu.CUmemAccessDesc(), cu.CUmemAccess_flags
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = gpu
    access.flags = getattr(flags, f"CU_MEM_ACCESS_FLAGS_PROT_READ{'WRITE' if writable else ''}")
    call("cuMemSetAccess", address, total, [access], 1)
    return address


def _open_legacy(raw: bytes, undo: ExitStack) -> tuple[int, int]:
    cu = driver()
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), raw.ljust(_LEGACY_HANDLE_BYTES), _LEGACY_HANDLE_BYTES)
    lazily = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    address = call("cuIpcOpenMemHandle", handle, lazily)
    undo.callback(cu.cuIpcCloseMemHandle, address)
    base, size = map(int, call("cuMemGetAddressRange", address))
    return int(address), base + size - int(address)


def _unmap(gpu: int, undo: ExitStack) -> None:
    with on_device(gpu):
        undo.close()


def _free(gpu: int, undo: ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        with on_device(gpu):
            driver().cuCtxSynchronize()  # unlike cudaFree, unmapping does not wait for kernels
            undo.close()
