"""Copy rows of K and V into a cache: by slot, or by position in a request's pages."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from kvxfer.kernels import _checks, _twins
from kvxfer.kernels._launch import in_order, index_types, prepare, vector_length
from kvxfer.kernels._operator import Operator, Run, nothing, on_cpu
from kvxfer.kernels._views import Pages, rows_and_pool, slots, token_major

_THREADS = 128


def store_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor) -> None:
    """Write `k[i]` and `v[i]` to slot `indices[i]` of their caches.

    `k` and `v` are `[tokens, heads, dim]` or flat `[tokens, width]`, of any dtype, and may differ
    in width. A cache is `[slots, heads, dim]`, `[slots, width]`, or `[blocks, tokens, heads, dim]`,
    where slot is `block * tokens + token`; pass an HND pool as `pool.transpose(1, 2)`. A negative
    index is padding. No two rows may name one slot.
    """
    _store((indices, k, v, k_cache, v_cache))


def append_paged_kv_cache(
    k: Tensor,
    v: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | Sequence[Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Write `k[i]` and `v[i]` as token `positions[i]` of request `batch_indices[i]`.

    `k` and `v` are `[tokens, heads, dim]`. The cache is a (K, V) pair, each `[pages, page_size,
    heads, dim]` for "NHD" or `[pages, heads, page_size, dim]` for "HND", or one tensor with those
    two stacked on axis 1. Request r owns the pages `kv_indices[kv_indptr[r]:kv_indptr[r + 1]]`,
    and a position beyond them is out of range. A negative batch index is padding. As in
    FlashInfer, the values of `kv_last_page_len` do not matter here.
    """
    rest = batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len, k, v
    if isinstance(paged_kv_cache, Tensor):
        _append_stacked((*rest, paged_kv_cache), (kv_layout,))
    elif isinstance(paged_kv_cache, tuple | list) and len(paged_kv_cache) == 2:
        _append_pair((*rest, *paged_kv_cache), (kv_layout,))
    else:
        raise ValueError("paged_kv_cache must be one tensor or a (K, V) pair")


