"""Whether host memory can be locked for a NIC, and shared with another process."""

import os
import resource
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from kvxfer.cache.hostmem import SharedMemory, available_bytes
from kvxfer.doctor.findings import Finding, lack
from kvxfer.errors import SetupError
from kvxfer.settings import EndpointSettings

_CAP_IPC_LOCK = 14


def check_memlock(rdma: bool) -> Finding:
    """Only a warning, since what is enough depends on the pool."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("memlock", "ok", "unlimited")
    if _may_lock_anything():
        return Finding("memlock", "ok", "unlimited, by the IPC_LOCK capability")
    needs = "RDMA locks a host pool, and 4 to 16 MiB for each queue pair"
    return Finding(
        "memlock",
        lack(False, rdma),
        f"{limit / 2**20:,.6g} MiB; {needs if rdma else 'only RDMA needs more'}",
        "`ulimit -l unlimited`, Docker's `--ulimit memlock=-1`, or LimitMEMLOCK=infinity in the "
        "systemd unit of kvxfer or of the container runtime",
    )


def _may_lock_anything() -> bool:
    with suppress(OSError, IndexError, ValueError):
        effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
        # In a user namespace, the capability does not lift the limit.
        outermost = Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]
        return outermost and bool(int(effective, 16) >> _CAP_IPC_LOCK & 1)
    return False


def check_shared_memory(settings: EndpointSettings) -> Finding:
    name, folder = "shared memory", settings.network().socket_dir
    try:
        with closing(SharedMemory("doctor", 2**20)) as memory:
            os.close(memory.read_only_fd())
    except (SetupError, OSError) as error:
        fix = "free some memory, mount /proc, and let the sandbox allow memfd_create"
        return Finding(name, "fail", str(error), fix)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        status = lack(settings.transport in ("auto", "shm", "cuda-ipc"))
        fix = "give --socket-dir a writable folder, which the endpoints on this host share"
        return Finding(name, status, f"cannot write to {folder}: {error.strerror}", fix)
    free = available_bytes() / 2**30
    return Finding(name, "ok", f"{free:.1f} GiB available; endpoints meet in {folder}")
