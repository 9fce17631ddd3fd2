"""`append_paged_kv_cache` through all layers of a model, and the positions that it needs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvxfer import kernels
from kvxfer.bench.kernels import peers
from kvxfer.bench.kernels.case import OURS, Case, Settings, Step, label

# KV heads, head size, layers: Llama 3 of 1B, 3B and 8B, and one of eight ranks of 70B.
_MODELS = [(8, 64, 16), (8, 128, 28), (8, 128, 32), (1, 128, 80)]


class _Batch:
    """New requests in random pages."""

    def __init__(self, settings: Settings, lengths: list[int]) -> None:
        self.lengths, self.tokens = lengths, sum(lengths)
        self.page_len = page_len = settings.page_len or 16
        counts = [-(-length // page_len) for length in lengths]
        self.pool_pages = 2 * sum(counts)
        self.append_indptr, self.kv_indptr = settings.indptr(lengths), settings.indptr(counts)
        self.pages = torch.randperm(self.pool_pages, device=settings.device)[: sum(counts)].int()
        self.last = settings.int32([(length - 1) % page_len + 1 for length in lengths])
        self.requests = settings.int32([r for r, n in enumerate(lengths) for _ in range(n)])
        self.positions = settings.int32([i for length in lengths for i in range(length)])


def _batches(settings: Settings) -> Iterator[_Batch]:
    """Decode, one prefill among decodes, one prefill, and equal prefills."""
    tokens, size = settings.seqlen, settings.batch_size
    yield _Batch(settings, [1] * size)
    if not settings.quick:
        yield _Batch(settings, [tokens - size + 1] + [1] * (size - 1))
        yield _Batch(settings, [tokens])
    yield _Batch(settings, [tokens // size] * size)


def cases(settings: Settings) -> Iterator[Case]:
    for heads, dim, layers in [(8, 64, settings.layers)] if settings.quick else _MODELS:
        for i, batch in enumerate(_batches(settings)):
            yield _append(settings, batch, heads, dim, layers, show_host=(i, dim) == (0, 64))


def position_cases(settings: Settings) -> Iterator[Case]:
    for batch in _batches(settings):
        yield _positions(settings, batch)


def _append(
    settings: Settings, batch: _Batch, heads: int, dim: int, layers: int, show_host: bool
) -> Case:
    k, v = (settings.random(layers, batch.tokens, heads, dim, default=torch.half) for _ in "kv")
    caches = [k[0].new_empty(batch.pool_pages, 2, batch.page_len, heads, dim) for _ in k]
    table = batch.pages, batch.kv_indptr, batch.last
    arguments = [
        (k[i], v[i], batch.requests, batch.positions, caches[i], *table) for i in range(layers)
    ]

    def places() -> tuple[Tensor, Tensor]:
        entries = batch.kv_indptr[batch.requests] + batch.positions // batch.page_len
        return batch.pages[entries], batch.positions % batch.page_len

    def plain(layer: int) -> None:
        page, token = places()
        caches[layer][page, 0, token], caches[layer][page, 1, token] = k[layer], v[layer]

    def is_right(step: Step) -> bool:
        caches[0].fill_(torch.nan)
        step(0)
        page, token = places()
        return torch.equal(caches[0][page, :, token], torch.stack([k[0], v[0]], dim=1))

    steps: dict[str, Step] = {OURS: lambda i: kernels.append_paged_kv_cache(*arguments[i])}
    if flashinfer := peers.flashinfer(settings):
        steps["flashinfer"] = lambda i: flashinfer.append_paged_kv_cache(*arguments[i])
    steps["torch"] = plain
    shape = f"{heads}x{dim}x{layers}, {label(batch.lengths)}"
    return Case("append", shape, 4 * k[0].nbytes, layers, steps, is_right, True, show_host)


def _positions(settings: Settings, batch: _Batch) -> Case:
    starts, tokens = batch.append_indptr, batch.tokens
    pages = batch.kv_indptr, batch.last, batch.page_len

    def plain(_: int) -> tuple[Tensor, Tensor]:
        lengths = (batch.kv_indptr.diff() - 1) * batch.page_len + batch.last
        token = torch.arange(tokens, dtype=torch.int32, device=settings.device)
        requests = torch.searchsorted(starts[1:], token, right=True, out_int32=True)
        return requests, token + (lengths - starts[1:])[requests]

    def is_right(step: Step) -> bool:
        requests, positions = step(0)
        return torch.equal(requests, batch.requests) and torch.equal(positions, batch.positions)

    steps: dict[str, Step] = {OURS: lambda _: kernels.get_append_positions(starts, *pages, tokens)}
    if flashinfer := peers.flashinfer(settings):
        steps["flashinfer"] = lambda _: flashinfer.get_batch_indices_positions(
            starts, flashinfer.get_seq_lens(*pages), tokens
        )
    steps["torch"] = plain
    return Case("positions", label(batch.lengths), 8 * tokens, settings.layers, steps, is_right)
