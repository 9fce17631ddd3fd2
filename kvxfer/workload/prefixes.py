"""Remembers which freed blocks still hold the start of a prompt."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from kvxfer.daemon.allocator import BlockAllocator, Table

MAX_PROMPTS = 64


class Prefixes:
    """The blocks stay free for anyone to take, and a hit takes them back, so none is shared."""

    def __init__(self, allocator: BlockAllocator, block_size: int) -> None:
        self._allocator, self._block_size = allocator, block_size
        self._prompts: deque[tuple[Sequence[int], Table, int]] = deque(maxlen=MAX_PROMPTS)

    def remember(self, tokens: Sequence[int], table: Table) -> None:
        """Call this before freeing the table."""
        self._prompts.appendleft((tokens, table, self._allocator.clock))

    def take(self, tokens: Sequence[int], count: int, pattern: str) -> tuple[Table, int] | None:
        """Return `count` blocks and how many of `tokens` they hold, or None for a miss."""
        size, allocator = self._block_size, self._allocator
        matches = [
            (_shared(known, tokens), table, clock) for known, table, clock in list(self._prompts)
        ]
        for shared, table, clock in sorted(matches, key=lambda match: -match[0]):
            kept = allocator.retake(table[: -(-shared // size)], clock)
            if not kept.size:
                continue
            # Never wait while holding blocks.
            if rest := allocator.take([count - kept.size], pattern):
                return np.concatenate([kept, *rest]), min(shared, kept.size * size)
            allocator.free(kept)
            break
        return None


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
