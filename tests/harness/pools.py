"""Fills pools with values that follow from the model's coordinates, and checks them.

Nothing here uses the planner: what must arrive is worked out token by token.
"""

import dataclasses
from contextlib import contextmanager

import numpy as np

from kvxfer import KVCache
from kvxfer.cache.group import ITEM_BYTES
from kvxfer.cache.spec import PARTS
from kvxfer.gpu.driver import call, on_device
from tests.harness import fp8

POISON = 0xEE


def values(seed, layer, part, heads, rows, width):
    """Return [rows, heads, width] bytes, none of them the poison."""
    base = (seed * 1_000_003 + layer * 8191 + PARTS.index(part) * 131) % 2**31
    row = np.asarray(rows, np.uint64)[:, None] * 1021 + np.asarray(heads, np.uint64) + base
    row = row * np.uint64(0x9E3779B97F4A7C15)
    start, step = (row >> np.uint64(40)).astype(np.uint16), (row >> np.uint64(20)).astype(np.uint16)
    mixed = start[..., None] + (step[..., None] | 257) * np.arange(width, dtype=np.uint16)
    return (mixed >> 8).astype(np.uint8) & 0x7F


def wanted_rows(group, table, num_tokens, skip=0, upto=None, whole=False):
    """Return each row's name in the model, its block in the tensor, and its place in that.

    With `whole`, a window has all the rows of its first block.
    """
    size, upto = group.block_size, num_tokens if upto is None else upto
    ranks, rank, interleave = group.context
    held = np.flatnonzero(np.arange(upto) // interleave % ranks == rank)
    first = num_tokens - (1 if group.state else group.window or num_tokens)
    if whole and group.window and len(inside := np.flatnonzero(held >= first)):
        first = held[inside[0] // size * size]
    rows = np.flatnonzero(held >= max(skip, first))
    if not group.opaque:
        block, row = np.divmod(table[rows // size] * size + rows % size, size // group.split)
        return held[rows], block, row
    index = np.unique(rows // size)
    return (index * ranks + rank) * (not group.state), table[index], index * 0


def state_in_parts(spec, layer, seed):
    """Return the bytes of a rank's state that its parts take, and their values."""
    group = next(each for each in spec.groups if layer in each.layers)
    item, places, data = ITEM_BYTES[spec.group_of[layer].dtype], [], []
    for index, part in enumerate(group.state_parts):
        count = max(part.num_heads // spec.tp_size, 1)
        heads = np.arange(count) + spec.tp_rank * part.num_heads // spec.tp_size
        data += values(seed, layer, "k", heads, [index], part.head_dim * item).ravel().tolist()
        first = (places[-1] + 1 if places else 0) if part.offset is None else part.offset * item
        places += range(first, first + len(data) - len(places))
    return places, data


def request_bytes(
    host, blocks, num_tokens, seed=0, skip=0, upto=None, layers=None, sent_as=None, whole=False
):
    """Yield each tensor's bytes, the index of a request's in them, and what those must be.

    `sent_as` is the sender's dtype, which counts for fp8 layers.
    """
    spec = host.placement.spec
    for layer in spec.held_layers if layers is None else layers:
        group = spec.group_of[layer]
        table = np.asarray(blocks[group.name] if isinstance(blocks, dict) else blocks, np.int64)
        names, *place = wanted_rows(group, table, num_tokens, skip, upto, whole)
        for part in group.parts:
            array = host.array(layer, part)
            width = array.shape[-1]
            if group.state_parts:
                places, data = state_in_parts(spec, layer, seed)
                for block in place[0]:
                    yield array, (block, 0, 0, places), np.array(data, np.uint8)
            elif sent_as in ("bfloat16", "float16") and group.dtype.startswith("float8"):
                wide = values(seed, layer, part, group.heads, names, 2 * width).view(np.uint16)
                scales = getattr(spec.static_scales[layer], part) if spec.static_scales else 1
                own = np.broadcast_to(scales, group.num_kv_heads)[group.heads, None]
                yield array, tuple(place), fp8.store(wide, sent_as, own, group.dtype)
            else:
                yield array, tuple(place), values(seed, layer, part, group.heads, names, width)


@contextmanager
def on_host(memory, write=False):
    """Yield the pool itself, or a copy of a GPU pool, which `write` copies back."""
    if memory.gpu is None:
        yield memory
        return
    copy = snapshot(memory)
    yield copy
    with on_device(memory.gpu):
        for address, region in zip(memory.addresses, copy.owner if write else (), strict=False):
            call("cuMemcpyHtoD", address, region.ctypes.data, region.size)
        call("cuCtxSynchronize")


def snapshot(memory):
    regions = [np.empty(size, np.uint8) for size in memory.placement.region_sizes]
    for address, region in zip(memory.addresses, regions, strict=True):
        if memory.gpu is None:
            region[:] = memory.host_bytes(address, region.size)
        else:
            with on_device(memory.gpu):
                call("cuMemcpyDtoH", region.ctypes.data, address, region.size)
    addresses = tuple(region.ctypes.data for region in regions)
    return dataclasses.replace(memory, addresses=addresses, gpu=None, owner=regions)


def regions_of(host):
    places = zip(host.addresses, host.placement.region_sizes, strict=True)
    return [host.host_bytes(address, size) for address, size in places]


def poison(memory):
    with on_host(memory, write=True) as host:
        for region in regions_of(host):
            region[:] = POISON


def fill(memory, *request, **named):
    with on_host(memory, write=True) as host:
        for array, index, data in request_bytes(host, *request, **named):
            array[index] = data


def holds(memory, blocks, num_tokens, seed=0, skip=0, layers=None):
    """Whether a request's bytes are right, whatever else the pool holds."""
    with on_host(memory) as host:
        wanted = request_bytes(host, blocks, num_tokens, seed, skip, None, layers)
        return all(np.array_equal(array[index], data) for array, index, data in wanted)


def holds_only(memory, *requests):
    """Whether a poisoned pool has these requests, as `fill` takes them, and no other change."""
    expected = snapshot(memory)
    poison(expected)
    for request in requests:
        fill(expected, *request)
    pairs = zip(snapshot(memory).owner, expected.owner, strict=True)
    return all(np.array_equal(found, wanted) for found, wanted in pairs)


def private_cache(spec, num_blocks):
    """A host pool that kvxfer did not allocate, and that no peer can map."""
    memory = snapshot(KVCache.allocate(spec, num_blocks).memory)
    return KVCache(memory)
