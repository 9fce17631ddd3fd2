"""The kernels that fill a cache, in plain torch, for CPU tensors. Arguments have been checked."""

import torch
from torch import Tensor

from kvxfer.kernels import _checks
from kvxfer.kernels._counter import count_on_cpu
from kvxfer.kernels._views import Fused, Pages, rows_and_pool, slots, token_major


def store(indices: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    parts = rows_and_pool("k", k, k_cache), rows_and_pool("v", v, v_cache)
    indices = indices.long()
    live = _keep(indices >= 0, indices < slots(parts[0][1]))
    for rows, pool in parts:
        _put(pool, indices[live], rows[live])


def append(
    tables: Pages, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, layout: str
) -> None:
    batch_indices, positions, kv_indices, kv_indptr, _ = tables
    k_pool, v_pool = token_major(k_cache, layout), token_major(v_cache, layout)
    pages, page_size = k_pool.shape[:2]
    requests, positions = batch_indices.long(), positions.long()
    start, end = _lookup(kv_indptr, requests), _lookup(kv_indptr, requests + 1)
    page = _lookup(kv_indices, start + positions // page_size)
    owned = (start >= 0) & (positions >= 0) & (positions // page_size < end - start)
    live = _keep(requests >= 0, owned & (page >= 0) & (page < pages))
    slot = (page * page_size + positions % page_size)[live]
    _put(k_pool, slot, k[live])
    _put(v_pool, slot, v[live])


def seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, out: Tensor, page_size: int) -> None:
    pages = kv_indptr.diff()
    out.copy_(torch.where(pages > 0, (pages - 1) * page_size + kv_last_page_len, 0))


def positions_from_lengths(
    append_indptr: Tensor, lengths: Tensor, batches: Tensor, positions: Tensor
) -> None:
    token = torch.arange(len(positions))
    request = torch.searchsorted(append_indptr.long().contiguous(), token, right=True) - 1
    live = (request >= 0) & (request < len(lengths))
    position = _lookup(lengths, request) - _lookup(append_indptr, request + 1) + token
    batches.copy_(torch.where(live, request, -1))
    positions.copy_(torch.where(live, position, -1))


def positions_from_pages(
    append_indptr: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    batches: Tensor,
    positions: Tensor,
    page_size: int,
) -> None:
    lengths = positions.new_empty(len(kv_last_page_len))
    seq_lens(kv_indptr, kv_last_page_len, lengths, page_size)
    positions_from_lengths(append_indptr, lengths, batches, positions)


def rope(positions: Tensor, cos_sin_cache: Tensor, q: Tensor, k: Tensor, is_neox: bool) -> None:
    live = _keep(positions >= 0, positions.long() < len(cos_sin_cache))
    _rotate(live, cos_sin_cache[positions[live]], q, k, is_neox)


def rope_store(
    tensors: Fused, k_scale: float | Tensor, v_scale: float | Tensor, is_neox: bool
) -> None:
    positions, indices, cos_sin_cache, q, k, v, k_cache, v_cache = tensors
    k_pool, v_pool = rows_and_pool("k", k, k_cache)[1], rows_and_pool("v", v, v_cache)[1]
    positions, indices = positions.long(), indices.long()
    known = (positions >= 0) & (positions < len(cos_sin_cache))
    live = _keep(indices >= 0, known & (indices < slots(k_pool)))
    _rotate(live, cos_sin_cache[positions[live]], q, k, is_neox)
    for rows, pool, scale in (k[live], k_pool, k_scale), (v[live], v_pool, v_scale):
        if pool.dtype in _checks.FP8:
            limit = torch.finfo(pool.dtype).max
            scaled = rows.float() / torch.as_tensor(scale, dtype=torch.float32).reshape(-1, 1)
            rows = scaled.clamp(-limit, limit).to(pool.dtype)
        _put(pool, indices[live], rows)


def _keep(wanted: Tensor, in_range: Tensor) -> Tensor:
    """The rows to write. Those that are wanted but out of range are counted."""
    count_on_cpu(wanted & ~in_range)
    return wanted & in_range


def _lookup(table: Tensor, at: Tensor) -> Tensor:
    """`table[at]`, and -1 where there is no such entry."""
    padded = torch.cat([table.long(), torch.tensor([-1])])
    return padded[at.clamp(-1, len(table))]


def _put(pool: Tensor, slot: Tensor, rows: Tensor) -> None:
    pool[slot // pool.shape[1], slot % pool.shape[1]] = rows


def _rotate(live: Tensor, angles: Tensor, q: Tensor, k: Tensor, is_neox: bool) -> None:
    width = angles.shape[1]
    cos, sin = angles.float().unsqueeze(1).chunk(2, dim=2)
    first = slice(0, width // 2) if is_neox else slice(0, width, 2)
    second = slice(width // 2, width) if is_neox else slice(1, width, 2)
    for heads in q, k:
        x, y = heads[live, :, first].float(), heads[live, :, second].float()
        heads[live, :, first] = (x * cos - y * sin).to(heads.dtype)
        heads[live, :, second] = (y * cos + x * sin).to(heads.dtype)
