"""Rotary position embedding, alone or fused with the store of K and V."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kvxfer.kernels import _checks, _twins
from kvxfer.kernels._launch import C_TYPES, in_order, index_types, prepare, vector_length
from kvxfer.kernels._operator import Operator, Run, nothing, on_cpu
from kvxfer.kernels._views import Fused, rows_and_pool, slots


def rope(
    q: Tensor, k: Tensor, cos_sin_cache: Tensor, positions: Tensor, is_neox: bool = True
) -> None:
    """Rotate `q` and `k`, each `[tokens, heads, dim]`, in place.

    `cos_sin_cache` is `[positions, rotary_dim]`, cosines then sines, and the first `rotary_dim`
    elements of each head turn. NeoX style pairs element i with `i + rotary_dim / 2`; otherwise
    neighbours pair. The arithmetic is float32. A negative position is padding.
    """
    _rope((positions, cos_sin_cache, q, k), (is_neox,))


def rope_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    indices: Tensor,
    is_neox: bool = True,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """`rope`, then `store_cache` of the rotated `k` and of `v`, in one launch.

    A row whose index is negative is padding: it is not rotated, and its position is not looked
    up. A row whose index or position is out of range is left alone too, and counted.

    The caches have the dtype of `k`, or an fp8 one. Then they get `k / k_scale` and `v / v_scale`,
    clamped to the largest finite value. A scale is a positive number (1 by default), or a float32
    tensor with one element or one for each KV head.
    """
    tensors = positions, indices, cos_sin_cache, q, k, v, k_cache, v_cache
    if k_scale is None and v_scale is None:
        _rope_store(tensors, (is_neox, False), (1.0, 1.0))
    elif isinstance(k_scale, Tensor) or isinstance(v_scale, Tensor):
        scales = _scale_tensor("k_scale", k_scale, k), _scale_tensor("v_scale", v_scale, k)
        _rope_store_scaled((*scales, *tensors), (is_neox,))
    else:
        numbers = _checks.scale("k_scale", k_scale), _checks.scale("v_scale", v_scale)
        _rope_store(tensors, (is_neox, True), numbers)


def _scale_tensor(name: str, scale: float | Tensor | None, like: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return scale
    return like.new_full((), _checks.scale(name, scale), dtype=torch.float32)


def _check_rotation(positions: Tensor, cos_sin_cache: Tensor, q: Tensor, k: Tensor) -> None:
    _checks.shape("q", q, "tokens", "heads", "dim")
    tokens, _, dim = q.shape
    _checks.shape("k", k, tokens, "kv_heads", dim)
    _checks.dtype("q", q, _checks.FLOATS)
    _checks.same_dtype("k", k, "q", q)
    _checks.index("positions", positions, tokens)
    _checks.shape("cos_sin_cache", cos_sin_cache, "positions", "rotary_dim")
    _checks.dtype("cos_sin_cache", cos_sin_cache, _checks.FLOATS)
    rotary_dim = cos_sin_cache.shape[1]
    if rotary_dim % 2 or not 0 < rotary_dim <= dim:
        raise ValueError(
            f"cos_sin_cache must have an even width from 2 to the head size {dim}, not {rotary_dim}"
        )


def _plan_rope(
    positions: Tensor, cos_sin_cache: Tensor, q: Tensor, k: Tensor, is_neox: bool, *, alignment: int
) -> Run:
    _check_rotation(positions, cos_sin_cache, q, k)
    if q.is_cpu:
        return on_cpu(functools.partial(_twins.rope, is_neox=is_neox))
    return _launch([], {"positions": positions}, cos_sin_cache, [q, k], is_neox, alignment)


def _plan_rope_store(
    tensors: Fused, is_neox: bool, scaled: bool, *, alignment: int, scales: Sequence[Tensor] = ()
) -> Run:
    positions, indices, cos_sin_cache, q, k, v, k_cache, v_cache = tensors
    _check_rotation(positions, cos_sin_cache, q, k)
    _checks.shape("v", v, *k.shape)
    _checks.same_dtype("v", v, "k", k)
    _checks.index("indices", indices, len(k))
    _, k_pool = rows_and_pool("k", k, k_cache)
    _, v_pool = rows_and_pool("v", v, v_cache)
    _checks.shape("v_cache", v_cache, *k_cache.shape)
    _checks.dtype("k_cache", k_cache, [k.dtype, *_checks.FP8])
    _checks.same_dtype("v_cache", v_cache, "k_cache", k_cache)
    if scaled:
        _checks.scaled_cache(k_cache)
    for name, scale in zip(("k_scale", "v_scale"), scales, strict=False):
        _checks.dtype(name, scale, [torch.float32])
        if scale.numel() != 1:
            _checks.shape(name, scale, k.shape[1])
    if q.is_cpu:
        twin = functools.partial(_twins.rope_store, is_neox=is_neox)
        return on_cpu((lambda *args: twin(Fused(*args[2:]), *args[:2])) if scales else twin)
    indexes = {"positions": positions, "indices": indices}
    return _launch(scales, indexes, cos_sin_cache, [q, k, v, k_pool, v_pool], is_neox, alignment)


def _plan_rope_store_scaled(
    k_scale: Tensor, v_scale: Tensor, tensors: Fused, is_neox: bool, *, alignment: int
) -> Run:
    return _plan_rope_store(tensors, is_neox, True, alignment=alignment, scales=(k_scale, v_scale))


def _launch(
    scales: Sequence[Tensor],
    indexes: dict[str, Tensor],
    table: Tensor,
    views: Sequence[Tensor],
    is_neox: bool,
    alignment: int,
) -> Run:
    """Launch rope.cu, in which a thread handles two vectors of one head."""
    q, k, last = views[0], views[1], views[-1]
    (tokens, q_heads, dim), kv_heads, rotary_dim = q.shape, k.shape[1], table.shape[1]
    store = "indices" in indexes
    length = math.gcd(vector_length(alignment, *views), rotary_dim // 2)
    work = tokens * (q_heads + kv_heads * (2 if store else 1))
    work *= -(-(dim if store else rotary_dim) // (2 * length))
    if work == 0:
        return nothing
    defines = index_types(**indexes) | {
        "ELEMENT_T": C_TYPES[q.dtype],
        "TABLE_T": C_TYPES[table.dtype],
        "CACHE_T": C_TYPES[last.dtype],
        "Q_HEADS": q_heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "ROTARY_DIM": rotary_dim,
        "NEOX": bool(is_neox),
        "VECTOR": length,
        "TABLE_VECTOR": math.gcd(vector_length(alignment, table), length),
        "STORE": store,
        "SCALE_TENSORS": bool(scales),
        "PAGE_SIZE": last.shape[1] if store else 1,
    }
    constants = [scale.stride(0) if scale.numel() > 1 else 0 for scale in scales]
    constants += [index.stride(0) for index in indexes.values()]
    constants += [stride for view in (table, *views) for stride in view.stride()]
    threads = 128 if store else 64
    return prepare(
        q.device,
        "rope",
        defines,
        blocks=-(-work // threads),
        threads=threads,
        addresses=in_order(len(scales) + len(indexes) + 1 + len(views)),
        constants=[*constants, tokens, len(table), slots(last) if store else 0],
    )


_WRITES = ["q", "k", "k_cache", "v_cache"]
_rope = Operator("rope", _plan_rope, data_from="cos_sin_cache", writes=["q", "k"])
_rope_store = Operator(
    "rope_store",
    _plan_rope_store,
    data_from="cos_sin_cache",
    writes=_WRITES,
    floats=["k_scale", "v_scale"],
)
_rope_store_scaled = Operator(
    "rope_store_scaled", _plan_rope_store_scaled, data_from="cos_sin_cache", writes=_WRITES
)
