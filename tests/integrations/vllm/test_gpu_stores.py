"""A cache that kvxfer quantizes, beside what vLLM's own kernels store from the same values."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from kvxfer import CacheSpec, KVCache, Receiver, Sender, StaticScales
from tests.harness import fp8

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM beside the tests"),
    pytest.mark.parametrize("source", ["bfloat16", "float16"]),
]
either_fp8 = pytest.mark.parametrize("target", ["fp8_e4m3", "fp8_e5m2"])
TOKENS, BLOCK = 512, 16
SCALES = [1.0, 0.03, 0.0371, 7.25 / 448, 317.0]


def every_number(source, heads):
    """[tokens, heads, 128], with 0 in the place of each NaN, whose sign and payload may differ."""
    numbers = torch.arange(2**16, device="cuda").short().view(getattr(torch, source))
    return torch.where(numbers.isnan(), 0, numbers).view(TOKENS, 1, 128).repeat(1, heads, 1)


def quantized(values, target, scales, **fields):
    """The bytes of K that a receiver ends up with."""
    wide = CacheSpec(1, values.shape[1], 128, BLOCK, values.dtype, **fields)
    narrow = replace(wide, dtype=target, quantize=True, static_scales=[StaticScales(scales)])
    blocks = list(range(TOKENS // BLOCK))
    source, result = (KVCache.allocate(spec, len(blocks), "cuda") for spec in (wide, narrow))
    source.k[0].view(values.shape).copy_(values)
    with Sender(source) as sender, Receiver(result) as receiver:
        arrival = receiver.expect("a", blocks, TOKENS)
        sender.send("a", receiver.address, blocks, TOKENS).ready(0)
        arrival.wait()
    return result.k[0].view(torch.uint8)


def stored(kernel, values, target, scales):
    k, v = torch.zeros(
        2, TOKENS // BLOCK, BLOCK, *values.shape[1:], dtype=torch.uint8, device="cuda"
    )
    scales = torch.tensor(scales, device="cuda")
    kernel(values, values, k, v, torch.arange(TOKENS, device="cuda"), target, scales, scales)
    return k


@either_fp8
def test_it_equals_the_store_of_flash_attention_and_flashinfer(source, target):
    from vllm._custom_ops import reshape_and_cache_flash

    values = every_number(source, len(SCALES))
    for scales in (SCALES, 0.03):
        expected = stored(reshape_and_cache_flash, values, target, scales)
        assert quantized(values, target, scales).equal(expected)


@either_fp8
def test_it_equals_the_store_of_mla(source, target):
    from vllm._custom_ops import concat_and_cache_mla

    values, slots = every_number(source, 1), torch.arange(TOKENS, device="cuda")
    expected = torch.zeros(TOKENS // BLOCK, BLOCK, 128, dtype=torch.uint8, device="cuda")
    latent, rope = (part.contiguous() for part in values[:, 0].split(64, -1))
    concat_and_cache_mla(latent, rope, expected, slots, target, torch.tensor(0.03, device="cuda"))
    assert quantized(values, target, 0.03, mla=True).equal(expected)


def test_it_equals_tritons_store_but_for_ties(source):
    """Triton has only e4m3. Its division is good to two units in a float32's last place."""
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    values, count = every_number(source, 1), 0
    known = torch.tensor(fp8.numbers("float8_e4m3fn"), device="cuda")
    # Calibration divides the largest value that it has seen by the largest that fp8 has.
    scales = [*SCALES, *(most / 32 / 448 for most in range(128, 256, 3))]
    results = quantized(every_number(source, len(scales)), "fp8_e4m3", scales)
    for scale, result in zip(scales, results.split(1, 2), strict=True):
        expected = stored(triton_reshape_and_cache_flash, values, "fp8_e4m3", scale)
        differs = (result != expected).view(values.shape)
        count += int(differs.sum())
        sizes = values[differs].double().abs() / torch.tensor(scale).item()
        distances = sizes[:, None] / ((known[:-1] + known[1:]) / 2) - 1
        assert (distances.abs().amin(1) < 2**-21).all()
    print(f"{count} of {results.numel()} differ")
