"""The caller's handle on one transfer."""

import asyncio
from collections.abc import Callable, Generator, Iterable, Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from kvxfer.control.reactor import Reactor
from kvxfer.endpoint import awaiting
from kvxfer.endpoint.callbacks import Callbacks
from kvxfer.endpoint.stream import Progress
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.plan.tables import Blocks
from kvxfer.protocol.messages import Tag
from kvxfer.util import checks
from kvxfer.util.latch import Hook, Latch
from kvxfer.util.limits import MAX_PAYLOAD_BYTES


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

    reactor: Reactor
    callbacks: Callbacks
    progress: Progress

    def poll(self) -> None: ...
    def cancel(self, transfer: "Transfer") -> None: ...
    def renew(self, transfer: "Transfer", seconds: float) -> None: ...
    def extend(self, transfer: "Transfer", blocks: Blocks, upto: int) -> None: ...
    def set_payload(self, transfer: "Transfer", payload: bytes) -> None: ...


class Transfer:
    """One attempt to move one request's cache. `send` and `expect` return it.

    Its blocks belong to kvxfer until it is `done`. From that moment on they are the caller's again,
    whether it succeeded or failed. Read its other fields only once it is done. Every call is
    thread-safe. In asyncio, `await transfer` waits for it, and `asyncio.wait` takes transfers.

    Use it in `with` or `async with`. Leaving that block cancels the transfer unless it is done, and
    then waits until it is, even through a Ctrl-C or the task's cancellation. So the blocks are safe
    after it, however it was left. Only `wait` and `await` raise the transfer's error.
    """

    __slots__ = (
        "__weakref__",
        "_awaited_by",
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
        self, id: str, owner: Owner, completion: Latch, slot: _core.ProgressSlot | None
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
        moved, by `time.monotonic`. A layer that moves in parts has one for each."""
        self._owner, self._completion, self._slot = owner, completion, slot
        self._awaited_by: dict[object, Hook] | None = None  # the calls of `asyncio.wait`

    @property
    def done(self) -> bool:
        """Whether it has ended, in success or failure, so that its blocks may be reused."""
        completion = self._completion
        if self._awaited_by is not None and awaiting.asked_by_asyncio_wait():
            return lambda: completion.is_set  # type: ignore[return-value]
        if not completion.is_set:
            self._owner.poll()
        return completion.is_set

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is done, and raise TransferError if it failed.

        If `timeout` seconds pass first, raise the built-in TimeoutError. The transfer then goes
        on, and still holds its blocks.
        """
        limit = checks.patience(timeout)
        if not (self._completion.is_set or self._wait(limit)):
            raise TimeoutError(f"transfer {self.id!r} has not ended after {limit:g} s")
        if self.error:
            raise copy(self.error)  # so that the stored one never holds a traceback and its frames

    def cancel(self) -> None:
        """Ask it to fail as `cancelled`, on all sides. This does nothing once it is done.

        The call returns at once, and the blocks are safe only when the transfer is `done`.
        """
        if not self._completion.is_set:
            self._owner.cancel(self)

    def renew(self, seconds: float) -> None:
        """Move its deadline to `seconds` from now. A peer's deadline moves only if it is sooner."""
        seconds = checks.seconds("seconds", seconds)
        if not self._completion.is_set:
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

        Callbacks run one at a time on a thread of the endpoint's, so a slow one delays the others.
        They may make any call, and an exception from one is logged.
        """
        checks.function("callback", callback)
        if getattr(callback, "__module__", None) == awaiting.ASYNCIO_WAIT:
            self._awaited_by = self._awaited_by or {}
            self._awaited_by[callback] = hook = awaiting.on_this_loop(callback, self)
            if not self._when_done(hook):
                hook()
        elif self._completion.is_set or not self._when_done(
            partial(self._owner.callbacks.put, (callback, self))
        ):
            callback(self)

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...
        def __exit__(self, *_: object) -> None: ...
    else:
        __enter__, __exit__ = _core.with_block_methods()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        interruption: BaseException | None = None
        while not self._completion.is_set:
            try:
                self.cancel()
                await awaiting.until_set(self._completion)
            except (asyncio.CancelledError, KeyboardInterrupt, SystemExit) as error:
                interruption = error
        if interruption:
            raise interruption

    def __await__(self) -> Generator[Any, None, None]:
        """Like `wait()`. Cancelling the task that awaits does not cancel the transfer."""
        if not self._completion.is_set:
            self._owner.reactor.check_process()
            yield from awaiting.until_set(self._completion).__await__()
        self.wait()

    def remove_done_callback(self, callback: object) -> None:
        """For `asyncio.wait`, which takes a transfer for a future. Other callbacks stay."""
        if self._awaited_by and (hook := self._awaited_by.pop(callback, None)):
            self._completion.remove(hook)

    def cancelled(self) -> bool:
        """For `asyncio.wait`. It is always false, as `cancelled` is one more reason to fail."""
        return False

    def exception(self) -> TransferError | None:
        """For `asyncio.wait`. It returns `error`."""
        return self.error

    def __repr__(self) -> str:
        outcome = self.error.reason if self.error else "ok"
        return f"<Transfer {self.id!r}: {outcome if self._completion.is_set else 'in flight'}>"

    def _make_safe(self) -> bool:
        """`__exit__` calls this until it returns. False means that waiting would deadlock."""
        reactor = self._owner.reactor
        if self._completion.is_set or reactor.inherited:
            return True
        self.cancel()
        return self._wait(checks.patience(None) if reactor.can_wait else 0)

    def _wait(self, seconds: float) -> bool:
        reactor, completion = self._owner.reactor, self._completion
        reactor.check_process()
        if seconds and not reactor.can_wait:
            raise RuntimeError("code that runs inside kvxfer, such as a finalizer, cannot wait")
        return completion.wait(seconds)

    def _when_done(self, hook: Hook) -> bool:
        if not self._completion.is_set:
            self._owner.reactor.check_process()
        return self._completion.add(hook)

    def _sender(self) -> Owner:
        if self._slot is None:
            raise ValueError(f"transfer {self.id!r} is a receiver's; only a sender's has this call")
        return self._owner


def slots_of(transfers: Iterable[Transfer]) -> list[_core.ProgressSlot | None]:
    try:
        return [transfer._slot for transfer in transfers]  # noqa: SLF001
    except (TypeError, AttributeError):
        raise ValueError(f"transfers must be a list of Transfers, not {transfers!r:.80}") from None
