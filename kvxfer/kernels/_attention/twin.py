"""Attention in plain torch, for CPU tensors. The arguments have been checked."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvxfer.kernels._counter import count_on_cpu
from kvxfer.kernels._views import Attention


def attention(tensors: Attention, scale: float, v_factor: float, layout: str, window: int) -> None:
    cu_query_lens, block_tables, context_lens, _, _, lse, q, _, _, out = tensors
    pools, scales = tensors.pools(layout), tensors.scales(layout)
    blocks, block_size = pools[1].shape[:2]
    bounds = cu_query_lens.clamp(0, len(q))
    fits = (context_lens >= 0) & (context_lens.long() <= block_tables.shape[1] * block_size)
    count_on_cpu(
        torch.cat([bounds != cu_query_lens, bounds.diff() < 0, ~fits & (bounds.diff() > 0)])
    )

    out.zero_()
    if lse is not None:
        lse.fill_(-torch.inf)
    starts, ends, contexts = bounds[:-1].tolist(), bounds[1:].tolist(), context_lens * fits
    for start, end, context, table in zip(
        starts, ends, contexts.tolist(), block_tables, strict=True
    ):
        start = max(start, end - context)  # earlier queries see no key
        if start >= end:
            continue
        reach = min(window or context, context)
        first_query = context - (end - start)
        first_key = max(first_query + 1 - reach, 0)
        pages = table[first_key // block_size : -(-context // block_size)].long()
        known = (pages >= 0) & (pages < blocks)
        count_on_cpu(~known)
        seen = slice(first_key % block_size, first_key % block_size + context - first_key)
        keys, values = (
            _read(pool, factors, pages, known)[:, :, seen]
            for pool, factors in zip(pools, scales, strict=True)
        )
        queries, own = q[start:end].transpose(0, 1)[None].float(), first_query - first_key
        visible = torch.ones(end - start, context - first_key, dtype=torch.bool)
        visible = visible.tril(own).triu(own + 1 - reach)
        result = scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        )
        out[start:end] = v_factor * result[0].transpose(0, 1)
        if lse is not None:
            scores = queries[0].unflatten(0, (keys.shape[1], -1)) @ keys[0, :, None].mT
            scores = (scale * scores).masked_fill(~visible, -torch.inf)
            lse[start:end] = scores.logsumexp(-1).flatten(0, 1).T


def _read(pool: Tensor, scales: Tensor | None, pages: Tensor, known: Tensor) -> Tensor:
    """Those pages in float32, as `[1, heads, tokens, dim]`."""
    rows = _gather(pool, pages, known).flatten(2)
    if scales is not None:
        rows *= _gather(scales, pages, known)[..., None]
    return rows.transpose(0, 1)[None]


def _gather(pool: Tensor, pages: Tensor, known: Tensor) -> Tensor:
    if known.all():
        return pool[pages].flatten(0, 1).float()
    gathered = torch.zeros(len(pages), *pool.shape[1:], dtype=torch.float32)
    gathered[known] = pool[pages[known]].float()
    return gathered.flatten(0, 1)
