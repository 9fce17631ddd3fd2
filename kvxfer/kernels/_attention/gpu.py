"""Choose one of the attention kernels, and prepare its launches.

The lengths of a batch are on the device, so the choice goes by the shapes of the tensors alone.
"""

import math
from typing import Any, NamedTuple

import torch

from kvxfer.kernels._launch import (
    C_TYPES,
    describe,
    in_order,
    index_types,
    prepare,
    tensor_map,
    vector_length,
)
from kvxfer.kernels._operator import Run, Tensors
from kvxfer.kernels._views import Attention, is_by_token

_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 256  # at least
_MAX_SPECULATED = 8
_PREFILL_KEYS = 512  # below this many, making a schedule costs more than it saves
_WORK_BYTES, _SCALE_BYTES, _BARRIER_BYTES = 24, 2048, 512
_DECODE_ROOM = 3


class _Tiling(NamedTuple):
    """How prefill.cu cuts its work."""

    consumers: int
    keys: int
    k_stages: int
    v_stages: int
    q_in_registers: bool


# By the panels, of 64 elements, in the wider of K and V.
_TILINGS = {
    1: _Tiling(3, 128, 4, 4, False),
    2: _Tiling(2, 128, 3, 3, True),
    3: _Tiling(2, 80, 3, 2, False),
    4: _Tiling(2, 80, 2, 2, False),
}


def plan(tensors: Attention, layout: str, window: int, alignment: int) -> Run:
    batch = _Batch(tensors, layout, window, alignment)
    return _decode(batch) or _prefill(batch) or _general(batch) or _scalar(batch)


