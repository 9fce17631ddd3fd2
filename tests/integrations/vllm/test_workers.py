"""The workers move caches laid out as vLLM's, over real connections. vLLM is not needed."""

import itertools
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import torch
from prometheus_client import CollectorRegistry

from kvxfer import Receiver
from kvxfer.bench import vllm_worker
from kvxfer.bench.vllm_worker import paged_cache
from kvxfer.integrations.vllm import prefill_worker
from kvxfer.integrations.vllm.decode_worker import DecodeWorker
from kvxfer.integrations.vllm.formats import Format
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.params import TransferKey, prefix_key
from kvxfer.integrations.vllm.prefill_worker import PrefillWorker
from kvxfer.integrations.vllm.prefix_worker import PrefixWorker
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import (
    Chunk,
    Claim,
    Load,
    PrefixEnd,
    PrefixLoad,
    PrefixMove,
    Step,
)
from tests.harness.endpoints import until
from tests.harness.jobs import started_jobs
from tests.harness.lines import Lines

ORDERS = ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
LAYERS, TOKENS, HEADS, WIDTH, BLOCKS = 3, 70, 4, 8, 24
POISON = -1.0
KEY = TransferKey("xfer/0.0", TOKENS, b"tag")
NAMES = [f"model.layers.{layer}.attn" for layer in (2, 9, 10)]
TRUTH = torch.rand(LAYERS, HEADS, 128, WIDTH)
SETTINGS = Settings(timeout=20)


