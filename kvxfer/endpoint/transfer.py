"""The caller's handle on one transfer."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from kvxfer.control.reactor import Reactor
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.plan.tables import Blocks
from kvxfer.protocol.wire import Tag, check_payload
from kvxfer.util import checks

_callbacks_lock = threading.Lock()
_SHORT_WAIT_SECONDS = 0.1  # polling first would make such a wait markedly longer


class Offer(NamedTuple):
    """A send that nobody expects yet."""

    id: str
    num_tokens: int
    tag: Tag


class Owner(Protocol):
    """The end that a transfer belongs to."""

    _reactor: Reactor

    def _cancel(self, transfer: "Transfer") -> None: ...

    def _renew(self, transfer: "Transfer", seconds: float) -> None: ...


class Transfer:
    """One attempt to move one request's cache. Every call is thread-safe.

    Its blocks belong to kvxfer until it is `done`, and to the caller from that moment on, whether
    it succeeded or failed.
    """

    __slots__ = (
        "__weakref__",
        "_callbacks",
        "_done",
        "_latch",
        "_lease",
        "_owner",
        "error",
        "id",
        "nbytes",
        "payload",
        "seconds",
        "spans",
        "transport",
    )

    def __init__(
        self, transfer_id: str, owner: Owner, lease: _core.ProgressSlot | None = None
    ) -> None:
        self.id = transfer_id
        self.error: TransferError | None = None
        """Why it failed, once it is done."""
        self.payload: bytes | None = None
        """At the receiver, after a success: what the sender gave to `set_payload`."""
        self.nbytes = 0
        self.seconds = 0.0
        """From `send` or `expect` until it was done."""
        self.transport = ""
        self.spans: Sequence[tuple[int, float, float]] = ()
        """With `trace=True`: when this end moved each layer, by `time.monotonic`."""
        self._owner: Any = owner
        self._lease = lease
        self._done = False
        self._callbacks: list[Callable[[Transfer], object]] | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    @property
    def done(self) -> bool:
        return self._done

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is done, and raise TransferError if it failed.

        The built-in TimeoutError means only that it has not ended yet: it still holds its blocks.
        """
        limit = checks.patience(timeout)
        if not self._done and limit > _SHORT_WAIT_SECONDS:
            self._owner._reactor.poll_until(lambda: self._done)
        if not self._done:
            if self._latch.acquire(timeout=limit):
                self._latch.release()
            elif not self._done:
                raise TimeoutError(f"transfer {self.id!r} has not ended after {limit:g} s")
        if self.error:
            # A copy, so that the stored one never holds a traceback and its frames.
            raise TransferError(self.error.reason, self.error.message)

    def cancel(self) -> None:
        """Ask it to fail, on both sides. Returns at once; the blocks are safe when it is `done`."""
        if not self._done:
            self._owner._cancel(self)

    def renew(self, seconds: float) -> None:
        """Move its deadline to `seconds` from now, and the peer's to no sooner."""
        seconds = checks.seconds("seconds", seconds)
        if not self._done:
            self._owner._renew(self, seconds)

    def ready(self, layer: int) -> None:
        """Let a layer leave once the work queued so far on the current CUDA stream is complete.

        Layers come in any order, each once for each chunk; a second time is a ValueError. Does
        nothing once the transfer has ended.
        """
        self._sender()._announce(layer, (self._lease,))

    def extend(self, blocks: Blocks, upto: int) -> None:
        """Begin the next chunk, which ends at token `upto`; `blocks` is the whole table so far.

        Each layer of the last chunk must have been announced, and each is then announced again.
        """
        self._sender()._extend(self, blocks, upto)

    def set_payload(self, payload: bytes) -> None:
        """Give the bytes that `has_payload=True` promised. The transfer cannot end without them."""
        check_payload(payload)
        self._sender()._set_payload(self, payload)

    def add_done_callback(self, callback: Callable[["Transfer"], object]) -> None:
        """Call `callback(self)` once it is done: on any thread, so the callback must not block."""
        with _callbacks_lock:
            if not self._done:
                self._callbacks = [*(self._callbacks or ()), callback]
                return
        callback(self)

    def __await__(self) -> Generator[Any, None, None]:
        """Like `wait()`. Cancelling the task that awaits does not cancel the transfer."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Transfer) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        yield from ended.wait().__await__()
        self.wait()

    def __repr__(self) -> str:
        state = "in flight" if not self._done else self.error.reason if self.error else "ok"
        return f"<Transfer {self.id!r}: {state}>"

    def _sender(self) -> Any:
        if self._lease is None:
            raise ValueError(f"transfer {self.id!r} is a receiver's; only a sender's has this call")
        return self._owner

    def _end(self, file: Callable[["Transfer"], None]) -> Sequence[Callable[["Transfer"], object]]:
        """Wake the waiters, and return the callbacks for the owner to call outside its lock."""
        with _callbacks_lock:
            self._done = True
            file(self)  # so that `finished` has it by the time that `wait` returns
            callbacks, self._callbacks = self._callbacks, None
        self._latch.release()
        return callbacks or ()


def leases_of(transfers: Iterable[Transfer]) -> list[_core.ProgressSlot | None]:
    try:
        return [transfer._lease for transfer in transfers]
    except (TypeError, AttributeError):
        raise ValueError(f"transfers must be a list of Transfers, not {transfers!r:.80}") from None


def take_all(finished: deque[Transfer]) -> list[Transfer]:
    """Empty a queue that other threads may be adding to, or emptying too."""
    ended = []
    while finished:
        try:
            ended.append(finished.popleft())
        except IndexError:  # another thread took it
            break
    return ended


def wait_for_all(transfers: Iterable[Transfer], seconds: float) -> bool:
    """Return whether all have ended in time, in success or not."""
    deadline = time.monotonic() + seconds
    for transfer in transfers:
        try:
            transfer.wait(deadline - time.monotonic())
        except TransferError:
            continue
        except TimeoutError:
            return False
    return True
