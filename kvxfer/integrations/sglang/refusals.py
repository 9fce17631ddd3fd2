"""The options of SGLang under which we would move a cache wrongly, or not at all."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_memory, get_parallel

from kvxfer.errors import SetupError


def unsupported(what: str) -> SetupError:
    return SetupError(f"kvxfer does not support {what}")


def check(scheduler: Any, sending: bool) -> None:
    """Raise SetupError, naming the first such option that is in use."""
    disagg, parallel = get_disagg(), get_parallel()
    balanced = sending and parallel.num_dp_ranks > 1
    options = {
        "--attn-cp-size or --enable-prefill-cp": parallel.attn_cp_size > 1,
        "--dcp-size with speculative decoding": (
            parallel.attn_dcp_size > 1 and scheduler.draft_worker is not None
        ),
        "--enable-kv-cache-sharding": parallel.enable_kv_cache_sharding,
        "--enable-dsa-cache-layer-split": parallel.enable_dsa_cache_layer_split,
        "--enable-unified-memory": get_memory().enable_unified_memory,
        "--enable-hisparse": scheduler.enable_hisparse,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "diffusion language models": scheduler.dllm_config is not None,
        "--disaggregation-enable-kv-checksum: set KVXFER_CHECKSUM=1 instead": (
            disagg.disaggregation_enable_kv_checksum
        ),
        "a --load-balance-method other than follow_bootstrap_room at a data-parallel prefill": (
            balanced and parallel.load_balance_method != "follow_bootstrap_room"
        ),
        "SGLANG_MM_SKIP_COMPUTE_HASH, as media are compared by that hash": (
            scheduler.model_config.is_multimodal and envs.SGLANG_MM_SKIP_COMPUTE_HASH.get()
        ),
    }
    for option, in_use in options.items():
        if in_use:
            raise unsupported(option)
