"""The native workers over queue pairs with no NIC: keys, splitting, packing and write counts."""

import ctypes
import mmap
import os
from dataclasses import replace

import numpy as np
import pytest

from kvxfer import CacheSpec, KVCache, TransferError
from kvxfer.bench.rdma_rig import Rig
from kvxfer.gpu.driver import call, on_device
from kvxfer.native._core import Span
from kvxfer.transport.rdma import gpu
from kvxfer.workload.pattern import Pattern
from tests.transport.rdma.fakes import Wire, pool

KIB = 1024
BLOCKS_16K = CacheSpec(4, 1, 128, 64, "bfloat16", layout="HND", scales=True)
BLOCKS_4K = CacheSpec(24, 1, 128, 16, "bfloat16")


def shuffled(count, seed):
    return np.random.default_rng(seed).permutation(count).astype(np.int32)


def copy_by_cuda(target, source, size):
    with on_device(0):  # a host pool's worker has no context
        call("cuMemcpy", target, source, size)
        call("cuStreamSynchronize", 0)


def move(verbs, src, dst, tables, *, way="auto", max_write=1 << 30, spans_change=None):
    """Move one request byte-exactly. Return the sender's counters, the spans and the wire."""
    nic = verbs.nic()
    pools = [pool(each.memory, way, writable=each is dst).on(nic) for each in (src, dst)]
    spans = [each.spans for each in pools]
    on_host = src.device == dst.device == "cpu"
    wire = Wire(spans[0] + spans[1], ctypes.memmove if on_host else copy_by_cuda)
    num_tokens = len(tables[0]) * src.spec.block_size
    Pattern(src).fill("request", tables[0], num_tokens)
    Pattern(dst).poison(range(dst.num_blocks))
    staged = any(each.way == "staged" for each in pools)
    options = {"write": wire.address, "staged": staged, "max_write": max_write}
    options["rings"] = not (on_host or staged)
    with Rig(src.memory, dst.memory, spans=(spans_change or tuple)(spans), **options) as rig:
        rig.move([tables], num_tokens)
        (sent,), (received,) = rig.sender.native.counters(), rig.receiver.native.counters()
    if len(src.spec.held_groups[0].heads) >= len(dst.spec.held_groups[0].heads):
        assert Pattern(dst).check("request", tables[1], num_tokens) is None
    assert sent.nbytes == received.nbytes
    assert (bool(sent.direct), bool(sent.packed)) == (bool(received.direct), bool(received.packed))
    return sent, spans, wire


def test_a_pool_over_the_region_limit_is_split_with_the_right_keys(verbs):
    verbs.max_region = 1024 * KIB
    src, dst = (KVCache.allocate(CacheSpec(1, 1, 112, 64, "bfloat16"), 128) for _ in "ab")
    assert dst.nbytes == 3584 * KIB
    tables = np.arange(0, 120, dtype=np.int32), np.arange(8, 128, dtype=np.int32)
    counters, spans, _ = move(verbs, src, dst, tables)
    assert len(spans[1]) == 4
    assert counters.writes == 2 + 3 + 3  # K and V, cut at each side's three borders


@pytest.mark.parametrize("scattered", [False, True])
def test_no_write_is_longer_than_the_ports_allow(verbs, scattered):
    src, dst = (KVCache.allocate(replace(BLOCKS_4K, num_layers=2), 300) for _ in "ab")
    table = shuffled(300, 0) if scattered else np.arange(300, dtype=np.int32)
    counters, _, wire = move(verbs, src, dst, (table, table), max_write=64 * KIB)
    assert bool(counters.packed) == scattered
    assert max(wire.sizes) == 64 * KIB


def test_more_writes_than_the_send_queue_holds_wait_for_room(verbs):
    src, dst = (KVCache.allocate(replace(BLOCKS_16K, head_dim=64), 400) for _ in "ab")
    counters, _, _ = move(verbs, src, dst, (shuffled(400, 0), shuffled(400, 1)), max_write=4 * KIB)
    assert counters.direct and counters.writes > 8000


def test_a_write_outside_the_peers_stated_memory_is_never_posted(verbs):
    src, dst = (KVCache.allocate(BLOCKS_16K, 16) for _ in "ab")

    def one_byte_short(spans):
        span = spans[1][0]
        return spans[0], [Span(span.address, span.size - 1, span.iova, span.key)]

    with pytest.raises(TransferError, match=r"VIOLATED.*outside the receiver's"):
        move(verbs, src, dst, (shuffled(16, 0), shuffled(16, 1)), spans_change=one_byte_short)


