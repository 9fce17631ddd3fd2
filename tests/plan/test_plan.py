"""The planner, with its plans carried out by the native copy, and no connection."""

import gc
import itertools
import random
import select
from dataclasses import replace

import numpy as np
import pytest

from kvxfer import CacheGroup, CacheSpec, KVCache, Network, StatePart
from kvxfer.bench.transfer.conversions import CASES
from kvxfer.cache.memory import dense_placement
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.plan.tables import read_tables
from kvxfer.protocol.choice import Mode
from kvxfer.transport.base import Builder, Resources
from kvxfer.transport.progress_table import ProgressTable
from kvxfer.transport.workers import Workers
from tests.harness import pools
from tests.harness.shapes import draw_case, wrap_somehow

CASES_IN_A_BATCH = 250
MOST_LAYERS = 5


@pytest.fixture(scope="module")
def progress():
    return ProgressTable(MOST_LAYERS)


def carry_out(progress, layout, overlaps, case, source, target):
    """Move a peer's part chunk by chunk, publishing every layer at once. Returns its bytes."""
    (src, src_rank), (dst, dst_rank), count = source, target, case.num_tokens
    totals = [
        layout.native.count_segments(i, count, case.skip) if i in overlaps else 0
        for i in range(len(layout.overlaps))
    ]
    if not any(totals):
        return 0
    events = _core.EventQueue()
    workers = Workers(events, table=progress)
    resources = Resources(dst, Network(), workers, None, None, None, False)
    builder, most = Builder(resources, layout, sending=False), max(4096, layout.segment_bytes)
    peer = {"peer_addresses": src.addresses, "peer_progress": workers.watch}
    native = builder.build(Mode.PULL, _core.Tuning(most, most), **peer).native
    native.add(_core.pull_path(native))
    publisher = _core.Publisher(
        progress.native, range(MOST_LAYERS), _core.StreamWatcher(None, events)
    )
    slot = publisher.open(0, 0)
    progress.native.subscribe(0, workers.doorbell)
    job = native.start(1, totals, 0, slot.generation)
    theirs = read_tables(layout.dst, dst_rank.blocks, count, case.skip, count)
    for upto in case.chunks:
        ours = read_tables(layout.src, src_rank.blocks, count, 0, upto)
        for i in overlaps:
            segments = layout.native.plan(i, ours, theirs, count, case.skip, slot.upto, upto)
            native.append(1, i, segments)
        slot.upto = upto
        for layer in range(MOST_LAYERS):
            publisher.publish(layer, [slot], 0)
    assert select.select([events.fd], [], [], 30)[0], "the job did not end"
    assert events.take()[0].kind is _core.EventKind.MOVED
    native.close()
    workers.close()
    return job.nbytes


def fills_windows(src, dst):
    """Whether endpoints that compare contents move a window from the start of its first block."""
    a, b = (next((g for g in spec.groups if g.window), None) for spec in (src, dst))
    if not (a and b):
        return False
    sizes = [g.block_size or spec.block_size for g, spec in ((a, src), (b, dst))]
    ranks = [g.cp_size or spec.cp_size for g, spec in ((a, src), (b, dst))]
    runs = ranks == [1, 1] or src.cp_interleave == dst.cp_interleave
    return sizes[0] % sizes[1] == 0 and ranks[0] == ranks[1] and runs


@pytest.mark.parametrize("batch", range(8))
def test_every_wanted_byte_arrives_once_and_no_other_changes(progress, batch):
    for seed in range(batch * CASES_IN_A_BATCH, (batch + 1) * CASES_IN_A_BATCH):
        case, rng, by_content = draw_case(seed), random.Random(seed), seed % 2 == 0
        whole = by_content and fills_windows(case.prefill[0].spec, case.decode[0].spec)
        sources, targets = (
            [(wrap_somehow(rng, rank.spec, rank.num_blocks).memory, rank) for rank in side]
            for side in (case.prefill, case.decode)
        )
        for memory, rank in sources:
            pools.fill(memory, rank.blocks, case.num_tokens, seed, 0, None, None, None, whole)
        for target in targets:
            memory, rank = target
            pools.poison(memory)
            moved = 0
            for source in sources:
                layout = LayoutMap(source[0].placement, memory.placement, by_content=by_content)
                overlaps = layout.native.assigned(f"request-{seed}")
                moved += carry_out(progress, layout, overlaps, case, source, target)
            arrival = *case.arrival(rank, seed), whole
            assert pools.holds_only(memory, arrival), f"seed {seed}"
            wanted = pools.request_bytes(memory, *arrival)
            assert moved == sum(data.size for _, _, data in wanted), f"seed {seed}"


