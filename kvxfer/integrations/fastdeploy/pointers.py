"""Whether raw pointers lead to host memory or to a GPU's."""

import ctypes
import mmap
import os
from collections.abc import Iterable

_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9  # CUpointer_attribute
_DEVICE_MEMORY = 2  # CUmemorytype


def find_gpu(ranges: Iterable[tuple[str, int, int]]) -> int | None:
    """Return the CUDA device of all these (name, address, size), or None for the host.

    Raises ValueError if they are on several devices, or one is not this process's memory.
    """
    cuda, libc = _loaded_driver(), ctypes.CDLL(None)
    found: dict[int | None, str] = {}
    for name, address, size in ranges:
        gpu = _gpu_at(cuda, address)
        if gpu != _gpu_at(cuda, address + size - 1) or (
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


def _loaded_driver() -> ctypes.CDLL | None:
    """A process that has not started CUDA has no GPU memory, and starting it would break forks."""
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def _gpu_at(cuda: ctypes.CDLL | None, address: int) -> int | None:
    if cuda is None:
        return None
    kind, gpu = ctypes.c_uint(), ctypes.c_int()
    asked = (ctypes.c_int * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL)
    answers = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(gpu))
    # Unlike the call for one attribute, this needs no current context, and takes any address.
    failed = cuda.cuPointerGetAttributes(2, asked, answers, ctypes.c_uint64(address))
    return gpu.value if not failed and kind.value == _DEVICE_MEMORY else None


def _is_mapped(libc: ctypes.CDLL, address: int, size: int) -> bool:
    """MS_ASYNC does nothing, but fails on a range with a hole."""
    before, ms_async = address % mmap.PAGESIZE, 1
    start, length = ctypes.c_void_p(address - before), ctypes.c_size_t(before + size)
    return not libc.msync(start, length, ms_async)
