"""vLLM's connector hooks. vLLM makes one connector in its scheduler, and one in each worker."""

# vLLM is no dependency, so to mypy its classes are Any.
# mypy: allow-subclassing-any

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pcp_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvxfer.integrations.common.metrics import Reporter
from kvxfer.integrations.vllm import engine, internals
from kvxfer.integrations.vllm.adapters import Adapters
from kvxfer.integrations.vllm.decode_worker import DecodeWorker
from kvxfer.integrations.vllm.listing import Listing
from kvxfer.integrations.vllm.prefill_worker import PrefillWorker
from kvxfer.integrations.vllm.prefix_scheduler import PrefixScheduler
from kvxfer.integrations.vllm.prefix_worker import PrefixWorker
from kvxfer.integrations.vllm.reading import gather, read_layout
from kvxfer.integrations.vllm.scheduler import Scheduler
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.stats import PromMetrics, Stats
from kvxfer.integrations.vllm.step import Report, Step

REPORT_SECONDS = 1.0

# MultiConnector finds a child's class by its name, to read the child's metrics.
with suppress(ValueError):  # the name is registered already
    KVConnectorFactory.register_connector("KvxferConnector", __name__, "KvxferConnector")


@dataclass
class Metadata(base.KVConnectorMetadata):
    step: Step


