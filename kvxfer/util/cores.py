"""How much CPU this process may spend on being quick."""

import math
import os
from pathlib import Path


def usable_cores(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that we may run on, but no more than a container's CPU limit pays for."""
    cores = len(os.sched_getaffinity(0))
    try:
        allowed, period = map(int, quota.read_text().split())
    except (OSError, ValueError):  # there is no limit
        return cores
    return min(cores, math.ceil(allowed / period))


CORES = usable_cores()
POLL_NS = 2_000_000 if CORES > 4 else 0
"""How long a thread that expects news looks for it before it sleeps."""
