"""Causal attention straight from a paged cache: the call, and the checks of its arguments."""

import functools
from numbers import Integral
from typing import Literal, overload

import torch
from torch import Tensor

from kvxfer.kernels import _checks
from kvxfer.kernels._attention import gpu, twin
from kvxfer.kernels._operator import Operator, Run, nothing, on_cpu
from kvxfer.kernels._views import Attention

_MAX_HEAD_DIM = 512


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_query_lens: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float | None = None,
    layout: str = "NHD",
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window: int | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_query_lens: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float | None = None,
    layout: str = "NHD",
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window: int | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_query_lens: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float | None = None,
    layout: str = "NHD",
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    window: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return causal attention of `q`, `[tokens, heads, dim]`, over each request's cached context.

    Request r has the queries `q[cu_query_lens[r]:cu_query_lens[r + 1]]`. They are the last of its
    `context_lens[r]` tokens, whose K and V must already be in the blocks `block_tables[r]`. Query
    head h reads KV head `h // (heads // kv_heads)`, and `scale` defaults to `dim ** -0.5`. A query
    with no key to see, or of no request, gives zeros. A block out of range reads as zeros.

    The result is `[tokens, heads, v_dim]`, in the dtype of `q`: float16, bfloat16 or float32. `dim`
    and `v_dim` may each be up to 512. By `layout`, the caches are

    - "NHD": K `[blocks, tokens, kv_heads, dim]`, and V the same with `v_dim`;
    - "HND": K `[blocks, kv_heads, tokens, dim]`, and V the same with `v_dim`;
    - "packed": K `[blocks, kv_heads, dim / x, tokens, x]`, where x elements make 16 bytes, and
      V `[blocks, kv_heads, v_dim, tokens]`.

    The caches have the dtype of `q`, or an fp8 one. Then they stand for `k_cache * k_scale` and
    `v_cache * v_scale`. A scale is a positive number, 1 by default. It may also be a float32 tensor
    with one such number, one for each KV head, or one for each token and KV head. That last is
    `[blocks, tokens, kv_heads]` for "NHD", and otherwise `[blocks, kv_heads, tokens]`.

    With `window=n`, a query sees itself and the n - 1 tokens before it. Slots and table entries
    that no query sees may hold anything.

    With `return_lse`, the result is a pair. Its second part is float32, `[tokens, heads]`: the
    natural logarithm of the sum of `exp(scale * q . k)` over the keys seen, and minus infinity if
    there are none. It lets you join the results of several parts of a context.
    """
    if not isinstance(q, Tensor) or q.ndim != 3 or not 0 < q.shape[2] <= _MAX_HEAD_DIM:
        raise ValueError(f"q must be a tensor [tokens, heads, dim], with dim up to {_MAX_HEAD_DIM}")
    if not isinstance(v_cache, Tensor) or v_cache.ndim != 4:
        raise ValueError("v_cache must be a tensor of four axes")
    if window is not None and (
        type(window) is bool or not isinstance(window, Integral) or window < 1
    ):
        raise ValueError(f"window must be an int of at least 1, not {window!r}")
    tokens, heads, dim = q.shape
    k_scales, k_number = _tensor_and_number("k_scale", k_scale)
    v_scales, v_number = _tensor_and_number("v_scale", v_scale)
    out = q.new_empty((tokens, heads, v_cache.shape[2 if layout == "packed" else 3]))
    lse = q.new_empty((tokens, heads), dtype=torch.float32) if return_lse else None
    indexes = cu_query_lens, block_tables, context_lens
    _attention(
        (*indexes, k_scales, v_scales, lse, q, k_cache, v_cache, out),
        (layout, int(window or 0), k_scale is not None or v_scale is not None),
        (_checks.scale("scale", scale, dim**-0.5) * k_number, v_number),
    )
    return out if lse is None else (out, lse)


def _tensor_and_number(name: str, scale: float | Tensor | None) -> tuple[Tensor | None, float]:
    return (scale, 1.0) if isinstance(scale, Tensor) else (None, _checks.scale(name, scale))


def _check_caches(tensors: Attention, layout: str) -> None:
    q, k_cache, v_cache = tensors.q, tensors.k_cache, tensors.v_cache
    _checks.one_of("layout", layout, "NHD", "HND", "packed")
    _checks.dtype("q", q, _checks.FLOATS)
    _checks.dtype("k_cache", k_cache, [q.dtype, *_checks.FP8])
    _checks.same_dtype("v_cache", v_cache, "k_cache", k_cache)
    _, heads, dim = q.shape
    if layout == "packed":
        x = 16 // k_cache.itemsize
        if dim % x:
            raise ValueError(f"q must have a multiple of {x} as its head size for a packed cache")
        _checks.shape("k_cache", k_cache, "blocks", "kv_heads", dim // x, "tokens", x)
        _checks.shape("v_cache", v_cache, *k_cache.shape[:2], "v_dim", k_cache.shape[3])
    else:
        middle = ("tokens", "kv_heads") if layout == "NHD" else ("kv_heads", "tokens")
        _checks.shape("k_cache", k_cache, "blocks", *middle, dim)
        _checks.shape("v_cache", v_cache, *k_cache.shape[:3], "v_dim")
    _, block_size, kv_heads, v_dim = tensors.pools(layout)[1].shape
    _checks.positive("k_cache", "a block size and a number of heads", block_size, kv_heads)
    if not 0 < v_dim <= _MAX_HEAD_DIM:
        raise ValueError(f"v_cache must have a head size from 1 to {_MAX_HEAD_DIM}, not {v_dim}")
    if heads % kv_heads:
        raise ValueError(f"q has {heads} heads, not a multiple of k_cache's {kv_heads}")


def _check_scales(tensors: Attention, layout: str) -> None:
    _checks.scaled_cache(tensors.k_cache)
    blocks, block_size, kv_heads, _ = tensors.pools(layout)[1].shape
    middle = (block_size, kv_heads) if layout == "NHD" else (kv_heads, block_size)
    for name, scale in ("k_scale", tensors.k_scale), ("v_scale", tensors.v_scale):
        if scale is not None:
            _checks.dtype(name, scale, [torch.float32])
            if scale.numel() != 1 and scale.shape not in [(kv_heads,), (blocks, *middle)]:
                raise ValueError(
                    f"{name} must have one element, shape [{kv_heads}] or shape "
                    f"{[blocks, *middle]}, not {list(scale.shape)}"
                )


def _plan(tensors: Attention, layout: str, window: int, scaled: bool, *, alignment: int) -> Run:
    _check_caches(tensors, layout)
    if scaled:
        _check_scales(tensors, layout)
    requests = _checks.indptr("cu_query_lens", tensors.cu_query_lens)
    _checks.index("block_tables", tensors.block_tables, requests, "blocks")
    _checks.index("context_lens", tensors.context_lens, requests)
    if tensors.q.numel() == 0:
        return nothing
    if tensors.q.is_cpu:
        return on_cpu(functools.partial(twin.attention, layout=layout, window=window))
    return gpu.plan(tensors, layout, window, alignment)


_attention = Operator(
    "paged_attention", _plan, data_from="q", writes=["lse", "out"], floats=["scale", "v_factor"]
)
