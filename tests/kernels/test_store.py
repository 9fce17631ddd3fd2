import pytest
import torch

from kvxfer import kernels

from .support import FLOATS, Guarded, ints, random, same_bits


def check_store(k, v, k_shape, v_shape, slots, view=lambda x: x, index_type=torch.int64):
    device = k.device
    caches = Guarded(k_shape, k.dtype, device), Guarded(v_shape, v.dtype, device)
    views = [view(cache.tensor) for cache in caches]
    kernels.store_cache(k, v, *views, ints(slots, device, index_type))
    for rows, cache in zip((k, v), caches, strict=True):
        expected = cache.blank()
        target = view(expected.tensor)
        if target.ndim == 4:
            places = [token for block in target for token in block]
        else:
            places = list(target)
        for row, slot in zip(rows.cpu(), slots, strict=True):
            if 0 <= slot < len(places):
                places[slot].copy_(row.reshape(places[slot].shape))
        assert cache == expected


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8, torch.float8_e4m3fn])
@pytest.mark.parametrize("width", [1, 6, 64, 1000])
def test_rows_land_in_their_slots_and_nowhere_else(device, dtype, width):
    k, v = random((2, 37, width), dtype, device)
    check_store(k, v, (50, width), (50, width), torch.randperm(50)[:37].tolist())


@pytest.mark.parametrize("rows", [(3, 16), (48,)])
@pytest.mark.parametrize("cache", [(12, 48), (12, 3, 16), (4, 3, 3, 16)])
def test_rows_and_caches_may_be_flat_or_paged(device, rows, cache):
    k, v = random((2, 4, *rows), torch.float16, device)
    check_store(k, v, cache, cache, [11, 0, 4, 5], index_type=torch.int32)


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((5, 2, 4, 32), lambda x: x.transpose(1, 2)),
        ((5, 2, 32, 4), lambda x: x.permute(0, 3, 1, 2)),
        ((20, 2, 35), lambda x: x[:, :, 3:]),
    ],
    ids=["HND", "tokens-last", "misaligned"],
)
def test_views_of_a_fused_qkv_go_into_strided_caches(device, shape, view):
    _, k, v = random((6, 12, 32), torch.bfloat16, device).split([8, 2, 2], dim=1)
    check_store(k, v, shape, shape, [19, 3, 4, 0, 7, 8], view)


def test_k_and_v_may_differ_in_width_and_dtype(device):
    k, v = random((3, 2, 192), torch.bfloat16, device), random((3, 2, 6), torch.float32, device)
    check_store(k, v, (8, 2, 192), (8, 2, 6), [7, 1, 2])


def test_the_same_shapes_at_another_alignment_get_their_own_plan(device):
    flat = random((4 * 64 + 8,), torch.float16, device)
    for offset in 0, 1, 4, 8, 0:
        k = flat[offset : offset + 4 * 64].view(4, 64)
        check_store(k, k, (9, 64), (9, 64), [8, 1, 0, 3])


def test_indices_may_be_strided(device):
    k = random((3, 8), torch.float32, device)
    cache = torch.zeros(2, 6, 8, device=device)
    kernels.store_cache(k, k, *cache, ints([5, 9, 0, 9, 2, 9], device)[::2])
    assert same_bits(cache[1, [5, 0, 2]], k)


def test_padding_is_skipped_and_a_slot_out_of_range_is_counted(device):
    k, v = random((2, 6, 64), torch.bfloat16, device)
    check_store(k, v, (10, 64), (10, 64), [9, -1, 0, -1, 10, 2**32 + 1])
    assert kernels.out_of_range_count(device) == 2
    assert kernels.out_of_range_count(device, reset=True) == 2


def test_an_empty_batch_changes_nothing(device):
    k, v = random((2, 0, 2, 8), torch.float16, device)
    check_store(k, v, (4, 16), (4, 16), [])
