"""Every check, in the order in which one depends on another."""

from collections.abc import Iterator
from dataclasses import replace

from kvxfer.control.auth import load_keys
from kvxfer.daemon.ranks import may_use_gpu, read_hosts
from kvxfer.doctor import certify as certification
from kvxfer.doctor import gpus, memory, nics, writes
from kvxfer.doctor.findings import Finding
from kvxfer.settings import EndpointSettings


def examine(
    settings: EndpointSettings, to: str | None = None, certify: bool = False
) -> Iterator[Finding]:
    """Check this host for these settings, and then its path to the decode at `to`.

    Raises ValueError for a bad setting. It forks, so call it before any thread or CUDA starts.
    """
    _refuse_bad_settings(settings, to)
    if certify:
        if not to or settings.transport not in ("auto", "rdma"):
            raise ValueError("--certify tests rdma with a running decode: give its address as --to")
        settings = replace(settings, transport="rdma")
    found, rdma = gpus.survey(settings), nics.rdma_wanted(settings)
    on_gpu = list(gpus.check_gpus(found, settings))
    on_nics = [nics.check_pyverbs(rdma), *nics.check_ports(settings, rdma)]
    yield from on_gpu
    yield from on_nics
    yield from nics.check_distances(settings, found.bus_ids, rdma)
    yield from gpus.check_gpudirect(found, settings, rdma)
    yield memory.check_memlock(rdma)
    yield (shared := memory.check_shared_memory(settings))

    device = "cpu" if found.chosen is None or found.nvrtc_error else f"cuda:{found.chosen}"
    obstacles = {
        "cuda-ipc": "it needs a pool on a GPU" if device == "cpu" else _obstacle(shared),
        "shm": _obstacle(shared),
        "rdma": _obstacle(*on_nics) if rdma else "no RDMA port is active",
        "tcp": "",
    }
    devices = {}
    for transport in obstacles if settings.transport == "auto" else [settings.transport]:
        if obstacles[transport]:
            yield Finding(f"write {transport}", "skip", obstacles[transport])
            continue
        where = "cpu" if (transport, settings.device) == ("shm", "auto") else device
        yield writes.write_locally(settings, transport, where)
        devices[transport] = where
    if to:
        yield from writes.write_to_decode(settings, to, devices)
    if to and certify and "rdma" in devices:
        yield from certification.certify(settings, to, device)


def _refuse_bad_settings(settings: EndpointSettings, to: str | None) -> None:
    may_use_gpu(settings.device, settings.transport)
    if (settings.device, settings.transport) == ("cpu", "cuda-ipc"):
        raise ValueError("--transport cuda-ipc needs a pool on a GPU, not --device cpu")
    load_keys(settings.secret_file)
    if to:
        read_hosts(to)


def _obstacle(*findings: Finding) -> str:
    failed = [finding.name for finding in findings if finding.status == "fail"]
    return f"not tried, as {failed[0]} failed" if failed else ""
