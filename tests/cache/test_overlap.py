"""`wrap` takes every layout in which each byte has one meaning at a time, and no other."""

import itertools
from random import Random

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

from kvxfer import CacheGroup, CacheSpec, KVCache
from kvxfer.cache.overlap import groups_sharing_memory

SHAPE = (3, 2, 2, 2)
ONE_GROUP = CacheSpec(2, 2, 2, 2, "uint8", v_head_dim=0)
TWO_GROUPS = CacheSpec(
    2, 2, 2, 2, "uint8", v_head_dim=0, groups=[CacheGroup("a", [0]), CacheGroup("b", [1])]
)


@pytest.mark.parametrize("order", ["LPBNHC", "LBPNHC", "BLPHNC", "LBHNPC", "LHBNPC", "CHNBPL"])
def test_the_layers_of_one_allocation_wrap_in_any_order_of_axes(order):
    sizes = {"L": 20, "P": 2, "B": 1000, "N": 16, "H": 4, "C": 32}
    pool = torch.empty([sizes[axis] for axis in order], dtype=torch.bfloat16)
    k, v = pool.permute([order.index(axis) for axis in "PLBNHC"])
    cache = KVCache.wrap(CacheSpec(20, 4, 32, 16, "bfloat16"), k, v)
    assert groups_sharing_memory(cache.memory.placement) == {"": set()}


def test_wrap_agrees_with_a_list_of_every_byte():
    random, memory, seen = Random(0), np.zeros(1024, np.uint8), set()
    for _ in range(1500):
        strides = random.sample([1, 2, 4, 8, 16, 32, random.randint(1, 40)], 4)
        others = random.choice([strides, [strides[0], *random.sample(strides[1:], 3)]])
        views = [(0, strides), (random.choice([0, 1, 2, 4, 8, 16, 32, 200]), others)]
        a, b = (
            {start + int(np.dot(index, steps)): index[0] for index in np.ndindex(SHAPE)}
            for start, steps in views
        )
        whole, common = len(a) == len(b) == np.prod(SHAPE), a.keys() & b.keys()
        aligned = all(a[byte] == b[byte] for byte in common)
        seen.add((whole, bool(common), aligned))
        k = [as_strided(memory[start:], SHAPE, steps) for start, steps in views]
        for spec, fine in (ONE_GROUP, not common), (TWO_GROUPS, aligned):
            if whole and fine:
                sharing = groups_sharing_memory(KVCache.wrap(spec, k).memory.placement)
                assert any(sharing.values()) == bool(common), views
            else:
                with pytest.raises(ValueError, match=r"k\[[01]\]"):
                    KVCache.wrap(spec, k)
    assert len(seen) == 6


def test_an_overlap_is_named_even_between_two_storages():
    memory = np.zeros((4, *SHAPE[1:]), np.uint8)
    k = [torch.from_numpy(memory[:3]), torch.from_numpy(memory[1:])]
    with pytest.raises(ValueError, match=r"k\[0\] and k\[1\] are partly the same memory"):
        KVCache.wrap(ONE_GROUP, k)
    with pytest.raises(ValueError, match="groups may share memory only block for block"):
        KVCache.wrap(TWO_GROUPS, k)


def test_groups_with_unlike_block_strides_cannot_share_memory():
    memory = np.zeros((6, *SHAPE[1:]), np.uint8)
    for k in itertools.permutations([memory[:3], memory[::2]]):
        with pytest.raises(ValueError, match="only block for block"):
            KVCache.wrap(TWO_GROUPS, k)


def test_what_has_no_plain_memory_is_refused():
    good, freed = (torch.zeros(SHAPE, dtype=torch.uint8) for _ in range(2))
    freed.untyped_storage().resize_(0)
    for k, words in [
        ([good, freed], r"k\[1\] reaches beyond its storage"),
        ([good, good.to_sparse()], r"k\[1\] is no plain strided tensor"),
        ([good, good.to("meta")], "device must be"),
        (7, "k must be a sequence"),
    ]:
        with pytest.raises(ValueError, match=words):
            KVCache.wrap(ONE_GROUP, k)
