"""Real signals, whose handlers raise or call kvxfer."""

import asyncio
import ctypes
import os
import random
import signal
import threading
from contextlib import suppress
from functools import partial

import pytest

import kvxfer
from kvxfer.native import _core
from tests.endpoint.faults.support import NEVER
from tests.harness.endpoints import Remote
from tests.host.programs import TABLE, TOKENS, new_id, until_only_main_thread


def churn(end, to, handler):
    """Begin and end transfers, until a signal's handler raises at a random moment."""
    signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
        for _ in range(1_000_000):
            if to:
                with end.end.send(new_id(), to, TABLE, TOKENS, timeout=NEVER) as transfer:
                    transfer.ready(0)
            else:
                with end.end.expect(new_id(), TABLE, TOKENS, timeout=NEVER) as transfer:
                    transfer.renew(NEVER)
            end.end.finished()
    except KeyboardInterrupt:
        with end.end._endpoint.reactor:
            return not end.end._endpoint._handles.live
    return False


def survive_ctrl_c(end, to):
    return all(churn(end, to, signal.default_int_handler) for _ in range(2000))


def close_in_a_handler(end, to):
    def handler(*_):
        end.end.close()
        assert not end.end._endpoint.reactor.thread.is_alive()
        raise KeyboardInterrupt

    return churn(end, to, handler)


@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_ctrl_c_leaves_the_endpoint_whole(rig, role):
    program, peer = rig.start(role)
    assert program.run(survive_ctrl_c, peer.address)
    assert program.api("healthy")
    rig.until_idle()
    rig.move()


@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_a_signal_handler_can_close(rig, role):
    program, peer = rig.start(role)
    for _ in range(20):
        assert program.run(close_in_a_handler, peer.address)
        rig.open()
    rig.move()


def interrupt_constructors(end, path):
    make = partial(kvxfer.attach, path) if path else partial(kvxfer.Receiver, end.cache)
    end.close()
    pressed = []

    def handler(*_):
        pressed.append(True)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    for _ in range(100):
        pressed.clear()
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-3))
            for _ in range(10_000):
                make().close()
                # Python drops an exception in a weak reference's callback, and threads have one.
                if pressed:
                    break


def test_ctrl_c_in_a_constructor_leaves_no_thread(rig):
    program, _ = rig.start("receiver")
    program.run(interrupt_constructors, rig.daemons and rig.daemons.folder / "decode")
    until_only_main_thread(program)


def in_a_process(function):
    remote = Remote()
    try:
        return remote.run(function)
    finally:
        remote.kill()


def order_of_events(_):
    events, lock = [], _core.Lock()

    def handler(number, _):
        events.append(signal.Signals(number).name)
        raise KeyboardInterrupt(number)

    def step():
        for number in signal.SIGUSR1, signal.SIGUSR2:
            signal.raise_signal(number)
        events.append("the step's end")
        raise ValueError

    signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR2, handler)
    with pytest.raises(KeyboardInterrupt) as caught:
        lock.run(step)
    assert isinstance(caught.value.__context__.__context__, ValueError)
    assert signal.getsignal(signal.SIGUSR1) is handler and not lock.held
    return events


def test_handlers_wait_for_the_end_of_a_step_and_none_is_lost():
    assert in_a_process(order_of_events) == ["the step's end", "SIGUSR1", "SIGUSR2"]


def calls_of_an_asyncio_handler(_):
    def action():
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, raw := ctypes.create_string_buffer(256))
        return raw[:16], raw[136:140]  # the handler, the mask and the flags

    async def main():
        calls, done, loop = [], asyncio.Event(), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGUSR1, calls.append, 1)  # which also sets SA_RESTART
        loop.add_signal_handler(signal.SIGUSR2, done.set)
        before = action()
        _core.Lock().run(signal.raise_signal, signal.SIGUSR1)
        assert action() == before
        signal.raise_signal(signal.SIGUSR2)
        await done.wait()
        return len(calls)

    return asyncio.run(main())


def test_an_event_loop_hears_of_a_signal_once_and_keeps_its_flags():
    assert in_a_process(calls_of_an_asyncio_handler) == 1


def status_of_a_child_forked_during_a_step(_):
    def fork():
        if not (pid := os.fork()):
            signal.raise_signal(signal.SIGUSR1)
            os._exit(1)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    statuses = []
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(7))
    with _core.Lock():
        (thread := threading.Thread(target=fork)).start()
        thread.join()
    return statuses


def test_a_child_that_another_thread_forks_meanwhile_still_has_its_handlers():
    assert in_a_process(status_of_a_child_forked_during_a_step) == [7]
