"""A decode worker's part: it receives caches between and during vLLM's steps."""

import logging

from prometheus_client import CollectorRegistry

from kvxfer import Receiver, Transfer
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Load, Step

log = logging.getLogger(__name__)


class DecodeWorker:
    """Call it from the thread, and on the stream, that runs the model."""

    def __init__(self, layout: Layout, settings: Settings, registry: CollectorRegistry) -> None:
        self._layout, self._settings, self._registry = layout, settings, registry
        self._loads: dict[str, tuple[Load, Transfer]] = {}
        self._declined: set[str] = set()
        self._failed: set[str] = set()
        self.open()

    def open(self) -> None:
        """Start, or start again after `close`."""
        self._receiver = Receiver(
            self._layout.cache,
            listen=None,
            registry=self._registry,
            copy_at_end=self._settings.copy_at_end,
            **self._settings.common,
        )

    def close(self) -> None:
        self._receiver.close()

    @property
    def busy(self) -> bool:
        return bool(self._loads)

    def begin(self, step: Step) -> None:
        self._failed.update(step.failed)
        for load in step.loads:
            self._expect(load, load.ticket.first_id)
        for ticket, sources in step.declined:
            _, transfer = self._loads.get(ticket.name, (None, None))
            for id in (ticket.first_id, ticket.second_id):
                if transfer is not None and transfer.id == id:
                    self._declined.add(ticket.name)
                    transfer.cancel()
                else:
                    self._receiver.reject(id, "decode aborted the request", source=sources)

    def finished(self) -> tuple[set[str], set[str]]:
        """Return the requests whose loads have ended, each once, and those of them that failed."""
        self._receiver.finished()
        loaded: set[str] = set()
        for load, transfer in [entry for entry in self._loads.values() if entry[1].done]:
            ticket, error = load.ticket, transfer.error
            del self._loads[ticket.name]
            wanted = ticket.name not in self._declined
            self._declined.discard(ticket.name)
            if wanted and error and error.reason == "cancelled" and transfer.id == ticket.first_id:
                self._expect(load, ticket.second_id)  # prefill was preempted, or rejects this too
            elif load.request is not None:
                if wanted and error:
                    log.warning("%s did not arrive: %s", transfer.id, error)
                (self._failed if error else loaded).add(load.request)
        failed, self._failed = self._failed, set()
        return loaded | failed, failed

    def _expect(self, load: Load, id: str) -> None:
        ticket = load.ticket
        try:
            if ticket.name in self._loads:
                raise ValueError("its transfer_id is in use")
            transfer = self._receiver.expect(
                id,
                self._layout.blocks(load.tables, ticket.num_tokens),
                ticket.num_tokens,
                skip_tokens=load.skip,
                timeout=self._settings.timeout,
                tag=ticket.tag,
                source=load.sources,
            )
        except ValueError as error:
            log.warning("cannot load %s: %s", ticket.name, error)
            if load.request is not None:
                self._failed.add(load.request)
        else:
            self._loads[ticket.name] = load, transfer
