"""What kernels see: rows `[tokens, heads, dim]`, pools `[pages, tokens, heads, dim]`."""

import math
from typing import NamedTuple

from torch import Tensor


class Pages(NamedTuple):
    """The tables by which an append finds each row's slot."""

    batch_indices: Tensor
    positions: Tensor
    kv_indices: Tensor
    kv_indptr: Tensor
    kv_last_page_len: Tensor


class Fused(NamedTuple):
    """The tensors of `rope_store`."""

    positions: Tensor
    indices: Tensor
    cos_sin_cache: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor


class Attention(NamedTuple):
    """The tensors of `paged_attention`."""

    cu_query_lens: Tensor
    block_tables: Tensor
    context_lens: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    lse: Tensor | None
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    out: Tensor

    def pools(self, layout: str) -> tuple[Tensor, Tensor]:
        """K and V. Packed K has a head's elements in two axes."""
        if layout == "packed":
            return self.k_cache.permute(0, 3, 1, 2, 4), self.v_cache.permute(0, 3, 1, 2)
        return token_major(self.k_cache, layout), token_major(self.v_cache, layout)

    def scales(self, layout: str) -> list[Tensor | None]:
        """Those of K and V, each as `[blocks, tokens, kv_heads]`."""
        shape = self.pools(layout)[1].shape[:3]

        def expanded(scale: Tensor) -> Tensor:
            if not is_by_token(scale):
                return scale.reshape(-1).expand(shape)
            return scale if layout == "NHD" else scale.transpose(1, 2)

        return [None if x is None else expanded(x) for x in (self.k_scale, self.v_scale)]


def is_by_token(scale: Tensor | None) -> bool:
    return scale is not None and scale.ndim == 3 and scale.numel() != 1


def rows_and_pool(name: str, rows: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """View the argument `name` and its cache of slots in those forms. Either may be flat."""
    if rows.ndim not in (2, 3):
        raise ValueError(
            f"{name} must have shape [tokens, heads, dim] or [tokens, width], "
            f"not {list(rows.shape)}"
        )
    if cache.ndim in (2, 3, 4):
        pool = cache if cache.ndim == 4 else cache.unsqueeze(1)
        ours, theirs = rows.shape[1:], pool.shape[2:]
        head_shape = max(ours, theirs, (1, math.prod(ours)), key=len)
        flat = (math.prod(head_shape),)
        if ours in (head_shape, flat) and theirs in (head_shape, flat) and pool.shape[1] > 0:
            return (
                rows if rows.ndim == 3 else rows.unflatten(1, head_shape),
                pool if pool.ndim == 4 else pool.unflatten(2, head_shape),
            )
    raise ValueError(
        f"{name}_cache must be [slots, width], [slots, heads, dim] or [blocks, tokens, heads, dim] "
        f"with rows like those of {name}, {list(rows.shape[1:])}; its shape is {list(cache.shape)}"
    )


def slots(pool: Tensor) -> int:
    return pool.shape[0] * pool.shape[1]


def token_major(cache: Tensor, layout: str) -> Tensor:
    """View an NHD or HND cache as a pool."""
    return cache.transpose(1, 2) if layout == "HND" else cache
