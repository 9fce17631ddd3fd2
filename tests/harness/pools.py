"""Fills pools with values that follow from the model's coordinates, and checks them.

Nothing here uses the planner: what must arrive is worked out token by token.
"""

import dataclasses
from contextlib import contextmanager

import numpy as np

from kvxfer import KVCache
from kvxfer.cache.spec import PARTS
from kvxfer.gpu.driver import call, on_device

POISON = 0xEE


def values(seed, layer, part, heads, rows, width):
    """Return [rows, heads, width] bytes, none of them the poison."""
    base = (seed * 1_000_003 + layer * 8191 + PARTS.index(part) * 131) % 2**31
    row = np.asarray(rows, np.uint64)[:, None] * 1021 + np.asarray(heads, np.uint64) + base
    row = row * np.uint64(0x9E3779B97F4A7C15)
    start, step = (row >> np.uint64(40)).astype(np.uint16), (row >> np.uint64(20)).astype(np.uint16)
    mixed = start[..., None] + (step[..., None] | 257) * np.arange(width, dtype=np.uint16)
    return (mixed >> 8).astype(np.uint8) & 0x7F


def wanted_rows(group, table, num_tokens, skip=0, upto=None):
    """Return each row's name in the model, its block, and its place in the block."""
    size, upto = group.block_size, num_tokens if upto is None else upto
    tokens = np.arange(max(skip, num_tokens - (group.window or num_tokens)), upto)
    if group.state:
        tokens = tokens[tokens == num_tokens - 1]
    if not group.opaque:
        return tokens, np.asarray(table)[tokens // size], tokens % size
    index = np.unique(tokens // size)
    return index * (not group.state), np.asarray(table)[index], index * 0


def request_rows(spec, blocks, num_tokens, skip, upto=None, layers=None):
    for layer in spec.held_layers if layers is None else layers:
        group = spec.group_of[layer]
        table = blocks[group.name] if isinstance(blocks, dict) else blocks
        rows = wanted_rows(group, np.asarray(table, np.int64), num_tokens, skip, upto)
        for part in group.parts:
            yield layer, part, group.heads, rows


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


def fill(memory, blocks, num_tokens, seed=0, skip=0, upto=None, layers=None):
    with on_host(memory, write=True) as host:
        spec = memory.placement.spec
        for layer, part, heads, rows in request_rows(spec, blocks, num_tokens, skip, upto, layers):
            array = host.array(layer, part)
            array[rows[1], rows[2]] = values(seed, layer, part, heads, rows[0], array.shape[-1])


def holds(memory, blocks, num_tokens, seed=0, skip=0, layers=None):
    """Whether a request's bytes are right, whatever else the pool holds."""
    with on_host(memory) as host:
        spec = memory.placement.spec
        for layer, part, heads, rows in request_rows(spec, blocks, num_tokens, skip, None, layers):
            found = host.array(layer, part)[rows[1], rows[2]]
            if not np.array_equal(
                found, values(seed, layer, part, heads, rows[0], found.shape[-1])
            ):
                return False
    return True


def holds_only(memory, *requests):
    """Whether a poisoned pool has these (blocks, num_tokens, seed, skip), and no other change."""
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
