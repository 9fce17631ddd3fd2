"""The control thread, and the one lock around an endpoint's state."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar

import uvloop
import zmq

from kvxfer.control.headroom import check_descriptors
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.util.latch import Latch
from kvxfer.util.limits import MAX_PEERS

Work = tuple[Callable[..., object], tuple[Any, ...]]
P = ParamSpec("P")
T = TypeVar("T")


class Whole:
    """`with reactor.whole:` surrounds a change, under the lock, that must not be left half done.

    A ValueError or a TransferError is a refusal, made before anything changed. Any other exception
    is a crash, after which the state is not trusted again.
    """

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is not None and not isinstance(error, ValueError | TransferError):
            self._on_crash(error)


class Reactor(_core.Lock):
    """`with reactor:` takes the lock. Nothing that waits for a peer may happen inside it.

    API calls take the lock and act on their own thread, so that a message leaves at once and does
    not wait for the control thread to win the GIL. Signal handlers wait until the lock is free
    again. In a forked child, taking it raises ValueError.
    """

    if TYPE_CHECKING:

        def __enter__(self) -> None: ...
        def __exit__(self, *_: object) -> None: ...
        def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
            """Call `work` under the lock, and free it even if an inner `with` is not left."""

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        super().__init__()
        self._on_crash, self.whole = on_crash, Whole(on_crash)
        self._ended = Latch()
        self._tasks: set[asyncio.Task[Any]] = set()
        check_descriptors()
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 4 * MAX_PEERS)
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self._run, name="kvxfer-control", daemon=True)
        self.before_closing_sockets: Callable[[], None] = lambda: None
        self._stopping = False
        self._queued: deque[Work] = deque()
        self.thread.start()

    @property
    def can_wait(self) -> bool:
        """False where waiting for the control thread would deadlock, as in a finalizer."""
        return not (self.held or threading.current_thread() is self.thread)

    def guarded(self, work: Callable[..., object], *args: Any) -> None:
        """Run `work` under the lock. An exception from it is a crash."""
        with self:
            try:
                work(*args)
            except BaseException as error:
                self._on_crash(error)

    def soon(self, work: Callable[..., object], *args: Any) -> None:
        """From any thread: run `work`, guarded, on the control thread."""
        self._queued.append((work, args))
        try:
            self.loop.call_soon_threadsafe(self._run_queued)
        except RuntimeError:  # the loop is closed
            self._queued.clear()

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

    async def other_tasks(self) -> None:
        """Wait until no other task is left that `spawn` has started."""
        while others := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(others)
            await asyncio.sleep(0)

    def stop(self, last: Callable[[], None]) -> None:
        """Let the tasks finish, run `last` on the control thread, and end the thread."""

        async def finish() -> None:
            try:
                await self.other_tasks()
                for stray in asyncio.all_tasks() - {asyncio.current_task()}:
                    stray.cancel()
                await asyncio.sleep(0)
                self.guarded(last)
            finally:
                self._stopping = True
                self.loop.stop()

        self.soon(lambda: setattr(self, "_finishing", self.loop.create_task(finish())))

    def join(self) -> None:
        if not self.can_wait:
            raise RuntimeError(
                "the endpoint is closing, but code that runs inside kvxfer, such as a finalizer, "
                "cannot wait for that: call `close` again from elsewhere"
            )
        self._ended.wait()  # an interrupted `Thread.join` would take the thread for ended
        self.thread.join()

    def _run_queued(self) -> None:
        for _ in range(len(self._queued)):
            work, args = self._queued.popleft()
            self.guarded(work, *args)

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
        try:
            self.before_closing_sockets()
            self.loop.close()
            self.context.destroy()
        finally:
            self._ended.set()


class HasReactor(Protocol):
    reactor: Reactor


S = TypeVar("S", bound=HasReactor)


def locked(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Run a method under its object's lock, for a caller whose thread may be interrupted."""

    @wraps(method)
    def run(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.reactor.run(method, self, *args, **kwargs)

    return run
