"""Once `send` or `expect` has returned, a transfer needs no other thread of the program's."""

import ctypes
import queue
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvxfer
from kvxfer.attached import news
from kvxfer.native import _core
from kvxfer.util.limits import MAX_PAYLOAD_BYTES
from kvxfer.workload.pattern import POISON, Pattern
from tests.attached.holding import control_threads_held, gil_held, spin_until
from tests.attached.services import announce, failure, new_id, start_expect, start_send
from tests.harness.endpoints import PATIENCE, freeze, until


def filled(prefill, decode, id, num_blocks=1):
    source, target = prefill.allocate(num_blocks), decode.allocate(num_blocks)
    Pattern(prefill.cache).fill(id, source, 8 * num_blocks)
    Pattern(decode.cache).poison(target)
    return source, target


def waiters(client):
    return len(client._endpoint._news._waiters)


@pytest.fixture(params=[0, 2_000_000], ids=["sleeping", "spinning"])
def only_news_wakes(request, monkeypatch):
    monkeypatch.setattr(news, "POLL_NS", request.param)
    monkeypatch.setattr(news, "LONGEST_SLEEP_SECONDS", 10 * PATIENCE)


@pytest.mark.parametrize("how", ["done", "finished"])
def test_a_transfer_ends_at_both_sides_while_the_caller_keeps_the_gil(each_pair, how):
    (prefill, decode), id = each_pair.attach_both(), new_id()
    source, target = filled(prefill, decode, id, 2)
    with gil_held() as others_ran:
        received = decode.expect(id, target, 16)
        sent = prefill.send(id, decode.address, source, 16, upto=8, has_payload=True)
        others_ran()
        announce(sent)
        sent.extend(source, 16)
        announce(sent)
        sent.set_payload(bytes(MAX_PAYLOAD_BYTES))
        spin_until((lambda: sent.done) if how == "done" else prefill.finished)
        spin_until((lambda: received.done) if how == "done" else decode.finished)
        assert not others_ran()
    assert not (sent.error or received.error) and received.payload == bytes(MAX_PAYLOAD_BYTES)
    assert Pattern(decode.cache).check(id, target, 16) is None


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_what_the_socket_cannot_take_leaves_without_the_gil(services, role):
    """The block table of 128k tokens, in blocks of one, is larger than a socket's buffer."""
    tokens = 128 << 10
    geometry = "--num_layers 1 --kv_num_head 1 --head_dim 8 --block_size 1"
    services.start_both(geometry=f"{geometry} --max-block-num {tokens}")
    (prefill, decode), daemon = services.attach_both(), services.daemons[role].process
    socket = (prefill if role == "prefill" else decode)._endpoint._socket
    source, target = prefill.allocate(tokens), decode.allocate(tokens)
    with control_threads_held(prefill, decode), gil_held() as others_ran:
        freeze(daemon.pid)
        try:
            received = decode.expect("long", target, tokens)
            sent = prefill.send("long", decode.address, source, tokens)
            assert socket.unsent
        finally:
            daemon.send_signal(signal.SIGCONT)
        others_ran()
        sent.ready(0)
        spin_until(lambda: not socket.unsent)
        assert not others_ran()
        spin_until(lambda: sent.done and received.done)
    assert not (sent.error or received.error)


def test_more_results_than_the_socket_holds_wait_for_a_caller_that_looks_late(pair):
    prefill, decode = pair.attach_both()
    source, targets = prefill.allocate(1), decode.allocate(32)
    with control_threads_held(decode):
        received = [decode.expect(new_id(), [block], 8) for block in targets]
        for each in received:
            announce(sent := prefill.send(each.id, decode.address, source, 8, has_payload=True))
            sent.set_payload(each.id.encode().ljust(MAX_PAYLOAD_BYTES))
            sent.wait(PATIENCE)
        until(lambda: all(each.done for each in received))
    assert all(each.payload.strip() == each.id.encode() for each in received)


def test_waiters_need_no_control_thread_whichever_ends_first(each_pair, only_news_wakes):
    prefill, decode = each_pair.attach_both()
    ids = [new_id() for _ in range(6)]
    received = [start_expect(decode, id, 8, timeout=10 * PATIENCE)[0] for id in ids]
    sent = [start_send(prefill, id, decode.address, 8)[0] for id in ids]
    with ThreadPoolExecutor(len(ids)) as threads, control_threads_held(prefill, decode):
        waits = []
        for each in received:
            waits.append(threads.submit(each.wait, 2 * PATIENCE))
            until(lambda: waiters(decode) == len(waits))
        for number in 3, 0, 1, 5, 4, 2:
            announce(sent[number])
            sent[number].wait(PATIENCE)
            waits[number].result(PATIENCE)
    assert not waiters(decode)


def test_a_waiter_wakes_when_another_thread_has_ended_its_transfer(pair, only_news_wakes):
    decode = pair.attach("decode")
    received, endpoint = start_expect(decode, new_id(), 8)[0], decode._endpoint
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(received.wait, 2 * PATIENCE)
        until(lambda: waiters(decode))
        with endpoint.reactor:  # as if it had read the message first
            endpoint.received({"type": "ended", "id": received.id})
        waiting.result(PATIENCE / 3)


