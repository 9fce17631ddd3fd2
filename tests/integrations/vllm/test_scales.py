"""Scales by head are compared whole, however the ranks divide them."""

from types import SimpleNamespace

import torch

from kvxfer import StaticScales
from kvxfer.integrations.vllm.cache_format import WIDE, cache_format
from kvxfer.integrations.vllm.scales import largest, own_scales, static_scales, whole_scales


def whole(heads, tp_size):
    """Of one layer, whose V has one scale for all heads."""
    count = max(len(heads) // tp_size, 1)
    firsts = [rank * len(heads) // tp_size for rank in range(tp_size)]
    layers = [
        SimpleNamespace(_k_scale=torch.tensor(heads[at : at + count]), _v_scale=torch.tensor(0.5))
        for at in firsts
    ]
    return whole_scales([own_scales({"attn": layer}, ["attn"]) for layer in layers])


def test_they_are_the_same_at_every_size_and_give_each_head_its_own():
    for heads in ([1.0, 2.0, 3.0, 4.0], [2.0, 2.0, 3.0, 3.0], [2.0] * 4):
        first, *others = (whole(heads, tp_size) for tp_size in (1, 2, 4, 8))
        assert others == [first] * 3
        assert static_scales(first["attn"], 4) == StaticScales(heads, [0.5] * 4)


def test_scales_differ_even_if_their_largest_is_the_same():
    lists = ([1.0, 1.0, 4.0, 4.0], [1.0, 4.0, 4.0, 4.0], [4.0, 4.0, 1.0, 1.0], [4.0] * 4)
    found = [whole(heads, 2) for heads in lists]
    assert len(set(map(str, found))) == 4
    assert all(largest(each) == {"attn": [4.0, 0.5]} for each in found)


def test_a_cache_that_its_checkpoint_made_fp8_is_known_as_fp8_and_never_as_16_bits():
    scales, fp8 = {"a": [[0.5], [0.5]]}, {"a": "fp8_e4m3", "b": "fp8_e4m3"}
    asked, unasked = (cache_format(each, fp8, scales, ()) for each in ("fp8_e4m3", "bfloat16"))
    assert next(iter(asked.items())) == next(iter(unasked.items())) and WIDE not in unasked
    assert WIDE not in cache_format("bfloat16", fp8 | {"b": "bfloat16"}, scales, ["a"])
    assert cache_format("bfloat16", {"a": "bfloat16"}, {}, ())[WIDE] == "bfloat16"
