"""Running out of file descriptors: seeing it come, and the words for it."""

import errno
import os
import resource
from contextlib import ExitStack

FOR_AN_ENDPOINT = 32
"""Free before one starts. libuv and libzmq abort the process if they run out while they start."""
EXHAUSTED = (errno.EMFILE, errno.ENFILE)


def check(needed: int) -> None:
    """Raise OSError unless that many descriptors can be opened now."""
    with ExitStack() as held:
        for _ in range(needed):
            held.callback(os.close, os.eventfd(0))


def shortage(needed: int = 1) -> str | None:
    """Return what to tell the user, unless that many descriptors can be opened now."""
    try:
        check(needed)
    except OSError as error:
        return shortage_behind(error)
    return None


def shortage_behind(error: BaseException | None) -> str | None:
    """Return what to tell the user, if a lack of descriptors led to an exception."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in EXHAUSTED:
            return explain(error.errno)
        error = error.__context__
    return None


def explain(number: int | None) -> str:
    """For an `errno` of EXHAUSTED."""
    if number == errno.ENFILE:
        return "this host has run out of file descriptors: raise the sysctl fs.file-max"
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f"process {os.getpid()} has too few file descriptors left under its limit of {limit}"
        " (RLIMIT_NOFILE): raise it with `ulimit -n`, or with LimitNOFILE under systemd"
    )
