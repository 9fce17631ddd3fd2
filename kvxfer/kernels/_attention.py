"""Causal attention straight from a paged cache."""

import functools
import math

import torch
from torch import Tensor

from kvxfer.kernels import _checks, _twins
from kvxfer.kernels._launch import C_TYPES, describe, in_order, index_types, prepare, vector_length
from kvxfer.kernels._operator import Operator, Run, nothing, on_cpu
from kvxfer.kernels._views import token_major

_MAX_HEAD_DIM = 256
_THREADS = 128
_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 256  # at least


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_query_lens: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    scale: float | None = None,
    layout: str = "NHD",
) -> Tensor:
    """Return causal attention of `q`, `[tokens, heads, dim]`, over each request's cached context.

    Request r has the queries `q[cu_query_lens[r]:cu_query_lens[r + 1]]`. They are the last of its
    `context_lens[r]` tokens, whose K and V must already be in the blocks `block_tables[r]`. Query
    head h reads KV head `h // (heads // kv_heads)`, and `scale` defaults to `dim ** -0.5`. A query
    with no key to see, or of no request, gives zeros. A block out of range reads as zeros.

    The caches have the dtype of `q`: float16, bfloat16 or float32. By `layout`, they are

    - "NHD": `[blocks, tokens, kv_heads, dim]`;
    - "HND": `[blocks, kv_heads, tokens, dim]`;
    - "packed": K `[blocks, kv_heads, dim / x, tokens, x]`, where x elements make 16 bytes, and
      V `[blocks, kv_heads, dim, tokens]`.
    """
    if not isinstance(q, Tensor) or q.ndim != 3 or not 0 < q.shape[2] <= _MAX_HEAD_DIM:
        raise ValueError(f"q must be a tensor [tokens, heads, dim], with dim up to {_MAX_HEAD_DIM}")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    out = q.new_empty(q.shape)
    _attention(
        (cu_query_lens, block_tables, context_lens, q, k_cache, v_cache, out),
        (layout,),
        (q.shape[2] ** -0.5 if scale is None else scale,),
    )
    return out


def _check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor, layout: str) -> Tensor:
    """Return V as `[blocks, tokens, kv_heads, dim]`."""
    _checks.one_of("layout", layout, "NHD", "HND", "packed")
    _checks.dtype("q", q, _checks.FLOATS)
    _checks.same_dtype("k_cache", k_cache, "q", q)
    _checks.same_dtype("v_cache", v_cache, "q", q)
    _, heads, dim = q.shape
    if layout == "packed":
        x = 16 // q.itemsize
        if dim % x:
            raise ValueError(f"q must have a multiple of {x} as its head size for a packed cache")
        _checks.shape("k_cache", k_cache, "blocks", "kv_heads", dim // x, "tokens", x)
        _checks.shape("v_cache", v_cache, *k_cache.shape[:2], dim, k_cache.shape[3])
        v_pool = v_cache.permute(0, 3, 1, 2)
    else:
        middle = ("tokens", "kv_heads") if layout == "NHD" else ("kv_heads", "tokens")
        _checks.shape("k_cache", k_cache, "blocks", *middle, dim)
        _checks.shape("v_cache", v_cache, *k_cache.shape)
        v_pool = token_major(v_cache, layout)
    _checks.positive("k_cache", "a block size and a number of heads", *v_pool.shape[1:3])
    if heads % v_pool.shape[2]:
        raise ValueError(f"q has {heads} heads, not a multiple of k_cache's {v_pool.shape[2]}")
    return v_pool


def _plan_attention(
    cu_query_lens: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    out: Tensor,
    layout: str,
    *,
    alignment: int,
) -> Run:
    v_pool = _check_caches(q, k_cache, v_cache, layout)
    requests = _checks.indptr("cu_query_lens", cu_query_lens)
    _checks.index("block_tables", block_tables, requests, "blocks")
    _checks.index("context_lens", context_lens, requests)
    if q.numel() == 0:
        return nothing
    if q.is_cpu:
        return on_cpu(functools.partial(_twins.attention, layout=layout))

    tokens, heads, dim = q.shape
    blocks, block_size, kv_heads, _ = v_pool.shape
    group, x = heads // kv_heads, 16 // q.itemsize
    if layout == "packed":
        k_view = k_cache.permute(0, 3, 1, 2, 4)
        k_strides = list(k_view.stride())
    else:
        k_view = token_major(k_cache, layout)
        k_strides = [*k_view.stride()[:3], x * k_view.stride(3), k_view.stride(3)]
    indexes = index_types(
        cu_query_lens=cu_query_lens, block_tables=block_tables, context_lens=context_lens
    )
    defines = indexes | {
        "ELEMENT_T": C_TYPES[q.dtype],
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "BLOCK_SIZE": block_size,
    }
    longest_context = min(block_tables.shape[1] * block_size, 2**30)
    # Tensor cores take 16-bit elements, fetched eight at a time.
    if vector_length(alignment, q, k_view, v_cache) == 8:
        name, rows, gpu = "attention", 64, describe(q.device)
        stages = 3 if dim <= 128 else 2
        shared_bytes = (1 + stages) * math.ceil(dim / 64) * 64 * 128
        # A few queries over long contexts would leave most of the GPU idle.
        busy = kv_heads * max(math.ceil(tokens * group / rows), min(requests, tokens))
        room = 3 * gpu.multiprocessors // busy
        splits = max(1, min(room, longest_context // _KEYS_PER_SPLIT, _MAX_SPLITS))
        defines |= {
            "PACKED": layout == "packed",
            "STAGES": stages,
            "WGMMA": gpu.arch == 90,
            "SPLIT": splits > 1,
        }
    else:
        name, rows, shared_bytes, splits = "attention_scalar", _THREADS // 32, 0, 1
    # Lengths are on the device, so allow for each request, and the padding at both ends, to
    # finish with a tile of one row.
    tiles = min(tokens * group, (tokens * group + (requests + 2) * (rows - 1)) // rows)
    attend = prepare(
        q.device,
        name,
        defines,
        blocks=tiles * splits * kv_heads,
        threads=_THREADS,
        shared_bytes=shared_bytes,
        addresses=in_order(7),
        constants=[
            *(*cu_query_lens.stride(), *block_tables.stride(), *context_lens.stride()),
            *(*q.stride(), *k_strides, *v_pool.stride(), *out.stride()),
            *(tokens, requests, blocks, longest_context, splits),
        ],
    )
    return attend if splits == 1 else _then_merge(attend, out, splits)


def _then_merge(attend: Run, out: Tensor, splits: int) -> Run:
    (tokens, heads, dim), device = out.shape, out.device
    merge = prepare(
        device,
        "merge",
        {"ELEMENT_T": C_TYPES[out.dtype], "DIM": dim},
        blocks=tokens * heads,
        threads=32 * math.ceil(dim / 32),
        addresses=in_order(2),
        constants=[splits],
    )

    def run(tensors: tuple[Tensor, ...], floats: tuple[float, ...]) -> None:
        partials = torch.empty(tokens, heads, splits, 2 + dim, dtype=torch.float32, device=device)
        attend((*tensors[:-1], partials), floats)
        merge((partials, tensors[-1]), ())

    return run


_attention = Operator(
    "paged_attention", _plan_attention, data_from="q", writes=["out"], floats=["scale"]
)
