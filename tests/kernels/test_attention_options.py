"""fp8 caches, windows and the log-sum-exp."""

import numpy as np
import pytest
import torch

from kvxfer import kernels

from .problem import LAYOUTS, MIXED, Problem
from .support import FLOATS, assert_attention, attended, float64, ints, rope_table

pytestmark = pytest.mark.usefixtures("attention_kernel")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SPLIT = [(1, 1100), (20, 530), (1, 3), (2, 0)]


def assert_with_lse(problem, layout="NHD", weights=None, **options):
    out, lse = problem.run(layout, return_lse=True, **options)
    exact, exact_lse = problem.exact_with_lse()
    assert_attention(out, exact, weights)
    assert lse.dtype == torch.float32
    np.testing.assert_allclose(float64(lse), exact_lse, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "fp8", "layout", "dim", "k_kind", "v_kind"),
    [
        (torch.bfloat16, E4M3, "NHD", 128, "number", "number"),
        (torch.float16, E4M3, "HND", 64, "head", "tensor"),
        (torch.bfloat16, E5M2, "packed", 128, "tensor", "head"),
        (torch.float16, E5M2, "NHD", 80, None, None),
        (torch.bfloat16, E4M3, "NHD", 128, "token", "token"),
        (torch.float16, E5M2, "HND", 192, "token", "token"),
        (torch.float16, E4M3, "packed", 96, "number", "token"),
        (torch.float16, E4M3, "NHD", 512, "token", "head"),
        (torch.float32, E4M3, "HND", 64, "token", "token"),
        (torch.float32, E5M2, "packed", 64, "head", "number"),
    ],
)
def test_fp8_caches(device, dtype, fp8, layout, dim, k_kind, v_kind):
    weights = torch.bfloat16 if v_kind == "token" and dtype != torch.float32 else None
    for lengths in MIXED, SPLIT:
        problem = Problem(lengths, device, dtype, dim=dim).quantize(fp8, k_kind, v_kind)
        assert_with_lse(problem, layout, weights)


def test_a_head_of_zeros_may_have_a_scale_of_zero(device):
    problem = Problem(MIXED, device, torch.bfloat16).quantize(E4M3, "head", "head")
    problem.scales[0][1] = 0
    for k, _ in problem.kv:
        k[:, 1] = 0
    assert_with_lse(problem)


def test_fp8_rows_with_room_for_a_scale_beside_each(device):
    """That is how vLLM keeps scales by token, and it leaves rows aligned to four bytes."""
    problem = Problem(MIXED, device, torch.bfloat16, dim=128).quantize(E4M3, "token", "token")
    assert_with_lse(problem, "HND", padding=4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_every_fp8_code_is_read_exactly(device, dtype, fp8):
    """With one key, the result is its value, and the log-sum-exp its score."""
    codes = torch.arange(256, dtype=torch.uint8).view(256, 1, 1, 1).expand(-1, 1, 1, 16)
    codes, q = codes.contiguous().view(fp8).to(device), torch.ones(256, 1, 16).to(device, dtype)
    ones, values = torch.ones(codes.shape).to(device, fp8), codes.float()[:, 0]
    each = torch.arange(257, device=device)
    batch = each, each[:-1, None], torch.ones_like(each[1:])
    out = kernels.paged_attention(q, ones, codes, *batch)
    torch.testing.assert_close(out.float(), values, rtol=0, atol=0, equal_nan=True)
    finite = values.isfinite()[..., 0]
    out, lse = kernels.paged_attention(q, codes, ones, *batch, 2**-14, return_lse=True)
    torch.testing.assert_close(lse[finite], values[..., 0][finite] / 1024, rtol=1e-5, atol=1e-6)
    assert out[values.isnan()].isnan().all()


def test_it_reads_what_rope_store_wrote(device):
    q, k, v = torch.randn(3, 40, 2, 64).to(device, torch.bfloat16)
    caches = torch.full((2, 3, 16, 2, 64), torch.nan).to(device, E4M3)
    scales = {"k_scale": torch.tensor([0.02, 0.05], device=device), "v_scale": 0.03}
    slots = torch.arange(40, device=device)
    kernels.rope_store(q, k, v, *caches, rope_table(40, 64, device), slots, slots, **scales)
    batch = (ints(x, device) for x in ([0, 40], [[0, 1, 2]], [40]))
    out, exact = kernels.paged_attention(q, *caches, *batch, **scales), attended(q, k, v, 1 / 8)
    assert np.linalg.norm(float64(out) - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [1, 37, 300, 2**40])
def test_a_window_reads_nothing_before_it(device, layout, window):
    for lengths in [*MIXED, (400, 777), (9, 4)], SPLIT:
        assert_with_lse(Problem(lengths, device, window=window), layout)


@pytest.mark.parametrize(
    ("dtype", "dim", "block_size"),
    [
        (torch.bfloat16, 128, 64),
        (torch.float16, 256, 256),
        (torch.float16, 64, 10),
        (torch.float32, 64, 16),
    ],
)
def test_windows_in_other_shapes(device, dtype, dim, block_size):
    lengths = [(300, 701), (1, 1100), (3, 90)]
    assert_with_lse(Problem(lengths, device, dtype, (3, 1), dim, block_size, window=550))


@pytest.mark.parametrize("layout", ["NHD", "packed"])
def test_a_window_over_fp8_with_scales_by_token(device, layout):
    problem = Problem([*MIXED, (9, 900)], device, torch.bfloat16, window=45)
    assert_with_lse(problem.quantize(E4M3, "token", "token"), layout)


def test_a_block_out_of_range_has_no_scales(device):
    problem = Problem([(4, 40)], device, torch.bfloat16).quantize(E4M3, "token", "token")
    problem.bad_entries[0, 1] = 2**31 - 1
    for part in problem.kv[0]:
        part[16:32] = 0
    assert_with_lse(problem)
    assert kernels.out_of_range_count(device, reset=True) > 0


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_lse_of_a_query_without_keys_is_minus_infinity(device, dtype):
    assert_with_lse(Problem([(3, 0), (150, 3), (70, 200)], device, dtype))
