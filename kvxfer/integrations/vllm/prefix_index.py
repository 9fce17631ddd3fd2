"""vLLM's prefix cache, by the names that all engines share.

vLLM's own hashes depend on the block size and may depend on a seed, so they stay in this process.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from vllm.v1.core.kv_cache_utils import get_block_hash

from kvxfer import PrefixSharing
from kvxfer.integrations.vllm.internals import watch
from kvxfer.integrations.vllm.prefix_names import Named
from kvxfer.util.limits import MAX_PREFIXES


class Hit(NamedTuple):
    num_tokens: int = 0
    blocks: Sequence[Sequence[Any]] = ()
    """vLLM's, for each of its cache groups."""
    adapter: Any = None


class _Entry(Struct, gc=False):
    name: bytes
    hashes: tuple[bytes, ...]
    """vLLM's, for the tokens since the parent. The last is the entry's key."""
    parent: bytes | None
    adapter: Any
    children: int = 0


class PrefixIndex:
    """Offers a prefix for as long as some cache group has its last block, or a longer one's.

    A window or a state outlives the blocks before it, and peers search from the start.

    unit: the tokens in a block of vLLM's scheduler, which are whole blocks in every group.
    """

    def __init__(self, manager: Any, unit: int, sharing: PrefixSharing) -> None:
        self._coordinator, self._pool = manager.coordinator, manager.block_pool
        self._unit, self._sharing = unit, sharing
        self._hashes_per_unit = unit // self._pool.hash_block_size
        self._groups = [[index] for index in range(len(self._coordinator.single_type_managers))]
        self._by_hash: dict[bytes, _Entry] = {}
        self._by_name: dict[bytes, _Entry] = {}
        self._evicted: list[bytes] = []
        cached = self._pool.cached_block_hash_to_block
        watch(cached, "pop", lambda key, _: self._evicted.append(key))
        watch(cached, "clear", self._clear)

    def add(self, named: Named) -> None:
        """Offer what vLLM has cached of a request so far."""
        request, unit, per = named.request, self._unit, self._hashes_per_unit
        hashes, entries = request.block_hashes, self._by_hash
        known = count = min(
            min(request.num_computed_tokens, named.limit) // unit, len(hashes) // per
        )
        while count and not self._is_cached(hashes[count * per - 1]):
            known = count = count - 1
        while known and hashes[known * per - 1] not in entries:
            known -= 1
        if known == count or len(entries) + count - known > MAX_PREFIXES:
            return
        parent = hashes[known * per - 1] if known else None
        if parent and entries[parent].name != named.names.name(known * unit):
            return  # a client has given other media the same name, and vLLM has believed it
        names = named.names.names((known + 1) * unit, count * unit, unit)
        if parent:
            entries[parent].children += 1
        for at, name in zip(range(known * per, count * per, per), names, strict=True):
            entry = _Entry(name, tuple(hashes[at : at + per]), parent, request.lora_request, 1)
            parent = entry.hashes[-1]
            entries[parent] = self._by_name[name] = entry
        entry.children = 0
        self._sharing.offer(names)

    def withdraw_evicted(self) -> None:
        if not self._evicted:
            return
        names, keys, self._evicted = [], self._evicted, []
        for key in keys:
            entry = self._by_hash.get(get_block_hash(key))
            while entry and not entry.children and not self._is_cached(entry.hashes[-1]):
                del self._by_hash[entry.hashes[-1]]
                if self._by_name.get(entry.name) is entry:
                    del self._by_name[entry.name]
                    names.append(entry.name)
                if entry := self._by_hash[entry.parent] if entry.parent else None:
                    entry.children -= 1
        self._sharing.withdraw(names)

    def find(self, name: bytes, num_tokens: int) -> Hit:
        """Return as much of a prefix as vLLM would count as a hit for a request of its own."""
        if (last := self._by_name.get(name)) is None:
            return Hit()
        hashes, entry = list(last.hashes[::-1]), last
        while entry.parent:
            entry = self._by_hash[entry.parent]
            hashes += entry.hashes[::-1]
        hashes.reverse()
        if len(hashes) * self._pool.hash_block_size != num_tokens:
            return Hit()
        # A hit may end inside a block that is still being written. Those have no names.
        while num_tokens:
            blocks, found, _ = self._coordinator.find_longest_cache_hit(hashes, num_tokens)
            if not found % self._unit:
                return Hit(found, blocks, last.adapter)
            num_tokens = found - found % self._unit
        return Hit()

    def _is_cached(self, block_hash: bytes) -> bool:
        return any(self._pool.get_cached_block(block_hash, group) for group in self._groups)

    def _clear(self) -> None:
        self._sharing.withdraw(self._by_name)
        self._by_hash, self._by_name, self._evicted = {}, {}, []
