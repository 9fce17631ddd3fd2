"""The program's own code, when kvxfer calls it: callbacks and logging."""

import logging
import logging.handlers
import queue
import time

import pytest

from kvxfer.endpoint import callbacks
from tests.endpoint.faults.support import NEVER
from tests.harness.endpoints import PATIENCE, until
from tests.host.programs import TABLE, TOKENS, new_id


def when_another_ends(end, act):
    """Call `act(end)` in the callback of a transfer that is cancelled, and return its result."""
    results = queue.SimpleQueue()
    other = end.end.expect(new_id(), [9], 1, timeout=NEVER)
    other.add_done_callback(lambda _: results.put(act(end)))
    other.cancel()
    return results.get(timeout=PATIENCE / 2)


def close_and_look(end):
    end.end.close()
    return all(transfer.done for transfer in end.transfers.values())


def wait_for_a_third(end):
    end.expect(id := new_id(), [8], 1, timeout=0.01)
    return end.outcome(id)


def test_close_in_a_callback_returns_once_the_blocks_are_safe(rig):
    program, peer = rig.start("receiver")
    id = rig.begin()
    program.poison()
    assert program.run(when_another_ends, close_and_look)
    peer.ready(id)
    assert peer.outcome(id) != "ok" and program.holds_only()


def test_a_callback_may_wait_for_another_transfer(rig):
    assert rig.start("receiver")[0].run(when_another_ends, wait_for_a_third) == "expired"


def raise_in_a_callback(end, id, kind):
    def callback(_):
        raise kind

    end.transfers[id].add_done_callback(callback)
    end.later = queue.SimpleQueue()
    end.transfers[id].add_done_callback(end.later.put)


def later_callback(end):
    return end.later.get(timeout=PATIENCE / 2).id


@pytest.mark.parametrize("kind", [RuntimeError, SystemExit, KeyboardInterrupt])
def test_a_callback_that_raises_harms_no_other(rig, kind):
    program, peer = rig.start("receiver")
    program.run(raise_in_a_callback, id := rig.begin(), kind)
    peer.ready(id)
    assert program.run(later_callback) == id
    rig.move()


def on_each_record(act):
    logger = logging.getLogger("kvxfer")
    logger.setLevel(logging.DEBUG)
    logger.addFilter(act)


def break_logging(_, kind):
    def fail(_):
        raise kind

    on_each_record(fail)


@pytest.mark.parametrize("rig", ["embedded"], indirect=True)
@pytest.mark.parametrize("role", ["sender", "receiver"])
@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
def test_logging_that_raises_changes_no_outcome(rig, role, kind):
    program, peer = rig.start(role)
    program.run(break_logging, kind)
    rig.open()  # so that a connection's start is logged too
    program.on(id := rig.begin(), "cancel")
    assert program.outcome(id) == "cancelled"
    peer.on(id, "cancel")
    assert peer.outcome(id) == "cancelled"
    rig.move()
    id = rig.begin()
    peer.kill()
    program.on(id, "renew", 0.1)
    assert program.outcome(id) in ("peer_lost", "link_lost", "expired") and program.api("healthy")


def fields_of_a_record(end):
    def with_defaults(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.transfer = record.peer = "-"
        return record

    records = []
    logging.setLogRecordFactory(with_defaults)
    on_each_record(records.append)
    with end.end.expect("named", TABLE, TOKENS):
        pass
    return [(each.transfer, each.module) for each in until(lambda: records)]


@pytest.mark.parametrize("rig", ["embedded"], indirect=True)
def test_a_record_factory_may_set_the_fields_that_kvxfer_sets(rig):
    assert rig.start("receiver")[0].run(fields_of_a_record) == [("named", "local")]


def block_in_a_record_factory(end):
    def factory(*args, **kwargs):
        for call in other.wait, end.end.close:
            try:
                call()
            except RuntimeError:
                refused.append(call.__name__)
        return logging.LogRecord(*args, **kwargs)

    refused, other = [], end.transfers[list(end.transfers)[-1]]
    logging.getLogger("kvxfer").setLevel(logging.DEBUG)
    logging.setLogRecordFactory(factory)
    end.end.expect("logged", [9], 1).cancel()
    end.end.close()
    return refused[:2], other.done


@pytest.mark.parametrize("rig", ["embedded"], indirect=True)
def test_a_hook_that_would_deadlock_gets_an_error(rig):
    program, _ = rig.start("receiver")
    rig.begin()
    assert program.run(block_in_a_record_factory) == (["wait", "close"], True)


def close_with_the_log_locked(end):
    """As a signal handler does that has interrupted one of the program's own log calls."""
    records = queue.SimpleQueue()
    handler = logging.handlers.QueueHandler(records)
    logging.getLogger("kvxfer").addHandler(handler)
    logging.getLogger("kvxfer").setLevel(logging.DEBUG)
    with handler.lock:
        done = close_and_look(end)
    return done, records.get(timeout=PATIENCE / 2).name


@pytest.mark.parametrize("rig", ["embedded"], indirect=True)
def test_a_log_handler_that_is_locked_delays_only_its_records(rig):
    program, _ = rig.start("receiver")
    rig.begin()
    assert program.run(close_with_the_log_locked) == (True, "kvxfer")


def callbacks_run_by(end, call):
    def slow(transfer):
        time.sleep(0.02)
        ran.append(transfer)

    ran, callbacks._PATIENCE_SECONDS = [], 1
    for block in range(70):
        transfer = end.end.expect(new_id(), [block % 30], 1, timeout=NEVER)
        transfer.add_done_callback(slow)
        transfer.__exit__()
    getattr(end.end, call)()
    return len(ran)


@pytest.mark.parametrize("call", ["drain", "close"])
def test_the_callbacks_that_are_due_have_run_after(rig, call):
    assert rig.start("receiver")[0].run(callbacks_run_by, call) == 70
