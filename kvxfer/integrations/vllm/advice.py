"""What to change when two of vLLM's servers do not fit."""

from functools import partial

from kvxfer.integrations.common import advice

_SAME = "Give both servers the same"
_ADVICE = {
    "only with `quantize`": f'{_SAME} --kv-cache-dtype, or set "quantize": true at decode',
    r"\bdtype (of|is)|cache format": f"{_SAME} --kv-cache-dtype, and the same scales",
    r"\bcp_(size|interleave) ": (
        f"{_SAME} --decode-context-parallel-size and --cp-kv-cache-interleave-size"
    ),
    r"\bstate_parts |layers, by name and state": (
        f"{_SAME} --mamba-cache-dtype, --mamba-ssm-cache-dtype, VLLM_SSM_CONV_STATE_LAYOUT and "
        "--speculative-config"
    ),
    r"\b(draft_layers|num_layers|window) |with the draft": (
        f"If the model is the same, {_SAME.lower()} --speculative-config"
    ),
    r"\bblock_size of": f"{_SAME} --block-size",
    r"\b(num_kv_heads|head_dim|v_head_dim|layout) of": (
        f"This layer's cache cannot be cut. {_SAME} --tensor-parallel-size, --attention-backend, "
        "--block-size, --kv-cache-dtype and --speculative-config, and a current kvxfer"
    ),
}

with_advice = partial(advice.with_advice, _ADVICE)
