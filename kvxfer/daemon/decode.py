"""The decode daemon without `--socket`. It takes what plain senders send, and hosts a workload."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Protocol

from kvxfer import Offer, SetupError, Transfer, TransferError
from kvxfer.api.view import endpoint_of
from kvxfer.control.remote import Status
from kvxfer.control.rpc import RpcServer
from kvxfer.daemon.allocator import Table
from kvxfer.daemon.node import Node
from kvxfer.daemon.settings import DecodeSettings

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.25


class Guest(Protocol):
    """A workload's client. `--once` waits until none is left, and draining until none is busy."""

    @property
    def busy(self) -> bool: ...


class Decode:
    """Listens from construction on, with the node's pool. `received` hears of each plain send."""

    def __init__(
        self, node: Node, settings: DecodeSettings, received: Callable[[Transfer], None]
    ) -> None:
        self._node, self._settings, self._received = node, settings, received
        self.served = False
        """Whether any client or sender has come."""
        self._waiting: dict[str, Future[list[Table]]] = {}  # offers, by id
        self._serving = threading.Event()
        self.receiver = node.open_receiver(settings.listen, on_offer=self._on_offer)

    def serve(self, calls: RpcServer) -> None:
        """Begin to answer offers, `kvxfer status`, and the calls that a workload has registered."""
        node = self._node
        calls.on(Status, lambda call: call.reply(node.status()))
        endpoint_of(self.receiver).serve(calls)
        self._serving.set()
        for offer in self.receiver.offers():
            self._on_offer(offer)
        log.info(
            "listening on %s, with %d blocks (%.2f GiB) on %s",
            *(self.receiver.address, node.cache.num_blocks, node.cache.nbytes / 2**30, node.device),
        )

    def run(self, guests: Collection[Guest]) -> None:
        """Go on until `node.stop`, and drain. Other threads may change `guests` meanwhile."""
        while not self._node.stop.wait(_TICK_SECONDS):
            self._tidy()
            if endpoint_of(self.receiver).failed:
                raise SetupError("a background thread has failed: see the log above")
            last = self._settings.once and self.served and not guests
            if last and not self.receiver.status()["peers"]:
                break
        log.debug("draining")
        deadline = time.monotonic() + self._settings.drain_timeout
        for waiter in reversed(list(self._waiting.values())):  # or the next would be let in
            waiter.cancel()
        drained = self.receiver.drain(self._settings.drain_timeout)
        # What has arrived is still checked, or continued by the model.
        while (busy := any(guest.busy for guest in list(guests))) and time.monotonic() < deadline:
            time.sleep(0.01)
        if busy or not drained:
            log.warning("work was still in flight after %g s", self._settings.drain_timeout)
        self._tidy()

    def _tidy(self) -> None:
        self._node.collect()
        if waiting := list(self._waiting.items()):
            offered = {offer.id for offer in self.receiver.offers()}
            for id, waiter in waiting:
                if id not in offered:  # its sender has given up
                    waiter.cancel()

    def _on_offer(self, offer: Offer) -> None:
        """Take in what a plain `Sender` sends, once there is room, and drop it on arrival."""
        if not self._serving.is_set() or offer.id in self._waiting:
            return
        self.served = True
        count = math.ceil(offer.num_tokens / self._node.cache.spec.block_size)
        try:
            self._waiting[offer.id] = granted = self._node.allocator.reserve([count])
        except ValueError as error:
            return self.receiver.reject(offer.id, str(error))
        granted.add_done_callback(functools.partial(self._accept, offer))

    def _accept(self, offer: Offer, granted: Future[list[Table]]) -> None:
        self._waiting.pop(offer.id, None)
        if granted.cancelled():
            return
        (table,) = granted.result()

        def done(transfer: Transfer) -> None:
            if not transfer.error:
                self._received(transfer)
            self._node.allocator.free(table)

        try:
            transfer = self.receiver.expect(
                offer.id, table, offer.num_tokens, timeout=self._settings.timeout, tag=offer.tag
            )
        except (ValueError, TransferError) as error:
            log.warning("cannot take an offer: %s", error, extra={"transfer": offer.id})
            self._node.allocator.free(table)
        else:
            transfer.add_done_callback(done)
