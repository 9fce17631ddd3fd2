"""Which kernels a batch gets on each GPU. NVRTC needs no GPU, so they are compiled too."""

import pytest
import torch

from kvxfer.gpu import nvrtc
from kvxfer.kernels._attention import batch, gpu, prefill
from kvxfer.kernels._launch import SOURCES, Gpu
from kvxfer.kernels._views import Attention

A100, L40, H100 = Gpu(80, 108, 163 << 10), Gpu(89, 142, 99 << 10), Gpu(90, 132, 227 << 10)
B200, FUTURE = Gpu(100, 148, 227 << 10), Gpu(990, 148, 227 << 10)
PREFILL, WHOLE, SPLIT = ["schedule", "prefill"], ["attention"], ["attention", "merge"]
DECODE, SCALAR = ["decode"], ["attention_scalar"]
FP8 = {"cache": torch.float8_e4m3fn}


def arguments(
    tokens=4096,
    requests=1,
    dim=128,
    v_dim=None,
    block_size=16,
    dtype=torch.bfloat16,
    cache=None,
    layout="NHD",
    options=False,
    alignment=16,
):
    """The arguments of a plan. `options` asks for a window, the LSE, and fp8's scales by token."""

    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    k, v = (empty(9, 8, block_size, n, dtype=cache or dtype) for n in (dim, v_dim or dim))
    scale = empty(*k.shape[:3], dtype=torch.float32)
    if layout == "packed":
        k, v = k.unflatten(3, (-1, 16 // k.itemsize)).transpose(2, 3), v.mT.contiguous()
    else:
        k, v, scale = (x.transpose(1, 2) for x in (k, v, scale))
    tensors = Attention(
        *(empty(requests + 1), empty(requests, 8192 // block_size), empty(requests)),
        *[scale if options and cache else None] * 2,
        empty(tokens, 32, dtype=torch.float32) if options else None,
        *(empty(tokens, 32, dim, dtype=dtype), k, v, empty(tokens, 32, v_dim or dim, dtype=dtype)),
    )
    return tensors, layout, 2048 * options, alignment


@pytest.mark.parametrize(
    ("card", "shape", "expected"),
    [
        (H100, {}, PREFILL),
        (H100, {"tokens": 1087, "requests": 64, "dim": 64, "dtype": torch.float16}, PREFILL),
        (H100, {"dim": 192, "v_dim": 128, "block_size": 24, "options": True}, PREFILL),
        (H100, {"dim": 256, "block_size": 256}, PREFILL),
        (H100, {"tokens": 1024, "requests": 256}, DECODE),
        (H100, FP8 | {"tokens": 1, "dim": 80, "options": True}, [*DECODE, "merge"]),
        (L40, {"tokens": 1, "dim": 256}, SPLIT),
        (H100, {"tokens": 767, "requests": 256}, PREFILL),
        (H100, {"block_size": 10}, WHOLE),
        (H100, {"tokens": 1, "dim": 512, "options": True}, SPLIT),
        (H100, FP8 | {"options": True, "alignment": 4}, WHOLE),
        (H100, {"dim": 72, "layout": "packed"}, WHOLE),
        (H100, FP8 | {"dtype": torch.float32, "options": True}, SCALAR),
        (A100, FP8 | {"tokens": 1, "layout": "packed", "options": True}, SPLIT),
        (A100, {"dim": 512}, WHOLE),
        (A100, {"alignment": 2}, SCALAR),
        (L40, {"dim": 256, "cache": torch.float8_e5m2, "options": True}, WHOLE),
        (L40, {"dim": 512}, SCALAR),
        (B200, {}, WHOLE),
        (FUTURE, {"tokens": 1}, [*DECODE, "merge"]),
        (FUTURE, {"dim": 100}, SCALAR),
    ],
)
def test_each_batch_gets_kernels_that_compile_and_fit(monkeypatch, card, shape, expected):
    launched = []

    def prepare(device, name, defines, shared_bytes=0, **_):
        code = nvrtc.compile_cubin(SOURCES / f"{name}.cu", card.arch, defines)
        assert code.startswith(b"//" if card is FUTURE else b"\x7fELF")
        assert shared_bytes <= card.shared_bytes
        launched.append(name)

    monkeypatch.setattr(batch, "describe", lambda _: card)
    monkeypatch.setattr(prefill, "tensor_map", lambda *_: [])
    monkeypatch.setattr(batch, "prepare", prepare)
    gpu.plan(*arguments(**shape))
    assert launched == expected
