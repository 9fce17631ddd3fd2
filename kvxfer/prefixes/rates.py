"""How long computing and fetching have taken, and when a peer that failed is tried again."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

MEMORY_SECONDS = 30.0
"""A peer that was slow is never measured again, unless that is forgotten."""
_LONGEST_REST_SECONDS = 60.0


class ComputeRate:
    def __init__(self) -> None:
        self._steps: deque[tuple[float, int]] = deque(maxlen=32)
        self.seconds_per_token: float | None = None

    def add(self, tokens: int, seconds: float) -> None:
        """The median token's step counts. So a stall does not, nor a short step's fixed cost."""
        self._steps.append((seconds / tokens, tokens))
        left = sum(count for _, count in self._steps) / 2
        for rate, count in sorted(self._steps):
            if (left := left - count) <= 0:
                self.seconds_per_token = rate
                return


class _Sample(NamedTuple):
    at: float
    tokens: int
    seconds: float


class FetchTimes:
    """The latest fetches from one peer, by their order of size."""

    def __init__(self) -> None:
        self._samples: defaultdict[int, deque[_Sample]] = defaultdict(lambda: deque(maxlen=4))
        self._failures = 0
        self.tried = False
        """Until then, a fetch also has to wait for the workers to connect."""
        self.rests_until = -math.inf

    def succeeded(self, tokens: int, seconds: float, now: float) -> None:
        self._samples[tokens.bit_length()].append(_Sample(now, tokens, seconds))
        self._failures = 0

    def failed(self, now: float, *, for_good: bool = False) -> None:
        if now >= self.rests_until:  # those that were under way together count once
            self._failures = 6 if for_good else min(self._failures + 1, 6)
            self.rests_until = now + min(2.0**self._failures, _LONGEST_REST_SECONDS)

    def at_least(self, tokens: int, now: float) -> float:
        """The least that a fetch will take, going by the nearest size that was measured twice."""
        for size in sorted(self._samples, key=lambda size: abs(size - tokens.bit_length())):
            recent = [each for each in self._samples[size] if now - each.at < MEMORY_SECONDS]
            if len(recent) > 1:
                return min(each.seconds * min(tokens / each.tokens, 1) for each in recent)
        return 0.0
