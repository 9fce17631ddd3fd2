"""One prompt's cache, sent again and again as a load on the receiving process."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvxfer import Offer
from kvxfer.bench.transfer.own import Own
from kvxfer.daemon.allocator import BlockAllocator

TABLES = 2
"""Caches arrive in so many tables in turn, and so never overlap one that is still ending."""


class Replay(Own):
    """The order is `lay_out` at both sides, and then any number of rounds.

    A round is `poison` at the destination, `play` and `pause` at the source, and `check`.
    """

    def start(self, **options: Any) -> Any:
        return super().start() if self.place.sending else super().start(on_offer=self._take)

    def lay_out(self, blocks: int) -> None:
        counts = [blocks] * (1 if self.place.sending else TABLES)
        self._tables = BlockAllocator(self.cache.num_blocks).take(counts, "scattered") or []
        self.num_tokens = blocks * self.cache.spec.block_size
        if self.place.sending:
            self.pattern.fill("replay", self._tables[0], self.num_tokens)

    def poison(self) -> None:
        self._expected = []
        for table in self._tables:
            self.pattern.poison(table)

    def play(self) -> None:
        """Send one cache after another in the background, until `pause`."""
        self._paused = threading.Event()
        self._thread = ThreadPoolExecutor(1)
        self._playing = self._thread.submit(self._send_until_paused)

    def pause(self) -> list[tuple[float, float, int]]:
        """Return each cache's start and end by `time.monotonic`, and its bytes."""
        self._paused.set()
        self._thread.shutdown()
        return self._playing.result()

    def check(self) -> str | None:
        """Check every table that a cache has arrived in."""
        self._settle()
        self.endpoint.finished()
        used = self._tables[: len(self._expected)]
        found = (self.pattern.check("replay", table, self.num_tokens) for table in used)
        return next(filter(None, found), None) if used else "nothing arrived"

    def _send_until_paused(self) -> list[tuple[float, float, int]]:
        sent: list[tuple[float, float, int]] = []
        while not (sent and self._paused.is_set()):
            start, id = time.monotonic(), f"replay-{next(self._attempts)}"
            transfer = self.endpoint.send(
                id, self._to, self._tables[0], self.num_tokens, timeout=self._timeout
            )
            for layer in self.cache.spec.held_layers:
                transfer.ready(layer)
            transfer.wait()
            sent.append((start, time.monotonic(), transfer.nbytes))
            self.endpoint.finished()
        return sent

    def _take(self, offer: Offer) -> None:
        table = self._tables[len(self._expected) % TABLES]
        self._expected.append(
            self.endpoint.expect(offer.id, table, offer.num_tokens, timeout=self._timeout)
        )