def append_paged_mla_kv_cache(
    ckv: Tensor,
    kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`append_paged_kv_cache` for MLA's latent `ckv` and rotary key `kpe`, each `[tokens, width]`.

    The caches are `[pages, page_size, width]`, and may be two slices of one tensor.
    """
    tables = batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len
    _append_mla((*tables, ckv, kpe, ckv_cache, kpe_cache))


def _plan_store(
    indices: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *, alignment: int
) -> Run:
    k, k_pool = rows_and_pool("k", k, k_cache)
    v, v_pool = rows_and_pool("v", v, v_cache)
    _checks.shape("v", v, len(k), "heads", "dim")
    _checks.same_dtype("k_cache", k_cache, "k", k)
    _checks.same_dtype("v_cache", v_cache, "v", v)
    _checks.index("indices", indices, len(k))
    if slots(v_pool) != slots(k_pool):
        raise ValueError(f"v_cache has {slots(v_pool)} slots, but k_cache has {slots(k_pool)}")
    if k.is_cpu:
        return on_cpu(_twins.store)
    return _copy({"indices": indices}, [], (k, v), (k_pool, v_pool), alignment)


def _plan_append_pair(
    tables: Pages,
    k: Tensor,
    v: Tensor,
    paged_k_cache: Tensor,
    paged_v_cache: Tensor,
    kv_layout: str,
    *,
    alignment: int,
    v_offset: int | None = None,
) -> Run:
    _checks.one_of("kv_layout", kv_layout, "NHD", "HND")
    _checks.shape("k", k, "tokens", "heads", "dim")
    _checks.shape("v", v, len(k), "heads", "dim")
    pages: int | str = "pages"
    page_size: int | str = "page_size"
    for part, rows, cache in ("K", k, paged_k_cache), ("V", v, paged_v_cache):
        name, (_, heads, dim) = f"paged_kv_cache's {part}", rows.shape
        middle = (page_size, heads) if kv_layout == "NHD" else (heads, page_size)
        _checks.shape(name, cache, pages, *middle, dim)
        _checks.same_dtype(name, cache, part.lower(), rows)
        pages, page_size = token_major(cache, kv_layout).shape[:2]
        _checks.positive(name, "a page size", page_size)
    pools = token_major(paged_k_cache, kv_layout), token_major(paged_v_cache, kv_layout)
    return _plan_append(tables, (k, v), pools, kv_layout, alignment, v_offset)


def _plan_append_stacked(
    tables: Pages, k: Tensor, v: Tensor, paged_kv_cache: Tensor, kv_layout: str, *, alignment: int
) -> Run:
    middle = ("heads", "page_size") if kv_layout == "HND" else ("page_size", "heads")
    _checks.shape("paged_kv_cache", paged_kv_cache, "pages", 2, *middle, "dim")
    v_offset = paged_kv_cache.stride(1) * paged_kv_cache.itemsize
    k_cache, v_cache = paged_kv_cache.unbind(1)
    alignment = math.gcd(alignment, v_offset)
    pair = _plan_append_pair(
        tables, k, v, k_cache, v_cache, kv_layout, alignment=alignment, v_offset=v_offset
    )
    if k.is_cpu:
        return on_cpu(lambda *tensors: pair((*tensors[:-1], *tensors[-1].unbind(1)), ()))
    return pair


def _plan_append_mla(
    tables: Pages, ckv: Tensor, kpe: Tensor, ckv_cache: Tensor, kpe_cache: Tensor, *, alignment: int
) -> Run:
    _checks.shape("ckv", ckv, "tokens", "width")
    _checks.shape("kpe", kpe, len(ckv), "width")
    _checks.shape("ckv_cache", ckv_cache, "pages", "page_size", ckv.shape[1])
    _checks.shape("kpe_cache", kpe_cache, *ckv_cache.shape[:2], kpe.shape[1])
    _checks.positive("ckv_cache", "a page size", ckv_cache.shape[1])
    _checks.same_dtype("ckv_cache", ckv_cache, "ckv", ckv)
    _checks.same_dtype("kpe_cache", kpe_cache, "kpe", kpe)
    rows = ckv.unsqueeze(1), kpe.unsqueeze(1)
    pools = ckv_cache.unsqueeze(2), kpe_cache.unsqueeze(2)
    return _plan_append(tables, rows, pools, "NHD", alignment)


def _plan_append(
    tables: Pages,
    rows: Sequence[Tensor],
    pools: Sequence[Tensor],
    layout: str,
    alignment: int,
    v_offset: int | None = None,
) -> Run:
    _checks.index("batch_indices", tables.batch_indices, len(rows[0]))
    _checks.index("positions", tables.positions, len(rows[0]))
    _checks.index("kv_indices", tables.kv_indices, "pages")
    requests = _checks.indptr("kv_indptr", tables.kv_indptr)
    _checks.index("kv_last_page_len", tables.kv_last_page_len, requests)
    if tables.positions.is_cpu:
        return on_cpu(functools.partial(_twins.append, layout=layout))
    limits = [requests, len(tables.kv_indices)]
    return _copy(tables._asdict(), limits, rows, pools, alignment, v_offset)


def _copy(
    indexes: dict[str, Tensor],
    limits: list[int],
    rows: Sequence[Tensor],
    pools: Sequence[Tensor],
    alignment: int,
    v_offset: int | None = None,
) -> Run:
    """Launch store.cu, in which a thread moves one vector of K and one of V.

    With `v_offset`, the call has one cache tensor, and V's pool starts that many bytes into it:
    slicing it at each call would cost more than the launch.
    """
    defines = index_types(**indexes) | {"APPEND": bool(limits)}
    constants = [*(index.stride(0) for index in indexes.values()), *limits]
    constants += [len(rows[0]), slots(pools[0])]
    per_row = 0
    for part, source, pool in zip("KV", rows, pools, strict=True):
        _, page_size, heads, dim = pool.shape
        length = vector_length(alignment, source, pool)
        defines |= {
            f"{part}_BYTES": length * pool.itemsize,
            f"{part}_HEADS": heads if dim else 0,
            f"{part}_VECTORS": max(1, dim // length),
            f"{part}_PAGE_SIZE": page_size,
        }
        for view in source, pool:
            *outer, inner = (stride * view.itemsize for stride in view.stride())
            constants += [*outer, inner * length]
        per_row = max(per_row, heads * dim // length)
    work = len(rows[0]) * per_row
    if work == 0:
        return nothing
    addresses = in_order(len(indexes) + 4)
    if v_offset is not None:
        addresses[-1] = len(addresses) - 2, v_offset
    return prepare(
        rows[0].device,
        "store",
        defines,
        blocks=-(-work // _THREADS),
        threads=_THREADS,
        addresses=addresses,
        constants=constants,
    )


_store = Operator("store_cache", _plan_store, data_from="k", writes=["k_cache", "v_cache"])
_append_pair = Operator(
    "append_pair", _plan_append_pair, data_from="k", writes=["paged_k_cache", "paged_v_cache"]
)
_append_stacked = Operator(
    "append_stacked", _plan_append_stacked, data_from="k", writes=["paged_kv_cache"]
)
_append_mla = Operator(
    "append_mla", _plan_append_mla, data_from="ckv", writes=["ckv_cache", "kpe_cache"]
)
