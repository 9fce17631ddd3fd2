"""The schedulers' decisions, with no engine and no network."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from kvxfer.integrations.vllm.decode_scheduler import DecodeScheduler
from kvxfer.integrations.vllm.prefill_scheduler import PrefillScheduler
from kvxfer.integrations.vllm.step import Step
from tests.vllm.helpers import request

TABLES = [[1, 2, 3]]


def compute(scheduler, req, count, preempted=()):
    step = scheduler.plan({"r": count, "other": 5}, preempted, lambda _: TABLES)
    req.num_computed_tokens += count
    return step


def plan(scheduler):
    if isinstance(scheduler, PrefillScheduler):
        return scheduler.plan({}, (), lambda _: TABLES)
    scheduler.plan(step := Step())
    return step


def test_chunks_leave_in_whole_blocks_and_the_last_without_the_last_token():
    scheduler, req = PrefillScheduler(16), request(tokens=97)
    assert scheduler.add(req)
    uptos = [[c.upto for c in compute(scheduler, req, n).chunks] for n in (10, 30, 5, 51, 1)]
    assert uptos == [[], [32], [], [80], [96]]
    assert scheduler.finish(req, TABLES, completed=True)
    assert plan(scheduler) == Step(held=["r"])


def test_the_last_chunk_can_wait_for_the_end_of_the_request():
    scheduler, req = PrefillScheduler(16, hold_last=True), request()
    scheduler.add(req)
    assert [chunk.upto for chunk in compute(scheduler, req, 100).chunks] == [96]
    scheduler.finish(req, TABLES, completed=True)
    (chunk,) = plan(scheduler).chunks
    assert (chunk.upto, chunk.computed, chunk.second) == (99, True, False)


def test_a_preempted_request_is_sent_once_more_at_its_end():
    scheduler, req = PrefillScheduler(16), request()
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
    scheduler, req = PrefillScheduler(16), request()
    scheduler.add(req)
    compute(scheduler, req, computed)
    assert scheduler.finish(req, TABLES, completed=False) == bool(computed)
    step = plan(scheduler)
    assert [name for name, _ in step.withdrawn] == ["r"]
    assert step.held == ["r"] * bool(computed) and not step.chunks


def test_prefill_serves_a_bad_or_repeated_transfer_id_as_a_plain_request():
    scheduler = PrefillScheduler(16)
    assert scheduler.add(request())
    for other in (request("a", transfer_id="xfer-r"), request("b", transfer_id=7)):
        assert not scheduler.add(other)
        assert not scheduler.finish(other, TABLES, completed=True)
    assert plan(scheduler) == Step()


@pytest.fixture
def decode():
    sources = Future()
    return DecodeScheduler(SimpleNamespace(find=lambda *_: sources)), sources


def test_decode_loads_what_it_lacks_once_prefill_is_found_and_only_once(decode):
    (scheduler, sources), req = decode, request()
    scheduler.add(req)
    assert scheduler.match(req, 32) is None
    sources.set_result(["127.0.0.1:1"])
    assert scheduler.match(req, 32) == 67
    scheduler.start(req, TABLES, 67)
    (load,) = plan(scheduler).loads
    assert (load.request, load.skip, load.ticket.num_tokens) == ("r", 32, 99)
    scheduler.loaded("r")
    assert scheduler.match(req, 0) == 0
    scheduler.finish("r")
    assert plan(scheduler) == Step()


def test_a_request_aborted_before_prefill_is_found_is_still_declined(decode):
    scheduler, sources = decode
    scheduler.add(request())
    scheduler.finish("r")
    assert plan(scheduler) == Step() and scheduler.busy
    sources.set_result(["127.0.0.1:1"])
    assert len(plan(scheduler).declined) == 1 and not scheduler.busy


@pytest.mark.parametrize("params", [{"transfer_id": "xfer-r"}, {"remote_engine_id": None}])
def test_a_load_that_cannot_start_is_claimed_and_fails_alone(decode, params):
    scheduler, _ = decode
    scheduler.add(request())
    scheduler.add(bad := request("bad", **params))
    scheduler.start(bad, TABLES, scheduler.match(bad, 0))
    assert plan(scheduler) == Step(failed=["bad"])
