"""Mamba-2's kernels on a CPU, in plain torch."""

import torch
from torch.nn import functional

from tests.sglang_rig.cpu_kernels import convolve_prompts, convolve_tokens, spans


def install():
    from sglang.srt.layers.attention.mamba import mamba

    mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = convolve_prompts
    mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = convolve_tokens
    mamba.mamba_chunk_scan_combined, mamba.selective_state_update = scan, update


def step(state, x, dt, A, B, C):
    """The state decays slowly, or it would have forgotten all but the last few tokens."""
    B, C = (each.repeat_interleave(len(state) // len(each), 0)[:, None] for each in (B, C))
    state *= (0.01 * dt * A).exp()[:, None, None]
    state += (x * dt[:, None])[..., None] * B
    return (state * C).sum(-1)


def scan(x, dt, A, B, C, *, dt_bias, cu_seqlens, initial_states, out, **_):
    shape = len(cu_seqlens) - 1, *x.shape[2:], B.shape[-1]
    states = torch.zeros(shape) if initial_states is None else initial_states.clone()
    dt = functional.softplus(dt[0] + dt_bias)
    for state, at in zip(states, spans(cu_seqlens), strict=True):
        for n in range(at.start, at.stop):
            out[0, n] = step(state, x[0, n], dt[n], A, B[0, n], C[0, n])
    return None, states, None


def update(states, x, dt, A, B, C, D, *, dt_bias, state_batch_indices, out, **_):
    dt = functional.softplus(dt + dt_bias)[..., 0]
    for n, slot in enumerate(state_batch_indices):
        out[n] = step(states[slot], x[n], dt[n], A[:, 0, 0], B[n], C[n])
