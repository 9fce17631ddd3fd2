"""Choose the kernel that computes a batch's attention, and prepare its launches.

The lengths of a batch are on the device, so the choice goes by the shapes of the tensors alone.
"""

import math
from typing import Any

from kvxfer.kernels._attention import prefill
from kvxfer.kernels._attention.batch import Batch
from kvxfer.kernels._operator import Run
from kvxfer.kernels._views import Attention

_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 256  # at least
_MAX_SPECULATED = 8
_SCALE_BYTES = 2048
_RING_BYTES = 64 << 10  # what decode.cu reads ahead, if that is two to four steps


def plan(tensors: Attention, layout: str, window: int, alignment: int) -> Run:
    batch = Batch(tensors, layout, window, alignment)
    return _decode(batch) or prefill.plan(batch) or _general(batch) or _scalar(batch)


def _decode(batch: Batch) -> Run | None:
    panels = batch.k_panels, batch.v_panels
    if not _has_few_rows(batch) or not batch.copy_bytes or batch.packed or max(panels) > 4:
        return None
    step_bytes = 64 * 128 * sum(math.ceil(n * batch.k.itemsize / 2) for n in panels)
    stages = min(max(_RING_BYTES // step_bytes, 2), 4)
    shared_bytes = max(
        stages * step_bytes + _SCALE_BYTES * batch.by_token,
        4 * 16 * _partial_bytes(batch),
        # Two thread blocks read as fast as a multiprocessor can. With room for a third, some
        # multiprocessors would get three and others one.
        batch.gpu.shared_bytes // 3,
    )
    if shared_bytes > batch.gpu.shared_bytes:
        return None
    room = batch.gpu.multiprocessors * (batch.gpu.shared_bytes // (shared_bytes + 1024) or 1)
    tiles = batch.kv_heads * batch.fewest_tiles(16)

    def use(splits: int) -> float:
        """How full the waves of thread blocks are. From 0.85 on, memory is the limit."""
        return min(tiles * splits / room / math.ceil(tiles * splits / room), 0.85)

    splits = max(range(1, _most_splits(batch) + 1), key=use)
    return _split(batch, "decode", {"KEYS": 16, "STAGES": stages}, 16, shared_bytes, splits)


def _has_few_rows(batch: Batch) -> bool:
    """Whether the requests seem to have up to 16 rows each. A wrong guess costs only time."""
    each, rest = divmod(batch.tokens, max(batch.requests, 1))
    if batch.k.itemsize == 1:  # the other kernels are so much slower on fp8 that the mean decides
        return each * batch.group <= 16
    # Decoding and speculation give all requests as many queries, and a chunk among them does not.
    longest = each if rest == 0 and each <= _MAX_SPECULATED else batch.tokens - batch.requests + 1
    return max(longest, 1) * batch.group <= 16


def _general(batch: Batch) -> Run | None:
    v_parts = math.ceil(batch.v_panels / 4)
    k_panels, v_panels = batch.k_panels, math.ceil(batch.v_panels / v_parts)
    stages = 3 if max(k_panels, v_panels) <= 2 else 2
    ring = 3 * max(k_panels, v_panels) if stages == 3 else k_panels + v_panels
    shared_bytes = (k_panels + ring) * 64 * 128 + _SCALE_BYTES * batch.by_token
    if not batch.copy_bytes or shared_bytes > batch.gpu.shared_bytes:
        return None
    tiles = batch.kv_heads * batch.fewest_tiles(64) * v_parts
    splits = min(3 * batch.gpu.multiprocessors // tiles or 1, _most_splits(batch))
    defines = {"KEYS": 64, "STAGES": stages}
    return _split(batch, "attention", defines, 64, shared_bytes, splits, v_parts)


def _most_splits(batch: Batch) -> int:
    return min(batch.reach // _KEYS_PER_SPLIT or 1, _MAX_SPLITS)


def _partial_bytes(batch: Batch) -> int:
    return 4 * (2 + batch.v_dim)


def _split(
    batch: Batch,
    name: str,
    defines: dict[str, Any],
    rows: int,
    shared_bytes: int,
    splits: int,
    v_parts: int = 1,
) -> Run:
    """Launch a kernel whose thread blocks may share a context. See csrc/partial.h."""
    attend = batch.launch(
        name,
        defines | {"SPLIT": splits > 1},
        splits,
        blocks=batch.most_tiles(rows) * splits * batch.kv_heads * v_parts,
        threads=128,
        shared_bytes=shared_bytes,
    )
    if splits == 1:
        return batch.in_turn([attend])
    out_rows, threads = batch.tokens * batch.heads, 32 * math.ceil(batch.v_dim / 32)
    merge = batch.launch("merge", {}, splits, blocks=out_rows, threads=threads)
    return batch.in_turn([attend, merge], out_rows * splits * _partial_bytes(batch))


def _scalar(batch: Batch) -> Run:
    blocks = batch.most_tiles(4) * batch.kv_heads
    return batch.in_turn([batch.launch("attention_scalar", {}, blocks=blocks, threads=128)])
