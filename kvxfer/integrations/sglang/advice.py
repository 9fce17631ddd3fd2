"""What to change when two of SGLang's servers do not fit."""

from functools import partial

from kvxfer.integrations.common import advice

_SAME = "Give both servers the same"
_ADVICE = {
    r"\bnum_layers ": f"If the model is the same, {_SAME.lower()} --speculative-algorithm",
    r"\bblock_size of": f"{_SAME} --page-size",
    r"\b(num_kv_heads|head_dim|v_head_dim|state_parts) of|cache format": (
        f"{_SAME} --kv-cache-dtype and --mamba-ssm-dtype. If they have, this layer's cache cannot "
        "be cut, and they need the same --tp-size"
    ),
}

with_advice = partial(advice.with_advice, _ADVICE)
