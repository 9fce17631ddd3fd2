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
