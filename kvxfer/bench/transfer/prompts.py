"""Whole prompts' caches, timed from prefill's `send` until decode finds that they have arrived.

Both sides read `time.monotonic`, which the processes of one host share.
"""

import gc
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kvxfer import CacheSpec, Transfer
from kvxfer.bench.transfer.own import Own
from kvxfer.daemon.allocator import BlockAllocator, Table

LLAMA_3_8B = CacheSpec(32, 8, 128, 16, "bfloat16")
"""A token is 128 KiB, and a block is 32 KiB each of K and V."""
_PAUSE_SECONDS = 0.03  # requests do not come back to back, so threads have gone to sleep
_LOOP_STEPS = 200  # of a busy loop, between two looks at `done`


class Prompt(NamedTuple):
    id: str
    table: Table
    tokens: int


def blocks_for(tokens: int, spec: CacheSpec = LLAMA_3_8B) -> int:
    return -(-tokens // spec.block_size)


class Prompts(Own):
    """The order is `draw` at both, `expect_drawn`, `arrivals` during `depart`, `check_drawn`."""

    def draw(self, lengths: Sequence[int]) -> None:
        """Scatter a prompt of each length: filled at the source, poisoned at the destination."""
        self.endpoint.finished()
        gc.freeze()
        counts = [blocks_for(tokens, self.cache.spec) for tokens in lengths]
        tables = BlockAllocator(self.cache.num_blocks).take(counts, "scattered") or []
        self._prompts = [
            Prompt(f"prompt-{next(self._attempts)}", table, tokens)
            for table, tokens in zip(tables, lengths, strict=True)
        ]
        for prompt in self._prompts:
            if self.place.sending:
                self.pattern.fill(*prompt)
            else:
                self.pattern.poison(prompt.table)

    def expect_drawn(self) -> None:
        self._expected = [
            self.endpoint.expect(*prompt, timeout=self._timeout) for prompt in self._prompts
        ]

    def depart(self, gap: float, busy: bool) -> list[float]:
        """Send the prompts `gap` seconds apart, with every layer ready. Return when each began."""
        time.sleep(_PAUSE_SECONDS)
        began: list[float] = []
        transfers = []
        for id, table, tokens in self._prompts:
            if began:
                time.sleep(max(0, began[-1] + gap - time.monotonic()))
            began.append(time.monotonic())
            transfers.append(self.endpoint.send(id, self._to, table, tokens, timeout=self._timeout))
            for layer in self.cache.spec.held_layers:
                transfers[-1].ready(layer)
        for transfer in transfers:
            _finish(transfer, busy)
        return began

    def arrivals(self, busy: bool) -> list[float]:
        """Return when each prompt was found to be done."""
        first, *later = self._expected
        with ThreadPoolExecutor() as threads:  # a later one may end before the first, or after it
            others = [threads.submit(_finish, transfer, False) for transfer in later]
            return [_finish(first, busy), *(other.result() for other in others)]

    def check_drawn(self) -> str | None:
        return next(filter(None, (self.pattern.check(*prompt) for prompt in self._prompts)), None)


def _finish(transfer: Transfer, busy: bool) -> float:
    """With `busy`, hold the GIL meanwhile, as an engine's loop does."""
    while busy and not transfer.done:
        for _ in range(_LOOP_STEPS):
            pass
    transfer.wait()
    return time.monotonic()
