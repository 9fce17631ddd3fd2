"""The forms that keep a program from reusing blocks too early, or mixing arguments up."""

import asyncio
import inspect
import signal
import sys
import threading
import traceback

import pytest

import kvxfer
from tests.endpoint.faults.support import NEVER
from tests.harness.endpoints import until
from tests.host.programs import TABLE, TOKENS, new_id


def leave_early(end, id):
    with pytest.raises(TimeoutError), end.transfers[id] as transfer:
        transfer.wait(0.01)
    return transfer.done and transfer.error.reason


def leave_early_in_asyncio(end, id):
    async def receive():
        async with end.transfers[id] as transfer:
            await transfer

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive(), 0.01)
        return end.transfers[id].done and end.transfers[id].error.reason

    return asyncio.run(main())


@pytest.mark.parametrize("leave", [leave_early, leave_early_in_asyncio])
def test_after_the_block_nothing_is_written(rig, leave):
    program, peer = rig.start("receiver")
    program.poison()
    id = rig.begin()
    assert program.run(leave, id) == "cancelled"
    peer.ready(id)
    assert peer.outcome(id) != "ok"
    assert program.holds_only()


def wait_inside(end, id):
    with end.transfers[id] as transfer:
        transfer.wait()
    return transfer.error


def test_the_block_leaves_a_success_alone(rig):
    program, peer = rig.start("receiver")
    peer.ready(id := rig.begin())
    assert program.run(wait_inside, id) is None


def interrupt_the_leaving(end, id):
    """The transfer cannot end before the handler has run, as another thread has the lock."""
    reactor, transfer = end.end._endpoint.reactor, end.transfers[id]
    handled = []

    def handler(*_):
        if not handled:
            handled.append(True)
            raise KeyboardInterrupt

    def interrupt(_):
        """Repeatedly, as Python misses a signal that comes just before it blocks."""
        until(lambda: handled or signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    def main_thread_waits():
        stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        return any(frame.f_code.co_name == "wait" for frame, _ in stack)

    def cancel_late(transfer):
        end.end._endpoint.cancel = cancel
        reactor.soon(lambda: interrupt(until(main_thread_waits)))
        reactor.soon(cancel, transfer)

    cancel, end.end._endpoint.cancel = end.end._endpoint.cancel, cancel_late
    signal.signal(signal.SIGINT, handler)
    with pytest.raises(KeyboardInterrupt), transfer:
        pass
    return transfer.done


def cancel_the_leaving(end, id):
    transfer = end.transfers[id]

    async def receive():
        async with transfer:
            asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        until(lambda: end.end.status()["transfers"][0]["state"] == "moving")
        asyncio.run(receive())
    return transfer.done


@pytest.mark.parametrize("disturb", [interrupt_the_leaving, cancel_the_leaving])
def test_leaving_the_block_cannot_be_cut_short(rig, disturb):
    program, _ = rig.start("receiver")
    assert program.run(disturb, rig.begin())


def wait_for_several(end):
    async def main():
        slow, fails = (end.end.expect(new_id(), [n], 1, timeout=NEVER) for n in (8, 9))
        (ended,) = end.transfers.values()
        assert await asyncio.wait([slow, fails], timeout=0.01) == (set(), {slow, fails})
        first = await asyncio.wait([slow, ended], return_when=asyncio.FIRST_COMPLETED)
        assert first == ({ended}, {slow})
        fails.renew(0.01)
        failed = await asyncio.wait([slow, fails, ended], return_when=asyncio.FIRST_EXCEPTION)
        assert failed == ({fails, ended}, {slow})
        assert slow.done is False and fails.done is True and not slow._completion._hooks
        task = asyncio.create_task(asyncio.to_thread(slow.cancel))
        return await asyncio.wait([slow, task]) == ({slow, task}, set())

    return asyncio.run(main())


def test_asyncio_wait_takes_transfers(rig):
    assert rig.start("receiver")[0].run(wait_for_several)


def call_by_position(end, call, *args):
    with pytest.warns(UserWarning) as caught:
        end.transfers[args[0]] = getattr(end.end, call)(*args)
    (warning,) = caught
    assert warning.filename == __file__
    with pytest.raises(TypeError, match="multiple values"):
        getattr(end.end, call)(*args, timeout=1)
    with pytest.raises(TypeError, match="too many"):
        getattr(end.end, call)(*args, None)
    return str(warning.message)


def test_arguments_after_num_tokens_work_by_position_and_warn(rig):
    program, peer = rig.start("receiver")
    warning = program.run(call_by_position, "expect", id := new_id(), TABLE, TOKENS, 16, NEVER)
    assert "skip_tokens=16, timeout=600" in warning
    warning = peer.run(call_by_position, "send", id, program.address, TABLE, TOKENS, NEVER)
    assert "timeout=600" in warning
    peer.ready(id)
    assert program.outcome(id) == "ok"
    rig.move()
    whole = list(program.run(sizes).values())[-1]
    assert program.on(id, "nbytes") * TOKENS == whole * (TOKENS - 16)
    assert list(inspect.signature(kvxfer.Receiver.expect).parameters)[4] == "skip_tokens"


def sizes(end):
    return {id: transfer.nbytes for id, transfer in end.transfers.items()}


def expect_at_a_second_receiver(end, id):
    with kvxfer.Receiver(end.cache) as second:
        with pytest.raises(ValueError, match="another receiver"):
            second.expect("clashes", [9, TABLE[0]], TOKENS)
        second.expect("apart", [9], 1)
        with pytest.raises(ValueError, match="another receiver"):
            end.end.expect("clashes", [9], 1)
        end.transfers[id].__exit__()
        return not second.expect("after", TABLE, TOKENS).done


@pytest.mark.parametrize("rig", ["embedded"], indirect=True)
def test_two_receivers_of_one_pool_keep_out_of_each_others_blocks(rig):
    program, _ = rig.start("receiver")
    assert program.run(expect_at_a_second_receiver, rig.begin())
    rig.move()
