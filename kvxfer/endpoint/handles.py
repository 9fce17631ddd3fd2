"""The table of a caller's transfers, from `send` or `expect` until `finished` returns them."""

import time
from collections import OrderedDict
from typing import Any

from msgspec import Struct

from kvxfer.cache.memory import Placement
from kvxfer.endpoint.finished import Finished
from kvxfer.endpoint.reservations import Reservations
from kvxfer.endpoint.transfer import Owner, Transfer
from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.protocol.requests import ExpectRequest, SendRequest
from kvxfer.util import limits
from kvxfer.util.latch import Latch


class Handle(Struct, eq=False):
    transfer: Transfer
    completion: Latch
    called_at: float
    send: SendRequest | None
    """With the current chunk. `has_payload` is true until the payload is given."""
    slot: _core.ProgressSlot | None
    """A send's. It is a closed one if another process publishes the layers."""
    reserved: list[Any]
    listed: bool
    """Whether `finished` will return it."""


class Handles:
    """Used under the endpoint's lock, but for `finished`."""

    def __init__(self, pool: Placement, keep_finished: bool) -> None:
        self.live: dict[str, Handle] = {}
        self._used: OrderedDict[str, None] = OrderedDict()
        self.finished, self._keep_finished = Finished(), keep_finished
        self.reservations = Reservations(pool)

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
        self,
        owner: Owner,
        request: SendRequest | ExpectRequest,
        completion: Latch,
        slot: _core.ProgressSlot | None = None,
    ) -> Transfer:
        """After `check_id`. Raises ValueError if another transfer has one of its blocks."""
        handle = self.new(owner, request, completion, slot)
        tables, count = request.tables, request.num_tokens
        if isinstance(request, SendRequest):
            handle.reserved = self.reservations.read(tables, count, request.upto)
        elif request.layer is None:
            handle.reserved = self.reservations.reserve(tables, count, request.skip)
        self.live[request.id] = handle
        return handle.transfer

    def extend(self, handle: Handle, chunk: SendRequest) -> None:
        """Hold a send's next blocks too, or raise ValueError."""
        held = self.reservations.read(chunk.tables, chunk.num_tokens, chunk.upto)
        held, handle.reserved = handle.reserved, held
        self.reservations.stop_reading(held)

    def new(
        self,
        owner: Owner,
        request: SendRequest | ExpectRequest,
        completion: Latch,
        slot: _core.ProgressSlot | None,
    ) -> Handle:
        """Return a handle that is not live and reserves nothing, as a refused transfer needs."""
        send = request if isinstance(request, SendRequest) else None
        transfer = Transfer(request.id, owner, completion, slot)
        return Handle(transfer, completion, time.monotonic(), send, slot, [], self._keep_finished)

    def end(self, handle: Handle, error: TransferError | None, ended_at: float) -> None:
        """Make a transfer done. If an exception cuts this short, it stays live for another try."""
        transfer = handle.transfer
        if not handle.completion.is_set:
            self._used[transfer.id] = None
            if len(self._used) > limits.REMEMBERED:
                self._used.popitem(last=False)
            if handle.reserved and handle.send:
                held, handle.reserved = handle.reserved, []
                self.reservations.stop_reading(held)
            elif handle.reserved:
                self.reservations.release(handle.reserved)
            transfer.error, transfer.seconds = error, ended_at - handle.called_at
            if handle.listed:
                self.finished.add(handle.completion, transfer)
        handle.completion.set()
        self.live.pop(transfer.id, None)

    def free_id(self, transfer_id: str) -> None:
        del self._used[transfer_id]
