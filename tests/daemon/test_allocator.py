import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvxfer.daemon.allocator import BlockAllocator


def test_contiguous_tables_are_runs_with_a_gap_as_long_and_move_between_iterations():
    allocator, starts = BlockAllocator(512), set()
    for _ in range(20):
        tables = allocator.take([64] * 4, "contiguous")
        first = tables[0][0]
        for n, table in enumerate(tables):
            assert table.tolist() == list(range(first + 128 * n, first + 128 * n + 64))
            allocator.free(table)
        starts.add(first)
    assert len(starts) > 1


def test_scattered_tables_have_few_neighbours():
    blocks = np.concatenate(BlockAllocator(512).take([64] * 4, "scattered"))
    assert len(set(blocks)) == 256
    assert (np.diff(blocks) == 1).sum() < 20


@pytest.mark.parametrize("pattern", ["first", "contiguous", "scattered"])
def test_every_pattern_can_fill_the_pool(pattern):
    allocator = BlockAllocator(10)
    assert sorted(np.concatenate(allocator.take([3, 7], pattern))) == list(range(10))
    assert allocator.take([1]) is None


def test_a_large_request_is_not_overtaken_by_small_ones():
    allocator = BlockAllocator(6)
    (held,) = allocator.take([4])
    large, small = allocator.reserve([5]), allocator.reserve([1])
    assert (large.done(), small.done(), allocator.take([1])) == (False, False, None)
    assert allocator.waiting == 2
    allocator.free(held)
    assert (len(large.result(0)[0]), len(small.result(0)[0]), allocator.free_blocks) == (5, 1, 0)


def test_giving_up_lets_the_next_request_through():
    allocator = BlockAllocator(6)
    allocator.take([4])
    large, small = allocator.reserve([5]), allocator.reserve([2])
    assert large.cancel()
    assert small.done()


def test_a_long_queue_whose_callbacks_free_at_once_does_not_recurse():
    allocator = BlockAllocator(1)
    (held,) = allocator.take([1])
    for _ in range(5000):
        allocator.reserve([1]).add_done_callback(lambda done: allocator.free(done.result()[0]))
    allocator.free(held)
    assert (allocator.waiting, allocator.free_blocks) == (0, 1)


@pytest.mark.parametrize("blocks", [[0, 0], [0, 3], [0, -1], [0, 4]])
def test_a_bad_free_returns_nothing(blocks):
    allocator = BlockAllocator(4)
    allocator.take([2])
    with pytest.raises(ValueError):
        allocator.free(blocks)
    assert allocator.free_blocks == 2


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="7 blocks are needed, but the pool has 6"):
        BlockAllocator(6).reserve([3, 4])


def test_threads_never_hold_the_same_block():
    allocator, owner = BlockAllocator(16), np.full(16, -1)

    def work(me):
        rng = random.Random(me)
        for _ in range(300):
            granted = allocator.reserve([rng.randint(1, 12)], "scattered")
            if rng.random() < 0.2 and granted.cancel():
                continue
            (table,) = granted.result(30)
            assert (owner[table] == -1).all()
            owner[table] = me
            assert (owner[table] == me).all()
            owner[table] = -1
            allocator.free(table)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert allocator.free_blocks == 16
