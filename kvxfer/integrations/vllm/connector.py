"""vLLM's connector hooks. vLLM makes one connector in its scheduler, and one in each worker."""

# vLLM is no dependency, so to mypy its classes are Any.
# mypy: allow-subclassing-any

import math
import re
import time
from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.platforms import current_platform
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from kvxfer.control.address import is_wildcard
from kvxfer.integrations.vllm import bootstrap, engine
from kvxfer.integrations.vllm.decode_scheduler import DecodeScheduler
from kvxfer.integrations.vllm.decode_worker import DecodeWorker
from kvxfer.integrations.vllm.directory import Directory
from kvxfer.integrations.vllm.metrics import Mirror, Reporter
from kvxfer.integrations.vllm.params import asks
from kvxfer.integrations.vllm.prefill_scheduler import PrefillScheduler
from kvxfer.integrations.vllm.prefill_worker import PrefillWorker
from kvxfer.integrations.vllm.settings import Settings
from kvxfer.integrations.vllm.step import Step

REPORT_SECONDS = 1.0
_NOT_COMPUTED = (
    RequestStatus.FINISHED_ABORTED,
    RequestStatus.FINISHED_ERROR,
    RequestStatus.FINISHED_IGNORED,
)


@dataclass
class Metadata(base.KVConnectorMetadata):
    step: Step


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):
    address: str


