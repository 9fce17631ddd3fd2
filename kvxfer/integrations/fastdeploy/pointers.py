"""Whether raw pointers lead to host memory or to a GPU's."""

import ctypes
import mmap
from collections.abc import Iterable

from kvxfer.gpu.driver import gpu_at


def find_gpu(ranges: Iterable[tuple[str, int, int]]) -> int | None:
    """Return the CUDA device of all these (name, address, size), or None for the host.

    Raises ValueError if they are on several devices, or one is not this process's memory.
    """
    libc = ctypes.CDLL(None)
    found: dict[int | None, str] = {}
    for name, address, size in ranges:
        gpu = gpu_at(address)
        if gpu != gpu_at(address + size - 1) or (
            gpu is None and not _is_mapped(libc, address, size)
        ):
            raise ValueError(
                f"{name} is {address:#x}, where this process does not have {size} bytes of host "
                "or CUDA memory"
            )
        found.setdefault(gpu, name)
    if len(found) > 1:
        raise ValueError(f"{' and '.join(found.values())} are on different devices")
    return next(iter(found))


def _is_mapped(libc: ctypes.CDLL, address: int, size: int) -> bool:
    """MS_ASYNC does nothing, but fails on a range with a hole."""
    before, ms_async = address % mmap.PAGESIZE, 1
    start, length = ctypes.c_void_p(address - before), ctypes.c_size_t(before + size)
    return not libc.msync(start, length, ms_async)
