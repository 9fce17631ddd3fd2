"""A holder's decisions: which asks it serves, and how long their blocks are pinned."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from kvxfer import Ask, TransferError
from kvxfer.integrations.vllm.params import prefix_key
from kvxfer.integrations.vllm.step import PrefixEnd, PrefixMove, Step
from kvxfer.protocol.contents import Contents


class Pool(Protocol):
    """vLLM's BlockPool."""

    num_gpu_blocks: int

    def get_num_free_blocks(self) -> int: ...
    def touch(self, blocks: list[Any]) -> None: ...
    def free_blocks(self, blocks: Iterable[Any]) -> None: ...


@dataclass
class _Served:
    ask: Ask
    blocks: list[Any]
    workers_left: int
    error: TransferError | None = None
    cancelled: bool = False


class PrefixHolder:
    """Pins at most half of the pool, and for one ask at most half of the blocks that are free.

    When the engine lacks blocks, it cancels all that it serves, and refuses more.

    find: returns the `Hit` for a name and a length.
    """

    def __init__(self, pool: Pool, find: Callable[[bytes, int], Any], num_workers: int) -> None:
        self._pool, self._find, self._num_workers = pool, find, num_workers
        self._served: dict[str, _Served] = {}
        self._pinned = Counter[int]()  # how many asks have each block
        self._new: list[PrefixMove] = []
        self._short = False

    @property
    def busy(self) -> bool:
        return bool(self._served)

    def serve(self, ask: Ask, model: Contents | None) -> None:
        """Call it before vLLM schedules a step, whose blocks it caches before it has them.

        Without a `model`, it refuses.
        """
        if model is None or self._short:
            return ask.refuse()
        hit = self._find(ask.name, ask.num_tokens)
        blocks = [block for table in hit.blocks for block in table if not block.is_null]
        taken = sum(not block.ref_cnt for block in blocks)
        ids = [block.block_id for block in blocks]
        too_many = 2 * len(self._pinned.keys() | ids) > self._pool.num_gpu_blocks
        if too_many or 2 * taken > self._pool.get_num_free_blocks():
            return ask.refuse()
        if ask.answer(hit.num_tokens) and ask.id:
            self._pool.touch(blocks)
            self._pinned.update(ids)
            self._served[ask.id] = _Served(ask, blocks, self._num_workers)
            key = prefix_key(ask.id, ask.name, ask.num_tokens, model, hit.adapter)
            tables = [[block.block_id for block in table] for table in hit.blocks]
            self._new.append(PrefixMove(key, tables, ask.timeout))
        return None

    @contextmanager
    def unpinned(self) -> Iterator[None]:
        """Around a call that hands out no block, and that would fail if any were in use."""
        for served in self._served.values():
            self._pool.free_blocks(served.blocks)
        try:
            yield
        finally:
            for served in self._served.values():
                self._pool.touch(served.blocks)

    def plan(self, step: Step, short: bool, paused: bool) -> None:
        """`short`: the engine lacks blocks."""
        step.served, self._new, self._short = self._new, [], short
        for id, served in self._served.items():
            if (short or paused or served.error) and not served.cancelled:
                served.cancelled = True
                step.recalled.append(id)

    def update(self, ends: Iterable[PrefixEnd]) -> None:
        for end in ends:
            if (served := self._served.get(end.id)) is None:
                continue
            served.error, served.workers_left = served.error or end.error, served.workers_left - 1
            if not served.workers_left:
                del self._served[end.id]
                self._pool.free_blocks(reversed(served.blocks))  # so that the last go first
                self._pinned -= Counter(block.block_id for block in served.blocks)
                served.ask.finish(served.error)
