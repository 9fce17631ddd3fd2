import numpy as np
import pytest
import torch

from kvxfer import kernels
from kvxfer.kernels import _attention

from .support import FLOATS, Guarded, assert_attention, attended, indptr, ints

LAYOUTS = ["NHD", "HND", "packed"]
# (queries, context): a prefill, a chunk of one, decodes, and lengths around the tiles of 64.
MIXED = [(70, 70), (33, 203), (1, 1), (1, 129), (64, 64), (5, 65)]


class Problem:
    """Requests in scattered blocks. All else is NaN, and unused table entries are out of range."""

    def __init__(self, lengths, device, dtype=torch.float16, heads=(4, 2), dim=64, block_size=16):
        self.device, self.dtype = device, dtype
        counts = [-(-context // block_size) for _, context in lengths]
        free = torch.randperm(sum(counts) + 2).tolist()
        self.pools = torch.full((2, len(free), block_size, heads[1], dim), torch.nan, dtype=dtype)
        self.tables = torch.full((len(lengths), max(counts, default=0) + 1), 2**31 - 1)
        self.starts = indptr(queries for queries, _ in lengths)
        self.contexts = [context for _, context in lengths]
        # Q is a view of a wider tensor, as it is of a fused QKV.
        self.q = torch.randn(self.starts[-1], heads[0] + 2, dim).to(device, dtype)[:, : heads[0]]
        self.kv = [torch.randn(2, n, heads[1], dim).to(dtype) for n in self.contexts]
        for table, kv in zip(self.tables, self.kv, strict=True):
            for i, start in enumerate(range(0, kv.shape[1], block_size)):
                table[i], part = free.pop(), kv[:, start : start + block_size]
                self.pools[:, table[i], : part.shape[1]] = part

    def caches(self, layout):
        k, v = self.pools
        if layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        elif layout == "packed":
            k = k.unflatten(3, (-1, 16 // k.itemsize)).permute(0, 2, 3, 1, 4)
            v = v.permute(0, 2, 3, 1)
        return [Guarded(x.shape, self.dtype, self.device).tensor.copy_(x) for x in (k, v)]

    def run(self, layout="NHD", scale=None, index_type=torch.int32):
        indexes = (
            ints(self.starts, self.device, index_type),
            self.tables.to(self.device, index_type),
            ints(self.contexts, self.device, index_type),
        )
        torch.full_like(self.q, torch.nan)  # so that memory which the output reuses is not zeros
        return kernels.paged_attention(self.q, *self.caches(layout), *indexes, scale, layout)

    def exact(self, scale=None):
        out = np.zeros(self.q.shape)
        for start, end, (k, v) in zip(self.starts, self.starts[1:], self.kv, strict=False):
            out[start:end] = attended(self.q[start:end], k, v, scale or k.shape[2] ** -0.5)
        return out


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_prefill_chunks_and_decodes_share_a_batch(device, layout, dtype):
    problem = Problem(MIXED, device, dtype, heads=(9, 3))
    assert_attention(problem.run(layout), problem.exact())


@pytest.mark.parametrize("layout", ["NHD", "packed"])
@pytest.mark.parametrize(
    ("dim", "block_size", "heads"),
    [
        (128, 8, (2, 2)),
        (72, 24, (2, 1)),
        (80, 16, (1, 1)),
        (96, 10, (2, 2)),
        (192, 128, (2, 1)),
        (256, 32, (2, 1)),
        (16, 1, (70, 1)),
    ],
)
def test_head_sizes_block_sizes_and_groups(device, layout, dim, block_size, heads):
    problem = Problem(MIXED, device, heads=heads, dim=dim, block_size=block_size)
    assert_attention(problem.run(layout, index_type=torch.int64), problem.exact())


@pytest.mark.parametrize("layout", ["HND", "packed"])
def test_a_long_prefill(device, layout):
    problem = Problem([(600, 700), (130, 130)], device, heads=(2, 1), dim=128)
    assert_attention(problem.run(layout), problem.exact())


@pytest.mark.parametrize("layout", ["NHD", "packed"])
@pytest.mark.parametrize("dim", [72, 128])
def test_few_queries_over_long_contexts(device, layout, dim):
    """The GPU splits these contexts among thread blocks, of which some get no keys."""
    problem = Problem([(1, 2100), (40, 530), (1, 3), (2, 0)], device, heads=(2, 1), dim=dim)
    assert_attention(problem.run(layout), problem.exact())


def test_many_requests_of_one_query(device):
    problem = Problem([(1, 1 + 7 * i % 150) for i in range(70)], device, heads=(8, 1))
    assert_attention(problem.run(), problem.exact())


def test_a_head_size_that_is_no_multiple_of_eight(device):
    problem = Problem(MIXED, device, torch.bfloat16, dim=100)
    assert_attention(problem.run(), problem.exact())


def test_a_scale_that_would_overflow_a_plain_softmax(device):
    problem = Problem(MIXED, device)
    assert_attention(problem.run(scale=6.0), problem.exact(scale=6.0))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NHD", "packed"])
@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.float16), (88, torch.bfloat16)])
def test_the_instructions_of_other_gpus_than_hopper(monkeypatch, layout, dim, dtype):
    gpu = _attention.describe(torch.device("cuda", 0))
    monkeypatch.setattr(_attention, "describe", lambda _: gpu._replace(arch=80))
    problem = Problem(MIXED, "cuda", dtype, heads=(5, 1), dim=dim)
    assert_attention(problem.run(layout), problem.exact())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
class TestEdges:
    def test_queries_without_keys_give_zeros(self, device, dtype):
        problem = Problem([(0, 9), (3, 0), (5, 2), (4, 20), (150, 3)], device, dtype)
        out = problem.run()
        assert not out[:6].any()
        assert_attention(out, problem.exact())

    def test_queries_of_no_request_give_zeros(self, device, dtype):
        problem = Problem([(2, 5), (3, 20), (70, 70)], device, dtype)
        exact = problem.exact()
        exact[:2] = exact[5:] = 0
        problem.starts, problem.tables, problem.contexts = [2, 5], problem.tables[1:2], [20]
        assert_attention(problem.run(), exact)

    @pytest.mark.parametrize("lengths", [[], [(0, 9)]])
    def test_a_batch_without_tokens(self, device, dtype, lengths):
        assert Problem(lengths, device, dtype).run().shape == (0, 4, 64)

    @pytest.mark.parametrize("layout", ["NHD", "packed"])
    @pytest.mark.parametrize("block", [-1, 7, 2**31 - 1])
    def test_a_block_out_of_range_reads_as_zeros(self, device, dtype, layout, block):
        problem = Problem([(4, 40), (3, 20)], device, dtype)
        problem.tables[0, 1], problem.kv[0][:, 16:32] = block, 0
        assert_attention(problem.run(layout), problem.exact())
        assert kernels.out_of_range_count(device, reset=True) > 0

    @pytest.mark.parametrize("context", [-1, 65, 2**31 - 1])
    def test_a_context_beyond_the_table_gives_zeros(self, device, dtype, context):
        problem = Problem([(4, 40), (3, 20)], device, dtype)
        problem.contexts[0], problem.kv[0] = context, problem.kv[0][:, :0]
        assert_attention(problem.run(), problem.exact())
        assert kernels.out_of_range_count(device, reset=True) > 0

    @pytest.mark.parametrize("starts", [[0, 4, 10**9], [-5, 4, 7], [0, 7, 4]])
    def test_query_bounds_outside_q_are_counted(self, device, dtype, starts):
        problem = Problem([(4, 40), (3, 20)], device, dtype)
        problem.starts = starts
        assert problem.run().shape == problem.q.shape
        assert kernels.out_of_range_count(device, reset=True) > 0
