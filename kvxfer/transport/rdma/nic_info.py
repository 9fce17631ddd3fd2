"""Pure: what endpoints tell each other of their NICs and memory, and the pairs they then use."""

from collections.abc import Collection, Iterable, Sequence
from ipaddress import IPv6Address
from typing import Any, NamedTuple

from kvxfer.errors import printable
from kvxfer.native import _core
from kvxfer.settings import MTUS
from kvxfer.transport.rdma.gids import KINDS, Gid
from kvxfer.util import checks

Pair = tuple[int, int]
"""A NIC of the sender's and one of the receiver's, by their places in the lists of NICs."""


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
        return cls(printable(data["name"], 80), gids, lid, int(data["mtu"]), max_write)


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


def choose_pairs(working: Collection[Pair]) -> list[Pair]:
    """Use every NIC that reaches the peer, in few pairs. Equal places go first, as rails do."""
    chosen: list[Pair] = []
    for newcomers in (2, 1):
        left = set(working)
        while left:
            loads = {
                (i, j): (sum(i == a for a, _ in chosen), sum(j == b for _, b in chosen))
                for i, j in left
            }
            left = {pair for pair in left if loads[pair].count(0) >= newcomers}
            if left:
                chosen.append(min(left, key=lambda p: (sum(loads[p]), abs(p[0] - p[1]), p)))
    return sorted(chosen)
