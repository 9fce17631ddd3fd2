"""Adds up timed iterations into the report."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from kvxfer import KVCache, Transfer
from kvxfer.daemon.settings import GEOMETRY

Report = dict[str, Any]


class RunStats:
    def __init__(self) -> None:
        self.iterations, self.bytes, self.seconds = 0, 0, 0.0
        self._latencies: deque[float] = deque(maxlen=100_000)

    def add(self, nbytes: int, seconds: float) -> None:
        self.iterations += 1
        self.bytes += nbytes
        self.seconds += seconds
        self._latencies.append(seconds)

    @property
    def gb_per_s(self) -> float:
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0

    def report(self) -> Report:
        """Latency is that of an iteration; its quantiles are over the last 100,000."""
        p50, p99 = np.quantile(list(self._latencies) or [0.0], [0.5, 0.99]) * 1e3
        mean = self.seconds / max(self.iterations, 1) * 1e3
        return {
            "iterations": self.iterations,
            "bytes": self.bytes,
            "seconds": self.seconds,
            "gb_per_s": self.gb_per_s,
            "gib_per_s": self.gb_per_s * 1e9 / 2**30,
            "latency_ms": {"mean": mean, "p50": float(p50), "p99": float(p99)},
        }


class Arrivals:
    """What a decode has received, from all its clients. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stats = RunStats()
        self._transports: set[str] = set()
        self._verdict: Report = {"verified": None}

    def add(self, transfers: list[Transfer], seconds: float | None) -> None:
        """A round without `seconds` is not timed."""
        with self._lock:
            self._transports.update(each.transport for each in transfers if each.transport)
            if seconds is not None:
                self._stats.add(sum(each.nbytes for each in transfers), seconds)

    def checked(self, right: bool, more: Report) -> None:
        """The last round's `more` goes into the report."""
        with self._lock:
            self._verdict = {"verified": right and self._verdict["verified"] is not False} | more

    def report(self, cache: KVCache) -> Report:
        with self._lock:
            transport = {"transport": "+".join(sorted(self._transports)) or None}
            return transport | describe(cache) | self._stats.report() | self._verdict


Progress = Callable[[float, RunStats], None]
"""Called between iterations with the share that is done, and with 1 at the end."""


def describe(cache: KVCache) -> Report:
    """The part of the report that says what a pool is."""
    spec = cache.spec
    config = {name: getattr(spec, field) for field, name in GEOMETRY.items()}
    return {
        "device": cache.device.partition(":")[0],
        "config": config | {"tp": spec.tp_size},
        "pool_blocks": cache.num_blocks,
        "pool_bytes": cache.nbytes,
        "block_bytes": spec.block_bytes,
    }
