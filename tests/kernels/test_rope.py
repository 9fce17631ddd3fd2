import numpy as np
import pytest
import torch

from kvxfer import kernels

from .support import (
    FLOATS,
    Guarded,
    assert_rounded,
    float64,
    ints,
    random,
    rope_table,
    rotated,
    same_bits,
)

POSITIONS = [0, 99, 5, 5, 31, 64, 1]
SLOTS = [9, 0, 23, 4, 5, 16, 7]
WIDTHS = [(64, 64), (128, 32), (72, 32), (80, 20), (7, 6)]


def fused_qkv(tokens, dim, dtype, device, heads=(9, 3, 3)):
    qkv = Guarded((tokens, sum(heads), dim), dtype, device)
    qkv.tensor.copy_(random(qkv.tensor.shape, dtype, device))
    return qkv, qkv.tensor.split(heads, dim=1), qkv.tensor.cpu().clone().split(heads, dim=1)


def assert_rotated(qkv, now, before, table, positions, is_neox):
    for actual, original in zip(now[:2], before[:2], strict=True):
        assert_rounded(actual, rotated(original, table, positions, is_neox))
    expected = qkv.blank()
    expected.tensor.copy_(torch.cat([now[0].cpu(), now[1].cpu(), before[2]], dim=1))
    assert qkv == expected


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(
    ("dim", "rotary_dim", "dtype"),
    [(*w, torch.bfloat16) for w in WIDTHS] + [(64, 64, torch.float16), (96, 48, torch.float32)],
)
def test_rope_turns_q_and_k_and_the_fused_call_stores_them(device, is_neox, dim, rotary_dim, dtype):
    table = rope_table(100, rotary_dim, device)
    qkv, (q, k, v), before = fused_qkv(7, dim, dtype, device)
    kernels.rope(q, k, table, ints(POSITIONS, device), is_neox)
    assert_rotated(qkv, (q, k), before, table, POSITIONS, is_neox)

    qkv, (q, k, v), before = fused_qkv(7, dim, dtype, device)
    cache = Guarded((2, 24, 3, dim), dtype, device)
    places = ints(POSITIONS, device, torch.int64), ints(SLOTS, device)
    kernels.rope_store(q, k, v, *cache.tensor, table, *places, is_neox)
    assert_rotated(qkv, (q, k), before, table, POSITIONS, is_neox)
    expected = cache.blank()
    expected.tensor[:, SLOTS] = torch.stack([k, v]).cpu()
    assert cache == expected


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("table_type", FLOATS)
def test_the_table_may_be_a_strided_view_of_any_float_type(device, is_neox, table_type):
    table = rope_table(100, 32, device, table_type).t().contiguous().t()
    qkv, (q, k, _), before = fused_qkv(7, 32, torch.float16, device)
    kernels.rope(q, k, table, ints(POSITIONS, device), is_neox)
    assert_rotated(qkv, (q, k), before, table, POSITIONS, is_neox)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 3, 8, 64), (0, 2, 1, 3)), ((3, 3, 64, 8), (0, 3, 1, 2))],
    ids=["HND", "tokens-last"],
)
def test_a_paged_view_takes_slots_as_block_and_token(device, shape, axes):
    _, (q, k, v), _ = fused_qkv(7, 64, torch.float32, device)
    cache = Guarded((2, *shape), torch.float32, device)
    pools = (part.permute(axes) for part in cache.tensor)
    places = ints(POSITIONS, device), ints(SLOTS, device)
    kernels.rope_store(q, k, v, *pools, rope_table(100, 64, device), *places)
    expected = cache.blank()
    for rows, part in zip((k, v), expected.tensor, strict=True):
        for row, slot in zip(rows, SLOTS, strict=True):
            part.permute(axes)[divmod(slot, 8)] = row
    assert cache == expected


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("k_scale", "v_scale"),
    [(None, None), (0.25, 3.0), (0.01, None), ([0.25, 2, 8], 0.5), ([0.7], [4, 0.001, 300])],
)
def test_fp8_caches_get_the_nearest_value_after_scaling(device, fp8, k_scale, v_scale):
    _, (q, k, v), _ = fused_qkv(7, 64, torch.bfloat16, device)
    cache = Guarded((2, 24, 3 * 64), fp8, device)
    scales = (
        ints(s, device, torch.float32) if isinstance(s, list) else s for s in (k_scale, v_scale)
    )
    places = ints(POSITIONS, device), ints(SLOTS, device)
    kernels.rope_store(q, k, v, *cache.tensor, rope_table(100, 32, device), *places, True, *scales)

    values = float64(torch.arange(256, dtype=torch.uint8).view(fp8))
    values = values[np.isfinite(values)]
    expected = cache.blank()
    for part, (rows, scale) in enumerate([(k, k_scale), (v, v_scale)]):
        exact = (float64(rows) / np.reshape(scale or 1, (-1, 1))).reshape(7, -1)
        stored = cache.tensor[part].cpu()[SLOTS]
        nearest = abs(exact[..., None] - values).min(axis=-1)
        assert (abs(float64(stored) - exact) <= nearest + 1e-6 * abs(exact)).all()
        expected.tensor[part][SLOTS] = stored
    assert cache == expected


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float16_rounds_to_fp8_as_in_torch(device, fp8):
    v = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(512, 1, 128)
    q, k = random((2, *v.shape), torch.float16, device)
    cache = Guarded((2, *v.shape), fp8, device).tensor
    slots = torch.arange(512, device=device)
    kernels.rope_store(q, k, v.to(device), *cache, rope_table(512, 128, device), slots, slots)
    limit = torch.finfo(fp8).max
    expected = v.float().clamp(-limit, limit).to(fp8)
    torch.testing.assert_close(
        cache[1].cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True
    )


