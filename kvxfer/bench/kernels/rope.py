"""`rope` and `rope_store`, NeoX style, with the heads of Llama 3 1B."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvxfer import kernels
from kvxfer.bench.kernels import peers
from kvxfer.bench.kernels.case import OURS, Case, Settings, Step, close

_HEADS, _KV_HEADS, _DIM = 32, 8, 64
_BATCHES = [(1, 1), (32, 1), (128, 1), (512, 1), (2, 512), (4, 4096)]
_POSITIONS = 4096


def cases(settings: Settings, store: bool) -> Iterator[Case]:
    for batch, length in [(1, 1), (2, 512)] if settings.quick else _BATCHES:
        yield _case(settings, batch, length, store)


def _case(settings: Settings, batch: int, length: int, store: bool) -> Case:
    device, layers, tokens = settings.device, settings.layers, batch * length
    slots = 2048 if settings.quick else 32_768
    q, k, v = (
        settings.random(layers, tokens, heads, _DIM, default=torch.bfloat16)
        for heads in (_HEADS, _KV_HEADS, _KV_HEADS)
    )
    caches = [k[0].new_empty(2, slots, _KV_HEADS * _DIM).unbind() for _ in k]
    angles = torch.outer(torch.arange(_POSITIONS), 1e4 ** (torch.arange(0, _DIM, 2) / -_DIM))
    table = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
    # Each request is at a place of its own in its text.
    starts = torch.randint(_POSITIONS - length + 1, (batch, 1))
    positions = (starts + torch.arange(length)).flatten().to(device)
    indices = torch.randperm(slots, device=device)[:tokens]

    def rotated(heads: Tensor) -> Tensor:
        (cos, sin), (x, y) = table[positions, None].chunk(2, dim=2), heads.chunk(2, dim=2)
        return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=2)

    def plain(i: int) -> None:
        q[i].copy_(rotated(q[i]))
        k[i].copy_(rotated(k[i]))
        if store:
            caches[i][0][indices], caches[i][1][indices] = k[i].flatten(1), v[i].flatten(1)

    def is_right(step: Step) -> bool:
        expected = [rotated(q[0]), rotated(k[0])]
        for cache in caches[0]:
            cache.fill_(torch.nan)
        step(0)
        actual = [q[0], k[0]]
        if store:
            actual += [cache[indices].view_as(k[0]) for cache in caches[0]]
            expected += [k[0], v[0]]
        return all(map(close, actual, expected))

    def arguments(i: int) -> tuple[Tensor, ...]:
        if store:
            return q[i], k[i], v[i], *caches[i], table, positions, indices
        return q[i], k[i], table, positions

    ours: Callable[..., object] = kernels.rope_store if store else kernels.rope
    steps: dict[str, Step] = {OURS: lambda i: ours(*arguments(i))}
    if sglang := peers.sglang(settings, "attention.rope"):
        theirs = sglang.apply_rope_inplace_with_kvcache if store else sglang.apply_rope_inplace
        steps["sglang"] = lambda i: theirs(*arguments(i), is_neox=True)
    if not store and (flashinfer := peers.flashinfer(settings)):
        steps["flashinfer"] = lambda i: flashinfer.apply_rope_with_cos_sin_cache_inplace(
            positions, q[i].flatten(1), k[i].flatten(1), _DIM, table
        )
    steps["torch"] = plain
    moved = 2 * q[0].nbytes + (5 if store else 2) * k[0].nbytes
    name = "rope_store" if store else "rope"
    return Case(name, f"{batch}x{length}", moved, layers, steps, is_right)