class Stats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Any) -> "Stats":
        self.data.setdefault("changes", []).extend(other.data.get("changes", ()))
        return self

    def reduce(self) -> dict[str, int | float]:
        totals: dict[str, int | float] = {}
        for name, _, _, labels, value in self.data.get("changes", ()):
            if name == "kvxfer_transfers" and value:
                key = f"{labels['direction']} {labels['outcome']}"
                totals[key] = totals.get(key, 0) + int(value)
        return totals

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labelnames: Any, labelvalues: Any) -> None:
        super().__init__(config, types, labelnames, labelvalues)
        self._mirror = Mirror(
            {kind.__name__.lower(): types[kind] for kind in (Counter, Gauge, Histogram)}
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = zip(self._labelnames, self.per_engine_labelvalues[engine_idx], strict=True)
        self._mirror.apply(transfer_stats_data.get("changes", ()), dict(labels))


class KvxferConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Pushes prompts' caches from a `kv_producer` to a `kv_consumer`. See docs/vllm.md."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        engine.check(vllm_config, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._produces = self._kv_transfer_config.is_kv_producer
        self._consumes = self._kv_transfer_config.is_kv_consumer
        # In the scheduler.
        self._prefill = PrefillScheduler(
            math.lcm(*(group.block_size for group in kv_cache_config.transfer_groups)),
            hold_last=engine.reuses_blocks_early(vllm_config, kv_cache_config),
        )
        self._decode = DecodeScheduler(Directory(self._settings))
        self._bootstrap: bootstrap.Bootstrap | None = None
        # In a worker.
        self._sending: PrefillWorker | None = None
        self._receiving: DecodeWorker | None = None
        self._ends: list[PrefillWorker | DecodeWorker] = []
        self._asleep = False
        self._reporter = Reporter(vllm_config.parallel_config.rank)
        self._reported = -math.inf
        self._was_busy = False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        settings = Settings.parse(kv_transfer_config.kv_connector_extra_config)
        access = KVCacheAccess.IN_PROCESS
        if settings.transport in ("auto", "rdma"):
            access |= KVCacheAccess.REGISTERS
        # On one host decode maps prefill's memory, never the reverse.
        mapped = kv_transfer_config.is_kv_producer and settings.transport in ("auto", "cuda-ipc")
        if mapped and settings.export_fd and current_platform.is_cuda():
            access |= KVCacheAccess.EXPORTS_FD
        return access

    def shutdown(self) -> None:
        self.unregister_kv_caches()
        if self._bootstrap is not None:
            self._bootstrap.close()
            self._bootstrap = None

    # The scheduler's hooks.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        settings, parallel = self._settings, self._vllm_config.parallel_config
        workers = [metadata[rank].address for rank in sorted(metadata)]
        # The ranks of one server share vLLM's random engine id, but for its suffix.
        key = re.sub(r"(_dp\d+)+$", "", self._kv_transfer_config.engine_id) + settings.secret
        if (dp_rank := self._dp_rank()) == 0:
            if self._bootstrap is None:
                self._bootstrap = bootstrap.Bootstrap(settings.host, settings.bootstrap_port, key)
            self._bootstrap.add(0, workers)
            return
        host = settings.host
        if is_wildcard(host):
            host = "localhost" if parallel.local_engines_only else parallel.data_parallel_master_ip
        bootstrap.register(host, settings.bootstrap_port, key, dp_rank, workers)

    def on_new_request(self, request: Any) -> None:
        if self._consumes and asks(request, "do_remote_prefill"):
            self._decode.add(request)
        elif self._produces and asks(request, "do_remote_decode") and self._prefill.add(request):
            request.max_tokens = 1  # more would change blocks that are being sent
            if engine.drops_tokens(self._kv_cache_config):
                engine.drop_last_token(self._vllm_config, self._kv_cache_config, request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._decode.match(request, num_computed_tokens)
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
        if self._consumes and asks(request, "do_remote_prefill"):
            self._decode.start(request, blocks.get_block_ids(), num_external_tokens)
            request.kv_transfer_params["do_remote_prefill"] = False  # vLLM reads it too

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        step = self._prefill.plan(
            scheduler_output.num_scheduled_tokens,
            scheduler_output.preempted_req_ids or (),
            scheduler_output.kv_connector_block_state.get_block_ids,
        )
        self._decode.plan(step)
        return Metadata(step)

    def update_connector_output(self, connector_output: Any) -> None:
        for request in connector_output.finished_recving or ():
            self._decode.loaded(request)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._decode.finish(request.request_id)
        return self._prefill.finish(request, block_ids, request.status not in _NOT_COMPUTED), None

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        return self._decode.busy

    # A worker's hooks.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._tensors = kv_caches

    def on_kv_cache_ready(self) -> None:
        layout = engine.read_layout(self._vllm_config, self._kv_cache_config, self._tensors)
        settings, registry = self._settings, self._reporter.registry
        if self._produces:
            parallel = self._vllm_config.parallel_config
            offset = (parallel.data_parallel_rank_local or 0) * parallel.world_size + parallel.rank
            port = settings.worker_port and settings.worker_port + offset
            self._sending = PrefillWorker(layout, settings, registry, port)
            self._ends.append(self._sending)
        if self._consumes:
            self._receiving = DecodeWorker(layout, settings, registry)
            self._ends.append(self._receiving)

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._sending.address) if self._sending else None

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
        if self._sending:
            self._sending.begin(connector_metadata.step)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._receiving:
            self._receiving.begin(self._get_connector_metadata().step)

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
        return base.KVConnectorTransferResults(sent, loaded, failed)

    def get_kv_connector_stats(self) -> Stats | None:
        # Report after the last transfer too, as there may be no further step.
        fell_idle = self._was_busy and not any(end.busy for end in self._ends)
        if not self._ends or not (fell_idle or time.monotonic() > self._reported + REPORT_SECONDS):
            return None
        self._reported, self._was_busy = time.monotonic(), False
        changes = self._reporter.changes()
        return Stats({"changes": changes}) if changes else None

    # The API server's hooks.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats({"changes": list(data["changes"])} if data else {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> PromMetrics:
        return PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def _dp_rank(self) -> int:
        """This engine's rank among those behind its HTTP address, as a router counts them."""
        parallel = self._vllm_config.parallel_config
        if parallel.data_parallel_external_lb:
            return 0
        if parallel.data_parallel_hybrid_lb:
            return int(parallel.data_parallel_rank_local or 0)
        return int(parallel.data_parallel_index)
