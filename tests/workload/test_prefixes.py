from kvxfer.daemon.allocator import BlockAllocator
from kvxfer.workload.prefixes import Prefixes


def test_a_prefix_hits_only_in_blocks_that_nobody_has_had_since():
    allocator = BlockAllocator(8)
    prefixes, prompt = Prefixes(allocator, 4), list(range(12))
    (table,) = allocator.take([3])
    prefixes.remember(prompt, table)
    allocator.free(table)
    assert prefixes.take([99, *prompt], 4, "first") is None

    hit, cached = prefixes.take([*prompt[:10], 99], 4, "first")
    assert (hit[:3].tolist(), len(set(hit)), cached) == (table.tolist(), 4, 10)
    assert prefixes.take(prompt, 4, "first") is None  # they are in use

    prefixes.remember(prompt, hit)
    allocator.free(hit)
    allocator.free(allocator.retake(hit[1:2], allocator.clock))
    assert prefixes.take(prompt, 4, "first")[1] == 4
