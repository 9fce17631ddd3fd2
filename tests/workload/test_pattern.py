from dataclasses import replace

import numpy as np
import pytest

from kvxfer import CacheSpec, KVCache
from kvxfer.workload.pattern import Pattern

SPEC = CacheSpec(3, 4, 16, 8, "bfloat16", "NHD", scales=True)
TABLE = [5, 1, 3]


def filled(spec=SPEC, device="cpu"):
    cache = KVCache.allocate(spec, 6, device)
    pattern = Pattern(cache)
    pattern.fill("a", TABLE, 24)
    return cache, pattern


def test_data_passes_only_under_its_own_id_and_table():
    _, pattern = filled()
    assert pattern.check("a", TABLE, 24) is None
    assert pattern.check("b", TABLE, 24)
    assert pattern.check("a", [1, 5, 3], 24)
    pattern.poison([3])
    assert pattern.check("a", TABLE, 24)


@pytest.mark.parametrize("part", ["k", "v", "k_scale", "v_scale"])
@pytest.mark.parametrize("spec", [SPEC, replace(SPEC, head_dim=3, dtype="uint8", layout="HND")])
def test_one_wrong_bit_is_found_and_placed(spec, part):
    cache, pattern = filled(spec)
    cache.memory.array(2, part)[3, -1, -1, -1] ^= 1
    assert pattern.check("a", TABLE, 24) == f"{part} of layer 2 in 'a' is not what was sent"


def test_no_two_rows_are_alike_so_nothing_misplaced_can_pass():
    cache, _ = filled()
    rows = [cache.memory.array(layer, part)[TABLE] for layer in range(3) for part in "kv"]
    assert len(np.unique(np.reshape(rows, (-1, 32)), axis=0)) == 3 * 2 * 24 * 4


def test_another_shape_checks_it_and_minds_the_rest_of_its_last_block():
    source, _ = filled()
    cache = KVCache.allocate(replace(SPEC, block_size=32, layout="HND", tp_size=2, tp_rank=1), 1)
    pattern = Pattern(cache)
    pattern.poison([0])
    for layer in range(3):
        for part in SPEC.held_groups[0].parts:
            tokens = np.concatenate(source.memory.array(layer, part)[TABLE])
            cache.memory.array(layer, part)[0, :24] = tokens[:, 2:]
    assert pattern.check("a", [0], 24) is None
    cache.memory.array(0, "v")[0, 24, 0, 0] = 0
    assert pattern.check("a", [0], 24)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("heads", [1, 4])
def test_a_gpu_pool_gets_the_same_bytes_and_finds_a_wrong_one(layout, heads):
    import torch

    spec = replace(SPEC, layout=layout, num_kv_heads=heads)
    (host, _), (cache, pattern) = filled(spec), filled(spec, "cuda")
    for part in spec.held_groups[0].parts:
        for ours, theirs in zip(getattr(cache, part), getattr(host, part), strict=True):
            assert torch.equal(ours.cpu().view(torch.uint8), theirs.view(torch.uint8))
    assert pattern.check("a", TABLE, 24) is None
    assert pattern.check("a", TABLE, 20)  # the last four tokens are not poison
    cache.v[1].view(torch.uint8)[3, -1, -1, -1] ^= 1
    assert "v of layer 1" in pattern.check("a", TABLE, 24)
