"""Plain-torch stand-ins for the CPU kernels of Mamba-2 and gated delta layers."""

import inspect

import torch
import torch.nn.functional as F


def conv_update(x, state, weight, bias, activation, slots, starts, pad):
    slots, width = slots.view(len(x), -1)[:, 0].long(), weight.shape[1] - 1
    window = torch.cat([state[slots][..., :width], x[..., None]], -1)
    state[slots, :, :width] = window[..., 1:]
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return F.silu(out) if activation else out


def ssm_step(h, x, dt, A, B, C):
    B, C = (t.repeat_interleave(len(h) // len(t), 0)[:, None] for t in (B, C))
    h.copy_(h * (dt * A).exp()[:, None, None] + (x * dt[:, None])[..., None] * B)
    return (h * C).sum(-1)


def ssm_scan(out, states, x, dt, A, B, C, D, z, starts):
    for i in range(len(states)):
        for t in range(starts[i], starts[i + 1]):
            out[t] = ssm_step(states[i], x[t], dt[t], A, B[t], C[t]) + x[t] * D.view(len(A), -1)


def ssm_update(state, x, dt, A, B, C, D, z, bias, softplus, source, target, null, out, *rest):
    for i in range(len(x)):
        h = state[int(source.view(len(x), -1)[i, 0])].clone()
        step = F.softplus(dt[i] + bias)[:, 0]
        out[i] = ssm_step(h, x[i], step, A[:, 0, 0], B[i], C[i]) + x[i] * D
        state[int((source if target is None else target).view(len(x), -1)[i, 0])] = h


def gating(A_log, a, b, dt_bias):
    return (-A_log.exp() * F.softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    copies = value.shape[2] // key.shape[2]
    q, k = (F.normalize(t[0], dim=-1).repeat_interleave(copies, 1) for t in (query, key))
    out = torch.empty_like(value)
    for i, slot in enumerate(initial_state_indices.tolist()):
        h = initial_state[slot]
        for t in range(cu_seqlens[i], cu_seqlens[i + 1]):
            h *= g[0, t].exp()[:, None, None]
            change = (value[0, t] - (k[t][:, None] @ h)[:, 0]) * beta[0, t][:, None]
            h += k[t][..., None] * change[:, None]
            out[0, t] = (q[t][:, None] @ h)[:, 0] * q.shape[-1] ** -0.5
    return out, None


def delta_update(
    A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_
):
    state = initial_state_source, cu_seqlens, initial_state_indices
    return delta_rule(q, k, v, *gating(A_log, a, b, dt_bias), *state)[0].transpose(0, 1)


def install():
    import vllm._cpu_ops
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.model_executor.models import qwen3_next

    vars(torch.ops._C).update(
        causal_conv1d_update_cpu_vec=conv_update,
        mamba_chunk_scan_fwd_cpu=ssm_scan,
        selective_state_update_cpu=ssm_update,
    )
    vars(vllm._cpu_ops).update(
        fused_gdn_gating_cpu=gating,
        chunk_gated_delta_rule_cpu=delta_rule,
        fused_sigmoid_gating_delta_rule_update_cpu=delta_update,
    )
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    # The CPU's scan returns no state from the middle of a step.
    MambaMixer2.get_cache_checkpoint_alignment = lambda self: None
    # Our Qwen3-Next has no experts, which nothing here could compute.
    qwen3_next.QwenNextMixtureOfExperts.set_moe_parameters = lambda self: None
    # This asserts bfloat16, for kernels that ours replace.
    core, scope = gdn_attention.cpu_gdn_attention_core, dict(vars(gdn_attention))
    exec(compile(inspect.getsource(core), "core", "exec", optimize=1), scope)
    core.__code__ = scope[core.__name__].__code__
