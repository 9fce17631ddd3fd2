"""A batch for `paged_attention`, and its exact result."""

import numpy as np
import torch

from kvxfer import kernels

from .support import Guarded, attended_with_lse, indptr, ints

LAYOUTS = ["NHD", "HND", "packed"]
# (queries, context): a prefill, a chunk of one, decodes, and lengths around the tiles of 64.
MIXED = [(70, 70), (33, 203), (1, 1), (1, 129), (64, 64), (5, 65)]


class Problem:
    """Requests in scattered blocks. What no query sees is NaN, or a table entry out of range."""

    def __init__(
        self,
        lengths,
        device,
        dtype=torch.float16,
        heads=(4, 2),
        dim=64,
        block_size=16,
        v_dim=None,
        window=None,
    ):
        self.device, self.dtype, self.block_size, self.window = device, dtype, block_size, window
        self.row_shapes = (heads[1], dim), (heads[1], v_dim or dim)
        self.starts = indptr(queries for queries, _ in lengths)
        self.contexts = [context for _, context in lengths]
        counts = [-(-context // block_size) for context in self.contexts]
        self.free, self.width = torch.randperm(sum(counts) + 2), max(counts, default=0) + 1
        # Q is a view of a wider tensor, as it is of a fused QKV.
        self.q = torch.randn(self.starts[-1], heads[0] + 2, dim).to(device, dtype)[:, : heads[0]]
        self.kv = [[torch.randn(n, *x).to(dtype) for x in self.row_shapes] for n in self.contexts]
        self.scales, self.bad_entries = [None, None], {}

    def quantize(self, dtype, *kinds):
        """Make K and V fp8, with scales of these kinds. Those by token become a last column."""
        self.dtype, largest = dtype, torch.finfo(dtype).max
        for part, kind in enumerate(kinds):
            heads = self.row_shapes[part][0]
            size = {"head": (heads,), "token": (1,)}.get(kind, ())
            static = (6 + 6 * torch.rand(size)) / largest if kind else torch.ones(())
            for kv in self.kv:
                x = kv[part].float()
                scale = static.reshape(-1, 1).expand(len(x), heads, 1)
                if kind == "token":
                    scale = x.abs().amax(2, keepdim=True) / largest
                kv[part] = torch.cat([(x / scale).to(dtype).float(), scale], dim=2)
            forms = {"number": float(static.max()), "token": "token", None: None}
            self.scales[part] = forms.get(kind, static.to(self.device))
        return self

    def _scatter(self):
        """Return the tables, and the pools of K and V in float32."""
        tables, free = torch.full((len(self.kv), self.width), 2**31 - 1), self.free.tolist()
        more = self.dtype.itemsize == 1
        pools = [
            torch.full((len(free), self.block_size, heads, dim + more), torch.nan)
            for heads, dim in self.row_shapes
        ]
        for r, kv in enumerate(self.kv):
            context, queries = len(kv[0]), self.starts[r + 1] - self.starts[r]
            first = max(context - queries + 1 - self.window, 0) if self.window else 0
            tokens = torch.arange(first, context)
            entries = tokens // self.block_size
            for entry in entries.unique().tolist():
                tables[r, entry] = free.pop()
            for pool, rows in zip(pools, kv, strict=True):
                pool[tables[r, entries], tokens % self.block_size] = rows[first:].float()
        for entry, block in self.bad_entries.items():
            tables[entry] = block
        return tables, pools

    def _guarded(self, x, dtype, padding=0):
        shape = (*x.shape[:-1], x.shape[-1] + padding)
        return Guarded(shape, dtype, self.device).tensor[..., padding:].copy_(x.to(dtype))

    def run(self, layout="NHD", scale=None, index_type=torch.int32, padding=0, **options):
        tables, pools = self._scatter()
        if layout != "NHD":
            pools = [pool.transpose(1, 2) for pool in pools]
        for name, given, pool in zip(("k_scale", "v_scale"), self.scales, pools, strict=True):
            by_token = isinstance(given, str)
            options[name] = self._guarded(pool[..., -1], torch.float32) if by_token else given
        k, v = (pool[..., :dim] for pool, (_, dim) in zip(pools, self.row_shapes, strict=True))
        if layout == "packed":
            k, v = k.unflatten(3, (-1, 16 // self.dtype.itemsize)).transpose(2, 3), v.mT
        torch.full_like(self.q, torch.nan)  # so that memory which the output reuses is not zeros
        return kernels.paged_attention(
            self.q,
            *(self._guarded(x, self.dtype, padding) for x in (k, v)),
            ints(self.starts, self.device, index_type),
            tables.to(self.device, index_type),
            ints(self.contexts, self.device, index_type),
            scale,
            layout,
            window=self.window,
            **options,
        )

    def exact_with_lse(self, scale=None):
        out = np.zeros((*self.q.shape[:2], self.row_shapes[1][1]))
        lse = np.full(self.q.shape[:2], -np.inf)
        for start, end, kv in zip(self.starts, self.starts[1:], self.kv, strict=False):
            if self.dtype.itemsize == 1:
                kv = [x[..., :-1].double() * x[..., -1:] for x in kv]
            out[start:end], lse[start:end] = attended_with_lse(
                self.q[start:end], *kv, scale or self.q.shape[2] ** -0.5, self.window
            )
        return out, lse

    def exact(self, scale=None):
        return self.exact_with_lse(scale)[0]
