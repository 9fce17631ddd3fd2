"""Which finished caches prefill gives up before their time."""

import math
from collections import OrderedDict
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
        # The unclaimed, oldest first: those within their grace, and those past it.
        self._young: OrderedDict[str, _Cache] = OrderedDict()
        self._old: OrderedDict[str, _Cache] = OrderedDict()
        self._old_blocks = 0
        self._claimed: dict[str, _Cache] = {}
        self._stuck_since = math.inf

    def add(self, request: str, blocks: int) -> None:
        self._young[request] = _Cache(self._clock(), blocks)

    def claimed(self, requests: Iterable[str]) -> None:
        for request in requests:
            if cache := self._pop_unclaimed(request):
                self._claimed[request] = cache

    def remove(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._pop_unclaimed(request)
            self._claimed.pop(request, None)

    def evict(self, short: bool, stuck: bool) -> list[str]:
        """Return, and forget, those that must go. Call it in every step.

        short: the engine lacks blocks. It then waits only for caches that a decode has claimed.
        stuck: it can do nothing else until even those are gone.
        """
        now = self._clock()
        self._stuck_since = min(self._stuck_since, now) if stuck else math.inf
        while self._young and now - next(iter(self._young.values())).since >= GRACE_SECONDS:
            name, cache = self._young.popitem(last=False)
            self._old[name] = cache
            self._old_blocks += cache.blocks
        evicted = []
        while self._old and (short or stuck or self._old_blocks > self._most_unclaimed):
            evicted.append(name := next(iter(self._old)))
            self._pop_unclaimed(name)
        if now - self._stuck_since >= GRACE_SECONDS:
            evicted += [n for n, c in self._claimed.items() if now - c.since >= GRACE_SECONDS]
        self.remove(evicted)
        return evicted

    def _pop_unclaimed(self, request: str) -> _Cache | None:
        if cache := self._old.pop(request, None):
            self._old_blocks -= cache.blocks
        return cache or self._young.pop(request, None)
