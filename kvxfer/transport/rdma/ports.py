"""This host's RDMA ports as sysfs shows them. Needs no pyverbs."""

import os
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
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
    def identity(self) -> int | None:
        """It changes when the kernel has unregistered the device, as for a reset."""
        with suppress(OSError):
            return (SYSFS / "class/infiniband" / self.device).stat().st_ino
        return None

    @property
    def rate(self) -> str:
        return self._read("rate")

    @property
    def bytes_per_second(self) -> float:
        """0 if it is unknown."""
        return float(self.rate.partition(" ")[0] or 0) * 1e9 / 8

    @property
    def driver(self) -> str:
        return (SYSFS / "class/infiniband" / self.device / "device/driver").resolve().name

    @property
    def kernel_abi(self) -> str:
        """The version of its driver's interface, which the provider in rdma-core must know."""
        folders = (SYSFS / "class/infiniband_verbs").glob("uverbs*")
        found = (_read(f / "abi_version") for f in folders if _read(f / "ibdev") == self.device)
        return next(found, "")

    @property
    def unsupported(self) -> str:
        """Why kvxfer cannot use this kind of device, or ""."""
        if self.driver == "efa":
            return "it is an AWS EFA device, which is unsupported, as it has no RC queue pairs"
        if _read(SYSFS / "class/infiniband" / self.device / "node_type").endswith("RNIC"):
            return "it is an iWARP device, which is unsupported, as it connects only by rdma_cm"
        return ""

    @property
    def link_layer(self) -> str:
        return self._read("link_layer")

    def gids(self, index: int | None = None) -> list[Gid]:
        """The GIDs to offer a peer, best first; or the one at `index`, if there is one.

        A RoCE port's table also has the GIDs of other pods' interfaces, which are left out.
        """
        if index is not None:
            return gids.rank(self._table([index], None))
        ours = None if self.link_layer == "InfiniBand" else own_gids()
        return gids.rank(self._table(range(256), ours))

    def pkey_index(self, key: int) -> int | None:
        """Where its table has a partition, as a full member if it is one."""
        folder = SYSFS / f"class/infiniband/{self.device}/ports/{self.number}/pkeys"
        table = {int(entry.name): int(_read(entry) or "0", 16) for entry in folder.glob("*")}
        found = [index for index in sorted(table) if not (table[index] ^ key) & 0x7FFF]
        return max(found, key=table.__getitem__, default=None)

    def describe_gid(self, index: int | None = None) -> str:
        """Say which GID this port prefers, and why."""
        if not (found := self.gids(index)):
            ours = "in this network namespace: give its interface here an address"
            return f"no GID {ours if index is None else index}"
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

    def _table(
        self, indices: Sequence[int], ours: dict[str, Collection[IPv6Address]] | None
    ) -> Iterator[Gid]:
        link_layer, last_routable = self.link_layer, None
        for index in indices:
            if last_routable is not None and index > last_routable + _GID_GAP:
                return
            address = IPv6Address(self._read(f"gids/{index}") or "::")
            if not int(address) % 2**64:  # an unused entry may still have its subnet's prefix
                continue
            # The name is not enough, as every pod calls its interface `net1`.
            if ours is None or address in ours.get(self._read(f"gid_attrs/ndevs/{index}"), ()):
                kind = gids.classify(address, link_layer, self._read(f"gid_attrs/types/{index}"))
                yield (gid := Gid(index, address, kind))
                if gid.routable:
                    last_routable = index

    def _read(self, name: str) -> str:
        return _read(f"{SYSFS}/class/infiniband/{self.device}/ports/{self.number}/{name}")


def own_gids() -> dict[str, Collection[IPv6Address]]:
    """By interface, the GIDs that belong to this network namespace."""
    import psutil  # only a host with a NIC needs it

    found: dict[str, list[str]] = {}
    for label, addresses in psutil.net_if_addrs().items():
        usable = [
            a.address for a in addresses if a.family != socket.AF_PACKET or len(a.address) == 17
        ]
        found.setdefault(label.partition(":")[0], []).extend(usable)
    return {name: gids.of_interface(addresses) for name, addresses in found.items()}


def list_ports() -> list[Port]:
    folders = (SYSFS / "class/infiniband").glob("*/ports/*")
    ports = [Port(folder.parts[-3], int(folder.name)) for folder in folders]
    return sorted(ports, key=lambda port: (len(port.device), port.device, port.number))


def named_ports(names: Sequence[str]) -> list[Port]:
    """Raises Missing if a name is unknown, or the host has no RDMA device at all."""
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
    return list(dict.fromkeys(known[name] for name in names))


def check_active(names: Sequence[str]) -> list[Port]:
    """Return the named ports, or else all. Raises Missing unless one is active."""
    ports = named_ports(names) or list_ports()
    if not any(port.active for port in ports):
        states = ", ".join(f"{port.name} is {port.state}" for port in ports)
        raise Missing(
            f"no RDMA port is active: {states}",
            "check the cable, and that the interface is up (RoCE) or a subnet manager runs "
            "(InfiniBand)",
        )
    return ports


def _read(path: str | Path) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:  # also what reading an unused GID's attributes gives
        return ""
