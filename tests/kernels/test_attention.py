import pytest
import torch

from kvxfer import kernels

from .problem import LAYOUTS, MIXED, Problem
from .support import FLOATS, assert_attention

pytestmark = pytest.mark.usefixtures("attention_kernel")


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


@pytest.mark.parametrize("layout", ["NHD", "packed"])
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(512, 512), (320, 264), (192, 128), (64, 128), (128, 40), (72, 456)]
)
def test_wide_heads_and_unequal_widths(device, layout, dim, v_dim):
    for lengths in MIXED, [(2, 600)]:  # whole, and split
        problem = Problem(lengths, device, torch.bfloat16, (2, 1), dim, v_dim=v_dim)
        assert_attention(problem.run(layout), problem.exact())


def test_scores_that_keep_rising(device):
    """The softmax rescales its sums only now and then, and here it must do so often."""
    problem = Problem([(150, 900)], device, heads=(2, 1))
    problem.q[:, :, 0] = 4
    problem.kv[0][0][:, 0, 0] = torch.arange(900) / 12
    assert_attention(problem.run(), problem.exact())


def test_rows_that_are_aligned_to_four_bytes_only(device):
    problem = Problem(MIXED, device)
    assert_attention(problem.run(padding=2), problem.exact())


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
        problem.starts, problem.kv, problem.contexts = [2, 5], problem.kv[1:2], [20]
        assert_attention(problem.run(), exact)

    @pytest.mark.parametrize("lengths", [[], [(0, 9)]])
    def test_a_batch_without_tokens(self, device, dtype, lengths):
        assert Problem(lengths, device, dtype).run().shape == (0, 4, 64)

    @pytest.mark.parametrize("layout", ["NHD", "packed"])
    @pytest.mark.parametrize("block", [-1, 7, 2**31 - 1])
    def test_a_block_out_of_range_reads_as_zeros(self, device, dtype, layout, block):
        problem = Problem([(4, 40), (3, 20)], device, dtype)
        problem.bad_entries[0, 1] = block
        for part in problem.kv[0]:
            part[16:32] = 0
        assert_attention(problem.run(layout), problem.exact())
        assert kernels.out_of_range_count(device, reset=True) > 0

    @pytest.mark.parametrize("context", [-1, 65, 2**31 - 1])
    def test_a_context_beyond_the_table_gives_zeros(self, device, dtype, context):
        problem = Problem([(4, 40), (3, 20)], device, dtype)
        problem.contexts[0], problem.kv[0] = context, [x[:0] for x in problem.kv[0]]
        assert_attention(problem.run(), problem.exact())
        assert kernels.out_of_range_count(device, reset=True) > 0

    @pytest.mark.parametrize("starts", [[0, 4, 10**9], [-5, 4, 7], [0, 7, 4]])
    def test_query_bounds_outside_q_are_counted(self, device, dtype, starts):
        problem = Problem([(4, 40), (3, 20)], device, dtype)
        problem.starts = starts
        assert problem.run().shape == problem.q.shape
        assert kernels.out_of_range_count(device, reset=True) > 0

    def test_requests_that_overlap_write_nothing_else(self, device, dtype):
        problem = Problem([(100, 100)] * 7, device, dtype)
        problem.starts = [0, 700] * 4
        assert problem.run().shape == problem.q.shape
        assert kernels.out_of_range_count(device, reset=True) > 0
