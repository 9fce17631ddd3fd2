"""The time that planning one long request takes."""

import statistics
import time
from dataclasses import replace
from typing import Any

import numpy as np

from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.cache.spec import CacheSpec
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.plan.tables import read_tables
from kvxfer.protocol.choice import Mode
from kvxfer.settings import Network
from kvxfer.transport import tuning
from kvxfer.transport.base import Builder, Resources
from kvxfer.transport.workers import Workers

_REPEATS = 21


def measure(tokens: int, layers: int) -> dict[str, Any]:
    """From two scattered block tables to a job for the workers: TP 4 to 2, block 16 to 24."""
    spec, rng = CacheSpec(layers, 8, 128, 16, "bfloat16", tp_size=4), np.random.default_rng(0)
    pools = [
        dense_placement(each, tokens // 8, on_gpu=False)
        for each in (spec, replace(spec, block_size=24, layout="HND", tp_size=2))
    ]
    layout, blocks = LayoutMap(*pools), [rng.permutation(tokens // 8).tolist() for _ in pools]
    blocks = [table[: -(-tokens // size)] for table, size in zip(blocks, (16, 24), strict=True)]
    # No byte of a pool is touched, so addresses are enough.
    memory = Memory(layout.dst, (1 << 40,), None, None)
    resources = Resources(memory, Network(), Workers(_core.EventQueue()), None, None, None, False)
    builder, numbers = Builder(resources, layout, sending=False), tuning.pull_on_host(layout)
    native = builder.build(Mode.PULL, numbers, peer_addresses=(2 << 40,)).native
    planner, spent = layout.native, []
    for epoch in range(_REPEATS):
        start = time.perf_counter()
        src, dst = (
            read_tables(pool, table, tokens, 0, tokens)
            for pool, table in zip(pools, blocks, strict=True)
        )
        native.start(epoch, [planner.count_segments(0, tokens)], 0, 0)
        native.append(epoch, 0, planner.plan(0, src, dst, tokens))
        spent.append(time.perf_counter() - start)
        native.cancel(epoch)
    return {"tokens": tokens, "layers": layers, "ms": statistics.median(spent) * 1e3}
