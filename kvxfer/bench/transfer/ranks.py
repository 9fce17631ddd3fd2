"""One rank of an instance of any shape, whose data follows from the model's coordinates."""

import gc
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvxfer import CacheSpec, KVCache, Transfer
from kvxfer.bench.transfer.own import Own
from kvxfer.cache.group import FP8, Group
from kvxfer.plan.convertible import static_scale


class Rank(Own):
    """For a spec with one group, in NHD or of states in parts.

    The order is `open_rank`, `join` at the sources, `draw`, then `expect_all`, `send_at` and
    `arrival` any number of times, and `check` at the destinations.
    """

    def open_rank(self, spec: CacheSpec, requests: int, tokens: int) -> Any:
        (self._group,) = spec.held_groups
        self.num_tokens, entries = tokens, self._group.entries(tokens)
        self.cache: KVCache = self.allocate(spec, requests * entries)
        order = np.random.default_rng().permutation(requests * entries).astype(np.int32)
        self.tables = dict(zip(map(str, range(requests)), order.reshape(requests, -1), strict=True))
        return self.start()

    def join(self, destinations: Sequence[str]) -> dict[str, Any]:
        """Return what `connect` says of a destination to which this rank sends."""
        self._destinations = destinations
        return max(map(self.connect, destinations), key=lambda about: bool(about["via"]))

    def draw(self) -> None:
        """Fill a source. A destination's new pool is all zeros."""
        for tensor, index, data in self._rows() if self.place.sending else ():
            tensor[index] = data
        if self.device != "cpu":
            import torch

            torch.cuda.synchronize()

    def expect_all(self, name: str) -> None:
        self.endpoint.finished()
        gc.freeze()
        self._expected = [
            self.endpoint.expect(f"{name}.{id}", table, self.num_tokens, timeout=self._timeout)
            for id, table in self.tables.items()
        ]

    def send_at(self, name: str, start: float) -> float:
        """Send with every layer ready, at a time that all sources share. Return when it began."""
        self.endpoint.finished()
        gc.freeze()
        time.sleep(max(start - time.monotonic(), 0))
        began, rest = time.monotonic(), {"num_tokens": self.num_tokens, "timeout": self._timeout}
        transfers: list[Transfer] = [
            self.endpoint.send(f"{name}.{id}", self._destinations, table, **rest)
            for id, table in self.tables.items()
        ]
        for layer in self.cache.spec.held_layers:
            self.endpoint.ready(layer, transfers)
        for transfer in transfers:
            transfer.wait()
        return began

    def arrival(self) -> tuple[float, int]:
        """Return when all had arrived, and their bytes."""
        self._settle()
        return time.monotonic(), sum(transfer.nbytes for transfer in self._expected)

    def check(self) -> str | None:
        right = all(tensor[index].equal(data) for tensor, index, data in self._rows())
        return None if right else "some rows are not what was sent"

    def _rows(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yield a tensor's bytes, the index of a request's rows in them, and what those must be."""
        import torch

        group, spec = self._group, self.cache.spec
        ranks, rank, interleave = group.context
        tokens = torch.arange(self.num_tokens, device=self.device)
        tokens = tokens[tokens // interleave % ranks == rank]
        rows = torch.arange(len(tokens), device=self.device)
        generator = torch.Generator(self.device).manual_seed(0)

        def noise(*shape: int) -> Any:
            return torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)

        for blocks in self.tables.values():
            table = torch.tensor(blocks, device=self.device).long()
            for layer in spec.held_layers:
                if group.state_parts:
                    shares = [noise(*part[:2])[_slice(part.heads)] for part in group.state_parts]
                    data = torch.cat([share.flatten() for share in shares])
                    yield self.cache.k[layer].view(torch.uint8), table[-1], data.view(torch.uint8)
                    continue
                index = table[rows // group.block_size], rows % group.block_size
                for part in group.parts:
                    whole = noise(self.num_tokens, group.num_kv_heads, group.width(part))
                    data = _stored(whole[tokens, _slice(group.heads)], spec, group, layer, part)
                    tensor = getattr(self.cache, part)[layer].view(torch.uint8)
                    yield tensor, index, data.view(torch.uint8).view(len(rows), *tensor.shape[2:])


def _slice(heads: range) -> slice:
    return slice(heads.start, heads.stop)


def _stored(values: Any, spec: CacheSpec, group: Group, layer: int, part: str) -> Any:
    import torch

    if group.dtype not in FP8:
        return values.contiguous()
    scales = [[static_scale(spec, layer, part, head)] for head in group.heads]
    return (values.float() / torch.tensor(scales, device=values.device)).to(
        getattr(torch, group.dtype)
    )
