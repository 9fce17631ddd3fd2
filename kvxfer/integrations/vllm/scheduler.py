"""The connector's part in vLLM's scheduler: it joins the decisions of its roles."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client import CollectorRegistry
from vllm.v1.request import RequestStatus

from kvxfer.errors import printable
from kvxfer.integrations.common import bootstrap
from kvxfer.integrations.common.directory import Directory
from kvxfer.integrations.vllm import engine
from kvxfer.integrations.vllm.decode_scheduler import DecodeScheduler
from kvxfer.integrations.vllm.held import HeldCaches
from kvxfer.integrations.vllm.internals import Engine
from kvxfer.integrations.vllm.model import Model
from kvxfer.integrations.vllm.params import Prefill, asks
from kvxfer.integrations.vllm.prefill_scheduler import PrefillScheduler
from kvxfer.integrations.vllm.prefix_scheduler import PrefixScheduler
from kvxfer.integrations.vllm.prompts import Prompts, lacks_media
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Report, Step, Tables

log = logging.getLogger(__name__)
_NOT_COMPUTED = (
    RequestStatus.FINISHED_ABORTED,
    RequestStatus.FINISHED_ERROR,
    RequestStatus.FINISHED_IGNORED,
)


class Scheduler:
    """No call waits for a peer. One that follows a change of weights waits for our own workers."""

    def __init__(self, config: Any, cache_config: Any, settings: Settings, host: Engine) -> None:
        self._config, self._cache_config, self._host = config, cache_config, host
        self._settings = settings
        self.prefixes: PrefixScheduler | None = None
        """From `share` on."""
        self._produces = config.kv_transfer_config.is_kv_producer
        self._consumes = config.kv_transfer_config.is_kv_consumer
        self._background = background = ThreadPoolExecutor(2, "kvxfer-hash")
        self._model = Model(config, host.core, background, settings)
        describe = Prompts(config.model_config.model, background).describe
        by_priority = config.scheduler_config.policy == "priority"
        self._prefill = PrefillScheduler(
            math.lcm(
                *(engine.block_tokens(config, group) for group in cache_config.transfer_groups)
            ),
            HeldCaches(cache_config.num_blocks, time.monotonic),
            describe,
            hold_last=engine.reuses_blocks_early(config, cache_config),
            by_priority=by_priority,
            held_back=engine.held_back(config),
        )
        self._decode = DecodeScheduler(
            Directory(settings, on_found=self._prefill_found),
            describe,
            host,
            config.parallel_config.world_size,
            shares_prefixes=config.cache_config.enable_prefix_caching,
            by_priority=by_priority,
        )
        # vLLM does not say that it lacks blocks. It asks about a request, and then gives it none.
        self._asked_in_vain = False

    @property
    def busy(self) -> bool:
        return self._decode.busy or bool(self.prefixes and self.prefixes.busy)

    def share(self, workers: Sequence[str], registry: CollectorRegistry) -> PrefixScheduler:
        """Share prefixes, now that the workers listen. They keep their ports through a sleep."""
        self.prefixes = self.prefixes or PrefixScheduler(
            self._config,
            self._cache_config,
            self._settings,
            self._host,
            self._model,
            self._model_changed,
            self._background,
            workers,
            registry,
        )
        return self.prefixes

    def add(self, request: Any) -> None:
        if self._consumes and asks(request, "do_remote_prefill"):
            self._decode.add(request)
        elif self._produces and asks(request, "do_remote_decode") and self._prefill.add(request):
            request.max_tokens = 1  # more would change blocks that are being sent
            if engine.drops_tokens(self._cache_config):
                engine.drop_last_tokens(self._config, self._cache_config, request)
        if self.prefixes:
            self.prefixes.add(request)

    def match(self, request: Any, local_tokens: int) -> int | None:
        if self._model_changed():
            return None  # the prefix that vLLM has just found is outdated
        if self._host.set_aside(request):
            return None
        model = self._model.contents
        if not self._prefill.admit(request, model):
            return None
        count = self._decode.match(request, local_tokens, model and self._model.wanted(model))
        if count == 0 and self._consumes and lacks_media(request):
            name = printable(request.request_id)
            log.warning("request %s has lost its cache, and has no media to compute it from", name)
            self._host.fail(request)
            return None
        if count == 0 and self.prefixes and request.request_id not in self._decode.waiting:
            count = self.prefixes.match(request, local_tokens)
        self._asked_in_vain = count is not None
        return count

    def allocated(self, request: Any, blocks: Any, num_tokens: int) -> None:
        self._asked_in_vain = False
        if request.request_id in self._decode.waiting:
            self._decode.start(request, blocks.get_block_ids(), num_tokens)
            request.kv_transfer_params["do_remote_prefill"] = False  # vLLM reads it too
        elif self.prefixes:
            self.prefixes.fetcher.start(request, blocks.get_block_ids, num_tokens)

    def plan(self, output: Any) -> Step:
        scheduled, preempted = output.num_scheduled_tokens, output.preempted_req_ids or ()
        if scheduled:
            self._model_changed()
        paused = self._host.paused
        short, self._asked_in_vain = self._asked_in_vain or bool(preempted), False
        short |= not scheduled and self._host.has_loaded_waiting
        # What is pinned for peers is given up first.
        lacks, short = short, short and not (self.prefixes and self.prefixes.pins_blocks)
        # Two servers in both roles may each hold a cache for which the other has no room.
        stuck = paused or (short and not scheduled and bool(self._decode.waiting))
        tables = output.kv_connector_block_state.get_block_ids
        step = self._prefill.plan(scheduled, preempted, tables, short, stuck)
        self._decode.plan(step, short or paused)
        loading = self._decode.loading
        if self.prefixes:
            self.prefixes.plan(step, output, lacks)
            loading |= self.prefixes.fetcher.loading
        step.awaits_loads = loading and not (scheduled or paused)
        return step

    def update(self, report: Report, sent: Iterable[str], loaded: Collection[str]) -> None:
        if loaded and not self._host.paused:
            self._model_changed()  # now, as the next step runs these requests without asking us
        self._prefill.update(report, sent)
        self._decode.update(report, loaded)
        if self.prefixes:
            self.prefixes.update(report, loaded)

    def finish(
        self, request: Any, tables: Tables, prefill: Prefill | None
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether vLLM must keep the request's blocks, and what to tell the router."""
        self._decode.finish(request.request_id)
        if self.prefixes:
            self.prefixes.finish(request)
        completed, answer = request.status not in _NOT_COMPUTED, None
        if completed and prefill:
            tp_size = self._config.parallel_config.tensor_parallel_size
            answer = self._prefill.answer(request, prefill, tp_size)
        return self._prefill.finish(request, tables, completed), answer

    def _prefill_found(self, prefill: bootstrap.Engine) -> None:
        if self.prefixes:
            self.prefixes.link(prefill)

    def _model_changed(self) -> bool:
        if not (concerns := self._model.refresh()):
            return False
        # What the old model computed must not leave, or be built on, under the new one's name.
        self._host.forget_prefixes()
        self._prefill.model_changed(concerns)
        self._decode.model_changed(concerns)
        if self.prefixes:
            self.prefixes.model_changed(concerns)
        return True
