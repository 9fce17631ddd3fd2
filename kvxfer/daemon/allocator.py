"""Hands out a pool's blocks, and makes requests wait in turn when it is full."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]


class _Waiter(NamedTuple):
    counts: Sequence[int]
    pattern: str
    future: Future[list[Table]]


class BlockAllocator:
    """Thread-safe. A request gets all its blocks or none, so waiting requests cannot deadlock.

    Patterns: `first` takes the lowest free blocks. `scattered` draws them at random. `contiguous`
    gives each table one run with a gap as long after it, from a random start, as far as the free
    blocks allow.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.free_blocks = num_blocks
        self.clock = 0  # counts grants
        self._free = np.ones(num_blocks, bool)
        self._granted_at = np.zeros(num_blocks, np.int64)
        self._waiters: deque[_Waiter] = deque()
        self._granting = False
        self._lock = threading.Lock()
        self._random = np.random.default_rng()

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(not waiter.future.cancelled() for waiter in self._waiters)

    def take(self, counts: Sequence[int], pattern: str = "first") -> list[Table] | None:
        """Return a table for each count, or None if that would mean waiting."""
        self._check(counts)
        with self._lock:
            if self._waiters or sum(counts) > self.free_blocks:
                return None
            return self._pick(counts, pattern)

    def reserve(self, counts: Sequence[int], pattern: str = "first") -> Future[list[Table]]:
        """Like `take`, but queue for the blocks. Callbacks run on the thread that frees them.

        To give up, cancel the future. If that fails, the blocks are yours, and you must free them.
        """
        self._check(counts)
        future: Future[list[Table]] = Future()
        future.add_done_callback(lambda done: self._grant() if done.cancelled() else None)
        with self._lock:
            self._waiters.append(_Waiter(counts, pattern, future))
        self._grant()
        return future

    def retake(self, blocks: Table, clock: int) -> Table:
        """Take back the leading `blocks` that are free and that nobody has had since `clock`."""
        with self._lock:
            intact = self._free[blocks] & (self._granted_at[blocks] <= clock)
            return self._hold(blocks[np.logical_and.accumulate(intact)])

    def free(self, blocks: Sequence[int] | Table) -> None:
        """Return blocks. If any is not held, raise ValueError and return none."""
        table = np.asarray(blocks, np.int64)
        with self._lock:
            if table.size and not 0 <= table.min() <= table.max() < self.num_blocks:
                raise ValueError(f"blocks must be from 0 to {self.num_blocks - 1}, not {table}")
            if self._free[table].any() or len(set(table.tolist())) < table.size:
                raise ValueError(f"a block would be freed twice: {table}")
            self._free[table] = True
            self.free_blocks += table.size
        self._grant()

    def _check(self, counts: Sequence[int]) -> None:
        if not counts or min(counts) < 0:
            raise ValueError(f"cannot allocate {list(counts)} blocks")
        if sum(counts) > self.num_blocks:
            raise ValueError(f"{sum(counts)} blocks are needed, but the pool has {self.num_blocks}")

    def _grant(self) -> None:
        # One thread grants at a time, so that a callback which frees blocks does not recurse.
        while True:
            with self._lock:
                while self._waiters and self._waiters[0].future.cancelled():
                    self._waiters.popleft()
                if self._granting or not self._waiters:
                    return
                if sum(self._waiters[0].counts) > self.free_blocks:
                    return
                counts, pattern, future = self._waiters.popleft()
                if not future.set_running_or_notify_cancel():
                    continue
                tables = self._pick(counts, pattern)
                self._granting = True
            try:
                future.set_result(tables)
            finally:
                self._granting = False

    def _pick(self, counts: Sequence[int], pattern: str) -> list[Table]:
        free, total = np.flatnonzero(self._free), sum(counts)
        start, spread = 0, 1
        if pattern == "scattered":
            free = self._random.choice(free, total, replace=False)
        elif pattern == "contiguous":
            spread = 2 if 2 * total <= free.size else 1
            slack = free.size - spread * total + (spread - 1) * counts[-1]
            start = int(self._random.integers(slack + 1))
        tables = []
        for count in counts:
            tables.append(self._hold(free[start : start + count].copy()))
            start += spread * count
        return tables

    def _hold(self, table: Table) -> Table:
        self.clock += 1
        self._free[table] = False
        self._granted_at[table] = self.clock
        self.free_blocks -= table.size
        return table
