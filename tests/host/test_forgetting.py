"""What a program forgets to fetch or to close is not kept for ever."""

import gc
import warnings

import pytest

from kvxfer.util import limits
from tests.harness.endpoints import until
from tests.host.programs import TABLE, TOKENS, forget, held, new_id, until_only_main_thread

KEPT = 4


def drop_the_endpoint(end, keep_the_pool=False):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        end.end, end.cache = None, end.cache if keep_the_pool else None
        gc.collect()
    return [each.category for each in caught]


@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_a_dropped_endpoint_closes_itself(rig, role):
    program, _ = rig.start(role)
    program.close()
    program.run(forget)
    until_only_main_thread(program)
    before = program.run(held)
    rig.open()
    rig.move()
    assert program.run(drop_the_endpoint) == [ResourceWarning]
    program.run(forget)
    until(lambda: all(program.run(held)[key] <= before[key] for key in before), what="all is freed")


def test_it_first_finishes_its_transfers(rig):
    program, peer = rig.start("receiver")
    id = rig.begin()
    program.run(drop_the_endpoint)
    peer.ready(id)
    assert program.outcome(id) == "ok"
    until_only_main_thread(program)


@pytest.mark.parametrize("rig", ["attached"], indirect=True)
def test_a_dropped_client_keeps_its_blocks_while_the_pool_is_in_use(rig):
    program, _ = rig.start("receiver")
    assert program.run(drop_the_endpoint, True) == []
    assert rig.daemons.free_blocks("decode") == 0
    assert program.run(drop_the_endpoint) == [ResourceWarning]
    rig.daemons.until_empty()


def keep_few_payloads(end):
    limits.KEPT_PAYLOAD_BYTES = KEPT * limits.MAX_PAYLOAD_BYTES
    end.end.finished()


def fetch_holding_only(end, id):
    end.transfers = {id: end.transfers[id]}
    return [(each.id, len(each.payload)) for each in end.end.finished()]


def test_payloads_that_nobody_fetches_are_bounded_in_bytes(rig):
    program, peer = rig.start("receiver")
    program.run(keep_few_payloads)
    for id in (ids := [new_id() for _ in range(3 * KEPT)]):
        program.expect(id, TABLE, TOKENS)
        rig.send(id, has_payload=True)
        peer.ready(id)
        peer.on(id, "set_payload", bytes(limits.MAX_PAYLOAD_BYTES))
        assert program.outcome(id) == "ok"
    fetched = program.run(fetch_holding_only, ids[1])
    assert fetched == [(id, limits.MAX_PAYLOAD_BYTES) for id in [ids[1], *ids[-KEPT:]]]
