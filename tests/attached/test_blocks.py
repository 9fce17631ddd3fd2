"""Programs share a pool, and each may name only its own blocks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvxfer
from kvxfer.daemon.session import SLOTS_AT_ONCE
from kvxfer.util.limits import MAX_TRANSFERS
from kvxfer.workload.pattern import POISON, Pattern
from tests.attached.services import (
    BLOCKS,
    ROLES,
    announce,
    failure,
    move,
    new_id,
    start_expect,
    start_send,
)
from tests.daemon.processes import until


def transfer_of(client, blocks, to):
    if client.role == "prefill":
        return client.send(new_id(), to, blocks, 8 * len(blocks))
    return client.expect(new_id(), blocks, 8 * len(blocks))


def test_programs_get_different_blocks_and_move_caches_at_once(each_pair):
    pairs = [each_pair.attach_both() for _ in range(4)]
    held = [decode.allocate(BLOCKS // 4) for _, decode in pairs]
    assert sorted(block for blocks in held for block in blocks) == list(range(BLOCKS))
    for (_, decode), blocks in zip(pairs, held, strict=True):
        decode.free(blocks)
    until(lambda: each_pair.free_blocks("decode") == BLOCKS)
    with ThreadPoolExecutor(4) as threads:
        moved = list(threads.map(lambda pair: [move(*pair)[1] for _ in range(10)], pairs))
    assert [decode.finished() for _, decode in pairs] == moved


@pytest.mark.parametrize("role", ROLES)
def test_a_call_may_name_only_the_programs_own_blocks(pair, role):
    ours, theirs, to = pair.attach(role), pair.attach(role), pair.daemons["decode"].address
    (own,), (other,), (freed,) = ours.allocate(1), theirs.allocate(1), ours.allocate(1)
    ours.free([freed])
    for block in (other, freed, BLOCKS - 1):
        with pytest.raises(ValueError, match=f"block {block} is not this program's"):
            transfer_of(ours, [own, block], to)
        with pytest.raises(ValueError, match=f"block {block} is not this program's"):
            ours.free([own, block])
    for blocks, complaint in (([own, own], "twice"), ([-1], "pool has 0 to"), ([0.5], "integers")):
        with pytest.raises(ValueError, match=complaint):
            ours.free(blocks)

    transfer = transfer_of(ours, [own], to)
    with pytest.raises(ValueError, match="not done yet"):
        ours.free([own])
    transfer.cancel()
    failure(transfer)
    ours.free([own])
    assert ours.status()["pool"]["free_blocks"] == BLOCKS - 1


@pytest.mark.parametrize(
    ("role", "call"), [("prefill", "send"), ("decode", "expect"), ("decode", "free")]
)
def test_the_daemon_checks_too_and_drops_a_program_whose_books_are_wrong(pair, role, call):
    faulty, owner = pair.attach(role), pair.attach(role)
    blocks = owner.allocate(1)
    Pattern(owner.cache).poison(blocks)
    faulty._endpoint._owned.add(blocks)
    if call == "free":
        faulty.free(blocks)
    else:
        error = failure(transfer_of(faulty, blocks, pair.daemons["decode"].address))
        assert error.reason == "protocol" and "not this program's" in error.message
    until(lambda: not faulty.healthy)
    faulty.close()
    status = owner.status()
    assert status["pool"]["free_blocks"] == BLOCKS - 1 and not status["transfers"]
    assert (owner.cache.memory.array(0, "k")[blocks] == POISON).all()


@pytest.mark.parametrize(("id", "source"), [("a", ["127.0.0.1"]), ("a" * 5000, [])])
def test_a_reject_that_no_client_would_send_drops_only_its_program(pair, id, source):
    faulty, (prefill, decode) = pair.attach("decode"), pair.attach_both()
    faulty._endpoint.reject(id, "", source)
    until(lambda: not faulty.healthy)
    move(prefill, decode)


@pytest.mark.parametrize(("address", "seconds"), [("127.0.0.1", 1.0), ("127.0.0.1:1", -1.0)])
def test_a_connect_that_no_client_would_send_is_refused(pair, address, seconds):
    prefill, decode = pair.attach_both()
    with pytest.raises(kvxfer.TransferError, match=r"rejected.*(not an address|timeout)"):
        prefill._endpoint.connect(address, seconds)
    move(prefill, decode)


def test_a_program_can_neither_take_nor_reject_anothers_transfer(pair):
    prefill, decode = pair.attach_both()
    other, id = pair.attach("decode"), new_id()
    received, blocks = start_expect(decode, id, 8)
    decode.status()  # whose answer shows that the daemon has the reservation
    other.reject(id)
    assert failure(start_expect(other, id, 8)[0]).reason == "duplicate"
    announce(start_send(prefill, id, decode.address, 8)[0])
    received.wait(30)
    assert Pattern(decode.cache).check(id, blocks, 8) is None


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_full_pool_is_an_error_at_once_or_after_the_wait(pair, timeout):
    first, second = pair.attach("decode"), pair.attach("decode")
    first.allocate(BLOCKS - 2)
    with pytest.raises(kvxfer.TransferError, match=f"pool is full.* 2 of its {BLOCKS}") as caught:
        second.allocate(3, timeout)
    assert caught.value.reason == "limit" and caught.value.retryable
    assert len(second.allocate(2)) == 2, "a refused request holds nothing, and has left the queue"


def test_programs_wait_for_blocks_in_turn(pair):
    owner, large, small = (pair.attach("decode") for _ in range(3))
    held = owner.allocate(BLOCKS)
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(large.allocate, 4, 60)
        until(lambda: owner.status()["pool"]["waiting"] == 1)
        second = threads.submit(small.allocate, 1, 60)
        until(lambda: owner.status()["pool"]["waiting"] == 2)
        owner.free(held[:3])
        with pytest.raises(kvxfer.TransferError, match="earlier requests wait"):
            owner.allocate(1)
        owner.free(held[3:4])
        assert first.result(30) == held[:4] and not second.done()
        large.close()
        assert second.result(30) == held[:1]


@pytest.mark.parametrize(
    "arguments", [(BLOCKS + 1, 60), (-1,), (1.0,), (1, -1), (1, float("nan")), (1, None)], ids=str
)
def test_an_allocation_that_makes_no_sense_is_refused_at_the_call(pair, arguments):
    with pytest.raises(ValueError, match=r"num_blocks|timeout"):
        pair.attach("decode").allocate(*arguments)


def test_a_program_that_leaves_makes_room_for_another(pair):
    for _ in range(MAX_TRANSFERS // SLOTS_AT_ONCE + 1):
        kvxfer.attach(pair.folder / "prefill").close()
    move(*pair.attach_both())
