"""`paged_attention` over random blocks: prefill as in Llama 2 13B, decode as in Llama 3 8B."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from kvxfer import kernels
from kvxfer.bench.kernels import peers
from kvxfer.bench.kernels.case import OURS, Case, Settings, Step, close, label

_DIM = 128
# Queries and contexts.
_BATCHES = [
    ([64], [64]),
    ([128], [128]),
    ([64] * 8, [64] * 8),
    ([128] * 8, [128] * 8),
    ([64, 32, 16], [128, 256, 64]),
    ([1024], [1024]),
]


def cases(settings: Settings) -> Iterator[Case]:
    for queries, contexts in _BATCHES[::4] if settings.quick else _BATCHES:
        yield _case(settings, "attention", queries, contexts, heads=40, kv_heads=40)


def decode_cases(settings: Settings) -> Iterator[Case]:
    for requests, context in [(1, 512)] if settings.quick else [(1, 8192), (8, 2048), (32, 1024)]:
        yield _case(settings, "decode", [1] * requests, [context] * requests, heads=32, kv_heads=8)


def _case(
    settings: Settings,
    name: str,
    queries: list[int],
    contexts: list[int],
    heads: int,
    kv_heads: int,
) -> Case:
    layers, block = settings.layers, settings.page_len or 8
    counts = [-(-context // block) for context in contexts]
    blocks = max(sum(counts), (512 if settings.quick else 8192) // block)
    q = settings.random(layers, sum(queries), heads, _DIM, default=torch.half)
    pools = settings.random(layers, blocks, 2, block, kv_heads, _DIM, default=torch.half)
    pages = torch.randperm(blocks, device=settings.device)[: sum(counts)].int()
    starts, tables = settings.indptr(queries), list(pages.split(counts))
    batch = starts, pad_sequence(tables, batch_first=True), settings.int32(contexts)
    masks = [
        torch.ones(n, context, dtype=torch.bool, device=settings.device).tril(context - n)
        for n, context in zip(queries, contexts, strict=True)
    ]

    def gathered(layer: int) -> list[Tensor]:
        """Each request's `[2, heads, context, dim]`."""
        return [
            pools[layer][table].permute(1, 3, 0, 2, 4).flatten(2, 3)[:, :, :context]
            for table, context in zip(tables, contexts, strict=True)
        ]

    def plain(layer: int, dtype: torch.dtype = q[0].dtype) -> Tensor:
        caches = [kv.to(dtype) for kv in gathered(layer)]
        parts = zip(q[layer].transpose(0, 1).split(queries, 1), caches, masks, strict=True)
        out = [
            scaled_dot_product_attention(
                own[None].to(dtype), kv[:1], kv[1:], mask, enable_gqa=heads != kv_heads
            )[0]
            for own, kv, mask in parts
        ]
        return torch.cat(out, dim=1).transpose(0, 1)

    expected = plain(0, torch.float32)
    packed = [_pack(*pool.unbind(1)) for pool in pools]
    steps: dict[str, Step] = {
        OURS: lambda i: kernels.paged_attention(q[i], pools[i][:, 0], pools[i][:, 1], *batch),
        "kvxfer, packed": lambda i: kernels.paged_attention(
            q[i], *packed[i], *batch, None, "packed"
        ),
    }
    if flashinfer := peers.flashinfer(settings):
        last = settings.int32([(context - 1) % block + 1 for context in contexts])
        table = starts, settings.indptr(counts), pages, last
        hopper = torch.cuda.get_device_capability(settings.device) == (9, 0)
        for backend in ["fa2", "fa3"] if hopper else ["fa2"]:
            steps[f"flashinfer {backend}"] = _flashinfer(flashinfer, backend, table, q, pools)
    if queries == contexts:
        steps["contiguous sdpa"] = _contiguous(
            q, [torch.stack(gathered(i), 1) for i in range(layers)]
        )
    steps["torch"] = plain

    moved = 2 * q[0].nbytes + sum(contexts) * pools[0][0, :, 0].nbytes
    shape = label(queries) + ("" if queries == contexts else f" of {label(contexts)}")
    return Case(
        name,
        shape,
        moved,
        layers,
        steps,
        lambda step: close(step(0).reshape(expected.shape), expected),
    )


def _pack(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    k = k.unflatten(3, (-1, 16 // k.itemsize))
    return k.permute(0, 2, 3, 1, 4).contiguous(), v.permute(0, 2, 3, 1).contiguous()


def _flashinfer(
    flashinfer: Any, backend: str, table: tuple[Tensor, ...], q: list[Tensor], pools: list[Tensor]
) -> Step:
    """Its plan is made on the host, once for all layers, and is not timed."""
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device=q[0].device)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
    heads, (block, kv_heads) = q[0].shape[1], pools[0].shape[2:4]
    wrapper.plan(*table, heads, kv_heads, _DIM, block, causal=True, q_data_type=q[0].dtype)
    return lambda i: wrapper.run(q[i], pools[i])


def _contiguous(q: list[Tensor], kv: list[Tensor]) -> Step:
    """Torch's attention on K and V that need no gathering, `[2, requests, heads, context, dim]`."""

    def step(i: int) -> Tensor:
        queries = q[i].unflatten(0, (kv[i].shape[1], -1)).transpose(1, 2)
        keys, values = kv[i]
        return scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2)

    return step