def test_padded_rows_are_never_looked_up_and_bad_rows_are_counted(device):
    slots = [9, -1, 0, -1, 10, 3, 4]
    positions = [2, 10**9, 7, 10**9, 1, 100, -1]
    live, dead = [0, 2], [1, 3, 4, 5, 6]
    qkv, (q, k, v), before = fused_qkv(7, 64, torch.bfloat16, device)
    qkv.tensor[[1, 3]] = torch.nan
    untouched, table = qkv.tensor[dead], rope_table(100, 64, device)
    cache = Guarded((2, 10, 3, 64), torch.bfloat16, device)
    kernels.rope_store(q, k, v, *cache.tensor, table, ints(positions, device), ints(slots, device))

    assert_rounded(q[live], rotated(before[0][live], table, [2, 7], True))
    assert same_bits(qkv.tensor[dead], untouched)
    expected = cache.blank()
    expected.tensor[:, [9, 0]] = torch.stack([k[live], v[live]]).cpu()
    assert cache == expected
    assert kernels.out_of_range_count(device, reset=True) == 3


def test_rope_skips_negative_positions_and_counts_unknown_ones(device):
    _, (q, k, _), before = fused_qkv(3, 64, torch.float16, device)
    table = rope_table(100, 64, device)
    kernels.rope(q, k, table, ints([-1, 100, 99], device))
    assert same_bits(q[:2], before[0][:2])
    assert_rounded(k[2:], rotated(before[1][2:], table, [99], True))
    assert kernels.out_of_range_count(device, reset=True) == 1


def test_an_empty_batch_changes_nothing(device):
    _, (q, k, v), _ = fused_qkv(0, 64, torch.float16, device)
    cache = Guarded((2, 4, 3, 64), torch.float16, device)
    table, none = rope_table(4, 64, device), ints([], device)
    kernels.rope(q, k, table, none)
    kernels.rope_store(q, k, v, *cache.tensor, table, none, none)
    assert cache == cache.blank()
