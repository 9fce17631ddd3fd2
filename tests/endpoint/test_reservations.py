"""No two receives write one byte, however the groups lie in memory."""

import numpy as np
import pytest

from kvxfer import CacheGroup, CacheSpec, KVCache, Receiver


@pytest.fixture
def receiver():
    """`left` and `right` lie side by side in the pages of `whole`. `apart` has its own."""
    groups = [CacheGroup(name, [n]) for n, name in enumerate(["left", "right", "apart"])]
    groups.append(CacheGroup("whole", [3], head_dim=8))
    spec = CacheSpec(4, 1, 4, 2, "uint8", v_head_dim=0, groups=groups)
    pages, apart = np.zeros((16, 2, 1, 8), np.uint8), np.zeros((16, 2, 1, 4), np.uint8)
    with Receiver(KVCache.wrap(spec, [pages[..., :4], pages[..., 4:], apart, pages])) as receiver:
        yield receiver


def tables(halves, whole, apart):
    return {"left": halves, "right": halves, "whole": whole, "apart": apart}


def test_a_block_is_taken_in_every_group_that_shares_its_memory(receiver):
    first = receiver.expect("first", tables([0], [1], [2]), 2)
    for blocks, block in (tables([1], [5], [5]), 1), (tables([5], [0], [5]), 0):
        with pytest.raises(ValueError, match=f"block {block} is being written by another"):
            receiver.expect("second", blocks, 2)
    receiver.expect("second", tables([2], [5], [0]), 2)
    first.cancel()
    receiver.expect("third", tables([1], [0], [2]), 2)


def test_one_receive_cannot_name_the_same_memory_twice(receiver):
    with pytest.raises(ValueError, match="block 3 twice: 'left' and 'whole' share memory"):
        receiver.expect("a", tables([3], [3], [0]), 2)
    with pytest.raises(ValueError, match="block 3 twice"):  # it would overwrite its own prefix
        receiver.expect("a", tables([3, 4], [5, 3], [0, 1]), 4, skip_tokens=2)
    receiver.expect("a", tables([3, 4], [5, 6], [4, 3]), 4, skip_tokens=2)


def test_a_refused_receive_holds_nothing_and_leaves_the_others_blocks_held(receiver):
    receiver.expect("first", tables([0], [1], [2]), 2)
    with pytest.raises(ValueError, match="lists block 7 twice"):
        receiver.expect("second", tables([3, 4, 5, 6], [8, 9, 10, 11], [7, 6, 6, 7]), 8)
    with pytest.raises(ValueError, match="block 2 is being written by another"):
        receiver.expect("second", tables([3, 4], [8, 9], [7, 2]), 4)
    with pytest.raises(ValueError, match="block 2 is being written by another"):
        receiver.expect("second", tables([3], [8], [2]), 2)
    receiver.expect("second", tables([3, 4], [8, 9], [7, 6]), 4)


@pytest.mark.parametrize("skipped", [0, -1, 16, 2**31 - 1])
def test_a_skipped_entry_may_be_anothers_block_or_none(receiver, skipped):
    receiver.expect("first", tables([0], [1], [0]), 2)
    receiver.expect("second", tables([skipped, 3], [skipped, 4], [skipped, 5]), 4, skip_tokens=2)
