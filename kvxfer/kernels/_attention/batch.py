"""What all of attention's kernels are told of a call."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kvxfer.kernels._launch import C_TYPES, describe, in_order, index_types, prepare, vector_length
from kvxfer.kernels._operator import Run, Tensors
from kvxfer.kernels._views import Attention, is_by_token


class Batch:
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
            "WHOLE_ROWS": False,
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
        by_tokens = self.tokens * math.ceil(self.group / rows)
        return min(by_tokens, (total + (self.requests + 2) * (rows - 1)) // rows)

    def launch(
        self,
        name: str,
        defines: dict[str, Any],
        splits: int = 1,
        own: Sequence[int] = (),
        **more: Any,
    ) -> Run:
        """The `Run` of a kernel, which takes the call's tensors and then a scratch one.

        `own` are the arguments that only the kernels of prefill have.
        """
        return prepare(
            self.device,
            name,
            self.defines | defines,
            addresses=in_order(len(Attention._fields) + 1),
            constants=[*self.constants, splits, *own],
            **more,
        )

    def in_turn(self, kernels: list[Run], scratch_bytes: int = 0) -> Run:
        device = self.device  # a plan must keep no tensor, so not this object either

        def run(tensors: Tensors, floats: tuple[float, ...]) -> None:
            scratch = None
            if scratch_bytes:  # new for each call, as calls on other streams may run meanwhile
                scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
            for kernel in kernels:
                kernel((*tensors, scratch), floats)

        return run


def _copy_bytes(tensors: Attention, layout: str, alignment: int) -> int:
    """How many bytes a kernel on tensor cores can copy at once, or 0 if none can run."""
    inputs = tensors.q, tensors.k_cache, tensors.v_cache
    if tensors.q.itemsize != 2 or tensors.out.shape[2] % 8:
        return 0
    if any(x.shape[-1] * x.itemsize % 16 for x in inputs):
        return 0
    size = min(vector_length(alignment, x) * x.itemsize for x in inputs)
    return 16 if size >= 16 else 4 if size >= 4 and layout != "packed" else 0
