"""Calls and constants that `os` and `fcntl` lack in portable Pythons, such as conda-forge's."""

import ctypes
import os

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SHRINK, F_SEAL_GROW = 2, 4
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_SYS_PIDFD_OPEN = 434
_libc = ctypes.CDLL(None, use_errno=True)


def sealable_memfd(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
