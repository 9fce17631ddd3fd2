"""The caller's handle on one transfer."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple, Protocol

from kvxfer.endpoint.stream import Progress
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.plan.tables import Blocks
from kvxfer.protocol.messages import Tag
from kvxfer.util import checks
from kvxfer.util.limits import MAX_PAYLOAD_BYTES

_callbacks_lock = threading.Lock()
_SHORT_WAIT_SECONDS = 0.1  # polling first would make such a wait markedly longer


class Offer(NamedTuple):
    """A send that the receiver does not expect yet."""

    id: str
    """The id to give to `expect` or `reject`."""
    num_tokens: int
    """The request's length, which `expect` must state too."""
    tag: Tag
    """The sender's tag, which `expect` must state too."""


class Owner(Protocol):
    """The part of `Endpoint` that a transfer calls."""

    progress: Progress

    def poll(self) -> None: ...
    def poll_until(self, done: Callable[[], bool]) -> None: ...
    def cancel(self, transfer: "Transfer") -> None: ...
    def renew(self, transfer: "Transfer", seconds: float) -> None: ...
    def extend(self, transfer: "Transfer", blocks: Blocks, upto: int) -> None: ...
    def set_payload(self, transfer: "Transfer", payload: bytes) -> None: ...


class Completion:
    """Whether a transfer is done, and who waits for that."""

    __slots__ = ("_callbacks", "_latch", "done")

    def __init__(self) -> None:
        self.done = False
        self._callbacks: tuple[Callable[..., object], ...] = ()
        self._latch = threading.Lock()
        self._latch.acquire()

    def wait(self, seconds: float) -> bool:
        if not self.done and self._latch.acquire(timeout=seconds):
            self._latch.release()
        return self.done

    def add(self, callback: Callable[..., object]) -> bool:
        """Returns False if it is too late."""
        with _callbacks_lock:
            if not self.done:
                self._callbacks += (callback,)
            return not self.done

    def set(
        self, transfer: "Transfer", finished: deque["Transfer"]
    ) -> Sequence[Callable[..., object]]:
        """Wake the waiters, and return the callbacks for the owner to call outside its lock."""
        with _callbacks_lock:
            self.done = True
            finished.append(transfer)  # so that it is there by the time that `wait` returns
            callbacks, self._callbacks = self._callbacks, ()
        self._latch.release()
        return callbacks


class Transfer:
    """One attempt to move one request's cache. `send` and `expect` return it.

    Its blocks belong to kvxfer until it is `done`. From that moment on they are the caller's again,
    whether it succeeded or failed. Read its other fields only once it is done. Every call is
    thread-safe, and `await transfer` waits for it in asyncio.
    """

    __slots__ = (
        "__weakref__",
        "_completion",
        "_owner",
        "_slot",
        "error",
        "id",
        "nbytes",
        "payload",
        "seconds",
        "spans",
        "transport",
    )

    def __init__(
        self, id: str, owner: Owner, completion: Completion, slot: _core.ProgressSlot | None
    ) -> None:
        self.id = id
        """The id that was given to `send` or `expect`."""
        self.error: TransferError | None = None
        """Why it failed: what `wait` raises. It is None after a success, and until it is done."""
        self.payload: bytes | None = None
        """At the receiver, after a success: what the sender gave to `set_payload`, or None."""
        self.nbytes = 0
        """The bytes of cache that moved, summed over its peers. Skipped tokens do not count."""
        self.seconds = 0.0
        """The time from `send` or `expect` until it was done."""
        self.transport = ""
        """`rdma`, `cuda-ipc`, `shm` or `tcp`. It may be empty if nothing moved."""
        self.spans: Sequence[tuple[int, float, float]] = ()
        """With `trace=True`: `(layer, start, end)` of each layer that this endpoint's own threads
        moved, by `time.monotonic`."""
        self._owner, self._completion, self._slot = owner, completion, slot

    @property
    def done(self) -> bool:
        """Whether it has ended, in success or failure, so that its blocks may be reused."""
        if not self._completion.done:
            self._owner.poll()
        return self._completion.done

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is done, and raise TransferError if it failed.

        If `timeout` seconds pass first, raise the built-in TimeoutError. The transfer then goes
        on, and still holds its blocks.
        """
        limit = checks.patience(timeout)
        completion = self._completion
        if not completion.done and limit > _SHORT_WAIT_SECONDS:
            self._owner.poll_until(lambda: completion.done)
        if not completion.wait(limit):
            raise TimeoutError(f"transfer {self.id!r} has not ended after {limit:g} s")
        if self.error:
            raise copy(self.error)  # so that the stored one never holds a traceback and its frames

    def cancel(self) -> None:
        """Ask it to fail as `cancelled`, on all sides. This does nothing once it is done.

        The call returns at once, and the blocks are safe only when the transfer is `done`.
        """
        if not self._completion.done:
            self._owner.cancel(self)

    def renew(self, seconds: float) -> None:
        """Move its deadline to `seconds` from now. A peer's deadline moves only if it is sooner."""
        seconds = checks.seconds("seconds", seconds)
        if not self._completion.done:
            self._owner.renew(self, seconds)

    def ready(self, layer: int) -> None:
        """Let a layer leave once the work queued so far on the current CUDA stream is complete.

        Call it once for each layer of each chunk, in any order; a second time is a ValueError.
        It does nothing once the transfer has ended. Only a sender's transfer has this call.
        """
        self._sender().progress.publish(layer, (self._slot,))

    def extend(self, blocks: Blocks, upto: int) -> None:
        """Begin a send's next chunk, which ends at token `upto`. `blocks` is the table so far.

        Every layer of the last chunk must be `ready`, and each needs that call again for this one.
        """
        self._sender().extend(self, blocks, upto)

    def set_payload(self, payload: bytes) -> None:
        """Give the bytes, at most 64 KiB, that `send(has_payload=True)` promised.

        The transfer cannot succeed without them. The receiver finds them in `payload`.
        """
        if not isinstance(payload, bytes) or len(payload) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"a payload must be bytes, at most {MAX_PAYLOAD_BYTES} of them")
        self._sender().set_payload(self, payload)

    def add_done_callback(self, callback: Callable[["Transfer"], object]) -> None:
        """Call `callback(self)` once it is done, or now if it is.

        The callback may run on any thread, so it must not block.
        """
        if not self._completion.add(callback):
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
        outcome = self.error.reason if self.error else "ok"
        return f"<Transfer {self.id!r}: {outcome if self._completion.done else 'in flight'}>"

    def _sender(self) -> Owner:
        if self._slot is None:
            raise ValueError(f"transfer {self.id!r} is a receiver's; only a sender's has this call")
        return self._owner


def slots_of(transfers: Iterable[Transfer]) -> list[_core.ProgressSlot | None]:
    try:
        return [transfer._slot for transfer in transfers]  # noqa: SLF001
    except (TypeError, AttributeError):
        raise ValueError(f"transfers must be a list of Transfers, not {transfers!r:.80}") from None
