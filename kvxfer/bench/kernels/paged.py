"""A batch of requests in scattered blocks, and the ways to compute its attention."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from kvxfer import kernels
from kvxfer.bench.kernels.case import Settings, Step, close, label

_BEYOND_L2 = 384 << 20  # layers that read so many bytes between them are enough
_QUERIES_AT_ONCE = 1024  # in plain torch, which may hold all their scores


class Model(NamedTuple):
    heads: int
    kv_heads: int
    dtype: torch.dtype
    block_size: int


class PagedBatch:
    """Each layer has its own `q`, and a pool `[blocks, 2, tokens, kv_heads, dim]`."""

    def __init__(
        self,
        settings: Settings,
        model: Model,
        queries: list[int],
        contexts: list[int],
        window: int | None = None,
    ) -> None:
        self.settings, self.queries, self.contexts = settings, queries, contexts
        self.window = window
        self.block_size = block = settings.page_len or model.block_size
        q_shape = sum(queries), model.heads, settings.head_dim
        row = model.kv_heads, settings.head_dim
        itemsize = (settings.dtype or model.dtype).itemsize
        self.q_bytes = 2 * itemsize * q_shape[0] * q_shape[1] * q_shape[2]  # read, and written
        self.token_bytes = 2 * itemsize * row[0] * row[1]
        seen = (min(n + (window or c) - 1, c) for n, c in zip(queries, contexts, strict=True))
        self.bytes = self.q_bytes + sum(seen) * self.token_bytes
        self.layers = min(settings.layers, -(-_BEYOND_L2 // self.bytes))

        counts = [-(-context // block) for context in contexts]
        blocks = max(sum(counts), (512 if settings.quick else 8192) // block)
        self.q = settings.random(self.layers, *q_shape, default=model.dtype)
        self.pools = settings.random(self.layers, blocks, 2, block, *row, default=model.dtype)
        pages = torch.randperm(blocks, device=settings.device)[: sum(counts)].int()
        self.tables = list(pages.split(counts))
        table = pad_sequence(self.tables, batch_first=True)
        self.indexes = settings.indptr(queries), table, settings.int32(contexts)
        self.shape = label(queries) + ("" if queries == contexts else f" of {label(contexts)}")

    def ours(self, pools: list[Tensor] | None = None, **options: Any) -> Step:
        caches = [pool.unbind(1) for pool in pools or self.pools]
        return self._ours(caches, options)

    def ours_packed(self) -> Step:
        caches = []
        for k, v in (pool.unbind(1) for pool in self.pools):
            k = k.unflatten(3, (-1, 16 // k.itemsize)).permute(0, 2, 3, 1, 4)
            caches.append((k.contiguous(), v.permute(0, 2, 3, 1).contiguous()))
        return self._ours(caches, {"layout": "packed"})

    def _ours(self, caches: list[Any], options: dict[str, Any]) -> Step:
        return lambda i: kernels.paged_attention(
            self.q[i], caches[i][0], caches[i][1], *self.indexes, **options
        )

    def plain(self, window: int | None = None, dtype: torch.dtype | None = None) -> Step:
        """Plain torch, which gathers each request's K and V."""
        dtype = dtype or self.q[0].dtype
        pieces = [
            list(self._pieces(*x, window)) for x in zip(self.queries, self.contexts, strict=True)
        ]

        def step(i: int) -> Tensor:
            out, queries = [], self.q[i].to(dtype).transpose(0, 1)[None].split(self.queries, 2)
            for q, kv, own in zip(queries, self._gathered(i), pieces, strict=True):
                k, v = kv.to(dtype).chunk(2)
                out += [_attend(q[:, :, a], k[:, :, b], v[:, :, b], mask) for a, b, mask in own]
            return torch.cat(out, dim=2)[0].transpose(0, 1)

        return step

    def _pieces(
        self, queries: int, context: int, window: int | None
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some of a request's queries, the keys that they see, and which of them each sees."""
        reach = window or context
        for first in range(0, queries, _QUERIES_AT_ONCE):
            count, own = min(queries - first, _QUERIES_AT_ONCE), context - queries + first
            keys = slice(max(own + 1 - reach, 0), own + count)
            mask = self.q[0].new_ones((count, keys.stop - keys.start), dtype=torch.bool)
            own -= keys.start
            yield slice(first, first + count), keys, mask.tril(own).triu(own + 1 - reach)

    def _gathered(self, layer: int) -> Iterator[Tensor]:
        """Each request's `[2, kv_heads, context, dim]`."""
        for table, context in zip(self.tables, self.contexts, strict=True):
            yield self.pools[layer][table].permute(1, 3, 0, 2, 4).flatten(2, 3)[:, :, :context]

    def contiguous(self, *backends: SDPBackend) -> Step:
        """Torch on K and V that need no gathering, for requests that are all alike.

        It has no causal mask for several queries after a cached prefix.
        """
        kv = [torch.stack(list(self._gathered(i)), 1) for i in range(self.layers)]

        def step(i: int) -> Tensor:
            q = self.q[i].unflatten(0, (len(self.queries), -1)).transpose(1, 2)
            return _attend(q, kv[i][0], kv[i][1], is_causal=q.shape[2] > 1).transpose(1, 2)

        return sdpa_kernel(list(backends))(step) if backends else step

    def flashinfer(self, flashinfer: Any, *parts: tuple[str, slice]) -> Step:
        """One call for each part, which names a back end and some of the requests.

        Their plans are made on the host, once for all layers, and are not timed.
        """
        calls, settings, out = [], self.settings, [torch.empty_like(q) for q in self.q]
        (_, heads, dim), kv_heads = self.q[0].shape, self.pools[0].shape[3]
        for backend, part in parts:
            workspace = torch.zeros(512 << 20, dtype=torch.uint8, device=settings.device)
            call = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
            call.plan(
                settings.indptr(self.queries[part]),
                settings.indptr([len(table) for table in self.tables[part]]),
                torch.cat(self.tables[part]),
                settings.int32([(n - 1) % self.block_size + 1 for n in self.contexts[part]]),
                *(heads, kv_heads, dim, self.block_size),
                causal=True,
                q_data_type=self.q[0].dtype,
            )
            first = sum(self.queries[: part.start or 0])
            calls.append((call, slice(first, first + sum(self.queries[part]))))

        def step(i: int) -> Tensor:
            for call, rows in calls:
                call.run(self.q[i][rows], self.pools[i], out=out[i][rows])
            return out[i]

        return step


def matches(actual: Tensor, expected: Tensor) -> bool:
    """Long contexts give small results, which only a bound on the relative error can judge."""
    actual, bound = actual.reshape(expected.shape), max(torch.finfo(actual.dtype).eps, 1e-5)
    return close(actual, expected) and bool((actual - expected).norm() <= bound * expected.norm())


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=grouped)
