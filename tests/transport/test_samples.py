"""The verdict of a test copy, on host memory that stands for a pool and a mapping of it."""

import asyncio
from functools import partial

import numpy as np
import pytest

from kvxfer.native import _core
from kvxfer.transport.base import Unusable
from kvxfer.transport.samples import Samples

gather = partial(_core.gather, None)


def regions(*sizes):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, size, np.uint8) for size in sizes]


def compare(pool, mapping, read=gather):
    """Run both halves, of which the receiver's uses `read`."""

    def samples(arrays, read):
        return Samples([a.ctypes.data for a in arrays], [a.size for a in arrays], read)

    async def exchange(outbox, inbox, data):
        outbox.put_nowait(data)
        return await inbox.get()

    async def both():
        queues = asyncio.Queue(), asyncio.Queue()
        await asyncio.gather(
            samples(pool, gather).judge(partial(exchange, *queues)),
            samples(mapping, read).show(partial(exchange, *queues[::-1])),
        )

    asyncio.run(both())


@pytest.mark.parametrize("size", [1, 3, 32, 3000])
def test_gather_returns_the_bytes_at_each_address(size):
    (data,), offsets = regions(1 << 16), range(50_000, 0, -167)
    found = gather([data.ctypes.data + offset for offset in offsets], size)
    assert found == b"".join(data[offset : offset + size].tobytes() for offset in offsets)


@pytest.mark.parametrize("sizes", [(1 << 20, 64), (1, 64), (4096,) * 200], ids=len)
def test_a_true_mapping_passes_and_one_with_any_region_wrong_at_its_end_fails(sizes):
    pool, mapping = regions(*sizes), regions(*sizes)
    compare(pool, mapping)
    for region, byte in (0, 0), (0, -1), (-1, 0), (-1, -1):
        mapping[region][byte] ^= 1
        with pytest.raises(Unusable, match="other bytes"):
            compare(pool, mapping)
        mapping[region][byte] ^= 1


@pytest.mark.parametrize("restored_times", [0, 5])
def test_a_pool_that_its_engine_writes_meanwhile_passes(restored_times):
    pool, restores = regions(4096, 64), iter(range(restored_times, -100, -1))

    def read_while_it_changes(*arguments):
        pool[0] += 1
        data = gather(*arguments)
        pool[0] += 255 if next(restores) > 0 else 1  # the sender may see no change at all
        return data

    compare(pool, pool, read_while_it_changes)


def test_writes_to_some_places_do_not_excuse_the_others():
    pool = regions(4096, 64)

    def read_while_it_changes(*arguments):
        pool[0] += 1
        return gather(*arguments)

    with pytest.raises(Unusable, match="other bytes"):
        compare(pool, [pool[0], np.zeros(64, np.uint8)], read_while_it_changes)
