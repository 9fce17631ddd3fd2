"""Host memory that another process can map: sealed memfds, which vanish with their last user."""

import ctypes
import fcntl
import mmap
import os
import weakref
from contextlib import suppress

import numpy as np

from kvxfer.errors import SetupError
from kvxfer.util import linux

_SEALS = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW


class Mapping:
    """A mapping of a sealed memfd, which lasts until `close` or as long as anything uses `map`."""

    def __init__(self, fd: int, *, writable: bool) -> None:
        # A file that could shrink would let its owner crash us with SIGBUS.
        if fcntl.fcntl(fd, linux.F_GET_SEALS) & _SEALS != _SEALS:
            raise ValueError("the shared memory is not sealed")
        self.size = os.fstat(fd).st_size
        self.map = mmap.mmap(fd, self.size, prot=mmap.PROT_READ | writable * mmap.PROT_WRITE)
        self.address = int(np.frombuffer(self.map, np.uint8).ctypes.data)

    def close(self) -> None:
        with suppress(BufferError):  # a native view still uses it, and will be the last
            self.map.close()


class SharedMemory(Mapping):
    """New, zeroed memory. With `reserve`, a lack of it is an error now and not a SIGBUS later."""

    def __init__(self, name: str, size: int, *, reserve: bool = True) -> None:
        if reserve and size > (free := available_bytes()):
            raise SetupError(f"cannot allocate {size} bytes of shared memory: {free} are available")
        self.fd = linux.sealable_memfd(f"kvxfer-{name}")
        self._close_fd = weakref.finalize(self, os.close, self.fd)
        try:
            os.ftruncate(self.fd, size)
            fcntl.fcntl(self.fd, linux.F_ADD_SEALS, _SEALS)
            super().__init__(self.fd, writable=True)
            if reserve:
                os.posix_fallocate(self.fd, 0, size)
                _populate(self.address, size)
        except OSError as error:
            self._close_fd()
            raise SetupError(f"cannot allocate {size} bytes of shared memory: {error}") from None
        os.fchmod(self.fd, 0o400)  # so that another user cannot reopen it for writing

    def read_only_fd(self) -> int:
        """Return a new descriptor that can only be mapped for reading. The caller closes it."""
        return os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY | os.O_CLOEXEC)

    def close(self) -> None:
        super().close()
        self._close_fd()


def available_bytes() -> int:
    with open("/proc/meminfo") as lines:
        sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines}
    return sizes["MemAvailable"] + sizes.get("SwapFree", 0)


def _populate(address: int, size: int) -> None:
    """Take the page faults now and not in the first transfer. Kernels before 5.14 decline."""
    madv_populate_write = 23
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), madv_populate_write)
