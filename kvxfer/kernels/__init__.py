"""Kernels that fill and read paged KV caches, for CUDA and CPU tensors.

Every call takes views with any strides and int32 or int64 indices, runs on the current stream
without waiting for the device, and works in CUDA graphs and under `torch.compile`. A wrong shape,
dtype or device raises `ValueError`. An index out of range cannot, as only the device sees it: it
writes nothing and raises `out_of_range_count`.
"""

from kvxfer.kernels._attention import paged_attention
from kvxfer.kernels._counter import out_of_range_count
from kvxfer.kernels._positions import (
    get_append_positions,
    get_batch_indices_positions,
    get_seq_lens,
)
from kvxfer.kernels._rope import rope, rope_store
from kvxfer.kernels._store import append_paged_kv_cache, append_paged_mla_kv_cache, store_cache

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "get_append_positions",
    "get_batch_indices_positions",
    "get_seq_lens",
    "out_of_range_count",
    "paged_attention",
    "rope",
    "rope_store",
    "store_cache",
]
