"""KeyboardInterrupt at each line of a call, in turn.

A real signal waits for the end of a step, so most of these are harsher than any Ctrl-C.
"""

import itertools
import os
import random
import sys

import pytest

import kvxfer
from tests.endpoint.faults.support import NEVER
from tests.harness.endpoints import until
from tests.host.programs import TABLE, TOKENS, forget, held, new_id, until_only_main_thread

SEED = int(os.environ.get("SEED", 0))
SOURCE = os.path.dirname(kvxfer.__file__)


def interrupted(end, line, id, name, args, kwargs):
    """Make a call of the endpoint or of a transfer. Returns False if it had too few lines."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    begins = name in ("send", "expect")
    call = getattr(end.end if begins or not id else end.transfers[id], name)
    try:
        sys.settrace(trace)
        result = call(*args, **kwargs)
    except KeyboardInterrupt:
        sys.settrace(None)
        assert not end.end._endpoint.reactor.held
        assert not (begins and id in end.end._endpoint._handles.live)
        assert not (begins and id in [each.id for each in end.end.finished()])
        return True
    except TimeoutError:
        result = None
    finally:
        sys.settrace(None)
    if begins:
        end.transfers[id] = result
    assert next(lines) <= line, "the interruption was swallowed"
    return False


def end_all(end):
    for transfer in end.transfers.values():
        transfer.cancel()
    assert all(end.outcome(id) for id in end.transfers)
    end.transfers.clear()


def prepare(rig, name, chance):
    """Bring a transfer to a state that the seed chooses, and return the call to make on it."""
    id, patient = new_id(), {"timeout": NEVER}
    if name == "send":
        if chance.random() < 0.5:
            rig.expect(id)
        return id, name, (id, rig.receiver.address, TABLE, TOKENS), patient
    if name == "expect":  # after the offer, which is the longer way
        rig.send(id)
        rig.sender.ready(id, range(chance.randrange(3)))
        until(lambda: id in [offer.id for offer in rig.receiver.api("offers")], every=0.001)
        return id, name, (id, TABLE, TOKENS), patient
    id = rig.begin()
    rig.sender.ready(id, range(chance.randrange(2)))
    if name == "close":
        return None, name, (), {}
    return id, name, {"ready": (2,), "wait": (0.11,), "cancel": ()}[name], {}


@pytest.mark.parametrize("rig", ["embedded", "tcp", "attached"], indirect=True)
@pytest.mark.parametrize(
    ("role", "name"),
    [
        *[("sender", name) for name in ("send", "ready", "cancel", "close")],
        *[("receiver", name) for name in ("expect", "wait", "cancel", "close")],
    ],
)
def test_the_endpoint_still_moves_a_cache_or_closes_cleanly(rig, role, name):
    program, peer = rig.start(role)
    program.close()
    program.run(forget)
    until_only_main_thread(program)
    before, chance = program.run(held), random.Random(SEED)
    rig.open()
    rig.move()
    for line in range(1, 3000):
        fired = program.run(interrupted, line, *prepare(rig, name, chance))
        for end in program, peer:
            end.run(end_all)
        if name != "close" and program.api("healthy"):
            rig.move()
            rig.until_idle()
        else:
            program.close()
            (rig.send if role == "sender" else rig.expect)(id := new_id())
            assert program.outcome(id, 0) in ("closed", "internal")
            rig.open()
            rig.move()
        if not fired:
            break
    assert 2 < line < 2999
    program.close()
    program.run(forget)
    until(lambda: all(program.run(held)[key] <= before[key] for key in before), what="all is freed")


def allocate_and_lose_nothing(end):
    client = end.end
    client.free(range(client.cache.num_blocks))
    for line in range(1, 1000):
        if not interrupted(end, line, None, "allocate", (2,), {}):
            return line
        if not client.healthy:
            end.end = client = kvxfer.attach(client.close() or client._endpoint._path)
        until(lambda: not client.status()["programs"][0]["blocks"])  # noqa: B023


@pytest.mark.parametrize("rig", ["attached"], indirect=True)
def test_an_interrupted_allocation_gives_its_blocks_back(rig):
    assert rig.start("receiver")[0].run(allocate_and_lose_nothing) > 20


def fetch_and_lose_nothing(end):
    ended = list(end.transfers.values())
    for line in range(1, 1000):
        if not interrupted(end, line, None, "finished", (), {}):
            return line
        assert sorted(map(id, end.end._endpoint._handles.finished._kept.values())) == sorted(
            map(id, ended)
        )


def test_an_interrupted_finished_keeps_its_transfers_for_the_next_call(rig):
    program, _ = rig.start("receiver")
    rig.move()
    assert program.run(fetch_and_lose_nothing) > 10
