"""Keeps a forked child from holding our connections open, which would hide its parent's death."""

import os
from contextlib import suppress

_inodes: dict[int, int] = {}


def close_in_children(fd: int) -> None:
    """Note a socket. There is no need to take it back: its inode tells a reused number apart."""
    with suppress(OSError):
        _inodes[fd] = os.fstat(fd).st_ino


def forget(fd: int) -> None:
    """For a socket that may have been closed before it was noted."""
    _inodes.pop(fd, None)


def _after_fork() -> None:
    if not _inodes:
        return
    # Replaced, not closed: the child's copy of whatever owns the number may still close it.
    null = os.open(os.devnull, os.O_RDWR | os.O_CLOEXEC)
    for fd, inode in _inodes.items():
        with suppress(OSError):
            if fd != null and os.fstat(fd).st_ino == inode:
                os.dup2(null, fd, inheritable=False)
    os.close(null)
    _inodes.clear()


os.register_at_fork(after_in_child=_after_fork)
