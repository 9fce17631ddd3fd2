"""`paged_attention` over random blocks, on small batches and on those that engines run."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from kvxfer.bench.kernels import peers
from kvxfer.bench.kernels.case import OURS, Case, Settings, Step
from kvxfer.bench.kernels.paged import Model, PagedBatch, matches

_LLAMA_2_13B = Model(heads=40, kv_heads=40, dtype=torch.half, block_size=8)
_LLAMA_3_8B = Model(heads=32, kv_heads=8, dtype=torch.bfloat16, block_size=16)
# Queries and contexts.
_SMALL_BATCHES = [
    ([64], [64]),
    ([128], [128]),
    ([64] * 8, [64] * 8),
    ([128] * 8, [128] * 8),
    ([64, 32, 16], [128, 256, 64]),
    ([1024], [1024]),
]
_DECODING = [1] * 128, [4096] * 128
_BATCHES = [
    ([2048], [16384]),  # a chunk
    ([1] * 63 + [1024], [4096] * 64),  # a chunk among decoding requests
    _DECODING,
    ([4] * 32, [8192] * 32),  # speculation
]


def cases(settings: Settings) -> Iterator[Case]:
    for lengths in _SMALL_BATCHES[::4] if settings.quick else _SMALL_BATCHES:
        yield _small_case("attention", PagedBatch(settings, _LLAMA_2_13B, *lengths))


def decode_cases(settings: Settings) -> Iterator[Case]:
    model = _LLAMA_3_8B._replace(dtype=torch.half, block_size=8)
    for count, context in [(1, 512)] if settings.quick else [(1, 8192), (8, 2048), (32, 1024)]:
        yield _small_case("decode", PagedBatch(settings, model, [1] * count, [context] * count))


def prompt_cases(settings: Settings) -> Iterator[Case]:
    for tokens in [128] if settings.quick else [2048, 8192, 32768]:
        yield _engine_case("prompts", PagedBatch(settings, _LLAMA_3_8B, [tokens], [tokens]))


def batch_cases(settings: Settings) -> Iterator[Case]:
    for lengths in [([1, 1, 32], [128] * 3)] if settings.quick else _BATCHES:
        yield _engine_case("batches", PagedBatch(settings, _LLAMA_3_8B, *lengths))


def fp8_cases(settings: Settings) -> Iterator[Case]:
    """Decoding from fp8, beside the same values in the dtype of the queries."""
    batch = PagedBatch(settings, _LLAMA_3_8B, *(([1], [128]) if settings.quick else _DECODING))
    scale = 2**-5  # a power of 2, so that both hold exactly the same
    narrow = [pool.div_(scale).to(torch.float8_e4m3fn) for pool in batch.pools]
    for pool, rounded in zip(batch.pools, narrow, strict=True):
        pool.copy_(rounded).mul_(scale)
    k_scale, v_scale = torch.full((2, *narrow[0][:, 0].shape[:3]), scale, device=settings.device)
    steps = {
        OURS: batch.ours(narrow, k_scale=scale, v_scale=scale),
        "kvxfer, scales by token": batch.ours(narrow, k_scale=k_scale, v_scale=v_scale),
        "kvxfer, without fp8": batch.ours(),
    }
    moved = batch.q_bytes + sum(batch.contexts) * batch.token_bytes // batch.pools[0].itemsize
    yield _case("fp8", batch, steps, moved=moved)


def window_cases(settings: Settings) -> Iterator[Case]:
    """A window, beside full attention over the same contexts."""
    window, context, requests = (16, 128, 2) if settings.quick else (1024, 32768, 32)
    for lengths in ([context], [context]), ([1] * requests, [context] * requests):
        batch = PagedBatch(settings, _LLAMA_3_8B, *lengths, window)
        yield _case("window", batch, {OURS: batch.ours(window=window)})


def _small_case(name: str, batch: PagedBatch) -> Case:
    steps = {OURS: batch.ours()}
    if batch.settings.head_dim % 8 == 0:
        steps["kvxfer, packed"] = batch.ours_packed()
    steps |= _flashinfer(batch)
    if batch.queries == batch.contexts:
        steps["contiguous sdpa"] = batch.contiguous()
    return _case(name, batch, steps | {"torch": batch.plain()})


def _engine_case(name: str, batch: PagedBatch) -> Case:
    steps = {OURS: batch.ours()} | _flashinfer(batch)
    if peers.has_cudnn(batch.settings) and (
        batch.queries == batch.contexts or max(batch.queries) == 1
    ):
        steps["contiguous cudnn"] = batch.contiguous(SDPBackend.CUDNN_ATTENTION)
    return _case(name, batch, steps, best_of="flashinfer")


def _flashinfer(batch: PagedBatch) -> dict[str, Step]:
    flashinfer = peers.flashinfer(batch.settings)
    if not flashinfer or batch.settings.head_dim not in (64, 128, 256):
        return {}
    hopper = torch.cuda.get_device_capability(batch.settings.device) == (9, 0)
    backends = ["fa2", "fa3"] if hopper else ["fa2"]
    steps = {f"flashinfer {x}": batch.flashinfer(flashinfer, (x, slice(None))) for x in backends}
    # Engines give it the decoding requests of a mixed batch in a call of their own.
    if 0 < (decoding := batch.queries.count(1)) < len(batch.queries):
        parts = ("fa2", slice(decoding)), (backends[-1], slice(decoding, None))
        steps["flashinfer, two calls"] = batch.flashinfer(flashinfer, *parts)
    return steps


def _case(
    name: str,
    batch: PagedBatch,
    steps: dict[str, Step],
    moved: int | None = None,
    **more: Any,
) -> Case:
    # At full size, plain torch would take most of the run.
    if batch.settings.quick and "torch" not in steps:
        steps["torch"] = batch.plain(batch.window)
    exact: torch.Tensor = batch.plain(batch.window, torch.float32)(0)
    expected = dict.fromkeys(steps.values(), exact)
    if batch.window:
        steps["kvxfer, no window"] = full = batch.ours()
        expected[full] = batch.plain(None, torch.float32)(0)
    return Case(
        name,
        batch.shape,
        moved or batch.bytes,
        batch.layers,
        steps,
        lambda step: matches(step(0), expected[step]),
        **more,
    )