@dataclass
class WorkerMetadata(base.KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        self.report.add(other.report)
        return self


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    addresses: list[str]


class KvxferConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Pushes prompts' caches from a `kv_producer` to a `kv_consumer`. See docs/vllm.md."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_through_vllm()
        engine.check(kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        if self._settings.share_prefixes:
            engine.check_sharing(vllm_config, kv_cache_config)
        self._produces = self._kv_transfer_config.is_kv_producer
        self._consumes = self._kv_transfer_config.is_kv_consumer
        # In the scheduler.
        self._scheduler: Scheduler
        self._sharing: PrefixScheduler | None = None
        self._listing = Listing(vllm_config, self._settings)
        # In a worker.
        self._sending: PrefillWorker | None = None
        self._receiving: DecodeWorker | None = None
        self._prefixes: PrefixWorker | None = None
        self._ends: list[PrefillWorker | DecodeWorker | PrefixWorker] = []
        self._asleep = False
        self._reporter = Reporter(
            vllm_config.parallel_config.rank if role == base.KVConnectorRole.WORKER else "scheduler"
        )
        self._reported = -math.inf
        self._was_busy = self._report_later = False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        settings = Settings.parse(kv_transfer_config.kv_connector_extra_config)
        access = KVCacheAccess.IN_PROCESS
        if settings.transport in ("auto", "rdma"):
            access |= KVCacheAccess.REGISTERS
        # On one host the receiver maps the sender's memory, never the reverse.
        sends = kv_transfer_config.is_kv_producer or settings.share_prefixes
        mapped = sends and settings.transport in ("auto", "cuda-ipc")
        if mapped and settings.export_fd is not False and current_platform.is_cuda():
            # vLLM refuses to start if we ask for descriptors and it has no extensible cache, which
            # alone needs them. So we ask only the worker that goes on to allocate such a cache.
            worker = internals.calling("WorkerBase")
            if settings.export_fd or (worker and worker.cache_config.enable_extensible_kv_cache):
                access |= KVCacheAccess.EXPORTS_FD
        return access

    def shutdown(self) -> None:
        self.unregister_kv_caches()
        self._listing.close()
        if self._sharing:
            self._sharing.close()

    # The scheduler's hooks.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        host = internals.Engine(self, kv_cache_manager)
        self._scheduler = Scheduler(self._vllm_config, self._kv_cache_config, self._settings, host)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        addresses = (each for rank in sorted(metadata) for each in metadata[rank].addresses)
        workers = list(dict.fromkeys(addresses))
        if self._settings.share_prefixes:
            self._sharing = self._scheduler.share(workers, self._reporter.registry)
        if self._produces:
            self._listing.publish(workers, self._sharing.address if self._sharing else None)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._scheduler.match(request, num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        # vLLM does not clear the new blocks of these groups, and a load may fill only part of the
        # last. So name only the groups that it would otherwise compute again, which move whole.
        config = self._kv_cache_config
        return tuple(
            index
            for index in config.transfer_group_ids
            if config.kv_cache_groups[index].prefix_replay_tokens
        )

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        return Metadata(self._scheduler.plan(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        metadata = connector_output.kv_connector_worker_meta
        self._scheduler.update(
            metadata.report if metadata else Report(),
            connector_output.finished_sending or (),
            connector_output.finished_recving or (),
        )

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, block_ids, self._listing.prefill)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    def has_pending_block_frees(self) -> bool:
        return bool(self._sharing and self._sharing.can_free_blocks())

    # A worker's hooks.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._tensors = kv_caches

    def on_kv_cache_ready(self) -> None:
        settings, registry = self._settings, self._reporter.registry
        receives = self._consumes or settings.share_prefixes
        worker, quantize = internals.require("WorkerBase"), settings.quantize and receives
        layout = read_layout(worker, self._kv_cache_config, self._tensors, quantize)
        adapters: Callable[[Any], str] = str
        if lora_config := self._vllm_config.lora_config:
            adapters = Adapters(worker.model_runner.lora_manager, lora_config).digest
        if self._produces or settings.share_prefixes:
            parallel = self._vllm_config.parallel_config
            offset = (parallel.data_parallel_rank_local or 0) * parallel.world_size + parallel.rank
            port = settings.worker_port and settings.worker_port + offset
            self._sending = PrefillWorker(layout, settings, registry, port, adapters)
            self._ends.append(self._sending)
        if receives:
            self._receiving = DecodeWorker(layout, settings, registry, adapters)
            self._ends.append(self._receiving)
        if settings.share_prefixes and self._sending and self._receiving:
            self._prefixes = PrefixWorker(layout, self._sending, self._receiving, adapters)
            self._ends.append(self._prefixes)

    def get_handshake_metadata(self) -> Handshake | None:
        # vLLM may keep only one answer from each group of prefill's context-parallel ranks.
        return Handshake(gather(get_pcp_group(), self._sending.address)) if self._sending else None

    def unregister_kv_caches(self) -> None:
        self._asleep = True
        for end in self._ends:
            end.close()

    def restore_kv_caches(self) -> None:
        if self._asleep:
            self._asleep = False
            for end in self._ends:
                end.open()

    def handle_preemptions(self, kv_connector_metadata: Metadata) -> None:
        if self._sending:
            self._sending.preempt(kv_connector_metadata.step)

    def bind_connector_metadata(self, connector_metadata: Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._report_later = connector_metadata.step.awaits_loads
        if self._sending:
            self._sending.begin(connector_metadata.step)
        if self._prefixes:
            self._prefixes.serve(connector_metadata.step)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._receiving:
            self._receiving.begin(self._get_connector_metadata().step)
        if self._prefixes:
            self._prefixes.fetch(self._get_connector_metadata().step)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing to wait for: a request runs only after its whole cache has arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        # With micro-batches, this call covers only some of the step's requests.
        if self._sending and not self._vllm_config.parallel_config.use_ubatching:
            self._sending.save(layer_name)

    def wait_for_save(self) -> None:
        if self._sending:
            self._sending.end()

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        self._was_busy |= any(end.busy for end in self._ends)
        sent = self._sending.finished() if self._sending else set()
        loaded, failed = self._receiving.finished() if self._receiving else (set(), set())
        if self._prefixes:
            loaded |= self._prefixes.finished()
        self._report_later &= not failed
        return base.KVConnectorTransferResults(sent, loaded, failed)

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        report = Report()
        for end in self._ends:
            report.add(end.report())
        return WorkerMetadata(report) if report else None

    def get_kv_connector_stats(self) -> Stats | None:
        is_due = self._sharing.report_due() if self._sharing else self._worker_report_due()
        changes = self._reporter.changes() if is_due else None
        return Stats({"changes": changes}) if changes else None

    def _worker_report_due(self) -> bool:
        # Report after the last transfer too, as there may be no further step. But a request that
        # has just been loaded will have one, in which the GPU's work hides the report's cost.
        fell_idle = self._was_busy and not any(end.busy for end in self._ends)
        if fell_idle and self._report_later:
            return False
        if not self._ends or not (fell_idle or time.monotonic() > self._reported + REPORT_SECONDS):
            return False
        self._reported, self._was_busy = time.monotonic(), False
        return True

    # The API server's hooks.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats({"changes": list(data["changes"])} if data else {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _log_through_vllm() -> None:
    """vLLM configures only its own logger. An operator's handlers for ours take precedence."""
    ours = logging.getLogger("kvxfer")
    if not ours.handlers:
        ours.parent = logging.getLogger("vllm")
        ours.setLevel(ours.level)  # which makes it look up its inherited level again
