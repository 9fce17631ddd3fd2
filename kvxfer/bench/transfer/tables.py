"""Reports as text."""

from collections.abc import Iterator
from typing import Any

Row = dict[str, Any]
_KEYS = ("fragment", "pattern", "concurrency")


def size_name(nbytes: int) -> str:
    for unit, size in (("MiB", 2**20), ("KiB", 2**10)):
        if nbytes % size == 0:
            return f"{nbytes // size} {unit}"
    return f"{nbytes} B"


def title(report: Row) -> str:
    hosts = "two hosts" if report["hosts"] == 2 else "one host"
    return f"{report['transport']}, {report['device']} pools, {hosts}, {report['cores']} cores"


def lines(report: Row) -> Iterator[str]:
    yield f"{title(report)} ({report['why']})"
    rows = report["rows"]
    if "limits" in report:
        yield from _throughput(report)
    else:
        names = list(dict.fromkeys(name for row in rows for name in row))
        yield from _aligned([names, *([_cell(row.get(name)) for name in names] for row in rows)])


def _throughput(report: Row) -> Iterator[str]:
    rows, limits = report["rows"], report["limits"]
    keys = [key for key in _KEYS if key in rows[0]]
    libraries = list(dict.fromkeys(row["library"] for row in rows))
    points: dict[tuple[Any, ...], dict[str, Row]] = {}
    for row in rows:
        points.setdefault(tuple(row[key] for key in keys), {})[row["library"]] = row
    peers = [name for name in libraries if name not in ("kvxfer", "checksum")]
    nics = sorted({nic for row in rows for nic in row.get("nics", ())})
    header = [*keys, *libraries, *(f"on {nic}" for nic in nics)]
    table = [header + ["/ best peer"] * bool(peers) + [f"/ {name}" for name in limits]]
    for found in points.values():
        ours = found["kvxfer"]
        cells = [size_name(ours[key]) if key == "fragment" else str(ours[key]) for key in keys]
        cells += [_rate(found.get(name)) for name in libraries]
        cells += [_cell(ours["nics"].get(nic)) for nic in nics]
        if peers:
            rates = [found[p]["gb_per_s"] for p in peers if found.get(p, {}).get("verified")]
            cells.append(_cell(ours["gb_per_s"] / max(rates) if rates else None))
        table.append(cells + [_cell(ours["gb_per_s"] / limit) for limit in limits.values()])
    yield "GB/s, as the median of the iterations, and kvxfer's ratios:"
    yield from _aligned(table)
    for name, limit in limits.items():
        yield f"{name}: {_cell(limit)} GB/s"
    for name, via in {r["library"]: r["via"] for r in rows if "via" in r}.items():
        if name in peers:
            yield f"{name} went by {via}"
    if any("layers" in row for row in rows):
        yield "* timed on the first layers alone, as all would take longer than --seconds"
    for row in rows:
        if "error" in row:
            yield f"{row['library']} failed: {row['error']}"
        for stream, cost in row.get("ready", {}).items() if row["library"] == "kvxfer" else ():
            quantiles = f"p50 {cost['p50_us']:.1f} us, p99 {cost['p99_us']:.1f} us"
            yield f"ready() for 4 requests, {row['pattern']}, {stream}: {quantiles}"


def _rate(row: Row | None) -> str:
    if row is None or "error" in row:
        return "failed"
    return _cell(row["gb_per_s"]) + "*" * ("layers" in row) if row["verified"] else "WRONG"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def _aligned(table: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        yield "  ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