def test_a_failed_write_breaks_the_worker(verbs):
    src, dst = (KVCache.allocate(BLOCKS_16K, 16) for _ in "ab")

    def wrong_key(spans):
        span = spans[1][0]
        return spans[0], [Span(span.address, span.size, span.iova, key=77)]

    with pytest.raises(TransferError, match="BROKEN: RDMA failed"):
        move(verbs, src, dst, (shuffled(16, 0), shuffled(16, 1)), spans_change=wrong_key)


@pytest.mark.parametrize("pattern", ["contiguous", "shuffled", "head-sliced"])
def test_blocks_of_4_kib_take_few_writes(verbs, pattern):
    spec = replace(BLOCKS_4K, num_kv_heads=2, head_dim=64)
    src = KVCache.allocate(spec, 512)
    dst = KVCache.allocate(replace(spec, tp_size=2) if pattern == "head-sliced" else spec, 512)
    tables = [shuffled(512, seed) for seed in (0, 1)]
    if pattern != "shuffled":
        tables = [np.sort(table) for table in tables]
    counters, _, _ = move(verbs, src, dst, tables)
    assert counters.writes <= 24 * (2 if pattern == "contiguous" else 5)
    assert bool(counters.direct) == (pattern == "contiguous")


@pytest.mark.parametrize(("prefill", "decode"), [(4, 2), (2, 8)])
def test_head_slices_of_llama_70b_take_at_most_one_write_for_64_kib(verbs, prefill, decode):
    spec = CacheSpec(4, 8, 128, 16, "bfloat16")  # each of its 80 layers is cut the same way
    src, dst = (KVCache.allocate(replace(spec, tp_size=size), 256) for size in (prefill, decode))
    counters, _, _ = move(verbs, src, dst, (shuffled(256, 0), shuffled(256, 1)))
    assert counters.nbytes / counters.writes >= 64 * KIB


def gpu_cache(kind, spec, num_blocks):
    import torch

    if kind != "wrapped":
        return KVCache.allocate(spec, num_blocks, kind)
    (group,) = spec.held_groups

    def tensor(part):
        """A view at an offset that is on no page's border."""
        shape = (num_blocks, *group.shape(part))
        dtype = getattr(torch, group.part_dtype(part))
        return torch.zeros(int(np.prod(shape)) + 384, dtype=dtype, device="cuda")[384:].view(shape)

    parts = {part: [tensor(part) for _ in group.layers] for part in group.parts}
    return KVCache.wrap(spec, **parts)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["dmabuf", "peermem", "staged"])
@pytest.mark.parametrize("kinds", [("cuda", "wrapped"), ("wrapped", "cuda"), ("cpu", "cuda")])
@pytest.mark.parametrize("spec", [BLOCKS_16K, replace(BLOCKS_4K, num_layers=8)], ids=["16k", "4k"])
def test_gpu_pools_move_by_each_way(verbs, way, kinds, spec):
    src, dst = (gpu_cache(kind, spec, 96) for kind in kinds)
    counters, spans, _ = move(verbs, src, dst, (shuffled(96, 0), shuffled(96, 1)), way=way)
    assert bool(counters.direct) == (way != "staged" and spec is BLOCKS_16K)
    assert bool(spans[1]) == (way != "staged")


def assert_exports(memory):
    for region in zip(memory.addresses, memory.placement.region_sizes, strict=True):
        parts = gpu.split_at_allocations(memory.gpu, *region)
        assert (parts[0][0], sum(size for _, size in parts)) == region
        for address, size in parts:
            with gpu.export_dmabuf(memory.gpu, address, size) as (fd, offset):
                assert offset == address % mmap.PAGESIZE
                assert os.fstat(fd)
            with pytest.raises(OSError):
                os.fstat(fd)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["cuda", "wrapped"])
def test_gpu_pools_export_as_dmabufs(kind):
    cache = gpu_cache(kind, BLOCKS_16K, 100)
    assert_exports(cache.memory)
    assert len(gpu.bus_id(0)) == len("0000:00:00.0")


@pytest.mark.gpu
def test_a_48_mib_view_from_the_expandable_allocator_moves_by_dmabuf(verbs):
    import torch

    spec, shape = CacheSpec(1, 1, 128, 64, "uint8", v_head_dim=0), (6144, 64, 1, 128)
    torch.cuda.empty_cache()
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    try:
        views = [torch.zeros(50 << 20, dtype=torch.uint8, device="cuda") for _ in "ab"]
    finally:
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")
    src, dst = (KVCache.wrap(spec, [v[1536 : 1536 + (48 << 20)].view(shape)]) for v in views)
    assert_exports(dst.memory)
    table = np.arange(6144, dtype=np.int32)
    counters, _, _ = move(verbs, src, dst, (table, table), way="dmabuf")
    assert counters.nbytes == 48 << 20 and counters.direct
    del src, dst, views
    torch.cuda.empty_cache()
