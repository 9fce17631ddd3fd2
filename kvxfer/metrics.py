"""What is counted. No label ever holds text from a peer or a transfer's id."""

import os
import platform
import threading
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import add
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from prometheus_client.values import MutexValue

from kvxfer.errors import REASONS
from kvxfer.native import _core
from kvxfer.protocol.messages import VERSION
from kvxfer.util.version import __version__

_BUCKETS = (0.00025, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_BOUNDS = [*map(floatToGoString, _BUCKETS), "+Inf"]
_HISTOGRAMS = {
    "transfer": "From send or expect to a transfer's success.",
    "grant_wait": "From send or expect until data could flow.",
    "wire": "Time in which some of a transfer's bytes were moving.",
}
_REFUSALS = ("auth", "protocol", "mismatch", "limit", "closed", "internal")
_lock = threading.Lock()
_by_registry: "weakref.WeakKeyDictionary[CollectorRegistry, Metrics]" = weakref.WeakKeyDictionary()


def _private(kind: Any) -> Any:
    """prometheus_client chooses for a whole process whether values lie in files."""

    def keep_in_memory(self: Any) -> None:
        self._value = MutexValue(*[None] * 6)  # type: ignore[no-untyped-call]
        self._created = 0.0

    return type(kind.__name__, (kind,), {"_metric_init": keep_in_memory})


_PRIVATE = {kind: _private(kind) for kind in (Counter, Gauge)}


class WeakMethods:
    """A set of bound methods that keeps none of their objects alive."""

    def __init__(self) -> None:
        self._methods: set[weakref.WeakMethod[Callable[[], None]]] = set()

    def add(self, method: Callable[[], None]) -> None:
        self._methods.add(weakref.WeakMethod(method, self._methods.discard))

    def discard(self, method: Callable[[], None]) -> None:
        self._methods.discard(weakref.WeakMethod(method))

    def __iter__(self) -> Iterator[Callable[[], None]]:
        return filter(None, (each() for each in self._methods.copy()))


class PrefixMetrics:
    """They appear only once an engine shares prefixes."""

    LOOKUPS = (
        *("fetched", "no_peers", "not_held", "holder_unusable", "computing_quicker"),
        *("refused", "failed", "unneeded"),
    )
    ASKS = ("served", "evicted", "busy", "cancelled", "failed")

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make, self._shown = make, False

    def show(self) -> None:
        with _lock:
            if self._shown:
                return
            self._shown, make = True, self._make
            self.peers = make(Gauge, "prefix_peers", "Engines linked to share prefixes.")
            self.lookups = make(Counter, "prefix_lookups", "Prompts looked up.", "outcome")
            self.lookup_seconds = make(Counter, "prefix_lookup_seconds", "Time spent looking up.")
            self.asks = make(Counter, "prefix_asks", "Prefixes that peers asked for.", "outcome")
            self.tokens = make(Counter, "prefix_tokens", "Tokens of prefixes moved.", "direction")
            self.pinned = make(Gauge, "prefix_pinned_tokens", "Tokens of prefixes being served.")
            for counter, values in (
                (self.lookups, self.LOOKUPS),
                (self.asks, self.ASKS),
                (self.tokens, ("fetched", "served")),
            ):
                for value in values:
                    counter.labels(value)


class Metrics(Collector):
    """The metrics of one registry, which any number of endpoints share.

    A forked child starts from zero, and never touches what it inherited, whose locks may be held.
    """

    def __init__(self, private: bool = False) -> None:
        self._private = private
        self._start()

    def _start(self) -> None:
        self._inner = CollectorRegistry()
        self.refreshers = WeakMethods()
        """Each endpoint's way to bring in what its native threads have counted."""
        self.stats: dict[str, TransferStats] = {}

        def make(kind: Any, name: str, text: str, *labels: str) -> Any:
            kind = _PRIVATE[kind] if self._private else kind
            return kind(f"kvxfer_{name}", text, labels, registry=self._inner)

        path = ("direction", "transport")
        self.bytes = make(Counter, "bytes", "Cache payload moved.", *path)
        self.fragments = make(Counter, "fragments", "Contiguous runs moved.", *path, "mode")
        self.writes = make(Counter, "writes", "RDMA writes or socket sends of data.", "transport")
        self.nic_bytes = make(Counter, "nic_bytes", "Cache payload by NIC.", "direction", "nic")
        self.nic_errors = make(Counter, "nic_errors", "Queue pairs that failed, by NIC.", "nic")
        self.reconnects = make(Counter, "reconnects", "Connections and channels built again.")
        self.refused = make(Counter, "refused_peers", "Peers turned away.", "reason")
        for reason in _REFUSALS:  # `increase` cannot see the first count of a new series
            self.refused.labels(reason)
        self.peers = make(Gauge, "peers", "Open connections.", "direction")
        self.channels = make(
            Gauge, "channels", "Open channels, and why each was chosen.", *path, "choice"
        )
        self.prefixes = PrefixMetrics(make)
        build = make(Gauge, "build_info", "This build.", "version", "protocol", "python")
        build.labels(__version__, VERSION, platform.python_version()).set(1)
        self._pid = os.getpid()

    def restart_if_forked(self) -> None:
        if self._pid != os.getpid():
            with _lock:
                if self._pid != os.getpid():
                    self._start()

    @staticmethod
    def of(registry: CollectorRegistry | None, private: bool = False) -> "Metrics":
        """If the first call says `private`, multiprocess mode exports none of them by itself."""
        registry = REGISTRY if registry is None else registry
        with _lock:
            if registry not in _by_registry:
                metrics = Metrics(private)
                registry.register(metrics)
                _by_registry[registry] = metrics
            metrics = _by_registry[registry]
        metrics.restart_if_forked()
        return metrics

    def describe(self) -> Iterator[Metric]:
        self.restart_if_forked()
        yield from self._inner.collect()
        yield from _families({})

    def collect(self) -> Iterator[Metric]:
        self.restart_if_forked()
        for refresh in self.refreshers:
            refresh()
        for metric in self._inner.collect():
            metric.samples = [each for each in metric.samples if not each.name.endswith("_created")]
            yield metric
        yield from _families(dict(self.stats))


class TransferStats:
    """The transfers of one direction.

    prometheus_client's own metrics would take longer to update than the rest of a transfer's end.
    So each endpoint counts in stats of its own, which the registry's absorb at each scrape.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.in_flight = 0
        self.outcomes = dict.fromkeys(("ok", *REASONS), 0)
        self.counts = [[0] * len(_BOUNDS) for _ in _HISTOGRAMS]
        self.sums = [0.0] * len(_HISTOGRAMS)

    def ended(self, outcome: str, result: _core.Result, seconds: float) -> None:
        self.outcomes[outcome] += 1
        if outcome != "ok":
            return
        (whole, waiting, wire), sums, waited = self.counts, self.sums, result.waited
        whole[bisect_left(_BUCKETS, seconds)] += 1
        sums[0] += seconds
        if waited is not None:
            waiting[bisect_left(_BUCKETS, waited)] += 1
            wire[bisect_left(_BUCKETS, result.wire_seconds)] += 1
            sums[1] += waited
            sums[2] += result.wire_seconds

    def absorb(self, other: "TransferStats") -> None:
        with self.lock:
            self.in_flight += other.in_flight
            self.outcomes = {key: n + other.outcomes[key] for key, n in self.outcomes.items()}
            pairs = zip(self.counts, other.counts, strict=True)
            self.counts = [[*map(add, *pair)] for pair in pairs]
            self.sums = [*map(add, self.sums, other.sums)]


def _families(stats: dict[str, TransferStats]) -> Iterator[Metric]:
    """Return the metrics of the transfers, whose stats are given by direction."""
    labels = ["direction"]
    ended = CounterMetricFamily("kvxfer_transfers", "Transfers ended.", labels=[*labels, "outcome"])
    flying = GaugeMetricFamily("kvxfer_transfers_in_flight", "Transfers not ended.", labels=labels)
    histograms = [
        HistogramMetricFamily(f"kvxfer_{name}_seconds", text, labels=labels)
        for name, text in _HISTOGRAMS.items()
    ]
    for direction, each in stats.items():
        with each.lock:
            flying.add_metric([direction], each.in_flight)
            for outcome, count in each.outcomes.items():
                ended.add_metric([direction, outcome], count)
            for family, counts, total in zip(histograms, each.counts, each.sums, strict=True):
                buckets = list(zip(_BOUNDS, accumulate(counts), strict=True))
                family.add_metric([direction], buckets, total)
    return iter((ended, flying, *histograms))


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
