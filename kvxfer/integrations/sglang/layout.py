"""One rank's pools as a KVCache, and SGLang's page lists as its block tables."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_parallel

from kvxfer import CacheGroup, CacheSpec, KVCache, StatePart
from kvxfer.cache.versions import described_twice
from kvxfer.integrations.common.digests import digest
from kvxfer.integrations.sglang import pools
from kvxfer.integrations.sglang.ranks import draft_runners, gather
from kvxfer.integrations.sglang.refusals import unsupported

Pages = NDArray[np.integer[Any]]
_STATES = ("swa", "mamba", "dsa")


class Layout:
    """All of a server's ranks must make theirs together. `args` is SGLang's KVArgs."""

    def __init__(self, queue: Any, args: Any) -> None:
        self._states = [each.value for each in args.state_types]
        for state in self._states:
            if state not in _STATES or self._states.count(state) > 1:
                raise unsupported(f"the cache of this model, which has a state of the kind {state}")
        self.page_size: int = args.page_size * get_parallel().attn_dcp_size
        """The tokens of a request that a page stands for, on all context-parallel ranks."""
        self.has_state = "mamba" in self._states
        self._window, scheduler = None, queue.scheduler
        if "swa" in self._states:
            storage = kv_storage_of(
                scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator
            )
            (self._window,) = storage.retained_window_lengths().values()
        buffers = sorted(self._buffers(queue), key=lambda each: each.name)
        _check_complete(buffers, args)

        everyone = dict(chain(*gather([(each.name, each.dtype) for each in buffers])))
        numbers = {name: number for number, name in enumerate(sorted(everyone))}
        self.contents = {
            "value": f"{sorted({*everyone.values()})} {digest(sorted(everyone.items()), 8)}"
        }
        """What the specs do not say of the buffers."""
        self.layers = [numbers[each.name] for each in buffers]
        own = [each.name for each in buffers if each.name.kind == "kv" and not each.name.draft]
        self.attention_layers = {name.layer: numbers[name] for name in own}
        """By the model's own numbers."""

        members: dict[tuple[str, CacheGroup, tuple[StatePart, ...], int], list[int]] = {}
        for each in buffers:
            key = each.table, each.form, each.parts, each.blocks
            members.setdefault(key, []).append(numbers[each.name])
        groups, whole, counts, self._tables = [], [], {}, {}
        for index, ((table, form, parts, count), layers) in enumerate(members.items()):
            whole.append(group := replace(form, name=f"{table}.{index}", layers=layers))
            if parts:
                group = replace(group, state_parts=parts, num_kv_heads=None, head_dim=None)
            groups.append(group)
            counts[group.name], self._tables[group.name] = count, table

        def wrap(groups: list[CacheGroup]) -> KVCache:
            parallel = get_parallel()
            # The groups state their own geometry.
            spec = CacheSpec(
                len(numbers),
                1,
                1,
                1,
                "uint8",
                tp_size=parallel.attn_tp_size,
                tp_rank=parallel.attn_tp_rank,
                cp_size=parallel.attn_dcp_size,
                layers=self.layers,
                groups=groups,
            )
            k, v = [each.k for each in buffers], [each.v for each in buffers]
            return KVCache.from_addresses(spec, counts, k, v, owner=queue.token_to_kv_pool)

        self.cache = wrap(groups)
        if groups != whole and self.cache.spec.cp_size == 1:
            self.cache = described_twice(self.cache, wrap(whole))

    def early_tokens(self, num_tokens: int) -> int:
        """How many of a prompt's tokens may leave before SGLang's last `send`.

        Only that call names a window's pages and a state. And the last page of a prompt that was
        seen before is computed again, and then exchanged for the cached one.
        """
        return max(num_tokens - (self._window or 1), 0) // self.page_size * self.page_size

    def early_blocks(self, pages: Pages) -> dict[str, Pages]:
        """The `blocks` of a chunk within `early_tokens`."""
        paged = ("pages", "dsa")
        return {group: pages if t in paged else pages[:0] for group, t in self._tables.items()}

    def blocks(self, num_tokens: int, pages: Pages, states: Sequence[Any]) -> dict[str, Pages]:
        """The `blocks` of a whole request. Each of SGLang's lists ends with the last token's page.

        What a list leaves out becomes -1, so that a transfer which would touch it is refused.
        """
        count, tables = -(-num_tokens // self.page_size), {}
        for table, ids in [("pages", pages), *zip(self._states, states, strict=True)]:
            ids = np.ravel(ids).astype(np.int64, copy=False)
            missing = (1 if table == "mamba" else count) - len(ids)
            if missing < 0:
                raise ValueError(f"SGLang lists {len(ids)} {table} blocks for {num_tokens} tokens")
            tables[table] = np.concatenate([np.full(missing, -1), ids])
        return {group: tables[table] for group, table in self._tables.items()}

    def _buffers(self, queue: Any) -> list[pools.Buffer]:
        scheduler, tp_size = queue.scheduler, get_parallel().attn_tp_size
        target = pools.Source(queue.token_to_kv_pool, scheduler.model_config, tp_size)
        buffers = list(pools.token_buffers(target, self._window))
        if (draft := queue.draft_token_to_kv_pool) is not None:
            config = draft_runners(scheduler)[0].model_config
            buffers += pools.token_buffers(pools.Source(draft, config, tp_size, True), None)
        if self.has_state:
            model = scheduler.tp_worker.model_runner.model
            buffers += pools.state_buffers(scheduler.req_to_token_pool.mamba_pool, model, tp_size)
        return buffers


def _check_complete(buffers: Sequence[pools.Buffer], args: Any) -> None:
    """Every byte that SGLang asks a back end to move must be in one of our buffers."""
    addresses = chain(args.kv_data_ptrs, *args.state_data_ptrs)
    sizes = chain(args.kv_data_lens, *args.state_data_lens)
    ours = {place[0] for each in buffers for place in (each.k, each.v) if place}
    theirs = {address for address, size in zip(addresses, sizes, strict=True) if size}
    if missed := theirs - ours:
        raise unsupported(f"the cache of this model: {len(missed)} of its buffers are not known")