def test_a_waiter_gives_the_gil_up_once_for_each_transfer(pair, only_news_wakes):
    decode, woken = pair.attach("decode"), []
    watch = decode._endpoint._news._watch

    def wait(*times):
        received.cancel()
        woken.append(watch.wait(*times))
        return woken[-1]

    others = {name: getattr(watch, name) for name in ("readable", "reset", "wake")}
    decode._endpoint._news._watch = SimpleNamespace(wait=wait, **others)
    blocks = decode.allocate(1)
    with control_threads_held(decode):
        for _ in range(3):
            received = decode.expect(new_id(), blocks, 8)
            assert failure(received).reason == "cancelled"
    assert woken == [True] * 3


def test_a_wait_that_times_out_leaves_nothing_behind(pair):
    decode = pair.attach("decode")
    received = start_expect(decode, new_id(), 8)[0]
    for seconds in 0, 0.001, 0.15:
        with pytest.raises(TimeoutError):
            received.wait(seconds)
    assert not (waiters(decode) or received._completion._hooks)


def test_a_signal_handler_may_use_the_client_during_a_wait(pair):
    prefill, decode = pair.attach_both()
    received, seen = start_expect(decode, new_id(), 8)[0], []

    def handler(*_):
        announce(start_send(prefill, received.id, decode.address, 8)[0])
        received.wait(PATIENCE)
        seen.append(decode.offers())
        raise KeyboardInterrupt

    def interrupt():
        until(lambda: waiters(decode))
        signal.raise_signal(signal.SIGUSR1)  # on this thread, so no sleep of the waiter's ends

    former = signal.signal(signal.SIGUSR1, handler)
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(interrupt)
            received.wait(PATIENCE)
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert seen == [[]] and not waiters(decode) and decode.healthy


def test_a_callback_runs_on_its_own_thread_when_a_caller_has_read_the_result(pair):
    prefill, decode = pair.attach_both()
    sent, names = start_send(prefill, new_id(), decode.address, 8)[0], queue.SimpleQueue()
    start_expect(decode, sent.id, 8)
    sent.add_done_callback(lambda _: names.put(threading.current_thread().name))
    with control_threads_held(prefill):
        announce(sent)
        until(lambda: sent.done)
        assert names.get(timeout=PATIENCE) == "kvxfer-callbacks"


def test_done_takes_no_lock_when_there_is_no_news(pair):
    decode = pair.attach("decode")
    received = start_expect(decode, new_id(), 8)[0]
    with ThreadPoolExecutor(1) as thread, decode._endpoint.reactor:
        assert not thread.submit(lambda: received.done or decode.finished()).result(PATIENCE)
    received.cancel()
    assert failure(received).reason == "cancelled"


def in_a_process(call):
    program = f"from tests.attached.test_gil import *; {call}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr.decode()


def exit_while_waiting(folder):
    """The thread wakes again and again while Python ends, as nothing has closed its client."""
    import atexit
    import builtins
    import time

    class Slow:
        def __del__(self, sleep=time.sleep):
            sleep(0.1)

    news.LONGEST_SLEEP_SECONDS, builtins.slow = 0.001, Slow()
    decode = kvxfer.attach(f"{folder}/decode")
    atexit.unregister(decode._endpoint.close)
    received = decode.expect(uuid.uuid4().hex, decode.allocate(1), 8)
    threading.Thread(target=received.wait, daemon=True).start()
    until(lambda: waiters(decode))


def test_a_daemon_thread_may_still_wait_at_exit(pair):
    in_a_process(f"exit_while_waiting({str(pair.folder)!r})")


def expect_on_a_busy_stream(folder, library):
    driver = ctypes.PyDLL(library)
    busy, asked = (ctypes.c_int.in_dll(driver, name) for name in ("busy", "events_asked"))
    with kvxfer.attach(f"{folder}/prefill") as prefill, kvxfer.attach(f"{folder}/decode") as decode:
        order, id = decode._endpoint._order, uuid.uuid4().hex
        order.watcher = _core.StreamWatcher(_core.Device(1, 0, 0, 0, False), order.events)
        source, target = filled(prefill, decode, id)
        busy.value = 1
        received = decode.expect(id, target, 8)
        announce(sent := prefill.send(id, decode.address, source, 8))

        # One that began later has come and gone, on the same channel.
        later = uuid.uuid4().hex
        with kvxfer.attach(f"{folder}/decode") as other:
            start_expect(other, later, 8)
            announce(overtaking := start_send(prefill, later, decode.address, 8)[0])
            overtaking.wait(PATIENCE)
        until(lambda: asked.value)
        assert not received.done and (decode.cache.memory.array(0, "k")[target] == POISON).all()

        with gil_held() as others_ran:
            busy.value = 0
            spin_until(lambda: sent.done and received.done)
            assert not (others_ran() or sent.error or received.error)
        assert Pattern(decode.cache).check(id, target, 8) is None


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for CUDA needs a compiler")
def test_the_stream_watcher_itself_tells_the_daemon(each_pair, tmp_path):
    library, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("driver.c")
    flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    in_a_process(f"expect_on_a_busy_stream({str(each_pair.folder)!r}, {str(library)!r})")