def map_between(src, dst, num_blocks=8):
    return LayoutMap(
        dense_placement(src, num_blocks, False), dense_placement(dst, num_blocks, False)
    )


@pytest.mark.parametrize(
    ("group", "context", "upto"),
    [({"split": 2}, {}, 16), ({}, {"tp_size": 2, "cp_size": 2, "cp_interleave": 16}, 30)],
)
def test_the_rows_before_a_window_do_not_move_from_a_block_that_need_not_be_named(
    group, context, upto
):
    """No entry of such a table is checked."""
    groups = [CacheGroup("w", [0], window=8, **group)]
    pool = dense_placement(CacheSpec(1, 1, 8, 32, "uint8", groups=groups, **context), 8, False)
    tables = read_tables(pool, [], 30, 0, upto)
    assert not LayoutMap(pool, pool, by_content=True).native.plan(0, tables, tables, 30, 0, 0, upto)


def test_replicas_take_turns():
    def rank(size, number):
        return CacheSpec(2, 1, 72, 16, "float16", tp_size=size, tp_rank=number, mla=True)

    layouts = [[map_between(rank(4, p), rank(2, d)) for p in range(4)] for d in range(2)]
    load = [0] * 4
    for request in range(200):
        chosen = [[p for p in range(4) if row[p].native.assigned(f"r{request}")] for row in layouts]
        assert len(chosen[0]) == len(chosen[1]) == 1 and chosen[0] != chosen[1]
        for (sender,) in chosen:
            load[sender] += 1
    assert min(load) > 70


def test_k_and_v_side_by_side_move_as_one_row():
    spec = CacheSpec(1, 2, 8, 4, "float16")
    both = np.zeros((3, 4, 2, 16), np.float16)
    pool = KVCache.wrap(spec, [both[..., :8]], [both[..., 8:]]).memory.placement
    assert len(LayoutMap(pool, pool).layers[0].planes) == 1
    assert len(LayoutMap(pool, dense_placement(spec, 3, False)).layers[0].planes) == 2


def test_a_long_plan_is_a_few_arrays_and_keeps_large_block_numbers():
    spec, count = CacheSpec(80, 8, 128, 16, "bfloat16"), 200_000
    layout = map_between(spec, spec, 300_000).native
    table = np.arange(262_145, 262_145 - count, -1, dtype=np.int32)
    gc.collect()
    before = len(gc.get_objects())
    segments = layout.plan(0, {"": table}, {"": table[::-1].copy()}, 16 * count)
    assert len(gc.get_objects()) - before < 20
    src_blocks, _, dst_blocks, _, rows, *_ = np.frombuffer(segments, np.int32).reshape(-1, 7).T
    assert (src_blocks == table).all() and (rows == 16).all() and dst_blocks[-1] == 262_145


@pytest.mark.parametrize(("ours", "theirs"), [(4, 1), (1, 4), (4, 2), (2, 3), (8, 8)])
def test_ranks_of_single_tokens_move_them_in_strides_and_not_one_by_one(ours, theirs):
    def rank(size):
        return CacheSpec(1, 1, 8, 64, "uint8", tp_size=size, cp_size=size)

    tokens, layout = 3 << 18, map_between(rank(ours), rank(theirs)).native
    assert layout.count_segments(0, tokens) <= tokens // 64 // ours + tokens // 64 // theirs


def test_between_equal_sizes_a_state_in_parts_moves_in_one_piece_from_one_rank():
    parts = [StatePart(8, 16), StatePart(1, 4), StatePart(2, 4)] * 3
    groups = [CacheGroup("state", [0], state=True, state_parts=parts)]
    ranks = [CacheSpec(1, 1, 1, 9, "uint8", tp_size=4, tp_rank=n, groups=groups) for n in range(4)]
    planes = [[len(layer.planes) for layer in map_between(rank, ranks[2]).layers] for rank in ranks]
    assert planes == [[], [], [1], []]


@pytest.mark.parametrize("case", [name for name in CASES if "states" in name])
def test_a_real_models_state_takes_one_launch_from_each_rank(case):
    src, dst = CASES[case]
    ranks = itertools.product(range(src.tp_size), range(dst.tp_size))
    maps = [map_between(replace(src, tp_rank=a), replace(dst, tp_rank=b)) for a, b in ranks]
    assert max(len(each.overlaps) for each in maps) == 1
