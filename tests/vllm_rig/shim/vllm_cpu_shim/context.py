"""Where a token lies under context parallelism, by the code that vLLM runs on a GPU."""

from types import FunctionType

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.v1.worker.gpu import cp_utils

# Without Triton, that kernel is a plain function, which needs only `tl.where`.
local_slot = FunctionType(cp_utils.cp_local_slot.__code__, vars(cp_utils) | {"tl": torch})
_settings = {}


def install():
    """vLLM's CPU runner refuses context parallelism, for want of what this and `attention` add."""
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu import model_runner

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda self: []
    model_runner.prepare_dcp_local_seq_lens = lambda *args, **kwargs: None


def read_settings():
    _settings["interleave"] = get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size


def slots(table, positions, block_size):
    """This rank's slot for each position of a request, or -1 where another rank has it."""
    group = get_dcp_group()
    size, rank, interleave = group.world_size, group.rank_in_group, _settings.get("interleave")
    blocks = table[positions // (block_size * size)].long()
    return local_slot(positions, blocks, block_size, block_size, rank, size, interleave, -1)