class _Batch:
    """One call's sizes, and what all its kernels are told. See csrc/attention.h."""

    def __init__(self, tensors: Attention, layout: str, window: int, alignment: int) -> None:
        cu_query_lens, block_tables, context_lens, k_scale, v_scale, lse, q, *_ = tensors
        self.k, self.v = k, v = tensors.pools(layout)
        self.tokens, self.heads, k_dim = q.shape
        blocks, self.block_size, self.kv_heads, self.v_dim = v.shape
        self.requests, self.group = len(context_lens), self.heads // self.kv_heads
        self.device, self.gpu, self.packed = q.device, describe(q.device), layout == "packed"
        longest_context = min(block_tables.shape[1] * self.block_size, 2**30)
        window = window if window < longest_context else 0
        self.reach = window or longest_context
        self.k_panels, self.v_panels = math.ceil(k_dim / 64), math.ceil(self.v_dim / 64)
        self.by_token = is_by_token(k_scale) or is_by_token(v_scale)
        self.copy_bytes = _copy_bytes(tensors, layout, alignment)

        # fp8 widens most cheaply to float16, but weights times scales need the range of bfloat16.
        weight = torch.bfloat16 if is_by_token(v_scale) else torch.float16
        self.defines = index_types(
            cu_query_lens=cu_query_lens, block_tables=block_tables, context_lens=context_lens
        ) | {
            "ARCH": self.gpu.arch,
            "ELEMENT_T": C_TYPES[q.dtype],
            "CACHE_T": C_TYPES[k.dtype],
            "WEIGHT_T": C_TYPES[weight if k.itemsize == 1 else q.dtype],
            "KV_HEADS": self.kv_heads,
            "GROUP": self.group,
            "K_DIM": k_dim,
            "V_DIM": self.v_dim,
            "BLOCK_SIZE": self.block_size,
            "COPY_BYTES": self.copy_bytes,
            "PACKED": self.packed,
            "WINDOW": window > 0,
            "LSE": lse is not None,
        }
        for name, scale in ("K_SCALES", k_scale), ("V_SCALES", v_scale):
            kind = "BY_TOKEN" if is_by_token(scale) else "BY_HEAD"
            self.defines[name] = "NO_TENSOR" if scale is None else kind

        vector = k.stride()[3:] if self.packed else (16 // k.itemsize * k.stride(3), k.stride(3))
        self.constants = [
            *(*cu_query_lens.stride(), *block_tables.stride(), *context_lens.stride()),
            *(*q.stride(), *k.stride()[:3], *vector, *v.stride()),
            *(n for x in tensors.scales(layout) for n in ((0, 0, 0) if x is None else x.stride())),
            *(self.tokens, self.requests, blocks, longest_context, window),
        ]

    def fewest_tiles(self, rows: int) -> int:
        """For one KV head, if no request is empty."""
        return max(math.ceil(self.tokens * self.group / rows), min(self.requests, self.tokens))

    def most_tiles(self, rows: int) -> int:
        """For one KV head. Each request, and the padding around them, may end in a short tile."""
        total = self.tokens * self.group
        return min(total, (total + (self.requests + 2) * (rows - 1)) // rows)

    def launch(
        self, name: str, defines: dict[str, Any], splits: int = 1, capacity: int = 0, **more: Any
    ) -> Run:
        """The `Run` of a kernel, which takes the call's tensors and then a scratch one."""
        return prepare(
            self.device,
            name,
            self.defines | defines,
            addresses=in_order(len(Attention._fields) + 1),
            constants=[*self.constants, splits, capacity],
            **more,
        )


def _copy_bytes(tensors: Attention, layout: str, alignment: int) -> int:
    """How many bytes a kernel on tensor cores can copy at once, or 0 if none can run."""
    inputs = tensors.q, tensors.k_cache, tensors.v_cache
    if tensors.q.itemsize != 2 or tensors.out.shape[2] % 8:
        return 0
    if any(x.shape[-1] * x.itemsize % 16 for x in inputs):
        return 0
    size = min(vector_length(alignment, x) * x.itemsize for x in inputs)
    return 16 if size >= 16 else 4 if size >= 4 and layout != "packed" else 0


def _prefill(batch: _Batch) -> Run | None:
    tiling = _TILINGS.get(max(batch.k_panels, batch.v_panels))
    if tiling is None or not _tma_can_read(batch) or not _fills_the_gpu(batch, tiling):
        return None
    box = math.gcd(batch.block_size, tiling.keys)
    capacity = batch.kv_heads * batch.most_tiles(64 * tiling.consumers)
    defines = {name.upper(): value for name, value in tiling._asdict().items()} | {"BOX": box}
    rows = batch.k_panels * (64 * tiling.consumers + tiling.k_stages * tiling.keys)
    rows += batch.v_panels * tiling.v_stages * tiling.keys
    k_at = Attention._fields.index("k_cache")
    schedule = batch.launch(
        "schedule", defines, capacity=capacity, blocks=batch.requests + 2, threads=256
    )
    attend = batch.launch(
        "prefill",
        defines,
        blocks=batch.gpu.multiprocessors,
        threads=128 * (1 + tiling.consumers),
        shared_bytes=128 * rows + _BARRIER_BYTES,
        maps=[(k_at, tensor_map(batch.k, box)), (k_at + 1, tensor_map(batch.v, box))],
    )
    return _in_turn([schedule, attend], batch.device, _WORK_BYTES * (1 + capacity))


def _tma_can_read(batch: _Batch) -> bool:
    return (
        batch.gpu.arch == 90
        and batch.copy_bytes == 16
        and batch.k.itemsize == 2
        and not batch.packed
        and batch.block_size % 8 == 0
        and 0 < len(batch.k) < 2**31
        and 0 not in (*batch.k.stride(), *batch.v.stride())
    )


def _fills_the_gpu(batch: _Batch, tiling: _Tiling) -> bool:
    """prefill.cu does not split contexts, so most multiprocessors must get a tile."""
    tiles = batch.kv_heads * batch.fewest_tiles(64 * tiling.consumers)
    return batch.reach >= _PREFILL_KEYS and tiles >= 0.75 * batch.gpu.multiprocessors


def _decode(batch: _Batch) -> Run | None:
    if not _has_few_rows(batch) or not batch.copy_bytes or batch.packed:
        return None
    panels = batch.k_panels, batch.v_panels
    step_bytes = 64 * 128 * sum(math.ceil(n * batch.k.itemsize / 2) for n in panels)
    stages = min(max((64 << 10) // step_bytes, 2), 4)
    partial_bytes = 4 * 16 * 4 * (2 + batch.v_dim)
    shared_bytes = max(stages * step_bytes + _SCALE_BYTES * batch.by_token, partial_bytes)
    if max(panels) > 4 or shared_bytes > batch.gpu.shared_bytes:
        return None
    return _split(batch, "decode", {"KEYS": 16, "STAGES": stages}, 16, shared_bytes, _DECODE_ROOM)


def _has_few_rows(batch: _Batch) -> bool:
    """Whether the requests seem to have up to 16 rows each. A wrong guess costs only time."""
    each, rest = divmod(batch.tokens, max(batch.requests, 1))
    if batch.k.itemsize == 1:  # the other kernels are so much slower on fp8 that the mean decides
        return each * batch.group <= 16
    # Decoding and speculation give all requests as many queries, and a chunk among them does not.
    longest = each if rest == 0 and each <= _MAX_SPECULATED else batch.tokens - batch.requests + 1
    return max(longest, 1) * batch.group <= 16


def _general(batch: _Batch) -> Run | None:
    v_parts = math.ceil(batch.v_panels / 4)
    k_panels, v_panels = batch.k_panels, math.ceil(batch.v_panels / v_parts)
    stages = 3 if max(k_panels, v_panels) <= 2 else 2
    ring = 3 * max(k_panels, v_panels) if stages == 3 else k_panels + v_panels
    shared_bytes = (k_panels + ring) * 64 * 128 + _SCALE_BYTES * batch.by_token
    if not batch.copy_bytes or shared_bytes > batch.gpu.shared_bytes:
        return None
    defines = {"KEYS": 64, "STAGES": stages}
    return _split(batch, "attention", defines, 64, shared_bytes, 3, v_parts)


def _split(
    batch: _Batch,
    name: str,
    defines: dict[str, Any],
    rows: int,
    shared_bytes: int,
    room: float,
    v_parts: int = 1,
) -> Run:
    """Cut the contexts, until each multiprocessor has `room` thread blocks. See csrc/partial.h."""
    busy = batch.fewest_tiles(rows)
    wanted = int(room * batch.gpu.multiprocessors) // (busy * batch.kv_heads * v_parts)
    splits = max(1, min(wanted, batch.reach // _KEYS_PER_SPLIT, _MAX_SPLITS))
    attend = batch.launch(
        name,
        defines | {"SPLIT": splits > 1},
        splits,
        blocks=batch.most_tiles(rows) * splits * batch.kv_heads * v_parts,
        threads=128,
        shared_bytes=shared_bytes,
    )
    if splits == 1:
        return _in_turn([attend], batch.device)
    out_rows, threads = batch.tokens * batch.heads, 32 * math.ceil(batch.v_dim / 32)
    merge = batch.launch("merge", {}, splits, blocks=out_rows, threads=threads)
    return _in_turn([attend, merge], batch.device, 4 * out_rows * splits * (2 + batch.v_dim))


def _scalar(batch: _Batch) -> Run:
    blocks = batch.most_tiles(4) * batch.kv_heads
    return _in_turn(
        [batch.launch("attention_scalar", {}, blocks=blocks, threads=128)], batch.device
    )


def _in_turn(kernels: list[Run], device: torch.device, scratch_bytes: int = 0) -> Run:
    def run(tensors: Tensors, floats: tuple[float, ...]) -> None:
        scratch = None
        if scratch_bytes:  # new for each call, as calls on other streams may run meanwhile
            scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
        for kernel in kernels:
            kernel((*tensors, scratch), floats)

    return run
