"""The RDMA ports, pyverbs, and how far each GPU is from its NICs."""

from collections.abc import Iterator, Sequence

from kvxfer.doctor.findings import Finding, lack
from kvxfer.settings import EndpointSettings
from kvxfer.transport.rdma.library import Missing, pyverbs
from kvxfer.transport.rdma.ports import DISTANCES, choose_ports, list_ports


def rdma_wanted(settings: EndpointSettings) -> bool:
    """Whether RDMA must work: it was asked for, or `auto` has an active port to try."""
    if settings.transport != "auto":
        return settings.transport == "rdma"
    return bool(settings.network().nics) or any(port.active for port in list_ports())


def check_pyverbs(wanted: bool) -> Finding:
    try:
        return Finding("pyverbs", "ok", f"loads from {pyverbs().folder}")
    except Missing as error:
        return Finding("pyverbs", lack(wanted), error.what, error.fix)


def check_ports(settings: EndpointSettings, wanted: bool) -> Iterator[Finding]:
    """A bad port fails only if it was named, or if no other can do the work."""
    ports, names = list_ports(), settings.network().nics
    try:
        candidates = choose_ports(names, None)
    except Missing as error:
        status = lack(wanted, bool(ports) and settings.transport == "auto")
        yield Finding("nics", status, error.what, error.fix or "correct --nics")
        candidates = []
    spare = not names and any(port.active and port.gids(settings.gid_index) for port in candidates)
    for port in ports:
        matters = wanted and port in candidates
        gids = port.gids(settings.gid_index)
        facts = (port.state, port.rate, port.link_layer, port.describe_gid(settings.gid_index))
        if not port.active:
            status = lack(matters and not spare)
            fix = "check its cable, and that its interface is up or a subnet manager runs"
        elif not gids:
            status = lack(matters and not spare, matters)
            fix = "give its interface an IP address, and leave --gid-index unset"
        else:
            status = "warn" if matters and not gids[0].routable else "ok"
            fix = "to reach other subnets, give it an IP address and leave --gid-index unset"
        yield Finding(f"nic {port.name}", status, ", ".join(filter(None, facts)), fix)


def check_distances(
    settings: EndpointSettings, bus_ids: Sequence[str], wanted: bool
) -> Iterator[Finding]:
    """Name the NICs that a pool on each GPU would use."""
    for gpu, bus_id in enumerate(bus_ids):
        try:
            ports = choose_ports(settings.network().nics, bus_id)
        except Missing:
            return  # `check_ports` has said why
        distances = {port.name: port.distance(bus_id) for port in ports if port.active}
        far = max(distances.values()) == len(DISTANCES) - 1
        yield Finding(
            f"gpu {gpu} to nic",
            "warn" if wanted and far else "ok",
            ", ".join(f"{name} ({DISTANCES[each]})" for name, each in distances.items()),
            "give --nics a NIC that `nvidia-smi topo -m` shows near this GPU, or use another GPU",
        )
