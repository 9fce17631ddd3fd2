"""A decode worker's part: it receives caches between and during vLLM's steps."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import CollectorRegistry

from kvxfer import Transfer
from kvxfer.endpoint.arguments import expect_request
from kvxfer.endpoint.local import Options
from kvxfer.endpoint.receiving import ReceivingEndpoint
from kvxfer.integrations.common.renewals import Renewals
from kvxfer.integrations.vllm.advice import with_advice
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.integrations.vllm.params import TransferKey
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Claim, Load, Report, Step
from kvxfer.integrations.vllm.watchlist import Watchlist

log = logging.getLogger(__name__)
# Prefill needed the blocks, or a client has repeated its request id.
_MISSES = ("limit", "duplicate")


class DecodeWorker:
    """Call it from the thread, and on the stream, that runs the model.

    adapters: gives the digest of a key's adapter.
    """

    def __init__(
        self,
        layout: Layout,
        settings: Settings,
        registry: CollectorRegistry,
        adapters: Callable[[Any], str] = str,
    ) -> None:
        self._layout, self._settings, self._registry = layout, settings, registry
        self._adapters = adapters
        # These are by the keys' names.
        self._claims = Renewals[Claim](settings.timeout)
        self._postponed: dict[str, Claim] = {}
        self._watched = Watchlist()  # the postponed
        self._loads: dict[str, tuple[Load, Transfer]] = {}
        self._declined: set[str] = set()
        # These have vLLM's ids.
        self._ended: set[str] = set()
        self._failed: set[str] = set()
        self._report = Report()
        self.open()

    def open(self) -> None:
        """Start, or start again after `close`."""
        options = Options(
            by_content=True,
            registry=self._registry,
            copy_at_end=self._settings.copy_at_end,
            **self._settings.common,
        )
        self.receiver = ReceivingEndpoint(self._layout.cache, options, on_news=self._watched.note)
        # What the last receiver had is over, and this one will not report it.
        self._watched.note_all()
        self._closed_with = [transfer for _, transfer in self._loads.values()]

    def close(self) -> None:
        self.receiver.close()

    @property
    def busy(self) -> bool:
        return bool(self._loads)

    def begin(self, step: Step) -> None:
        self._failed.update(step.failed)
        for load in step.loads:
            self._forget_claim(load.key)
            self._expect(load)
        for key in step.postponed:
            self._postpone(key)
        for key, sources in step.declined:
            self._decline(key, sources)
        for claim in step.claims:
            self._claims.add(claim.key.name, claim)
        for _, key, sources in (*step.claims, *self._claims.due()):
            self.receiver.claim(self._current_id(key), sources, self._settings.timeout)

    def finished(self) -> tuple[set[str], set[str]]:
        """Return the requests whose loads have ended, each once, and those of them that failed."""
        done, self._closed_with = self._closed_with + self.receiver.finished(), []
        for transfer in done:
            load, latest = self._loads.get(TransferKey.name_in(transfer.id), (None, None))
            if load and latest is transfer:
                del self._loads[load.key.name]
                self._settle(load, transfer)
        ended, failed, self._ended, self._failed = self._ended, self._failed, set(), set()
        return ended | failed, failed

    def report(self) -> Report:
        for name in self._watched.take():
            claim = self._postponed[name]
            if not self.receiver.unoffered(self._current_id(claim.key)):
                del self._postponed[name]
                self._watched.remove(name)
                self._report.offered.append(claim.request)
        report, self._report = self._report, Report()
        return report

    def _settle(self, load: Load, transfer: Transfer) -> None:
        key, error = load.key, transfer.error
        wanted = key.name not in self._declined
        self._declined.discard(key.name)
        exact = transfer.id in self.receiver.exact_windows
        self.receiver.exact_windows.discard(transfer.id)
        if wanted and transfer.id != self._current_id(key):
            self._expect(load)  # prefill was preempted, or rejects this too
        elif load.request is None:
            return
        elif not error:
            self._ended.add(load.request)
            partial = self._layout.partial_blocks(key.num_tokens, load.skip, exact)
            self._report.partial += [(load.request, *block) for block in partial]
        elif error.reason in _MISSES:
            self._miss(load, error)
        else:
            if wanted:
                log.warning("%s did not arrive: %s", transfer.id, with_advice(error))
            self._failed.add(load.request)

    def _current_id(self, key: TransferKey) -> str:
        error = self.receiver.failure(key.first_id)
        return key.second_id if error and error.reason == "cancelled" else key.first_id

    def _expect(self, load: Load) -> None:
        key, id = load.key, self._current_id(load.key)
        if key.name in self._loads or self.receiver.used(id):
            self._miss(load, "its id was used before")
            return
        try:
            pool, timeout = self.receiver.pool, self._settings.timeout
            blocks = self._layout.blocks(load.tables, key.num_tokens)
            request = expect_request(
                pool, id, blocks, key.num_tokens, load.skip, timeout, key.tag, load.sources
            )
            contents = key.all_contents(self._layout.contents, self._adapters)
            request = request._replace(priority=load.priority, contents=contents)
            transfer = self.receiver.expect(request)
        except ValueError as error:
            log.warning("cannot load %s: %s", key.name, error)
            self._decline(key, load.sources)
            if load.request is not None:
                self._failed.add(load.request)
        else:
            self._loads[key.name] = load, transfer

    def _miss(self, load: Load, why: object) -> None:
        if load.request is not None:
            log.warning("decode computes %s itself: %s", load.key.name, why)
            self._ended.add(load.request)
            self._report.missed.append(load.request)

    def _postpone(self, key: TransferKey) -> None:
        load, transfer = self._loads.get(key.name, (None, None))
        if load and load.request and transfer and self.receiver.postpone(transfer):
            del self._loads[key.name]
            self._postponed[key.name] = claim = Claim(load.request, key, load.sources)
            self._watched.add(key.name, key.first_id, key.second_id)
            self._claims.add(key.name, claim)
            self._ended.add(load.request)
            self._report.postponed.append(load.request)

    def _decline(self, key: TransferKey, sources: Sequence[str]) -> None:
        self._forget_claim(key)
        _, transfer = self._loads.get(key.name, (None, None))
        for id in (key.first_id, key.second_id):
            if transfer is not None and transfer.id == id:
                self._declined.add(key.name)
                transfer.cancel()
            else:
                # A prefill rank that owes us nothing ignores a refusal, but is done once asked.
                self.receiver.claim(id, sources, self._settings.timeout)
                self.receiver.reject(id, "decode does not want it", sources)

    def _forget_claim(self, key: TransferKey) -> None:
        self._claims.remove(key.name)
        self._postponed.pop(key.name, None)
        self._watched.remove(key.name)
