"""Plain-torch stand-ins for vLLM's GPU attention back ends, under their names.

They keep the cache as those do, with each token's K and then its V in one row. V may have another
width, and context-parallel ranks hold only their own tokens.
"""

import torch
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from . import context
from .ops import attend


class Impl(CPUAttentionBackendImpl):
    can_return_lse_for_decode = True  # which vLLM asks of a back end for context parallelism

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        context.read_settings()

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        own, size = (slot_mapping >= 0).nonzero().flatten(), kv_cache.shape[2]
        slots = slot_mapping[own]
        kv_cache[slots // size, :, slots % size] = torch.cat([key, value], -1)[own]

    def forward(self, layer, query, key, value, kv_cache, metadata, output, **_):
        if metadata is None:
            return output
        starts, size = metadata.query_start_loc.tolist(), kv_cache.shape[2]
        for i, length in enumerate(metadata.seq_lens.tolist()):
            if starts[i] == starts[i + 1]:
                continue
            slots = context.slots(metadata.block_table[i], torch.arange(length), size)
            rows = torch.where(
                slots[:, None, None] >= 0, kv_cache[slots // size, :, slots % size], 0
            )
            if self.dcp_world_size > 1:
                torch.distributed.all_reduce(rows, group=get_dcp_group().cpu_group)
            k, v = rows.transpose(0, 1).tensor_split([self.head_size], -1)
            new = slice(starts[i], starts[i + 1])
            output[new] = attend(query[new], k, v, self.scale, self.sliding_window)
        return output


class Triton(CPUAttentionBackend):
    get_name = staticmethod(lambda: "TRITON_ATTN")
    get_impl_cls = staticmethod(lambda: Impl)


class DiffKv(Triton):
    get_name = staticmethod(lambda: "TRITON_ATTN_DIFFKV")
    supports_head_size_v = classmethod(lambda cls, head_size, head_size_v: True)
    set_head_size_v = classmethod(lambda cls, head_size_v: None)


class FlashInfer(Triton):
    """It takes only small blocks, so vLLM splits the large ones of a hybrid model."""

    get_name = staticmethod(lambda: "FLASHINFER")
    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [32])
