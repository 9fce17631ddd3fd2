"""MLA under `--dcp-size` on a CPU. Each rank keeps the rows that SGLang's own rule gives it."""

import sys

import torch
from torch.nn import functional


def install():
    """The model computes as without it, and `attend` fetches the other ranks' rows."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.models import deepseek_v2

    if "--dcp-size" not in sys.argv:
        return
    # Only the check of the platforms on which it may be used is to see a GPU.
    parallel_state.is_cuda = lambda: sys._getframe(1).f_code.co_name == "initialize_model_parallel"
    deepseek_v2.mla_attention_dcp_size = lambda *_, **__: 1
    del deepseek_v2.DeepseekV2ForCausalLM.prepare_context_parallel_metadata_for_dcp


def attend(original, backend, q, k, v, layer, forward_batch, *args, **kwargs):
    from sglang.srt.model_executor import forward_context
    from sglang.srt.runtime_context import get_parallel

    if not get_parallel().dcp_enabled:
        return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)
    batch, pool = forward_batch, forward_context.get_token_to_kv_pool()
    cache, new = pool.get_key_buffer(layer.layer_id), pool.owned_write_rows(batch.out_cache_loc)
    cache[new[new >= 0].long()] = k[new >= 0]
    counts = (
        [1] * batch.batch_size if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
    )
    queries, outputs = q.view(-1, layer.tp_q_head_num, layer.qk_head_dim).split(counts), []
    for query, row, length in zip(
        queries, batch.req_pool_indices, batch.seq_lens.tolist(), strict=True
    ):
        own = pool.owned_write_rows(backend.req_to_token_pool.req_to_token[row, :length].long())
        keys = torch.where(own[:, None] >= 0, cache[own, 0], 0)
        torch.distributed.all_reduce(keys, group=get_parallel().dcp_group.cpu_group)
        mask = torch.ones(len(query), length, dtype=torch.bool).tril(length - len(query))
        scores = (query.transpose(0, 1) @ keys.T * layer.scaling).masked_fill(~mask, -torch.inf)
        outputs.append(
            (functional.softmax(scores, -1) @ keys[:, : layer.v_head_dim]).transpose(0, 1)
        )
    return torch.cat(outputs).flatten(1)
