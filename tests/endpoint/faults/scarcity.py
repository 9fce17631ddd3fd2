"""Takes a process's file descriptors away. Each call runs inside that process."""

import gc
import os
import resource
from contextlib import suppress

_held, _limits = [], resource.getrlimit(resource.RLIMIT_NOFILE)


def leave_free(count):
    give_back()
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1 + count, _limits[1]))
    with suppress(OSError):
        for _ in range(highest + 1 + count):
            _held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(_held.pop())


def give_back():
    while _held:
        os.close(_held.pop())
    resource.setrlimit(resource.RLIMIT_NOFILE, _limits)


def held_by_process():
    gc.collect()  # a closed client's pool stays mapped for as long as its tensors live
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def names_the_fix(text):
    return "RLIMIT_NOFILE" in str(text) and "ulimit -n" in str(text)
