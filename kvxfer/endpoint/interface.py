"""`Endpoint`: all that the API, the daemon and the integrations use to move caches."""

import atexit
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kvxfer.cache.memory import Placement
from kvxfer.control.reactor import Reactor, locked
from kvxfer.endpoint.arguments import next_chunk
from kvxfer.endpoint.callbacks import Callbacks
from kvxfer.endpoint.handles import Handle, Handles
from kvxfer.endpoint.stream import Progress
from kvxfer.endpoint.transfer import Offer, Transfer
from kvxfer.errors import TransferError
from kvxfer.plan.tables import Blocks
from kvxfer.protocol.requests import ExpectRequest, SendRequest
from kvxfer.util import variables
from kvxfer.util.latch import Hook, Latch

R = TypeVar("R", SendRequest, ExpectRequest)
H = TypeVar("H")
T = TypeVar("T")


class Endpoint(ABC):
    """One side of transfers, which runs in this process or in a daemon.

    Every call is thread-safe, and takes arguments that are checked already. `Sender`, `Receiver`
    and `Transfer` have the contracts of the calls that they pass on.
    """

    reactor: Reactor
    """`with endpoint.reactor:` makes several calls one step."""
    callbacks: Callbacks
    progress: Progress
    """Publishes layers, with no lock or message. Only an endpoint that sends has it."""

    def __init__(
        self, pool: Placement, sending: bool, address: str | None = None, keep_finished: bool = True
    ) -> None:
        variables.warn_of_unknown()
        self.pool, self.sending = pool, sending
        self.address = address
        """Where peers reach it; None if it does not listen."""
        self._handles = Handles(pool, keep_finished)
        self._closed = self._dropped = False

    # At a sender.

    def send(self, request: SendRequest) -> Transfer:
        """Raises ValueError for an id that was used. Any other refusal fails the transfer."""
        raise NotImplementedError

    @locked
    def extend(self, transfer: Transfer, blocks: Blocks, upto: int) -> None:
        handle = self._handles.of(transfer)
        if not (handle and handle.send and handle.slot) or self._stopping(handle):
            return
        request = next_chunk(self.pool, handle.send, blocks, upto)
        if handle.slot.is_open and not handle.slot.round_complete:
            raise ValueError(
                f"not every layer of {transfer.id!r} is ready up to {handle.send.upto}"
            )
        with self.reactor.whole:
            self._handles.extend(handle, request)
            self._extend(request)
            handle.send, handle.slot.upto = request, request.upto

    @locked
    def set_payload(self, transfer: Transfer, payload: bytes) -> None:
        if (handle := self._handles.of(transfer)) and handle.send:
            if not handle.send.has_payload:
                raise ValueError("set_payload is for a send with has_payload=True, and once")
            with self.reactor.whole:
                handle.send = handle.send._replace(has_payload=False)
                self._set_payload(transfer.id, payload)

    # At a receiver.

    def expect(self, request: ExpectRequest) -> Transfer:
        """Raises ValueError for an id that was used, or a block that another receive holds."""
        raise NotImplementedError

    def offers(self) -> list[Offer]:
        raise NotImplementedError

    # At either.

    @abstractmethod
    def cancel(self, transfer: Transfer) -> None: ...

    @abstractmethod
    def renew(self, transfer: Transfer, seconds: float) -> None: ...

    @abstractmethod
    def reject(self, id: str, why: str, source: Sequence[str] = ()) -> None: ...

    def when_done(self, transfer: Transfer, hook: Hook) -> None:
        """Under the lock: call `hook` under it too, as the transfer ends or now if it has."""
        if not ((handle := self._handles.of(transfer)) and handle.completion.add(hook)):
            hook()

    @abstractmethod
    def poll(self) -> None:
        """Make done, on this thread, the transfers that have ended without the GIL."""

    def finished(self) -> list[Transfer]:
        self.poll()
        return self._handles.finished.take()

    def used(self, id: str) -> str | None:
        """Say why `send` or `expect` would refuse an id, if they would."""
        with self.reactor:
            return self._handles.used(id)

    @abstractmethod
    def connect(self, address: str, timeout: float) -> dict[str, Any]: ...

    @abstractmethod
    def status(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def healthy(self) -> bool: ...

    @property
    @abstractmethod
    def draining(self) -> bool: ...

    def drain(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        self.reactor.run(self._refuse_new, TransferError("closed", "the endpoint is draining"))
        drained = all(
            handle.completion.wait(max(deadline - time.monotonic(), 0))
            for handle in list(self._handles.live.values())
        )
        with self.reactor:  # by now, each transfer that has ended has queued its callbacks
            pass
        self.callbacks.flush(max(deadline - time.monotonic(), 0))
        return drained

    def close(self) -> None:
        """The control thread does the work, so it gets done even if the caller is interrupted.

        In a forked child, which has none of our threads, it does nothing.
        """
        if not self.reactor.inherited:
            self.reactor.soon(self._close)
            self.reactor.join()
            self.callbacks.join()

    def dropped(self) -> None:
        """From a finalizer: nobody can start a transfer any more, so close after the last one."""

        def note() -> None:
            self._dropped = True
            if not self._handles.live:
                self._close()

        if not (self._closed or self.reactor.inherited):
            self.reactor.soon(note)
            warnings.warn("a kvxfer endpoint was dropped unclosed", ResourceWarning, stacklevel=3)

    def _begin(self, start: Callable[[R, Latch, H], T], request: R, how: H) -> T:
        """Return `start(request, completion, how)`, which runs under the lock and adds a handle.

        If that raises, the caller gets no transfer, so one that has begun is taken back.
        """
        completion = self._new_completion()
        try:
            return self.reactor.run(start, request, completion, how)
        except BaseException:
            handle = self._handles.live.get(request.id)
            if handle and handle.completion is completion:
                handle.listed = False
                handle.transfer.__exit__()
            self._handles.finished.discard(completion)
            raise

    @abstractmethod
    def _new_completion(self) -> Latch: ...

    # For the two kinds, under the lock.

    def _extend(self, request: SendRequest) -> None:
        raise NotImplementedError

    def _set_payload(self, id: str, payload: bytes) -> None:
        raise NotImplementedError

    @abstractmethod
    def _stopping(self, handle: Handle) -> bool:
        """Whether the transfer is known to be failing."""

    @abstractmethod
    def _refuse_new(self, error: TransferError) -> None: ...

    def _end(self, handle: Handle, error: TransferError | None, ended_at: float = 0) -> None:
        if handle.slot:
            self.progress.close(handle.slot)
        self._handles.end(handle, error, ended_at or time.monotonic())
        if self._dropped and not self._handles.live:
            self.reactor.soon(self._close)

    def _what_crashed(self) -> str:
        ours = threading.current_thread() is self.reactor.thread
        return "a background thread failed" if ours else "a call was cut short"

    # On the control thread.

    @abstractmethod
    def _wind_down(self) -> None:
        """Begin to end every transfer. A task may do the rest."""

    @abstractmethod
    def _release(self) -> None:
        """Give up what the constructor took. No task is left."""

    def _close(self) -> None:
        def last() -> None:
            self.callbacks.stop()
            self._release()
            atexit.unregister(self.close)

        if not self._closed:
            self._closed = True
            self.reactor.stop(last)
            self._wind_down()
