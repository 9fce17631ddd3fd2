"""The control thread, and the one lock around an endpoint's state."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import uvloop
import zmq

from kvxfer.native import _core
from kvxfer.util.cores import POLL_NS
from kvxfer.util.limits import MAX_PEERS

log = logging.getLogger("kvxfer")
_POLLS_SKIPPED_WHEN_LATE = 24
_LOAN_SECONDS = 0.001
_LOAN_PAUSE_SECONDS = 0.02  # after a loan that was in vain, as the control thread is held up

Work = tuple[Callable[..., object], tuple[Any, ...]]


def call_back(callbacks: list[Work]) -> None:
    for callback, args in callbacks:
        try:
            callback(*args)
        except Exception:
            log.exception("a callback failed")


class Reactor:
    """`with reactor:` takes the lock. Nothing that waits for a peer may happen inside it.

    API calls take the lock and act on their own thread, so that a message leaves at once and does
    not wait for the control thread to win the GIL.
    """

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        self._lock = threading.RLock()
        self._depth = 0
        self._deferred: list[Work] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 4 * MAX_PEERS)
        self.loop = uvloop.new_event_loop()
        # Threads start on demand. Enough that peers which stall a negotiation cannot use them up.
        self.loop.set_default_executor(ThreadPoolExecutor(MAX_PEERS, "kvxfer-setup"))
        self.thread = threading.Thread(target=self._run, name="kvxfer-control", daemon=True)
        self._stopping = self._polling = False
        self._poller, self._awake_until, self._polls_to_skip = _core.Poller(), 0, 0
        self._lend_after = 0.0
        self._queued: deque[Work] = deque()
        self.thread.start()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth or not self._deferred:
            self._lock.release()
            return
        deferred, self._deferred = self._deferred, []
        self._lock.release()
        call_back(deferred)

    def lend_gil(self, work: Callable[[], None]) -> None:
        """Without the lock: pause for at most 1 ms, while the control thread runs `work`, guarded.

        A caller that keeps the GIL would delay that work by 5 ms. It must not do the work itself,
        as a signal's exception could then land between any two steps of the protocol.
        """
        now = time.monotonic()
        if now < self._lend_after or threading.current_thread() is self.thread:
            return
        self._lend_after, caught_up = now + _LOAN_PAUSE_SECONDS, threading.Lock()
        caught_up.acquire()
        with suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self.guarded, work)
            self.loop.call_soon_threadsafe(caught_up.release)
            if caught_up.acquire(timeout=_LOAN_SECONDS):
                self._lend_after = 0.0

    def defer(self, callback: Callable[..., object], *args: Any) -> None:
        """Call a user's callback as soon as this thread has let go of the lock."""
        self._deferred.append((callback, args))

    def guarded(self, work: Callable[..., object], *args: Any) -> None:
        """Run `work` under the lock. An exception from it is a crash."""
        with self:
            try:
                work(*args)
            except Exception as error:
                self._on_crash(error)

    def soon(self, work: Callable[..., object], *args: Any) -> None:
        """From any thread: run `work`, guarded, on the control thread."""
        self._queued.append((work, args))
        try:
            self.loop.call_soon_threadsafe(self._run_queued)
        except RuntimeError:  # the loop is closed
            self._queued.clear()

    def stay_awake(self) -> None:
        """From any thread: news is due, so let the control thread poll for a moment."""
        self._awake_until = time.monotonic_ns() + POLL_NS
        if self._polls_to_skip > 0:
            self._polls_to_skip -= 1
        elif POLL_NS and not self._polling:
            self._polling = True
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._poll)

    def poll_until(self, done: Callable[[], bool]) -> None:
        """Without the lock: poll for a moment, until the control thread has made `done` true."""
        if not POLL_NS:
            return
        self.stay_awake()
        poller, deadline = self._poller, self._awake_until
        seen = poller.rounds
        while not done() and self._polling and poller.until_next_round(seen, deadline):
            seen = poller.rounds

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """On the control thread: start a task, which takes the lock itself where it needs it."""

        def ended(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                with self:
                    self._on_crash(error)

        task = self.loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def stop(self, last: Callable[[], None]) -> None:
        """Let the tasks finish, run `last` on the control thread, and end the thread."""

        async def finish() -> None:
            try:
                while self._tasks:
                    await asyncio.wait(self._tasks)
                    await asyncio.sleep(0)
                for stray in asyncio.all_tasks() - {asyncio.current_task()}:
                    stray.cancel()
                await asyncio.sleep(0)
                self.guarded(last)
            finally:
                self._stopping = True
                self.loop.stop()

        self.soon(lambda: setattr(self, "_finishing", self.loop.create_task(finish())))

    def join(self) -> None:
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _run_queued(self) -> None:
        for _ in range(len(self._queued)):
            work, args = self._queued.popleft()
            self.guarded(work, *args)

    def _poll(self) -> None:
        # The loop's epoll descriptor shows every event, but not work that is queued in the loop.
        self._run_queued()
        fd = self.loop._get_backend_id()  # type: ignore[attr-defined]  # noqa: SLF001
        until = self._awake_until
        busy = time.monotonic_ns() < until and self._poller.until_readable(fd, until)
        if late := time.monotonic_ns() > until + POLL_NS:
            # Another thread holds on to the GIL, and each round would wait for it twice more.
            self._polls_to_skip = _POLLS_SKIPPED_WHEN_LATE
        if not late and (busy or self._awake_until != until):
            self.loop.call_soon(self._poll)
        else:
            self._polling = False
            self._poller.next_round()

    def _run(self) -> None:
        # The loop is entered again after a crash, so that fencing and closing still work.
        while not self._stopping:
            try:
                self.loop.run_forever()
                failure: BaseException = RuntimeError("the control loop stopped")
            except BaseException as error:
                failure = error
            if not self._stopping:
                with self:
                    self._on_crash(failure)
        self.loop.close()
        self.context.destroy()
