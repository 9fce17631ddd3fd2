"""The schedulers' decisions, with no engine and no network."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvxfer.integrations.common.bootstrap import Engine
from kvxfer.integrations.vllm.decode_scheduler import PATIENCE_SECONDS, DecodeScheduler
from kvxfer.integrations.vllm.held import GRACE_SECONDS, HeldCaches
from kvxfer.integrations.vllm.params import Prefill, transfer_id_of
from kvxfer.integrations.vllm.prefill_scheduler import PrefillScheduler
from kvxfer.integrations.vllm.step import Report, Step
from tests.harness.lines import Lines
from tests.integrations.vllm.helpers import describe, request

TABLES = [[1, 2, 3]]
MODEL = {"weights": {"memory": "1"}}


def prefill(**options):
    return PrefillScheduler(16, HeldCaches(100, lambda: 0), describe, **options)


def compute(scheduler, req, count, preempted=()):
    step = scheduler.plan({"r": count, "other": 5}, preempted, lambda _: TABLES)
    req.num_computed_tokens += count
    return step


def plan(scheduler, short=False):
    if isinstance(scheduler, PrefillScheduler):
        return scheduler.plan({}, (), lambda _: TABLES)
    scheduler.plan(step := Step(), short)
    return step


def test_chunks_leave_in_whole_blocks_and_the_last_without_the_last_token():
    scheduler, req = prefill(), request(tokens=97)
    assert scheduler.add(req)
    uptos = [[c.upto for c in compute(scheduler, req, n).chunks] for n in (10, 30, 5, 51, 1)]
    assert uptos == [[], [32], [], [80], [96]]
    assert scheduler.finish(req, TABLES, completed=True)
    assert plan(scheduler) == Step(held=["r"])


def test_the_last_chunk_can_wait_for_the_end_of_the_request():
    scheduler, req = prefill(hold_last=True), request()
    scheduler.add(req)
    assert [chunk.upto for chunk in compute(scheduler, req, 100).chunks] == [96]
    scheduler.finish(req, TABLES, completed=True)
    (chunk,) = plan(scheduler).chunks
    assert (chunk.upto, chunk.computed, chunk.second) == (99, True, False)


def test_a_preempted_request_is_sent_once_more_at_its_end():
    scheduler, req = prefill(), request()
    scheduler.add(req)
    compute(scheduler, req, 40)
    for preempted in (["r"], []):
        req.num_computed_tokens = 0
        assert compute(scheduler, req, 100, preempted=["r"]) == Step(preempted=preempted)
    assert scheduler.finish(req, TABLES, completed=True)
    (chunk,) = plan(scheduler).chunks
    assert (chunk.upto, chunk.computed, chunk.second) == (99, True, True)


@pytest.mark.parametrize("computed", [0, 40, 100])
def test_an_aborted_request_is_withdrawn_and_held_only_if_its_blocks_are_being_read(computed):
    scheduler, req = prefill(), request()
    scheduler.add(req)
    compute(scheduler, req, computed)
    assert scheduler.finish(req, TABLES, completed=False) == bool(computed)
    step = plan(scheduler)
    assert [name for name, _ in step.withdrawn] == ["r"]
    assert step.held == ["r"] * bool(computed) and not step.chunks


def test_prefill_serves_a_bad_or_repeated_transfer_id_as_a_plain_request():
    scheduler = prefill()
    assert scheduler.add(request())
    for other in (request("a", transfer_id="xfer-r"), request("b", transfer_id=7)):
        assert not scheduler.add(other)
        assert not scheduler.finish(other, TABLES, completed=True)
    step = plan(scheduler)
    assert step == Step(arrived=step.arrived) and [name for name, _ in step.arrived] == ["r"]


def test_a_header_that_comes_again_gets_a_new_transfer_id_for_all_its_prompts():
    scheduler, ids = prefill(), []
    for suffix, prompts in (("aaaaaaaa", 1), ("bbbbbbbb", 2), ("cccccccc", 1)):
        batch = [request(f"cmpl-x-{n}-{suffix}", transfer_id=None) for n in range(prompts)]
        assert all(map(scheduler.add, batch))
        (id,) = {scheduler.answer(r, Prefill("h", 1, "e"), 1)["transfer_id"] for r in batch}
        ids.append(id)
    assert ids[0] == transfer_id_of("x") and len(set(ids)) == 3


def test_only_requests_that_the_old_model_began_are_withdrawn_when_it_changes():
    scheduler, begun, queued = prefill(), request(), request("queued")
    for each in (begun, queued):
        scheduler.add(each)
    compute(scheduler, begun, 40)
    scheduler.model_changed(lambda _: True)
    step = compute(scheduler, begun, 60)
    assert [name for name, _ in step.withdrawn] == ["r"] and not step.chunks
    assert scheduler.finish(begun, TABLES, completed=True)
    assert plan(scheduler) == Step(held=["r"])


def test_a_step_does_not_walk_the_held_caches():
    now, idle = [0.0], 10_000
    held = HeldCaches(4 * idle, lambda: now[0])
    for number in range(2 * idle):
        now[0] = GRACE_SECONDS * (number >= idle)
        held.add(str(number), 1)
    held.evict(short=False, stuck=False)
    with (lines := Lines()).counting():
        assert held.evict(short=False, stuck=False) == []
    assert lines.count < idle


def test_held_caches_give_way_by_need_and_only_after_a_grace():
    now = [0.0]
    held = HeldCaches(10, lambda: now[0])
    for name in "abcd":
        held.add(name, 2)
    held.claimed(["d"])
    assert held.evict(short=True, stuck=False) == []
    now[0] += GRACE_SECONDS
    assert held.evict(short=False, stuck=False) == ["a"], "down to half of the pool"
    assert held.evict(short=True, stuck=False) == ["b", "c"]
    for stuck in (True, False, True):
        assert held.evict(short=True, stuck=stuck) == []
        now[0] += GRACE_SECONDS
    assert held.evict(short=True, stuck=True) == ["d"]


@pytest.fixture
def decode():
    """It has two workers."""
    rig = SimpleNamespace(sources=Future(), blocks=Mock(), now=0.0)
    directory = SimpleNamespace(find=lambda *_: rig.sources)
    rig.scheduler = DecodeScheduler(directory, describe, rig.blocks, 2, True, lambda: rig.now)
    return rig


def start_load(decode, req):
    if not decode.sources.done():
        decode.sources.set_result(Engine(["127.0.0.1:1"]))
    decode.scheduler.add(req)
    decode.scheduler.start(req, TABLES, decode.scheduler.match(req, 0, MODEL))
    req.status.name = "WAITING_FOR_REMOTE_KVS"
    assert len(plan(decode.scheduler).loads) == 1


def test_decode_loads_what_it_lacks_once_prefill_is_found_and_only_once(decode):
    scheduler, req = decode.scheduler, request()
    scheduler.add(req)
    assert scheduler.match(req, 32, MODEL) is None
    decode.sources.set_result(Engine(["127.0.0.1:1"]))
    assert scheduler.match(req, 32, None) is None, "the model is still being sampled"
    assert scheduler.match(req, 32, MODEL) == 67
    scheduler.start(req, TABLES, 67)
    (load,) = plan(scheduler).loads
    assert (load.request, load.skip, load.key.num_tokens) == ("r", 32, 99)
    assert load.key.contents.keys() == {"weights", "prompt", "media"}
    scheduler.update(Report(), ["r"])
    assert scheduler.match(req, 0, MODEL) == 0
    scheduler.finish("r")
    assert plan(scheduler) == Step() and not decode.blocks.requeue.called


@pytest.mark.parametrize("how", ["aborted", "admitted without a load"])
def test_a_request_that_goes_on_before_prefill_is_found_is_still_declined(decode, how):
    scheduler = decode.scheduler
    scheduler.add(req := request())
    scheduler.finish("r") if how == "aborted" else scheduler.start(req, TABLES, 0)
    assert plan(scheduler) == Step() and scheduler.busy
    decode.sources.set_result(Engine(["127.0.0.1:1"]))
    assert len(plan(scheduler).declined) == 1 and not scheduler.busy


@pytest.mark.parametrize("params", [{"transfer_id": "xfer-r"}, {"remote_engine_id": None}])
def test_a_load_that_cannot_start_takes_blocks_and_fails_alone(decode, params):
    scheduler = decode.scheduler
    scheduler.add(request())
    scheduler.add(bad := request("bad", **params))
    scheduler.start(bad, TABLES, scheduler.match(bad, 0, MODEL))
    assert plan(scheduler) == Step(failed=["bad"])


def test_a_request_without_blocks_is_claimed_once(decode):
    decode.scheduler.add(request())
    assert not plan(decode.scheduler).claims
    decode.sources.set_result(Engine(["127.0.0.1:1"]))
    assert [len(plan(decode.scheduler).claims) for _ in range(2)] == [1, 0]


def test_a_postponed_load_takes_blocks_again_only_once_it_is_offered(decode):
    scheduler = decode.scheduler
    start_load(decode, req := request())
    assert not plan(scheduler, short=True).postponed
    decode.now += PATIENCE_SECONDS
    assert not plan(scheduler).postponed and plan(scheduler, short=True).postponed
    scheduler.update(Report(postponed=["r", "r"]), ["r"])
    decode.blocks.requeue.assert_called_once_with(req)
    req.status.name = "WAITING"
    assert scheduler.match(req, 0, MODEL) is None
    scheduler.update(Report(offered=["r"]), [])
    assert scheduler.match(req, 0, MODEL) == 99


@pytest.mark.parametrize(
    "report", [Report(postponed=["r"]), Report(missed=["r"]), Report(partial=[("r", 1, 4)])]
)
def test_decode_computes_a_prompt_of_which_some_worker_lacks_a_part(decode, report):
    decode.blocks.keep_uncached.return_value = False
    start_load(decode, req := request())
    decode.scheduler.update(report, [])
    decode.scheduler.update(Report(), ["r"])
    decode.blocks.requeue.assert_called_once_with(req)
    assert decode.scheduler.match(req, 0, MODEL) == 0
    assert len(plan(decode.scheduler).declined) == 1


@pytest.mark.parametrize("arrived", [False, True])
def test_a_load_is_dropped_if_the_model_changes_before_vllm_has_cached_it(decode, arrived):
    start_load(decode, req := request())
    decode.scheduler.update(Report(), ["r"] * arrived)
    decode.scheduler.model_changed(lambda _: True)
    decode.scheduler.update(Report(), ["r"])
    decode.blocks.requeue.assert_called_once_with(req)


@pytest.mark.parametrize(
    ("by_priority", "vllms", "ours"),
    [(False, 5, 0), (True, 5, -5), (True, -(2**63), 2**63 - 1), (True, 10**30, -(2**63))],
)
def test_a_lower_number_in_vllm_is_a_higher_priority_under_that_policy(by_priority, vllms, ours):
    sender, req = prefill(hold_last=True, by_priority=by_priority), request()
    req.priority = vllms
    sender.add(req)
    chunks = compute(sender, req, 100).chunks
    sender.finish(req, TABLES, completed=True)
    assert [chunk.priority for chunk in chunks + plan(sender).chunks] == [ours, ours]

    (sources := Future()).set_result(Engine(["127.0.0.1:1"]))
    directory = SimpleNamespace(find=lambda *_: sources)
    receiver = DecodeScheduler(directory, describe, Mock(), by_priority=by_priority)
    receiver.add(req)
    receiver.start(req, TABLES, receiver.match(req, 0, MODEL))
    assert [load.priority for load in plan(receiver).loads] == [ours]


@pytest.mark.parametrize(("tokens", "moved"), [(100, 97), (3, 0), (2, 0)])
def test_decode_computes_the_tokens_that_prefills_drafter_holds_back(tokens, moved):
    sender, req = prefill(held_back=3), request(tokens=tokens)
    assert sender.add(req) == bool(moved)
    assert [chunk.upto for chunk in compute(sender, req, tokens).chunks] == [moved] * bool(moved)
    (sources := Future()).set_result(Engine(["127.0.0.1:1"], held_back=3))
    receiver = DecodeScheduler(SimpleNamespace(find=lambda *_: sources), describe, Mock())
    receiver.add(req := request(tokens=tokens))
    assert len(plan(receiver).claims) == bool(moved)
    assert receiver.match(req, 0, MODEL) == moved
