"""A small pool whose blocks are reused at once, and the bytes that each request must carry."""

import zlib

import numpy as np

from kvxfer import CacheSpec, KVCache
from kvxfer.gpu.driver import call, on_device
from tests.harness.pools import private_cache

SPEC = CacheSpec(4, 2, 64, 16, "bfloat16")
MOST_BLOCKS = 3  # in one request
PLANES = 2 * SPEC.num_layers
ROW_WORDS = 2 * 64 * 2 // 8
BLOCK_BYTES = SPEC.block_size * ROW_WORDS * 8
POISON = np.uint64(0xEEEE_EEEE_EEEE_EEEE)

_STARTS = 1 << 16
_NOISE = np.random.PCG64(0).random_raw(_STARTS + MOST_BLOCKS * PLANES * BLOCK_BYTES // 8)


def content(transfer_id, num_blocks):
    """Return a request's words, as [planes, tokens, words]."""
    start = zlib.crc32(transfer_id.encode()) % _STARTS
    words = _NOISE[start : start + num_blocks * PLANES * BLOCK_BYTES // 8]
    return words.reshape(PLANES, -1, ROW_WORDS)


class Pool:
    """Free blocks hold poison, and the last one freed is the first one taken."""

    def __init__(self, num_blocks, device, private):
        self.cache = (
            private_cache(SPEC, num_blocks)
            if private
            else KVCache.allocate(SPEC, num_blocks, device)
        )
        self._memory = memory = self.cache.memory
        if memory.gpu is None:
            region = memory.host_bytes(memory.addresses[0], PLANES * num_blocks * BLOCK_BYTES)
            self._host = region.view(np.uint64).reshape(PLANES, num_blocks, -1)
        self.free = []
        self.give_back(list(range(num_blocks)))

    def take(self, count):
        return [self.free.pop() for _ in range(count)]

    def give_back(self, blocks):
        self.write(blocks, np.full((PLANES, len(blocks), BLOCK_BYTES // 8), POISON))
        self.free += blocks

    def write(self, blocks, words):
        words = words.reshape(PLANES, len(blocks), -1)
        if self._memory.gpu is None:
            self._host[:, blocks] = words
            return
        with on_device(self._memory.gpu):
            for address, host in self._pieces(blocks, words):
                call("cuMemcpyHtoD", address, host, BLOCK_BYTES)

    def read(self, blocks):
        if self._memory.gpu is None:
            return self._host[:, blocks].reshape(PLANES, -1, ROW_WORDS)
        words = np.empty((PLANES, len(blocks), BLOCK_BYTES // 8), np.uint64)
        with on_device(self._memory.gpu):
            for address, host in self._pieces(blocks, words):
                call("cuMemcpyDtoH", host, address, BLOCK_BYTES)
        return words.reshape(PLANES, -1, ROW_WORDS)

    def _pieces(self, blocks, words):
        for plane, view in enumerate(self._memory.placement.views.values()):
            start = self._memory.addresses[view.region] + view.offset
            for index, block in enumerate(blocks):
                yield start + block * view.block, words[plane, index].ctypes.data
