"""Pure: which of a port's GIDs to use."""

from collections.abc import Collection, Iterable
from ipaddress import IPv6Address
from typing import NamedTuple

# Both sides of a queue pair must use the same kind. Best first.
KINDS = {
    "InfiniBand": "the port's own GID",
    "RoCE v2 IPv4": "routable",
    "RoCE v2 IPv6": "routable, and there is no such IPv4 GID",
    "RoCE v2 IPv4 link-local": "there is no routable GID",
    "RoCE v2 IPv6 link-local": "there is no routable GID",
    "RoCE v1": "there is no RoCE v2 GID",
}


class Gid(NamedTuple):
    number: int
    """Its index in the port's table."""
    address: IPv6Address
    kind: str

    @property
    def routable(self) -> bool:
        return self.kind in tuple(KINDS)[:3]

    def __str__(self) -> str:
        return f"GID {self.number} ({self.address.ipv4_mapped or self.address}, {self.kind})"


def classify(address: IPv6Address, link_layer: str, sysfs_type: str) -> str:
    if link_layer == "InfiniBand":
        return "InfiniBand"
    if "v2" not in sysfs_type:
        return "RoCE v1"
    ip = address.ipv4_mapped or address
    return f"RoCE v2 IPv{ip.version}" + (" link-local" if ip.is_link_local else "")


def of_interface(addresses: Iterable[str]) -> Collection[IPv6Address]:
    """Return the GIDs that RoCE makes of an interface's IPv4, IPv6 and MAC addresses."""
    found = set()
    for address in addresses:
        if len(address) == 17 and address[2::3] == ":::::":
            mac = bytes.fromhex(address.replace(":", ""))
            eui64 = bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
            found.add(IPv6Address(b"\xfe\x80".ljust(8, b"\0") + eui64))
        else:
            ip = address.partition("%")[0]
            found.add(IPv6Address(ip if ":" in ip else f"::ffff:{ip}"))
    return found


def rank(gids: Iterable[Gid]) -> list[Gid]:
    """Return the first GID of each kind, best first."""
    first: dict[str, Gid] = {}
    for gid in sorted(gids):
        first.setdefault(gid.kind, gid)
    return [first[kind] for kind in KINDS if kind in first]


def match(ours: Iterable[Gid], theirs: Iterable[Gid]) -> tuple[Gid, Gid] | None:
    """Return our GID and the peer's of the best kind that both have. The peer finds the same."""
    by_kind = {gid.kind: gid for gid in rank(theirs)}
    return next(((gid, by_kind[gid.kind]) for gid in rank(ours) if gid.kind in by_kind), None)
