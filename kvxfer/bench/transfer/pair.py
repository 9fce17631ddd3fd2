"""One library's two sides, and the timing of one workload between them."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvxfer import CacheSpec, SetupError
from kvxfer.bench.transfer.remote import RemoteWorker
from kvxfer.bench.transfer.side import Place
from kvxfer.bench.transfer.workers import Worker
from kvxfer.cache.spec import spec_to_dict
from kvxfer.control.address import parse_address, resolve
from kvxfer.settings import EndpointSettings

Row = dict[str, Any]
_MOST_ITERATIONS = 200


@dataclass(frozen=True)
class Workload:
    """`requests` of `blocks` each, in flight together."""

    spec: CacheSpec
    pool_blocks: int
    requests: int
    blocks: int
    pattern: str

    @property
    def nbytes(self) -> int:
        return self.requests * self.blocks * self.spec.block_bytes


class Pair(ExitStack):
    """The source is on this host, and so is the destination unless `to` names a server."""

    def __init__(self, kind: str, settings: EndpointSettings, to: str | None) -> None:
        super().__init__()
        self._kind, self._names = kind, map(str, itertools.count())
        self._pool: tuple[CacheSpec, int] | None = None
        self.about: Row = {}
        host = resolve(parse_address(to)[0]) if to else "127.0.0.1"
        self._place = Place(False, settings, host, host)
        self.destination = RemoteWorker(kind, to, settings) if to else Worker(kind, self._place)
        self.callback(self.destination.close)
        self.source = self.another_source()

    @property
    def own(self) -> bool:
        return self._kind in ("kvxfer", "checksum", "prompts")

    def another_source(self) -> Worker:
        source = Worker(self._kind, self._place._replace(sending=True))
        self.callback(source.close)
        return source

    def both(self, method: str, *arguments: Any) -> tuple[Any, Any]:
        self.source.post(method, *arguments)
        try:
            theirs = self.destination.call(method, *arguments)
        except SetupError:
            self.source.result()  # whose failure, if any, is the cause
            raise
        return self.source.result(), theirs

    def open(self, work: Workload) -> None:
        """Make the pools and the connection, unless the last workload's will do."""
        if self._pool == (work.spec, work.pool_blocks):
            return
        self._pool = work.spec, work.pool_blocks
        _, destination = self.both("open", spec_to_dict(work.spec), work.pool_blocks)
        self.about = self.source.call("connect", destination)
        if self.own:  # touch every page, as the other libraries' pools have been
            self.prepare(Workload(*self._pool, 1, work.pool_blocks, "first"), "streamed")
            self.send()

    def prepare(self, work: Workload, mode: str) -> None:
        """Draw fresh tables and data, and poison the destination."""
        _, tables = self.both(
            "prepare", next(self._names), work.requests, work.blocks, work.pattern
        )
        self.source.call("aim", tables, mode)

    def send(self, method: str = "send", *arguments: Any) -> list[float]:
        self.destination.call("expect")
        return list(self.source.call(method, *arguments))

    def verified(self) -> bool:
        return self.destination.call("check") is None

    def time_prompts(
        self, lengths: Sequence[int], gap: float = 0, busy: bool = False
    ) -> tuple[list[float], bool]:
        """Move fresh prompts between `Prompts`. Return each one's seconds, and if all are right."""
        self.both("draw", lengths)
        self.destination.call("expect_drawn")
        self.source.post("depart", gap, busy)
        arrived = self.destination.call("arrivals", busy)
        spent = [end - start for start, end in zip(self.source.result(), arrived, strict=True)]
        return spent, self.destination.call("check_drawn") is None

    def throughput(self, work: Workload, seconds: float, fresh: bool = False) -> Row:
        """Repeat a workload for about `seconds`, in each of the library's modes; return the best.

        The first iteration has fresh tables and is checked; with `fresh`, every one, and there are
        at least three. Of a workload that another library cannot move in that time, it moves
        the first `layers`.
        """
        self.open(work)
        layers, modes = work.spec.num_layers, self.about["modes"]
        if not self.own:
            self.both("keep_layers", 1)
            self.prepare(work, modes[0])
            (one,) = self.send()
            one = min(one, *self.send()) if one < seconds / 10 else one
            layers = int(np.clip(seconds / len(modes) / one, 1, layers))
            self.both("keep_layers", layers)
        modes = modes if layers > 1 else modes[:1]
        nbytes = work.nbytes * layers // work.spec.num_layers
        rows = [self._repeat(work, mode, nbytes, seconds / len(modes), fresh) for mode in modes]
        best = max(rows, key=lambda row: row["gb_per_s"])
        partial = {"layers": layers} if layers < work.spec.num_layers else {}
        return best | partial | {"verified": all(row["verified"] for row in rows)}

    def _repeat(self, work: Workload, mode: str, nbytes: int, seconds: float, fresh: bool) -> Row:
        spent: list[float] = []
        verified, before = True, Counter(self.source.call("nic_bytes"))
        deadline, least = time.monotonic() + seconds, 3 if self.own else 1
        while len(spent) < least or (time.monotonic() < deadline and len(spent) < _MOST_ITERATIONS):
            if checked := fresh or not spent:
                self.prepare(work, mode)
            spent += self.send()
            if checked:
                verified &= self.verified()
            if len(spent) == 1 and not fresh:
                deadline = time.monotonic() + seconds - spent[0]
        rate = nbytes / float(np.median(spent)) / 1e9
        nics = Counter(self.source.call("nic_bytes")) - before
        return {
            "via": self.about["via"],
            "mode": mode,
            "bytes": nbytes,
            "iterations": len(spent),
            "gb_per_s": rate,
            "nics": {nic: rate * moved / nics.total() for nic, moved in nics.items()},
            "verified": verified,
        }


def microseconds(spent: list[float]) -> Row:
    p50, p99 = np.quantile(spent, [0.5, 0.99]) * 1e6
    return {"samples": len(spent), "p50_us": float(p50), "p99_us": float(p99)}
