"""Random data that follows from a request's id and the model's coordinates.

Any shape of pool can fill it and any other can check it. Each (request, layer, part, head) is a
different window into one fixed array of noise, so filling is a copy and checking a comparison.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kvxfer import KVCache
from kvxfer.cache.spec import PARTS
from kvxfer.daemon.allocator import Table

POISON = 0xA5
_STARTS = 2**17  # where a request's windows can start, in words of 8 bytes
_STEP = 8 * 131  # bytes from one head's window to the next


class Pattern:
    """Fills, poisons and checks the blocks of a cache in NHD or HND, with one block table.

    Each call has finished on the device when it returns. A CPU pool needs no torch.
    """

    def __init__(self, cache: KVCache) -> None:
        spec = cache.spec
        if len(spec.held_groups) > 1 or spec.held_groups[0].opaque or spec.held_groups[0].window:
            raise ValueError("the synthetic workload needs one plain group, in NHD or HND")
        self._spec, self._group = spec, spec.held_groups[0]
        self._device = _Host() if cache.device == "cpu" else _Gpu(cache.device)
        self._pools = {
            (layer, part): self._device.words(self._device.pool(cache, layer, part))
            for layer in self._group.layers
            for part in self._group.parts
        }

    def fill(self, id: str, blocks: Sequence[int] | Table, num_tokens: int) -> None:
        """Write the data of request `id` into all the blocks that its tokens touch."""
        table = self._device.table(blocks[: math.ceil(num_tokens / self._group.block_size)])
        for key, expected in self._windows(id, len(table)):
            self._pools[key][table] = expected
        self._device.finish()

    def poison(self, blocks: Sequence[int] | Table) -> None:
        table = self._device.table(blocks)
        for pool in self._pools.values():
            pool[table] = self._device.poison(pool)
        self._device.finish()

    def is_poison(self, blocks: Sequence[int] | Table) -> bool:
        table, poison = self._device.table(blocks), self._device.poison
        changed = [(pool[table] != poison(pool)).any() for pool in self._pools.values()]
        return not any(self._device.fetch(changed))

    def check(
        self,
        id: str,
        blocks: Sequence[int] | Table,
        num_tokens: int,
        after: Callable[[], None] = lambda: None,
    ) -> str | None:
        """Say what is wrong, if anything. The rest of the last block must still be poison.

        The first thing that it does once `after` returns is to read the last layer.
        """
        whole, rest = divmod(num_tokens, self._group.block_size)
        table = self._device.table(blocks[: whole + bool(rest)])
        windows, wrong = list(self._windows(id, len(table))), []
        after()
        for key, expected in reversed(windows):
            found = self._pools[key][table]
            differs = found != expected
            if rest:
                differs[-1, rest:] = found[-1, rest:] != self._device.poison(found)
            wrong.append(differs.any())
        for (layer, part), bad in zip(self._pools, self._device.fetch(wrong)[::-1], strict=True):
            if bad:
                return f"{part} of layer {layer} in {id!r} is not what was sent"
        return None

    def _windows(self, id: str, num_blocks: int) -> Iterator[tuple[tuple[int, str], Any]]:
        group = self._group
        digest = hashlib.blake2b(id.encode(), digest_size=4).digest()
        start = 8 * (int.from_bytes(digest) % _STARTS)
        windows = self._spec.num_layers * len(PARTS) * group.num_kv_heads
        widest = max(map(group.block_bytes, group.parts)) // len(group.heads)
        size = 8 * _STARTS + windows * _STEP + num_blocks * widest
        noise = self._device.noise(1 << size.bit_length())
        for (layer, part), pool in self._pools.items():
            _, rows, heads, words = pool.shape
            row = words * pool.itemsize
            window = (layer * len(PARTS) + PARTS.index(part)) * group.num_kv_heads + group.heads[0]
            shape, strides = (num_blocks, rows, heads, row), (rows * row, row, _STEP, 1)
            view = self._device.strided(noise[start + window * _STEP :], shape, strides)
            yield (layer, part), self._device.words(view)


@functools.lru_cache(maxsize=2)
def _noise(size: int) -> Any:
    # A longer array starts with the shorter one, and PCG64's stream is the same in every numpy.
    return np.random.PCG64(0).random_raw(size // 8).view(np.uint8)


def drop_noise() -> None:
    """Free the noise, which grows with the longest request, until it is next needed."""
    _noise.cache_clear()


def _poison(itemsize: int) -> int:
    return int.from_bytes(bytes([POISON]) * itemsize, signed=True)


class _Host:
    noise = staticmethod(_noise)
    strided = staticmethod(as_strided)

    def fetch(self, flags: list[Any]) -> list[Any]:
        return flags

    def pool(self, cache: KVCache, layer: int, part: str) -> Any:
        return cache.memory.array(layer, part)

    def words(self, array: Any) -> Any:
        return array.view(f"i{math.gcd(array.shape[-1], 8)}")

    def poison(self, like: Any) -> Any:
        return _poison(like.itemsize)

    def table(self, blocks: Any) -> Any:
        return np.asarray(blocks, np.int64)

    def finish(self) -> None:
        pass


class _Gpu:
    def __init__(self, device: str) -> None:
        import torch

        self._torch, self._device = torch, device
        self._types = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        self._poisons = {
            size: torch.tensor(_poison(size), dtype=kind, device=device)
            for size, kind in self._types.items()
        }
        self._noise = torch.empty(0)

    def noise(self, size: int) -> Any:
        noise = self._noise
        if len(noise) < size:
            self._noise = noise = self._torch.from_numpy(_noise(size)).to(self._device)
        return noise

    def strided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return array.as_strided(shape, strides)

    def fetch(self, flags: list[Any]) -> list[Any]:
        return self._torch.stack(flags).tolist()

    def pool(self, cache: KVCache, layer: int, part: str) -> Any:
        """The same view as `Memory.array`: bytes, as [blocks, rows, heads, row]."""
        group = cache.spec.group_of[layer]
        tensor = getattr(cache, part)[cache.spec.held_layers.index(layer)]
        if part.endswith("_scale"):
            tensor = tensor.unsqueeze(-1)
        tensor = tensor.view(self._torch.uint8)
        if group.mla:
            return tensor.unsqueeze(2)
        return tensor.transpose(1, 2) if group.layout == "HND" else tensor

    def words(self, array: Any) -> Any:
        return array.view(self._types[math.gcd(array.shape[-1], 8)])

    def poison(self, like: Any) -> Any:
        return self._poisons[like.itemsize]

    def table(self, blocks: Any) -> Any:
        return self._torch.tensor(np.asarray(blocks, np.int64), device=self._device)

    def finish(self) -> None:
        self._torch.cuda.current_stream(self._device).synchronize()
