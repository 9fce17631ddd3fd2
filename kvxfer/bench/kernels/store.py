"""`store_cache`: rows to random slots of a large pool."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvxfer import kernels
from kvxfer.bench.kernels import peers
from kvxfer.bench.kernels.case import OURS, Case, Settings, Step


def cases(settings: Settings) -> Iterator[Case]:
    widths = [64, 1024] if settings.quick else [64, 128, 256, 512, 1024]
    batches = [1, 2048] if settings.quick else [2**i for i in range(15)]
    slots = 4096 if settings.quick else 262_144

    calls: dict[str, Callable[..., None]] = {OURS: kernels.store_cache}
    if sglang := peers.sglang(settings, "kvcache.kvcache"):
        calls["sglang"] = sglang.store_cache
    calls["torch"] = _plain
    if settings.device.type == "cuda":
        calls["torch.compile"] = torch.compile(_plain, dynamic=True)
        calls["torch, 2 streams"] = _on_two_streams(torch.cuda.Stream())

    for width in widths:
        caches = settings.random(2 * settings.layers, slots, width, default=torch.bfloat16)
        for batch in batches:
            yield _case(settings, calls, caches, batch, show_host=(width, batch) == (1024, 1))


def _case(
    settings: Settings,
    calls: dict[str, Callable[..., None]],
    caches: list[Tensor],
    batch: int,
    show_host: bool,
) -> Case:
    slots, width = caches[0].shape
    rows = settings.random(len(caches), batch, width, default=torch.bfloat16)
    indices = torch.randperm(slots - 1, device=settings.device)[:batch] + 1  # SGLang skips slot 0
    layers = [(*rows[i : i + 2], *caches[i : i + 2], indices) for i in range(0, len(caches), 2)]

    def step_of(call: Callable[..., None]) -> Step:
        return lambda layer: call(*layers[layer])

    def is_right(step: Step) -> bool:
        k, v, k_cache, v_cache, _ = layers[0]
        k_cache[indices] = v_cache[indices] = torch.nan
        step(0)
        return torch.equal(k_cache[indices], k) and torch.equal(v_cache[indices], v)

    steps = {name: step_of(call) for name, call in calls.items()}
    shape = f"{batch} rows of {width}"
    return Case("store", shape, 4 * rows[0].nbytes, len(layers), steps, is_right, False, show_host)


def _plain(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor) -> None:
    k_cache[indices] = k
    v_cache[indices] = v


def _on_two_streams(side: torch.cuda.Stream) -> Callable[..., None]:
    def store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor) -> None:
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        k_cache[indices] = k
        with torch.cuda.stream(side):
            v_cache[indices] = v
        main.wait_stream(side)

    return store
