"""The RDMA ports, pyverbs, and how far each GPU is from its NICs."""

from collections.abc import Iterator, Sequence

from kvxfer.doctor.findings import Finding, lack
from kvxfer.errors import SetupError
from kvxfer.settings import EndpointSettings, Network
from kvxfer.transport.rdma.library import Missing, pyverbs, rdma_core_release
from kvxfer.transport.rdma.nic import Nic
from kvxfer.transport.rdma.ports import DISTANCES, Port, check_active, list_ports, named_ports

# With 39 and 50, users have seen most queue pairs fail that threads create. 63 is known to work.
_BROADCOM_RELEASE = 63
_BROADCOM_KERNEL_ABI = "1"  # of the driver in Linux. Broadcom's own has a later one


def rdma_wanted(settings: EndpointSettings) -> bool:
    """Whether RDMA must work: it was asked for, or `auto` has an active port to try."""
    if settings.transport != "auto":
        return settings.transport == "rdma"
    supported = [port for port in list_ports() if not port.unsupported]
    return bool(settings.network().nics) or any(port.active for port in supported)


def open_error(port: Port) -> str:
    """Why this process cannot open a port, which is usual in a pod that was not given it."""
    try:
        Nic(port, Network(), {}).close()
    except Missing:  # which has a finding of its own
        return ""
    except SetupError as error:
        return str(error)
    return ""


def usable_ports(settings: EndpointSettings) -> list[Port]:
    names = settings.network().nics
    named = _named(names)
    ports = [port for port in list_ports() if not names or port in named]
    ports = [port for port in ports if port.active and not port.unsupported]
    return [port for port in ports if port.gids(settings.gid_index) and not open_error(port)]


def check_pyverbs(wanted: bool) -> Finding:
    try:
        found = f"loads from {pyverbs().folder}, with rdma-core {rdma_core_release()}"
    except Missing as error:
        return Finding("pyverbs", lack(wanted), error.what, error.fix)
    return Finding("pyverbs", "ok", found)


def check_ports(settings: EndpointSettings, wanted: bool) -> Iterator[Finding]:
    """A bad port fails only if it was named, or if no other can do the work."""
    ports, names = list_ports(), settings.network().nics
    try:
        candidates = check_active(names)
    except Missing as error:
        status = lack(wanted, bool(ports) and settings.transport == "auto")
        yield Finding("nics", status, error.what, error.fix or "correct --nics")
        candidates = []
    spare = not names and bool(usable_ports(settings))
    for port in ports:
        matters, name = wanted and port in candidates, f"nic {port.name}"
        if port.unsupported:
            instead = "other NICs are used" if spare else "tcp will be used between hosts"
            detail = f"{port.unsupported}; {instead}"
            fix = "leave --transport at auto and --nics unset, or use InfiniBand or RoCE"
            yield Finding(name, lack(matters and not spare, not spare), detail, fix)
            continue
        gids = port.gids(settings.gid_index)
        facts = [port.state, port.rate, port.link_layer, port.describe_gid(settings.gid_index)]
        if error_text := open_error(port):
            status, facts = lack(matters and not spare), [error_text]
            fix = "give the container this device's /dev/infiniband/uverbs*, and the NIC's provider"
        elif not port.active:
            status = lack(matters and not spare)
            fix = "check its cable, and that its interface is up or a subnet manager runs"
        elif not gids:
            status = lack(matters and not spare, matters)
            fix = "give its interface an IP address, and leave --gid-index unset"
        else:
            status = "warn" if matters and not gids[0].routable else "ok"
            fix = "to reach other subnets, give it an IP address and leave --gid-index unset"
        yield Finding(name, status, ", ".join(filter(None, facts)), fix)
    if broadcom := [port for port in candidates if port.driver.startswith("bnxt")]:
        yield _check_broadcom(broadcom[0], wanted)


def _check_broadcom(port: Port, wanted: bool) -> Finding:
    if (abi := port.kernel_abi) not in ("", _BROADCOM_KERNEL_ABI):
        return Finding(
            "broadcom",
            lack(False, wanted) if open_error(port) else "ok",
            f"{port.name} has Broadcom's own driver (ABI {abi}), which no stock rdma-core opens",
            "install Broadcom's libbnxt_re of the driver's release, in place of rdma-core's",
        )
    try:
        release = rdma_core_release()
    except Missing:
        release = 0
    return Finding(
        "broadcom",
        lack(False, wanted) if release < _BROADCOM_RELEASE else "ok",
        f"{port.name} needs rdma-core {_BROADCOM_RELEASE}, and {release or 'none'} is loaded",
        f"install rdma-core {_BROADCOM_RELEASE} or later, and run `kvxfer install-pyverbs "
        "--build`: creating a queue pair can fail with older ones",
    )


def check_distances(
    settings: EndpointSettings, bus_ids: Sequence[str], wanted: bool
) -> Iterator[Finding]:
    """Name the NICs that a pool on each GPU would use."""
    usable = usable_ports(settings) if bus_ids else []
    for gpu, bus_id in enumerate(bus_ids if usable else ()):
        distances = {port.name: port.distance(bus_id) for port in usable}
        if not settings.network().nics:
            distances = {n: d for n, d in distances.items() if d == min(distances.values())}
        far = max(distances.values()) == len(DISTANCES) - 1
        yield Finding(
            f"gpu {gpu} to nic",
            "warn" if wanted and far else "ok",
            ", ".join(f"{name} ({DISTANCES[each]})" for name, each in distances.items()),
            "give --nics a NIC that `nvidia-smi topo -m` shows near this GPU, or use another GPU",
        )


def _named(names: Sequence[str]) -> list[Port]:
    try:
        return named_ports(names)
    except Missing:  # `check_ports` says why
        return []
