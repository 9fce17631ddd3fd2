"""`Endpoint`: all that the API, the daemon and the integrations use to move caches."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from kvxfer.cache.memory import Placement
from kvxfer.control.reactor import Reactor
from kvxfer.endpoint.arguments import next_chunk
from kvxfer.endpoint.handles import Handle, Handles
from kvxfer.endpoint.stream import Progress
from kvxfer.endpoint.transfer import Offer, Transfer
from kvxfer.errors import TransferError
from kvxfer.plan.tables import Blocks
from kvxfer.protocol.requests import ExpectRequest, SendRequest


class Endpoint(ABC):
    """One side of transfers, which runs in this process or in a daemon.

    Every call is thread-safe, and takes arguments that are checked already. `Sender`, `Receiver`
    and `Transfer` have the contracts of the calls that they pass on.
    """

    reactor: Reactor
    """`with endpoint.reactor:` makes several calls one step."""
    progress: Progress
    """Publishes layers, with no lock or message. Only an endpoint that sends has it."""

    def __init__(
        self, pool: Placement, sending: bool, address: str | None = None, keep_finished: bool = True
    ) -> None:
        self.pool, self.sending = pool, sending
        self.address = address
        """Where peers reach it; None if it does not listen."""
        self._handles = Handles(pool, keep_finished)
        self._pid = os.getpid()

    # At a sender.

    def send(self, request: SendRequest) -> Transfer:
        """Raises ValueError for an id that was used. Any other refusal fails the transfer."""
        raise NotImplementedError

    def extend(self, transfer: Transfer, blocks: Blocks, upto: int) -> None:
        with self.reactor:
            handle = self._handles.of(transfer)
            if not (handle and handle.send and handle.slot) or self._stopping(handle):
                return
            request = next_chunk(self.pool, handle.send, blocks, upto)
            if handle.slot.is_open and not handle.slot.round_complete:
                last = handle.send.upto
                raise ValueError(f"not every layer of {transfer.id!r} is ready up to {last}")
            self._extend(request)
            handle.send, handle.slot.upto = request, request.upto

    def set_payload(self, transfer: Transfer, payload: bytes) -> None:
        with self.reactor:
            if (handle := self._handles.of(transfer)) and handle.send:
                if not handle.send.has_payload:
                    raise ValueError("set_payload is for a send with has_payload=True, and once")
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

    def poll(self) -> None:  # noqa: B027
        """Let the transfers end whose last step waits only for the GIL."""

    def poll_until(self, done: Callable[[], bool]) -> None:
        """Spin for a moment, where that is quicker than to sleep and be woken."""
        self.reactor.poll_until(done)

    def finished(self) -> list[Transfer]:
        self.poll()
        return self._handles.take_finished()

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
        with self.reactor:
            self._refuse_new(TransferError("closed", "the endpoint is draining"))
            handles = list(self._handles.live.values())
        return all(
            handle.completion.wait(max(deadline - time.monotonic(), 0)) for handle in handles
        )

    @abstractmethod
    def close(self) -> None:
        """In a forked child, which has none of our threads, it does nothing."""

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

    def _end(self, handle: Handle, error: TransferError | None) -> None:
        if handle.slot:
            self.progress.close(handle.slot)
        for callback in self._handles.end(handle, error):
            self._call_back(callback, handle.transfer)

    def _call_back(self, callback: Callable[..., object], transfer: Transfer) -> None:
        self.reactor.defer(callback, transfer)
