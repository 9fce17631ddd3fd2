"""The CPU time that RDMA costs for each fragment of the reference workload, NIC excluded."""

import statistics
import time
from typing import Any

import numpy as np

from kvxfer.bench.rdma_rig import Rig
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.daemon.settings import REFERENCE
from kvxfer.plan.segments import Table

REQUESTS, BLOCKS, POOL_BLOCKS = 4, 64, 2000
FRAGMENTS = REFERENCE.num_layers * REQUESTS * BLOCKS * 4  # K, V and their scales


def measure(pattern: str, iterations: int) -> dict[str, Any]:
    """Return medians. The time is the whole process's: planning, and the workers of both sides."""
    # No byte of a pool is touched, so addresses are enough.
    placement = dense_placement(REFERENCE, POOL_BLOCKS, on_gpu=False)
    src, dst = (Memory(placement, (address,), None, None) for address in (1 << 40, 2 << 40))
    rng, seconds = np.random.default_rng(0), []
    with Rig(src, dst) as rig:
        for _ in range(iterations):
            requests = list(zip(_tables(pattern, rng), _tables(pattern, rng), strict=True))
            start = time.process_time()
            rig.move(requests, BLOCKS * REFERENCE.block_size)
            seconds.append(time.process_time() - start)
        (counted,) = rig.sender.native.counters()
    cpu = statistics.median(seconds)
    return {
        "pattern": pattern,
        "fragments": FRAGMENTS,
        "writes": counted.writes // iterations,
        "ns_per_fragment": cpu / FRAGMENTS * 1e9,
        "gb_per_cpu_second": counted.nbytes / iterations / cpu / 1e9,
    }


def _tables(pattern: str, rng: np.random.Generator) -> list[Table]:
    if pattern == "scattered":
        blocks = rng.permutation(POOL_BLOCKS)[: REQUESTS * BLOCKS].reshape(REQUESTS, BLOCKS)
    else:
        blocks = np.arange(2 * REQUESTS * BLOCKS).reshape(REQUESTS, -1)[:, :BLOCKS]
    return list(blocks.astype(np.int32))
