"""How the tensor-parallel ranks divide vLLM's recurrent states."""

import math
from typing import Any

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvxfer import StatePart

_GATED_DELTA = ("QwenGatedDeltaNetAttention", "OlmoHybridGatedDeltaNetAttention")


def state_kind(spec: Any) -> str:
    return f"{spec.mamba_type.name} {spec.dtypes} by channel={is_conv_state_dim_first()}"


def state_parts(spec: Any, module: Any, tp_size: int) -> tuple[StatePart, ...]:
    """The parts of a convolution's state and a recurrent one, in bytes; or none, if unknown."""
    if not (found := _heads(module)) or len(spec.shapes) != 2 or spec.tp_replicated:
        return ()
    (projections, heads), (conv, recurrent) = found, spec.shapes
    by_channel = is_conv_state_dim_first()
    channels, length = conv if by_channel else conv[::-1]
    held = sum(max(count // tp_size, 1) * width for count, width in projections)
    if held != channels or recurrent[0] * tp_size != heads:
        return ()
    item, recurrent_item = (dtype.itemsize for dtype in spec.dtypes)
    if by_channel:
        parts = [StatePart(count, width * length * item) for count, width in projections]
    else:
        # The last rows are room for speculated tokens, and so one side may lack them.
        row = [StatePart(count, width * item) for count, width in projections]
        parts = row * (length - module.num_spec)
    offset = -(-channels * length * item // spec.state_alignment) * spec.state_alignment
    return (*parts, StatePart(heads, math.prod(recurrent[1:]) * recurrent_item, offset=offset))


def _heads(module: Any) -> tuple[list[tuple[int, int]], int] | None:
    """The heads and width of each projection in the convolution, and the recurrent state's heads.

    Only these exact classes are known: a subclass may order its channels otherwise.
    """
    kind = type(module).__name__
    if kind == "MambaMixer2":
        # The mixer's own count of groups includes their copies.
        groups = module.norm.n_groups, module.ssm_state_size
        return [(module.num_heads, module.head_dim), groups, groups], module.num_heads
    if kind in _GATED_DELTA:
        keys = module.num_k_heads, module.head_k_dim
        return [keys, keys, (module.num_v_heads, module.head_v_dim)], module.num_v_heads
    if kind == "KimiGatedDeltaNetAttention":
        return [(module.num_heads, module.head_dim)] * 3, module.num_heads
    return None