class Rank:
    """One worker's cache, with one request's blocks in it."""

    def __init__(
        self, order="LBNHC", *, tp=(1, 0), heads=HEADS, block=16, split=1, stage=NAMES, **fields
    ):
        size, rank = tp
        local = max(1, heads // size)
        self.heads = slice(rank * heads // size, rank * heads // size + local)
        self.block, self.split, self.stage = block, split, [NAMES.index(name) for name in stage]
        shape = (len(stage), BLOCKS * split, local, block // split, WIDTH)
        self.pool = paged_cache(order, shape, torch.float32, "cpu").fill_(POISON)
        self.table = (1 + torch.randperm(BLOCKS - 1))[: -(-TOKENS // block)].tolist()
        form = Format(
            **{"backend": "FLASH_ATTN", **fields},
            block_size=block,
            shape=(local, block, 4 * WIDTH),
            shards=min(size, heads),
        )
        tensors = dict(zip(stage, self.pool, strict=True))
        self.layout = Layout(
            dict.fromkeys(NAMES, form), tensors, BLOCKS, model="m", tp_size=size, tp_rank=rank
        )

    def write(self, pool, tokens):
        for token in tokens:
            block, row = divmod(token, self.block)
            part, row = divmod(row, self.block // self.split)
            values = TRUTH[self.stage, self.heads, token]
            pool[:, self.table[block] * self.split + part, :, row] = values

    def compute(self, tokens=range(TOKENS)):
        self.write(self.pool, tokens)

    def holds_exactly(self, tokens):
        self.write(expected := torch.full_like(self.pool, POISON), tokens)
        return torch.equal(self.pool, expected)

    def chunk(self, upto=TOKENS, **fields):
        return Chunk("p", KEY, [self.table[: -(-upto // self.block)]], upto, **fields)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(kind, layout, settings=SETTINGS):
            return stack.enter_context(closing(kind(layout, settings, CollectorRegistry())))

        yield start


@pytest.fixture
def pair(start):
    source, target = Rank(), Rank()
    prefill, decode = start(PrefillWorker, source.layout), start(DecodeWorker, target.layout)
    return source, prefill, target, decode, Load("d", KEY, [target.table], 0, [prefill.address])


def forward(worker, **step):
    worker.preempt(Step(**step))
    worker.begin(Step(**step))
    for name in (NAMES[1], NAMES[1], "a.layer.that.shares.a.cache"):
        worker.save(name)
    worker.end()


def poll(worker, others=()):
    """What a worker next reports."""
    deadline = time.monotonic() + 15
    while not any(report := worker.finished()):
        assert not any(any(other.finished()) for other in others)
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return report


ARRIVED, FAILED = ({"d"}, set()), ({"d"}, {"d"})


def move(start, sources, targets, skip=0, uptos=(32, 64, TOKENS)):
    """Return each decode worker's report."""
    prefills = [start(PrefillWorker, source.layout) for source in sources]
    decodes = [start(DecodeWorker, target.layout) for target in targets]
    addresses = [prefill.address for prefill in prefills]
    for target, decode in zip(targets, decodes, strict=True):
        decode.begin(Step(loads=[Load("d", KEY, [target.table], skip, addresses)]))
    for low, upto in itertools.pairwise((0, *uptos)):
        for source, prefill in zip(sources, prefills, strict=True):
            source.compute(range(low, upto))
            forward(prefill, chunks=[source.chunk(upto)])
    reports = list(map(poll, decodes))
    for prefill in prefills if FAILED not in reports else ():
        assert not prefill.finished(), "vLLM has not finished the request"
        forward(prefill, held=["p"])
        assert poll(prefill) == {"p"} and not prefill.finished() and not prefill.busy
    return reports


@pytest.mark.parametrize(
    ("ours", "theirs"), [*zip(ORDERS, ORDERS, strict=True), *itertools.pairwise(ORDERS)]
)
def test_any_layout_feeds_any_other_token_for_token(start, ours, theirs):
    target = Rank(theirs, block=32, backend="FLASHINFER")
    assert move(start, [Rank(ours)], [target], skip=32) == [ARRIVED]
    assert target.holds_exactly(range(32, TOKENS))


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "CPU_ATTN"])
@pytest.mark.parametrize(("heads", "ours", "theirs"), [(4, 2, 1), (4, 1, 4), (2, 4, 1), (1, 2, 4)])
def test_tensor_parallel_sizes_may_differ(start, backend, heads, ours, theirs):
    sources, targets = (
        [Rank("LBHNC", tp=(size, rank), heads=heads, backend=backend) for rank in range(size)]
        for size in (ours, theirs)
    )
    assert move(start, sources, targets) == [ARRIVED] * theirs
    assert all(target.holds_exactly(range(TOKENS)) for target in targets)


def test_pipeline_stages_may_differ(start):
    targets = [Rank(stage=NAMES[:2]), Rank(stage=NAMES[2:])]
    assert move(start, [Rank(stage=NAMES[:1]), Rank(stage=NAMES[1:])], targets) == [ARRIVED] * 2
    assert all(target.holds_exactly(range(TOKENS)) for target in targets)


@pytest.mark.parametrize(("backend", "split"), [("FLASHINFER", 1), ("NEW", 4)])
def test_blocks_that_a_back_end_splits_are_found(start, backend, split):
    source = Rank("LBHNC", block=32, split=4, backend=backend)
    target = Rank("LBHNC", block=32, split=split, backend=backend)
    assert move(start, [source], [target]) == [ARRIVED]
    assert target.holds_exactly(range(TOKENS))


@pytest.mark.parametrize("order", ORDERS)
def test_an_unknown_back_end_moves_as_whole_blocks(start, order):
    source, target = Rank(order, backend="NEW"), Rank(order, backend="NEW")
    source.compute(range(80))
    assert move(start, [source], [target]) == [ARRIVED]
    assert target.holds_exactly(range(80))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"backend": "NEW"}, {"backend": "OTHER"}),
        ({"backend": "NEW"}, {"backend": "NEW", "order": "LBHNC"}),
        ({"backend": "NEW"}, {"backend": "NEW", "block": 32}),
        ({"backend": "NEW"}, {"backend": "NEW", "tp": (2, 0)}),
        ({"backend": "CPU_ATTN", "order": "LBHNC"}, {"order": "LBHNC"}),
        ({"packing": "NVFP4"}, {"packing": "NVFP4", "block": 32}),
    ],
)
def test_blocks_that_might_mean_something_else_are_refused(start, ours, theirs):
    target = Rank(**theirs)
    assert move(start, [Rank(**ours)], [target]) == [FAILED]
    assert target.holds_exactly([])


@pytest.mark.parametrize(
    ("ours", "theirs", "split", "first", "partial"),
    [
        (16, 16, 1, 48, []),
        (32, 16, 1, 48, []),
        (16, 32, 1, 50, [("d", 0, 1)]),
        (24, 16, 1, 50, [("d", 0, 3)]),
        (32, 32, 2, 48, [("d", 0, 1)]),
    ],
)
def test_a_windows_first_block_is_whole_or_reported(start, ours, theirs, split, first, partial):
    source = Rank(block=ours, split=split, window=20)
    target = Rank(block=theirs, split=split, window=20)
    prefill, decode = start(PrefillWorker, source.layout), start(DecodeWorker, target.layout)
    source.compute()
    forward(prefill, chunks=[source.chunk()])
    decode.begin(Step(loads=[Load("d", KEY, [target.table], 0, [prefill.address])]))
    assert poll(decode) == ARRIVED and decode.report().partial == partial
    assert target.holds_exactly(range(first, TOKENS))


@pytest.mark.parametrize("how", ["declined", "other contents", "other heads", "null block"])
def test_a_refusal_frees_every_prefill_rank_at_once_even_those_that_owe_nothing(start, how):
    sources = [Rank(tp=(4, rank), heads=1) for rank in range(4)]
    target, settings = Rank(heads=2 if how == "other heads" else 1), Settings(timeout=3600)
    prefills = [start(PrefillWorker, source.layout, settings) for source in sources]
    decode, addresses = start(DecodeWorker, target.layout), [p.address for p in prefills]
    for source, prefill in zip(sources, prefills, strict=True):
        forward(prefill, chunks=[source.chunk()], held=["p"])
    key = KEY._replace(contents={"weights": {"memory": "2"}} if "contents" in how else {})
    table = [0] * len(target.table) if how == "null block" else target.table
    if how == "declined":
        decode.begin(Step(declined=[(key, addresses)]))
    else:
        decode.begin(Step(loads=[Load("d", key, [table], 0, addresses)]))
        assert poll(decode) == FAILED
    assert list(map(poll, prefills)) == [{"p"}] * 4 and target.holds_exactly([])


def test_a_load_can_be_postponed_only_until_it_is_offered_and_then_arrives_elsewhere(pair):
    source, prefill, target, decode, load = pair
    decode.begin(Step(loads=[load], postponed=[KEY]))
    assert poll(decode) == ARRIVED and decode.report().postponed == ["d"]
    source.compute()
    forward(prefill, chunks=[source.chunk(32)])
    assert until(lambda: decode.report().offered) == ["d"] and target.holds_exactly([])
    target.table.reverse()
    decode.begin(Step(loads=[load], postponed=[KEY]))
    forward(prefill, chunks=[source.chunk()])
    assert poll(decode) == ARRIVED and not decode.report()
    assert target.holds_exactly(range(TOKENS))


def test_a_claim_is_reported_and_a_cache_evicted_after_it_is_a_miss(pair):
    source, prefill, target, decode, load = pair
    forward(prefill, chunks=[source.chunk()], held=["p"])
    assert not prefill.report()
    decode.begin(Step(claims=[Claim("d", KEY, load.sources)]))
    assert until(lambda: prefill.report().claimed) == ["p"]
    forward(prefill, evicted=["p"])
    assert poll(prefill) == {"p"}
    source.pool.fill_(7)
    decode.begin(Step(loads=[load]))
    assert poll(decode) == ARRIVED and decode.report().missed == ["d"]
    assert target.holds_exactly([])


def test_a_refusal_of_the_whole_request_is_reported_after_the_first_look(pair):
    source, prefill, _, decode, load = pair
    forward(prefill, chunks=[source.chunk()], held=["p"])
    assert not prefill.report()
    decode.begin(Step(declined=[(KEY.whole_request, load.sources)]))
    assert until(lambda: prefill.report().refused) == ["p"]


@pytest.mark.parametrize("held_first", [False, True])
def test_every_cache_counts_as_claimed_while_a_decode_that_cannot_claim_is_linked(pair, held_first):
    source, prefill, target, *_ = pair
    with Receiver(target.layout.cache, listen=None, registry=CollectorRegistry()) as older:
        if not held_first:
            older.connect(prefill.address)
        forward(prefill, chunks=[source.chunk()], held=["p"])
        if held_first:
            assert not prefill.report()
            older.connect(prefill.address)
        assert until(lambda: prefill.report().claimed) == ["p"]


def test_a_claim_ends_with_its_decode(start):
    source = Rank()
    prefill = start(PrefillWorker, source.layout, Settings(timeout=3600))
    decode = start(DecodeWorker, Rank().layout)
    forward(prefill, chunks=[source.chunk()], held=["p"])
    decode.begin(Step(claims=[Claim("d", KEY, [prefill.address])]))
    until(lambda: prefill.report().claimed)
    decode.close()
    assert poll(prefill) == {"p"}


def test_groups_that_overlay_one_pool_each_move_their_own_blocks(start):
    """Full attention in split blocks, a window, Mamba's state, and compressed rows with padding."""
    full = Format(backend="FLASHINFER", block_size=16, shape=(2, 16, 8))
    formats = {
        "0.attn": full,
        "1.attn": replace(full, table=1, window=20),
        "2.mixer": Format(backend="GDN", block_size=16, shape=(1, 1, 200), table=2, state=True),
        "3.attn": Format(backend="NEW", block_size=64, shape=(1, 2, 100), padding=56, table=3),
    }

    def lay_out(pages):
        tensors = {
            "0.attn": pages.view(2 * BLOCKS, 2, 8, 8),
            "1.attn": pages.view(BLOCKS, 2, 16, 8),
            "2.mixer": pages[:, None, None, :200].view(torch.int8),
            "3.attn": pages[:, None, :200].unflatten(2, (2, 100)),
        }
        return Layout(formats, tensors, BLOCKS, model="m")

    ours = torch.randint(1, 256, (BLOCKS, 256), dtype=torch.uint8)
    theirs, expected = torch.zeros_like(ours), torch.zeros_like(ours)
    prefill, decode = start(PrefillWorker, lay_out(ours)), start(DecodeWorker, lay_out(theirs))
    sent = [[1, 2, 3, 4, 5], [0, 0, 0, 6, 7], [0, 0, 0, 8, 9, 10], [11, 12]]
    wanted = [[23, 21, 19, 17, 15], [0, 0, 0, 13, 11], [0, 0, 0, 0, 9, 7], [5, 3]]
    decode.begin(Step(loads=[Load("d", KEY, wanted, 0, [prefill.address])]))
    forward(prefill, chunks=[Chunk("p", KEY, [[1, 2], [14, 15], [0, 16], [11]], 32)])
    forward(prefill, chunks=[Chunk("p", KEY, sent, TOKENS)])
    assert poll(decode) == ARRIVED

    expected[[23, 21, 19, 17, 5, 3]] = ours[[1, 2, 3, 4, 11, 12]]
    expected.view(-1, 2, 8, 8)[2 * 15, :, :6] = ours.view(-1, 2, 8, 8)[2 * 5, :, :6]
    expected[9, :200] = ours[9, :200]
    rows, all_rows = expected.view(BLOCKS, 2, 16, 8), ours.view(BLOCKS, 2, 16, 8)
    rows[13], rows[11, :, :6] = all_rows[6], all_rows[7, :, :6]
    assert torch.equal(theirs, expected)


@pytest.mark.parametrize("decode_comes", ["first", "last"])
def test_a_preempted_request_is_sent_again_from_its_new_blocks(pair, decode_comes):
    source, prefill, target, decode, load = pair
    if decode_comes == "first":
        decode.begin(Step(loads=[load]))
    source.compute()
    forward(prefill, chunks=[source.chunk(32)])
    forward(prefill, preempted=["p"])
    source.pool.fill_(7)
    source.table.reverse()
    source.compute()
    forward(prefill, chunks=[source.chunk(second=True, computed=True)], held=["p"])
    if decode_comes == "last":
        decode.begin(Step(loads=[load]))
    assert poll(decode) == ARRIVED and poll(prefill) == {"p"}
    assert target.holds_exactly(range(TOKENS))


def test_a_request_preempted_after_its_cache_arrived_is_not_held(pair):
    source, prefill, _, decode, load = pair
    decode.begin(Step(loads=[load]))
    forward(prefill, chunks=[source.chunk()])
    assert poll(decode) == ARRIVED
    prefill.transfers[0].wait(15)
    forward(prefill, preempted=["p"])
    forward(prefill, chunks=[source.chunk(second=True, computed=True)], held=["p"])
    assert poll(prefill) == {"p"}


@pytest.mark.parametrize("after", ["nothing", "a chunk", "a preemption"])
def test_an_abort_at_prefill_fails_the_load_at_once(pair, after):
    source, prefill, _, decode, load = pair
    decode.begin(Step(loads=[load]))
    if after != "nothing":
        forward(prefill, chunks=[source.chunk(32)])
    if after == "a preemption":
        forward(prefill, preempted=["p"])
    forward(prefill, withdrawn=[("p", KEY)], held=["p"])
    assert poll(decode) == FAILED and poll(prefill) == {"p"}


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("loading", [False, True])
def test_an_abort_at_decode_frees_prefill_at_once(pair, loading, second):
    source, prefill, _, decode, load = pair
    decode.begin(Step(loads=[load] * loading, declined=[(KEY, load.sources)]))
    forward(prefill, chunks=[source.chunk(32, second=second)], held=["p"])
    assert poll(prefill) == {"p"}
    assert not loading or poll(decode) == FAILED


def test_a_full_prefix_hit_frees_prefill_and_is_not_reported(pair):
    source, prefill, target, decode, load = pair
    forward(prefill, chunks=[source.chunk()], held=["p"])
    decode.begin(Step(loads=[load._replace(request=None, skip=TOKENS)]))
    assert poll(prefill, [decode]) == {"p"}
    assert target.holds_exactly([])


def test_blocks_that_nobody_asks_for_are_freed_after_the_timeout(start):
    source = Rank()
    prefill = start(PrefillWorker, source.layout, Settings(timeout=0.2))
    forward(prefill, chunks=[source.chunk()], held=["p"])
    assert poll(prefill) == {"p"}


def test_the_null_block_is_never_written(pair):
    *_, target, decode, load = pair
    decode.begin(Step(loads=[load._replace(tables=[[0, *target.table[1:]]])]))
    assert poll(decode) == FAILED


def test_what_a_sleep_has_ended_is_reported_after_it(pair):
    source, prefill, _, decode, load = pair
    other = load._replace(request="e", key=KEY._replace(name="other/0.0"))
    decode.begin(Step(loads=[other], postponed=[other.key]))
    assert poll(decode) == ({"e"}, set()) and not decode.report().offered
    forward(prefill, chunks=[source.chunk(32)], held=["p"])
    for worker in prefill, decode:
        worker.close()
    decode.begin(Step(loads=[load]))
    for worker in prefill, decode:
        worker.open()
    assert prefill.finished() == {"p"} and decode.finished() == FAILED
    assert decode.report().offered == ["e"]


def test_workers_serve_again_at_the_same_address_after_sleep(pair):
    source, prefill, target, decode, load = pair
    prefill.close()
    decode.close()
    forward(prefill, withdrawn=[("other", TransferKey("other", 1, b""))])
    decode.begin(Step(declined=[(TransferKey("other", 1, b""), load.sources)]))
    prefill.open()
    decode.open()
    source.compute()
    decode.begin(Step(loads=[load]))
    forward(prefill, chunks=[source.chunk()])
    assert poll(decode) == ARRIVED and target.holds_exactly(range(TOKENS))


@pytest.mark.parametrize(
    ("device", "transport"),
    [("cpu", "shm"), pytest.param("cuda", "cuda-ipc", marks=pytest.mark.gpu)],
)
def test_caches_as_gpu_back_ends_make_them_move_between_processes(device, transport):
    flags = ["--device", device, "--shrink", "16", "--warmups", "0", "--iterations", "2"]
    results = vllm_worker.measure(vllm_worker.parse(flags))
    found = {name: (result["transport"], result["verified"]) for name, result in results}
    assert found == dict.fromkeys(vllm_worker.CASES, (transport, True))


@pytest.mark.parametrize(("prefills", "decodes", "effective"), [(-4, 0, -4), (-4, 9, 9)])
def test_a_requests_priority_reaches_the_workers(pair, prefills, decodes, effective):
    source, prefill, _, decode, load = pair
    jobs = started_jobs(decode.receiver)
    decode.begin(Step(loads=[load._replace(priority=decodes)]))
    forward(prefill, chunks=[source.chunk(priority=prefills)])
    assert poll(decode) == ARRIVED
    assert [job.priority for job in jobs] == [effective]


@pytest.mark.parametrize(("computes", "priority"), [(True, -(2**63)), (False, 1 - 2**63)])
def test_a_shared_prefix_moves_below_every_other_priority(start, computes, priority):
    ranks = source, target = Rank(), Rank(block=32)
    ends = [(start(PrefillWorker, r.layout), start(DecodeWorker, r.layout)) for r in ranks]
    holder, fetcher = (PrefixWorker(r.layout, *both) for r, both in zip(ranks, ends, strict=True))
    key, jobs = prefix_key("prefix/1", b"name", 64, {}, None), started_jobs(ends[1][1].receiver)
    source.compute()
    holder.serve(Step(served=[PrefixMove(key, [source.table], 20)], computes=computes))
    load = PrefixLoad("d", PrefixMove(key, [target.table], 20), 32, [ends[0][0].address])
    fetcher.fetch(Step(fetched=[load]))
    assert until(fetcher.finished) == {"d"} and fetcher.report().fetched[0].error is None
    assert target.holds_exactly(range(32, 64)) and [job.priority for job in jobs] == [priority]
    until(lambda: not (holder.finished() or holder.busy))
    assert holder.report().served == [PrefixEnd("prefix/1", None)]


def test_a_step_does_not_walk_the_idle_loads_postponed_loads_or_held_caches(start, monkeypatch):
    idle, settings = 2000, Settings(timeout=3600)
    monkeypatch.setattr(prefill_worker, "_LOOK_SECONDS", -1)
    form = Format(backend="FLASH_ATTN", block_size=1, shape=(1, 1, 4 * WIDTH))

    def layout():
        pool = paged_cache("LBNHC", (1, 2 * idle + 1, 1, 1, WIDTH), torch.float32, "cpu")
        return Layout({NAMES[0]: form}, {NAMES[0]: pool[0]}, 2 * idle + 1, model="m")

    prefill, decode = (start(kind, layout(), settings) for kind in (PrefillWorker, DecodeWorker))
    keys = [TransferKey(f"{number}/0.0", 1, b"tag") for number in range(3 * idle)]
    loads = [Load(k.name, k, [[n + 1]], 0, [prefill.address]) for n, k in enumerate(keys[idle:])]
    chunks = [Chunk(key.name, key, [[1]], 1) for key in keys[:idle]]
    forward(prefill, chunks=chunks, held=[chunk.request for chunk in chunks])
    decode.begin(Step(loads=loads, postponed=keys[2 * idle :]))

    def step():
        return [(worker.finished(), worker.report()) for worker in (prefill, decode)]

    assert len(step()[1][1].postponed) == idle
    with (lines := Lines()).counting():
        step()
    assert 0 < lines.count < idle
