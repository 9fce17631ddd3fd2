"""A prefill worker's part: it sends each layer while the next is computed."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry

from kvxfer import Transfer, TransferError
from kvxfer.control.address import format_address, parse_address
from kvxfer.endpoint.arguments import send_request
from kvxfer.endpoint.local import Options
from kvxfer.endpoint.sending import SendingEndpoint
from kvxfer.endpoint.transfer import slots_of
from kvxfer.integrations.common.renewals import Renewals
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Chunk, Report, Step
from kvxfer.integrations.vllm.watchlist import Watchlist

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.25  # most caches leave sooner, and the scheduler need not hear of their claims


class PrefillWorker:
    """Call it from the thread, and on the stream, that runs the model.

    adapters: gives the digest of a key's adapter.
    """

    def __init__(
        self,
        layout: Layout,
        settings: Settings,
        registry: CollectorRegistry,
        port: int = 0,
        adapters: Callable[[Any], str] = str,
    ) -> None:
        self._layout, self._settings, self._registry = layout, settings, registry
        self._port, self._adapters = port, adapters
        # None stands for a send that was refused.
        self._sends: dict[str, tuple[Chunk, Transfer | None]] = {}
        self._unfinished = Renewals[TransferKey](settings.timeout)
        self._awaited: dict[Transfer, str] = {}  # the held requests, by their transfers
        self._free: set[str] = set()
        self._unclaimed = Watchlist()
        self._look_at = 0.0
        self._computing: list[Transfer] = []
        self._layers_due: dict[str, int] = {}
        self.open()

    def open(self) -> None:
        """Start, or start again on the same port after `close`."""
        listen = format_address(self._settings.host, self._port)
        options = Options(listen, registry=self._registry, by_content=True, **self._settings.common)
        self.sender = SendingEndpoint(self._layout.cache, options, self._unclaimed.note)
        self.address = self.sender.address
        self._port = self._port or parse_address(self.address)[1]

    def close(self) -> None:
        self.sender.close()
        self._collect()

    @property
    def busy(self) -> bool:
        return bool(self._sends)

    @property
    def transfers(self) -> list[Transfer]:
        return [transfer for _, transfer in self._sends.values() if transfer is not None]

    def preempt(self, step: Step) -> None:
        """Returns when the blocks of the step's preempted requests may be overwritten."""
        for request in step.preempted:
            chunk, transfer = self._sends.pop(request, (None, None))
            if chunk is None:
                continue
            if transfer is None or not _interrupt(transfer):
                # It ended by itself, so decode is not going to ask again.
                self.sender.reject(chunk.key.second_id, "the first attempt had ended")

    def begin(self, step: Step) -> None:
        """Start a step's sends, before its forward pass."""
        self.end()
        for request, key in step.arrived:
            self._unfinished.add(request, key)
        for key in self._unfinished.due():
            for id in (key.first_id, key.second_id):
                self.sender.keep(id, self._settings.timeout)
        for request, key in step.withdrawn:
            self._unfinished.remove(request)
            _, transfer = self._sends.get(request, (None, None))
            why = "prefill aborted the request, or has nothing for it"
            self.sender.reject(key.second_id, why)
            if transfer is None:
                self.sender.reject(key.first_id, why)
            else:
                transfer.cancel()
        computed: list[Transfer] = []
        for chunk in step.chunks:
            if transfer := self._send(chunk):
                (computed if chunk.computed else self._computing).append(transfer)
        if computed:
            for layer in self._layout.layers.values():
                self.sender.progress.publish(layer, slots_of(computed))
        if self._computing:
            self._layers_due = dict(self._layout.layers)
        for request in step.held:
            self._hold(request)
        for request in step.evicted:
            if transfer := self._sends.get(request, (None, None))[1]:
                full = TransferError("limit", "prefill could hold the cache no longer")
                self.sender.cancel(transfer, full)

    def save(self, name: str) -> None:
        """Publish a layer whose writes for this step have all been queued."""
        if (layer := self._layers_due.pop(name, None)) is not None:
            self.sender.progress.publish(layer, slots_of(self._computing))

    def end(self) -> None:
        """Publish the layers that had no hook: states, indexers, or all of a replayed graph."""
        for name in list(self._layers_due):
            self.save(name)
        self._computing = []

    def finished(self) -> set[str]:
        """Return each held request once, when its blocks are free."""
        self._collect()
        free, self._free = self._free, set()
        for request in free:
            self._sends.pop(request, None)
            self._unclaimed.remove(request)
        return free

    def report(self) -> Report:
        report = Report()
        if self._unclaimed and time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            for request in self._unclaimed.take():
                chunk, transfer = self._sends.get(request, (None, None))
                if chunk and self.sender.failure(chunk.key.whole_request.first_id):
                    report.refused.append(request)
                elif transfer and self.sender.claimed(transfer.id):
                    report.claimed.append(request)
            for request in report.refused + report.claimed:
                self._unclaimed.remove(request)
        return report

    def _hold(self, request: str) -> None:
        self._unfinished.remove(request)
        chunk, transfer = self._sends.get(request, (None, None))
        if chunk and transfer and not transfer.done:
            self._awaited[transfer] = request
            self._unclaimed.add(request, transfer.id, chunk.key.whole_request.first_id)
        else:
            self._free.add(request)

    def _collect(self) -> None:
        for ended in self.sender.finished():
            is_own = ended.id.endswith(("/1", "/2"))  # a shared prefix's fetcher reports on that
            if is_own and ended.error and ended.error.reason not in ("cancelled", "rejected"):
                log.warning("%s was not sent: %s", ended.id, ended.error)
            if (request := self._awaited.pop(ended, None)) is not None:
                self._free.add(request)

    def _send(self, chunk: Chunk) -> Transfer | None:
        key, timeout = chunk.key, self._settings.timeout
        blocks = self._layout.blocks(chunk.tables, key.num_tokens)
        earlier, transfer = self._sends.get(chunk.request, (None, None))
        try:
            if earlier is None:
                id, pool = key.second_id if chunk.second else key.first_id, self.sender.pool
                request = send_request(
                    pool, id, None, blocks, key.num_tokens, timeout, key.tag, chunk.upto
                )
                contents = key.all_contents(self._layout.contents, self._adapters)
                request = request._replace(priority=chunk.priority, contents=contents)
                transfer = self.sender.send(request)
            elif transfer is not None:
                transfer.extend(blocks=blocks, upto=chunk.upto)
        except ValueError as error:
            log.warning("cannot send %s: %s", key.name, error)
            if transfer is not None:
                self.sender.reject(key.second_id, str(error))
                _interrupt(transfer)
            transfer = None
        self._sends[chunk.request] = chunk, transfer
        return transfer


def _interrupt(transfer: Transfer) -> bool:
    """End a transfer now. Returns whether it was this call that ended it."""
    if transfer.done:
        return False
    transfer.cancel()
    with suppress(TransferError):
        transfer.wait()
    return transfer.error is not None and transfer.error.reason == "cancelled"
