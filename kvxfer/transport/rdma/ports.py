"""This host's RDMA ports as sysfs shows them, and which of them to use. Needs no pyverbs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv6Address
from pathlib import Path

from kvxfer.transport.rdma import gids
from kvxfer.transport.rdma.gids import Gid
from kvxfer.transport.rdma.library import Missing

SYSFS = Path("/sys")
MAX_NICS = 16
DISTANCES = ("same PCIe switch", "same PCIe host bridge", "same NUMA node", "far or unknown")
_GID_GAP = 8  # so many empty entries end a table in which a routable GID was found


@dataclass(frozen=True)
class Port:
    """Every property is read afresh, because states and GID tables change."""

    device: str
    number: int

    @property
    def name(self) -> str:
        return self.device if self.number == 1 else f"{self.device}:{self.number}"

    @property
    def state(self) -> str:
        """`ACTIVE`, `DOWN`, `INIT` and so on."""
        return self._read("state").rpartition(" ")[2] or "GONE"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def rate(self) -> str:
        return self._read("rate")

    @property
    def link_layer(self) -> str:
        return self._read("link_layer")

    def gids(self, index: int | None = None) -> list[Gid]:
        """The GIDs to offer a peer, best first; or the one at `index`, if there is one."""
        return gids.rank(self._table(range(256) if index is None else [index]))

    def describe_gid(self, index: int | None = None) -> str:
        """Say which GID this port prefers, and why."""
        if not (found := self.gids(index)):
            return "no GID: give its interface an address" if index is None else f"no GID {index}"
        return f"{found[0]}: {gids.KINDS[found[0].kind] if index is None else 'set by gid_index'}"

    def distance(self, gpu_bus_id: str) -> int:
        """How far it is from the GPU with this PCI address, as an index into DISTANCES."""
        nic = (SYSFS / "class/infiniband" / self.device / "device").resolve()
        gpu = (SYSFS / "bus/pci/devices" / gpu_bus_id).resolve()
        # Such a path is .../pci0000:00/ROOT-PORT/SWITCH/.../DEVICE.
        shared = Path(os.path.commonpath([nic, gpu])).parts
        bridges = [i for i, part in enumerate(shared) if part.startswith("pci") and ":" in part]
        if bridges:
            return 0 if len(shared) > bridges[-1] + 1 else 1
        node = _read(nic / "numa_node")
        return 2 if node not in ("", "-1") and node == _read(gpu / "numa_node") else 3

    def _table(self, indices: Sequence[int]) -> Iterator[Gid]:
        link_layer, last_routable = self.link_layer, None
        for index in indices:
            if last_routable is not None and index > last_routable + _GID_GAP:
                return
            address = IPv6Address(self._read(f"gids/{index}") or "::")
            if int(address) % 2**64:  # an unused entry may still have its subnet's prefix
                kind = gids.classify(address, link_layer, self._read(f"gid_attrs/types/{index}"))
                yield (gid := Gid(index, address, kind))
                if gid.routable:
                    last_routable = index

    def _read(self, name: str) -> str:
        return _read(f"{SYSFS}/class/infiniband/{self.device}/ports/{self.number}/{name}")


def list_ports() -> list[Port]:
    folders = (SYSFS / "class/infiniband").glob("*/ports/*")
    ports = [Port(folder.parts[-3], int(folder.name)) for folder in folders]
    return sorted(ports, key=lambda port: (len(port.device), port.device, port.number))


def choose_ports(names: Sequence[str], gpu_bus_id: str | None) -> list[Port]:
    """Return the named ports, or else those as near the GPU as the nearest active one.

    Some of them may be down. Raises Missing unless one is active.
    """
    ports = list_ports()
    if not ports:
        raise Missing(
            "this host has no RDMA device (none in /sys/class/infiniband)",
            "load the NIC's driver, and give a container /dev/infiniband; or choose another "
            "transport",
        )
    known = {f"{p.device}:{p.number}": p for p in ports} | {p.name: p for p in ports}
    if unknown := [name for name in names if name not in known]:
        have = ", ".join(port.name for port in ports)
        raise Missing(f"there is no RDMA device {unknown[0]!r}; this host has {have}")
    ports = list(dict.fromkeys(known[name] for name in names)) or ports
    if not (active := [port for port in ports if port.active]):
        states = ", ".join(f"{port.name} is {port.state}" for port in ports)
        raise Missing(
            f"no RDMA port is active: {states}",
            "check the cable, and that the interface is up (RoCE) or a subnet manager runs "
            "(InfiniBand)",
        )
    if gpu_bus_id and not names:
        nearest = min(port.distance(gpu_bus_id) for port in active)
        ports = [port for port in ports if port.distance(gpu_bus_id) <= nearest]
    if len(ports) > MAX_NICS:
        ports = sorted(ports, key=lambda port: port not in active)[:MAX_NICS]
    return ports


def _read(path: str | Path) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:  # also what reading an unused GID's attributes gives
        return ""
