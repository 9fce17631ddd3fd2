"""Specs and pools, and what they say about bad arguments."""

import subprocess
import sys

import pytest
import torch

from kvxfer import CacheGroup, CacheSpec, KVCache, SetupError
from kvxfer.cache import hostmem

SPEC = CacheSpec(2, 4, 8, 16, torch.bfloat16, scales=True)


@pytest.mark.parametrize(
    ("change", "k_shape", "v_shape"),
    [
        ({}, (5, 16, 4, 8), (5, 16, 4, 8)),
        ({"layout": "HND", "tp_size": 2}, (5, 2, 16, 8), (5, 2, 16, 8)),
        ({"tp_size": 8, "tp_rank": 7, "v_head_dim": 4}, (5, 16, 1, 8), (5, 16, 1, 4)),
        ({"layout": "packed"}, (5, 4, 1, 16, 8), (5, 4, 8, 16)),
        ({"mla": True, "num_kv_heads": 1}, (5, 16, 8), None),
    ],
)
def test_allocated_tensors_have_the_documented_shapes(change, k_shape, v_shape):
    fields = {"num_layers": 2, "num_kv_heads": 4, "head_dim": 8, "block_size": 16}
    cache = KVCache.allocate(CacheSpec(**fields | change, dtype="bfloat16"), 5)
    assert [tuple(k.shape) for k in cache.k] == [k_shape] * 2
    assert [tuple(v.shape) for v in cache.v] == ([v_shape] * 2 if v_shape else [])
    assert cache.k[0].dtype == torch.bfloat16 and not cache.k[1].any() and cache.k_scale == ()


def test_tensors_are_the_pool_and_outlive_the_cache():
    cache = KVCache.allocate(SPEC, 5)
    cache.v_scale[1][3, 7, 2] = 1.0
    assert cache.memory.array(1, "v_scale")[3, 7, 2].tolist() == [0, 0, 128, 63]
    kept = cache.v_scale[1]
    del cache
    assert kept.sum() == 1.0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_layers": 0}, "num_layers must be an integer from 1"),
        ({"block_size": 1.5}, "block_size must be an integer"),
        ({"dtype": "int7"}, "dtype must be one of .* not 'int7'"),
        ({"layout": "DNH"}, "layout must be one of .* not 'DNH'"),
        ({"tp_size": 3}, "tp_size=3 cannot split num_kv_heads=4"),
        ({"tp_size": 2, "tp_rank": 2}, "tp_rank must be an integer from 0 to 1, not 2"),
        ({"layers": [0, 0]}, "each once"),
        ({"mla": True}, "mla needs num_kv_heads=1"),
        ({"groups": [CacheGroup("a", [0])]}, "unlike layer 1"),
    ],
)
def test_a_bad_spec_names_the_value(change, words):
    fields = {"num_layers": 2, "num_kv_heads": 4, "head_dim": 8, "block_size": 16, "dtype": "uint8"}
    with pytest.raises(ValueError, match=words):
        CacheSpec(**fields | change)


def test_wrap_names_the_tensor_that_does_not_fit():
    spec, good = CacheSpec(2, 4, 8, 16, "float32"), torch.zeros(5, 16, 4, 8)
    for v, words in [
        ([good], "v has 1 tensors, but the spec needs 2"),
        ([good, good.half()], r"v\[1\] has dtype float16, but the spec says float32"),
        ([good, good.transpose(1, 2)], r"v\[1\] has shape \[5, 4, 16, 8\]"),
        ([good, torch.zeros(6, 16, 4, 8)], "has [56] blocks"),
        ([good, good[:1].expand(5, -1, -1, -1)], r"v\[1\] has a stride that is not positive"),
        ([good, None], r"v\[1\] must be a tensor"),
    ]:
        with pytest.raises(ValueError, match=words):
            KVCache.wrap(spec, k=[good.clone(), good.clone()], v=v)
    with pytest.raises(ValueError, match="k_scale has 0 tensors"):
        KVCache.wrap(SPEC, k=[good.bfloat16()] * 2, v=[good.bfloat16()] * 2)


def test_a_pool_larger_than_memory_is_an_error_and_not_a_signal(monkeypatch):
    monkeypatch.setattr(hostmem, "available_bytes", lambda: 4096)
    with pytest.raises(SetupError, match=r"cannot allocate \d+ bytes .* 4096 are available"):
        KVCache.allocate(SPEC, 100)


def test_the_library_loads_no_torch_until_a_tensor_is_wanted():
    program = """
import sys, kvxfer
cache = kvxfer.KVCache.allocate(kvxfer.CacheSpec(1, 1, 8, 4, "uint8"), 2)
with kvxfer.Receiver(cache), kvxfer.Sender(cache):
    assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_one_tensor_for_two_layers_is_refused_unless_they_are_in_different_groups():
    k = [torch.zeros(3, 4, 8)] * 2
    fields = {"num_kv_heads": 1, "head_dim": 8, "block_size": 4, "dtype": "float32", "mla": True}
    with pytest.raises(ValueError, match=r"k\[0\] and k\[1\] are the same memory"):
        KVCache.wrap(CacheSpec(2, **fields), k)
    groups = [CacheGroup("a", [0]), CacheGroup("b", [1])]
    assert KVCache.wrap(CacheSpec(2, **fields, groups=groups), k).num_blocks == 3
