"""The launches of csrc/schedule.cu and csrc/prefill.cu, for large batches on Hopper."""

import math
from typing import NamedTuple

from torch import Tensor

from kvxfer.kernels._attention.batch import Batch
from kvxfer.kernels._launch import tensor_map
from kvxfer.kernels._operator import Run
from kvxfer.kernels._views import Attention

_FEWEST_KEYS = 512  # below this many, making a schedule costs more than it saves
_WORK_BYTES, _BARRIER_BYTES = 24, 512


class _Tiling(NamedTuple):
    consumers: int
    keys: int
    k_stages: int
    v_stages: int
    q_in_registers: bool


# By the panels, of 64 elements, in the wider of K and V. Registers and shared memory bound each.
_TILINGS = {
    1: _Tiling(3, 128, 4, 4, False),
    2: _Tiling(2, 128, 3, 3, True),
    3: _Tiling(2, 80, 3, 2, False),
    4: _Tiling(2, 80, 2, 2, False),
}


def plan(batch: Batch) -> Run | None:
    """None if another kernel must do, or would do better."""
    tiling = _TILINGS.get(max(batch.k_panels, batch.v_panels))
    if tiling is None or not _tma_can_read(batch) or not _fills_the_gpu(batch, tiling):
        return None
    box, pools = math.gcd(batch.block_size, tiling.keys), (batch.k, batch.v)
    whole_rows = all(pool.shape[3] % 64 == 0 for pool in pools)
    defines = {name.upper(): value for name, value in tiling._asdict().items()}
    defines |= {"BOX": box, "WHOLE_ROWS": whole_rows}
    capacity = batch.kv_heads * batch.most_tiles(64 * tiling.consumers)
    own = [capacity, *(step for pool in pools for step in _Slabs.of(pool)[:2])]
    schedule = batch.launch("schedule", defines, own=own, blocks=batch.requests + 2, threads=256)

    rows = batch.k_panels * (64 * tiling.consumers + tiling.k_stages * tiling.keys)
    rows += batch.v_panels * tiling.v_stages * tiling.keys
    maps = (_map(pool, box, whole_rows) for pool in pools)
    attend = batch.launch(
        "prefill",
        defines,
        own=own,
        blocks=batch.gpu.multiprocessors,
        threads=128 * (1 + tiling.consumers),
        shared_bytes=128 * rows + _BARRIER_BYTES,
        maps=list(enumerate(maps, Attention._fields.index("k_cache"))),
    )
    return batch.in_turn([schedule, attend], _WORK_BYTES * (1 + capacity))


def _tma_can_read(batch: Batch) -> bool:
    return (
        batch.gpu.arch == 90
        and batch.copy_bytes == 16
        and batch.k.itemsize == 2
        and not batch.packed
        and batch.block_size % 8 == 0
        and len(batch.k) > 0
        and all(x.stride(1) > 0 and _Slabs.of(x).length < 2**31 for x in (batch.k, batch.v))
    )


def _fills_the_gpu(batch: Batch, tiling: _Tiling) -> bool:
    """This kernel does not split contexts, so most multiprocessors must get a tile."""
    tiles = batch.kv_heads * batch.fewest_tiles(64 * tiling.consumers)
    return batch.reach >= _FEWEST_KEYS and tiles >= 0.6 * batch.gpu.multiprocessors


class _Slabs(NamedTuple):
    """A pool's blocks and heads as one axis, since a tensor map has only five."""

    block_step: int
    head_step: int
    length: int
    stride: int

    @classmethod
    def of(cls, pool: Tensor) -> "_Slabs":
        block, head = (pool.stride(i) if pool.shape[i] > 1 else 0 for i in (0, 2))
        stride = math.gcd(block, head) or 8
        last = (pool.shape[0] - 1) * block + (pool.shape[2] - 1) * head
        return cls(block // stride, head // stride, last // stride + 1, stride)


def _map(pool: Tensor, box: int, whole_rows: bool) -> list[int]:
    """The axes are those of `copy_boxes` in csrc/prefill.cu."""
    (_, tokens, _, dim), token, slabs = pool.shape, pool.stride(1), _Slabs.of(pool)
    if whole_rows:
        sizes, boxed = [64, 8, dim // 64, tokens // 8], [64, 8, dim // 64, box // 8]
    else:
        sizes, boxed = [dim, tokens, 1, 1], [64, box, 1, 1]
    strides = [token, 64, 8 * token, slabs.stride]
    return tensor_map(pool, [*sizes, slabs.length], strides, [*boxed, 1])
