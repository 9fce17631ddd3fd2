"""`share_prefixes` in vLLM's scheduler: it joins the index, the holder and the fetcher."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry

from kvxfer import PrefixSharing
from kvxfer.control.address import format_address
from kvxfer.integrations.common import bootstrap
from kvxfer.integrations.vllm import engine
from kvxfer.integrations.vllm.internals import Engine
from kvxfer.integrations.vllm.model import Model
from kvxfer.integrations.vllm.prefix_fetcher import PrefixFetcher
from kvxfer.integrations.vllm.prefix_holder import PrefixHolder
from kvxfer.integrations.vllm.prefix_index import PrefixIndex
from kvxfer.integrations.vllm.prefix_names import Named, name_request
from kvxfer.integrations.vllm.prompts import isolate
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Report, Step
from kvxfer.integrations.vllm.step_times import StepTimes
from kvxfer.prefixes.sharing import set_model
from kvxfer.protocol.contents import Contents

_REPORT_SECONDS, _IDLE_REPORT_SECONDS = 1.0, 0.003


class PrefixScheduler:
    """Used on the engine's thread, but for `link`.

    workers: the addresses of this engine's workers.
    check_model: notices a change of weights, and then calls `model_changed`.
    """

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        settings: Settings,
        host: Engine,
        model: Model,
        check_model: Callable[[], object],
        background: Executor,
        workers: Sequence[str],
        registry: CollectorRegistry,
    ) -> None:
        self._host, self._model, self._check_model = host, model, check_model
        self._background = background
        self._lookahead = int(config.num_hash_lookahead_tokens)
        self._is_sparse = engine.drops_tokens(cache_config)
        self._named: dict[str, Future[Named]] = {}
        self._fresh: set[str] = set()  # of those: the ones that have not been looked up
        self._growing: list[str] = []  # the ones of whose prompts the last step had a part
        self._has_news = self._started = self._starved = False
        # vLLM caches what a store is to load within a step, and keeps it if that fails.
        self._unproven_steps = 0
        self._latest_change = 0.0
        self._changed_at = math.inf  # since when the metrics have had something to report
        parallel, unit = config.parallel_config, host.block_size
        port = settings.prefix_port and settings.prefix_port + (
            parallel.data_parallel_rank_local or 0
        )
        self._sharing = PrefixSharing(
            list(workers),
            unit,
            listen=format_address(settings.host, port),
            peers=settings.prefix_addresses,
            timeout=settings.prefix_timeout,
            may_dial=settings.may_dial,
            on_news=self._on_news,
            secret=settings.common["secret"],
            insecure=settings.insecure,
            network=settings.network,
            registry=registry,
        )
        self.address = self._sharing.address
        self._index = PrefixIndex(host.manager, unit, self._sharing)
        self._times = StepTimes(self._sharing.computed)
        pool = host.manager.block_pool
        self._holder = PrefixHolder(pool, self._index.find, parallel.world_size)
        self.fetcher = PrefixFetcher(host, self._times)
        host.around_steps(self._serve, self._step_ended)
        pool.reset_prefix_cache = self._holder.unpinned()(pool.reset_prefix_cache)
        self._started = True

    @property
    def busy(self) -> bool:
        """Whether the engine must step, even if it has no request."""
        fetching = self._host.frozen and self.fetcher.has_blocks
        has_news = self._has_news or self._changed_at < math.inf
        return self._holder.busy or fetching or (has_news and not self._host.resting)

    @property
    def pins_blocks(self) -> bool:
        return self._holder.busy

    def close(self) -> None:
        self._sharing.close()

    def link(self, prefill: bootstrap.Engine) -> None:
        """A request has named this prefill."""
        if prefill.prefixes:
            with suppress(ValueError):
                self._sharing.link(prefill.prefixes)

    def add(self, request: Any) -> None:
        if named := name_request(request, self._lookahead, self._background):
            self._named[request.request_id] = named
            self._fresh.add(request.request_id)

    def match(self, request: Any, local_tokens: int) -> int | None:
        """For a request that would be computed. It is looked up once, when it is first in line."""
        if (name := request.request_id) in self._fresh:
            if not self._named[name].done():
                return None
            self._fresh.remove(name)
            if not (request.skip_reading_external_kv or request.num_preemptions):
                self._look_up(self._named[name].result(), local_tokens)
        return self.fetcher.match(request, local_tokens)

    def can_free_blocks(self) -> bool:
        """vLLM asks this before it would preempt a request, so the blocks are wanted now."""
        self._starved |= self._holder.busy
        return self._holder.busy

    def plan(self, step: Step, output: Any, short: bool) -> None:
        """`short`: the engine lacks blocks."""
        self._index.withdraw_evicted()
        # One step late, so that the GPU's work on a prompt hides the time that naming it takes.
        for named in filter(None, map(self._named.get, self._growing)):
            self._offer(named)
        requests = self._host.requests
        self._growing = [
            name
            for name in output.num_scheduled_tokens
            if (each := requests[name]).num_computed_tokens < each.num_prompt_tokens
        ]
        self._holder.plan(step, short or self._starved, self._host.paused)
        self._starved, step.computes = False, self._host.has_requests
        self.fetcher.plan(step, self._host.frozen)
        self._unproven_steps += output.has_sync_kv_loads
        self._times.planned(output)

    def update(self, report: Report, loaded: Collection[str]) -> None:
        if report.served or report.fetched or loaded:
            self._holder.update(report.served)
            self.fetcher.update(report.fetched, loaded)
            self._note_change()

    def finish(self, request: Any) -> None:
        self._fresh.discard(request.request_id)
        self.fetcher.finish(request.request_id)
        if named := self._named.pop(request.request_id, None):
            self._offer(named)  # now, as the next turn may follow its answer at once
        self._note_change()

    def model_changed(self, concerns: Callable[[Any], bool]) -> None:
        for request in self._host.requests.values():
            if request.num_computed_tokens and concerns(request):  # two models will have made it
                isolate(request)
                self._named.pop(request.request_id, None)
                self._fresh.discard(request.request_id)
        self.fetcher.model_changed(concerns)
        self._tell_model()

    def report_due(self) -> bool:
        """Whether to collect the metrics. An idle engine first lets its last token leave."""
        if self._times.computing or self._host.has_requests:
            due = self._changed_at + _REPORT_SECONDS
        else:
            due = max(self._changed_at, self._latest_change) + _IDLE_REPORT_SECONDS
        if time.monotonic() < due:
            return False
        self._changed_at = math.inf
        return True

    def _look_up(self, named: Named, local_tokens: int) -> None:
        if model := self._tell_model():
            request, names, limit = named
            limit = min(limit, request.num_tokens - 1)
            if fetch := self._sharing.find(names, local_tokens, limit, confirm=self._is_sparse):
                self.fetcher.add(request, fetch, self._model.wanted(model))
            self._note_change()

    def _offer(self, named: Future[Named]) -> None:
        if named.done():
            self._tell_model()
            self._index.add(named.result())

    def _step_ended(self, output: Any, result: Any) -> None:
        self._times.ended(output)
        if output.has_sync_kv_loads:
            self._unproven_steps -= 1
            if result.kv_connector_output and result.kv_connector_output.invalid_block_ids:
                self._host.forget_prefixes()

    def _tell_model(self) -> Contents | None:
        if model := self._model.contents:
            set_model(self._sharing, model, self._model.wanted(model))
        return model

    def _note_change(self) -> None:
        self._latest_change = time.monotonic()
        self._changed_at = min(self._changed_at, self._latest_change)

    def _serve(self) -> None:
        if not self._has_news:
            return
        self._has_news = False
        self._note_change()
        if not (asks := self._sharing.asks()):
            return
        if serves := not (self._host.resting or self._unproven_steps):
            self._check_model()
        for ask in asks:
            self._holder.serve(ask, self._model.contents if serves else None)

    def _on_news(self) -> None:
        """On the thread of the links."""
        self._has_news = True
        if not self._host.resting:
            self._host.wake()
        elif self._started:
            for ask in self._sharing.asks():
                ask.refuse()
