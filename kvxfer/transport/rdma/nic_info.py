"""Pure: what endpoints tell each other of their NICs and memory."""

from collections.abc import Iterable, Sequence
from ipaddress import IPv6Address
from typing import Any, NamedTuple

from kvxfer.errors import printable
from kvxfer.native import _core
from kvxfer.settings import MTUS
from kvxfer.transport.rdma.gids import KINDS, Gid
from kvxfer.util import checks


def span_to_wire(span: _core.Span) -> tuple[int, int, int, int]:
    return span.address, span.size, span.iova, span.key


def span_from_wire(row: Sequence[Any]) -> _core.Span:
    return _core.Span(
        address=checks.integer("an address", row[0], 0, 2**63),
        size=checks.integer("a size", row[1], 1, 2**50),
        iova=checks.integer("an address", row[2], 0, 2**63),
        key=checks.integer("a key", row[3], 0, 2**32 - 1),
    )


class NicInfo(NamedTuple):
    """A usable port."""

    name: str
    gids: list[Gid]
    lid: int
    mtu: int
    max_write: int
    needs_grh: bool = False
    """Its packets need a global route header even within an InfiniBand subnet, as a VF's do."""
    distance: int = 0
    """How much further it is from the GPU than the endpoint's nearest NIC."""
    way: str = "host"
    """How it reaches the pool: `host`, or a value of `Network.gpu_memory`."""

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"gids": [(g.number, g.address.packed, g.kind) for g in self.gids]}

    @classmethod
    def from_peer(cls, data: dict[str, Any]) -> "NicInfo":
        checks.choice("mtu", data["mtu"], MTUS)
        gids = [
            Gid(checks.integer("a GID's index", number, 0, 255), IPv6Address(address), kind)
            for number, address, kind, *_ in data["gids"]
            if kind in KINDS
        ]
        if not gids:
            raise ValueError("a NIC has no GID of a known kind")
        lid = checks.integer("a LID", data["lid"], 0, 0xFFFF)
        max_write = checks.integer("max_write", data["max_write"], 4096, 2**31)
        needs_grh, way = data.get("needs_grh") is True, printable(data.get("way", "host"), 20)
        distance = checks.integer("a distance", data.get("distance", 0), 0, 255)
        name, mtu = printable(data["name"], 80), int(data["mtu"])
        return cls(name, gids, lid, mtu, max_write, needs_grh, distance, way)


def merge_overlaps(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Turn (address, size) ranges into sorted, disjoint ones. Neighbours stay apart."""
    merged: list[list[int]] = []
    for address, size in sorted(ranges):
        if merged and address < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], address + size)
        else:
            merged.append([address, address + size])
    return [(start, stop - start) for start, stop in merged]


def check_cover(spans: Sequence[_core.Span], regions: Iterable[tuple[int, int]]) -> None:
    """Raise ValueError unless the spans, in their order, are exactly the regions' bytes."""
    rest = iter(spans)
    for address, size in merge_overlaps(regions):
        end = address + size
        while address < end and (span := next(rest, None)) and span.address == address:
            address += span.size
        if address != end:
            raise ValueError("the keys do not cover the pool")
    if next(rest, None):
        raise ValueError("there are keys beyond the pool")
