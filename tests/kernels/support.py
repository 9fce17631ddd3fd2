"""Guarded tensors, and float64 references that share no code with the kernels or their twins."""

import itertools
import math

import numpy as np
import torch

GUARD = 256
FLOATS = [torch.float16, torch.bfloat16, torch.float32]


class Guarded:
    """A tensor of NaNs (all bits set) between guard bytes."""

    def __init__(self, shape, dtype, device):
        size = math.prod(shape) * dtype.itemsize
        self.bytes = torch.full((size + 2 * GUARD,), 0xFF, dtype=torch.uint8, device=device)
        self.tensor = self.bytes[GUARD:-GUARD].view(dtype).view(shape)

    def blank(self):
        """A fresh one like it on the CPU, in which to build what is expected."""
        return Guarded(self.tensor.shape, self.tensor.dtype, "cpu")

    def __eq__(self, other):
        return torch.equal(self.bytes.cpu(), other.bytes.cpu())


def random(shape, dtype, device):
    return (4 * torch.randn(shape)).to(dtype).to(device)


def ints(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def indptr(lengths):
    return [0, *itertools.accumulate(lengths)]


def same_bits(a, b):
    return torch.equal(*(x.cpu().contiguous().view(torch.uint8) for x in (a, b)))


def float64(tensor):
    return tensor.cpu().double().numpy()


def assert_rounded(actual, exact, slack=2e-5):
    """`actual` is `exact`, but for float32 arithmetic and one rounding to its dtype."""
    rtol = torch.finfo(actual.dtype).eps / 2
    np.testing.assert_allclose(float64(actual), exact, rtol=rtol, atol=slack, equal_nan=False)


def rope_table(positions, rotary_dim, device, dtype=torch.float32):
    angles = torch.arange(positions)[:, None] * 1e4 ** -torch.linspace(0, 1, rotary_dim // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype).to(device)


def rotated(x, table, positions, is_neox):
    """Rotation as a product of complex numbers."""
    x, table, half = float64(x).copy(), float64(table), table.shape[1] // 2
    for token, position in enumerate(positions):
        for i in range(half):
            a, b = (i, half + i) if is_neox else (2 * i, 2 * i + 1)
            z = (x[token, :, a] + 1j * x[token, :, b]) * complex(*table[position, [i, half + i]])
            x[token, :, a], x[token, :, b] = z.real, z.imag
    return x


def attended_with_lse(q, k, v, scale, window=None):
    """One request's causal attention, one query at a time. All are [tokens, heads, dim]."""
    q, k, v = float64(q), float64(k), float64(v)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    out, lse = np.zeros((*q.shape[:2], v.shape[2])), np.full(q.shape[:2], -np.inf)
    for i in range(len(q)):
        end = len(k) - len(q) + i + 1
        if end > 0:
            seen = slice(max(end - (window or end), 0), end)
            scores = np.einsum("hd,thd->th", q[i], k[seen]) * scale
            lse[i] = np.logaddexp.reduce(scores)
            out[i] = np.einsum("th,thd->hd", np.exp(scores - lse[i]), v[seen])
    return out, lse


def attended(q, k, v, scale):
    return attended_with_lse(q, k, v, scale)[0]


def assert_attention(actual, exact, weights=None):
    # Tensor cores take the weights in 16 bits, as a rule in the result's dtype.
    eps = torch.finfo(weights or actual.dtype).eps
    assert_rounded(actual, exact, slack=max(2 * eps, 5e-6))
    assert np.linalg.norm(float64(actual) - exact) <= max(eps, 2e-6) * np.linalg.norm(exact)
