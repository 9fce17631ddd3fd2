"""The decode daemon: owns a pool, and serves workload clients and plain senders."""

import functools
import logging
import math
import threading
import time
from concurrent.futures import Future
from typing import Any

from kvxfer import Offer, SetupError, Transfer, TransferError
from kvxfer.api.view import endpoint_of
from kvxfer.control.remote import Status
from kvxfer.control.rpc import Call, RpcServer
from kvxfer.daemon.allocator import Table
from kvxfer.daemon.geometry import pool_spec
from kvxfer.daemon.node import Node
from kvxfer.daemon.settings import DECODE_BLOCKS
from kvxfer.workload.client import Client, Shared
from kvxfer.workload.messages import Check, Gather, Generate, Prompt, Reserve
from kvxfer.workload.pattern import Pattern
from kvxfer.workload.prefixes import Prefixes
from kvxfer.workload.rendezvous import Rendezvous
from kvxfer.workload.results import Report, RunStats, describe
from kvxfer.workload.settings import DecodeRunSettings

log = logging.getLogger(__name__)
TICK = 0.25


class Decode:
    """Listens from construction on. `run` serves until `node.stop`, drains, and reports.

    With `request_tokens`, the length of its only client's requests, the pool defaults to what that
    workload needs.
    """

    def __init__(
        self, node: Node, settings: DecodeRunSettings, request_tokens: int | None = None
    ) -> None:
        self._node, self._settings = node, settings
        self._clients: dict[str, Client] = {}
        self._rendezvous = Rendezvous()
        self._waiting: dict[str, Future[list[Table]]] = {}  # offers, by id
        self._lock = threading.Lock()  # for what goes into the report
        self._tally, self._served = RunStats(), False
        self._verified: bool | None = None
        self._transports: set[str] = set()
        self._more: Report = {}

        spec, model = pool_spec(node), None
        tokens, at_once = request_tokens, 2 * settings.num_queries
        if settings.model:
            from kvxfer.workload.llama import Llama

            model = Llama(settings.model, spec, node.device)
            spec, limit = model.spec, settings.max_new_tokens
            lengths = [len(model.encode(text, limit)) + limit for text in settings.prompt]
            tokens, at_once = max(lengths, default=1), len(lengths)
        blocks = (
            math.ceil(tokens / spec.block_size) if tokens else settings.blocks_per_transfer or 1
        )
        node.allocate(spec, at_once * blocks if request_tokens else DECODE_BLOCKS, blocks)
        pattern = Pattern(node.cache)
        prefixes = Prefixes(node.allocator, spec.block_size) if settings.prefix_cache else None
        self._listening = threading.Event()
        self.receiver = node.open_receiver(settings.listen, on_offer=self._on_offer)
        self._shared = Shared(node, self.receiver, self._record, pattern, model, prefixes)
        calls = RpcServer()
        calls.on(Status, lambda call: call.reply(node.status()))
        calls.on(Gather, self._rendezvous.gather)
        for kind in Reserve, Check, Prompt, Generate:
            calls.on(kind, self._on_call)
        calls.on_leave(self._on_leave)
        endpoint_of(self.receiver).serve(calls)
        self._listening.set()
        for offer in self.receiver.offers():
            self._on_offer(offer)
        log.info(
            "listening on %s, with %d blocks (%.2f GiB) on %s",
            *(self.receiver.address, node.cache.num_blocks, node.cache.nbytes / 2**30, node.device),
        )

    def run(self) -> Report:
        node = self._node
        while not node.stop.wait(TICK):
            self._tidy()
            if not self.receiver.healthy:
                raise SetupError("a background thread has failed: see the log above")
            last = self._settings.once and self._served and not self._clients
            if last and not self.receiver.status()["peers"]:
                break
        self._drain()
        with self._lock:
            return {
                "transport": "+".join(sorted(self._transports)) or None,
                **describe(node.cache),
                **self._tally.report(),
                "verified": self._verified,
                **self._more,
            }

    def _drain(self) -> None:
        log.debug("draining")
        deadline = time.monotonic() + self._settings.drain_timeout
        for waiter in reversed(list(self._waiting.values())):  # or the next would be let in
            waiter.cancel()
        drained = self.receiver.drain(self._settings.drain_timeout)
        # What has arrived is still checked, or continued by the model.
        while any(client.busy for client in list(self._clients.values())):
            if time.monotonic() > deadline:
                drained = False
                break
            time.sleep(0.01)
        if not drained:
            log.warning("work was still in flight after %g s", self._settings.drain_timeout)
        self._tidy()

    def _tidy(self) -> None:
        self._node.collect()
        for peer, client in list(self._clients.items()):
            if not client.thread.is_alive():
                del self._clients[peer]
        if waiting := list(self._waiting.items()):
            offered = {offer.id for offer in self.receiver.offers()}
            for id, waiter in waiting:
                if id not in offered:  # its sender has given up
                    waiter.cancel()

    def _record(
        self, transfers: list[Transfer], seconds: float | None, wrong: str | None, more: Report
    ) -> None:
        with self._lock:
            self._verified = self._verified is not False and not wrong
            self._more = more
        self._count(transfers, seconds)

    def _count(self, transfers: list[Transfer], seconds: float | None) -> None:
        with self._lock:
            self._transports.update(t.transport for t in transfers if t.transport)
            if seconds is not None:
                self._tally.add(sum(t.nbytes for t in transfers), seconds)

    def _on_call(self, call: Call[Any]) -> None:
        if call.peer not in self._clients:
            self._clients[call.peer] = Client(self._shared)
            self._served = True
        self._clients[call.peer].submit(call)

    def _on_leave(self, peer: str) -> None:
        self._rendezvous.leave(peer)
        if client := self._clients.get(peer):
            client.leave()

    def _on_offer(self, offer: Offer) -> None:
        """Take in what a plain `Sender` sends, once there is room, and drop it on arrival."""
        if not self._listening.is_set() or offer.id in self._waiting:
            return
        self._served = True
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
                self._count([transfer], transfer.seconds)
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
