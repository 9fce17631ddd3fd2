"""Which finished caches prefill gives up before their time."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

GRACE_SECONDS = 2.0
"""A router needs a moment to reach decode, so every cache is kept at least so long."""


class _Cache(NamedTuple):
    since: float
    blocks: int


class HeldCaches:
    """Caches that wait for their transfers to end, by vLLM's request ids."""

    def __init__(self, num_blocks: int, clock: Callable[[], float]) -> None:
        self._most_unclaimed = num_blocks // 2
        self._clock = clock
        self._unclaimed: dict[str, _Cache] = {}  # oldest first
        self._claimed: dict[str, _Cache] = {}
        self._stuck_since = math.inf

    def add(self, request: str, blocks: int) -> None:
        self._unclaimed[request] = _Cache(self._clock(), blocks)

    def claimed(self, requests: Iterable[str]) -> None:
        for request in requests:
            if cache := self._unclaimed.pop(request, None):
                self._claimed[request] = cache

    def remove(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._unclaimed.pop(request, None)
            self._claimed.pop(request, None)

    def evict(self, short: bool, stuck: bool) -> list[str]:
        """Return, and forget, those that must go. Call it in every step.

        short: the engine lacks blocks. It then waits only for caches that a decode has claimed.
        stuck: it can do nothing else until even those are gone.
        """
        now = self._clock()
        self._stuck_since = min(self._stuck_since, now) if stuck else math.inf
        old = {n: c for n, c in self._unclaimed.items() if now - c.since >= GRACE_SECONDS}
        excess = sum(cache.blocks for cache in old.values()) - self._most_unclaimed
        evicted = []
        for name, cache in old.items():
            if short or stuck or excess > 0:
                evicted.append(name)
                excess -= cache.blocks
        if now - self._stuck_since >= GRACE_SECONDS:
            evicted += [n for n, c in self._claimed.items() if now - c.since >= GRACE_SECONDS]
        self.remove(evicted)
        return evicted
