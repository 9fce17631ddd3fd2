"""The table of a caller's transfers, from `send` or `expect` until `finished` returns them."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from kvxfer.cache.memory import Placement
from kvxfer.endpoint.reservations import Reservations
from kvxfer.endpoint.transfer import Completion, Owner, Transfer
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.protocol.requests import ExpectRequest, SendRequest
from kvxfer.util import limits


class Handle(Struct, eq=False):
    transfer: Transfer
    completion: Completion
    called_at: float
    send: SendRequest | None
    """With the current chunk. `has_payload` is true until the payload is given."""
    slot: _core.ProgressSlot | None
    """A send's. It is a closed one if another process publishes the layers."""
    reserved: list[Any]


class Handles:
    """Used under the endpoint's lock, but for `take_finished`."""

    def __init__(self, pool: Placement, keep_finished: bool) -> None:
        self.live: dict[str, Handle] = {}
        self._used: OrderedDict[str, None] = OrderedDict()
        self._finished: deque[Transfer] = deque(maxlen=limits.REMEMBERED if keep_finished else 0)
        self._reservations = Reservations(pool)

    def used(self, transfer_id: str) -> str | None:
        """Say why an id cannot be taken, if it cannot."""
        if transfer_id in self.live:
            return f"the transfer id {transfer_id!r} is in use"
        if transfer_id in self._used:
            return f"the transfer id {transfer_id!r} was used; a retry takes a new one"
        return None

    def check_id(self, transfer_id: str) -> None:
        if why := self.used(transfer_id):
            raise ValueError(why)

    def of(self, transfer: Transfer) -> Handle | None:
        handle = self.live.get(transfer.id)
        return handle if handle and handle.transfer is transfer else None

    def add(
        self, owner: Owner, request: SendRequest | ExpectRequest, slot: _core.ProgressSlot | None
    ) -> Transfer:
        """After `check_id`. Raises ValueError if another receive is writing one of its blocks."""
        send, reserved, completion = None, [], Completion()
        if isinstance(request, SendRequest):
            send = request
        elif request.layer is None:
            reserved = self._reservations.reserve(request.tables, request.num_tokens, request.skip)
        transfer = Transfer(request.id, owner, completion, slot)
        self.live[request.id] = Handle(transfer, completion, time.monotonic(), send, slot, reserved)
        return transfer

    def end(self, handle: Handle, error: TransferError | None) -> Sequence[Callable[..., object]]:
        """Make a transfer done, and return the callbacks that are due."""
        transfer = handle.transfer
        del self.live[transfer.id]
        self._used[transfer.id] = None
        if len(self._used) > limits.REMEMBERED:
            self._used.popitem(last=False)
        if handle.reserved:
            self._reservations.release(handle.reserved)
        transfer.error, transfer.seconds = error, time.monotonic() - handle.called_at
        return handle.completion.set(transfer, self._finished)

    def free_id(self, transfer_id: str) -> None:
        del self._used[transfer_id]

    def take_finished(self) -> list[Transfer]:
        ended = []
        while self._finished:
            with suppress(IndexError):  # another thread took it
                ended.append(self._finished.popleft())
        return ended
