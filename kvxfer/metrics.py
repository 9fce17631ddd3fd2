"""What is counted. No label ever holds text from a peer or a transfer's id."""

import importlib.metadata
import platform
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from kvxfer.endpoint.stats import TransferStats, families
from kvxfer.protocol.wire import VERSION
from kvxfer.transport.base import Channel

_lock = threading.Lock()
_by_registry: "weakref.WeakKeyDictionary[CollectorRegistry, Metrics]" = weakref.WeakKeyDictionary()


def version() -> str:
    try:
        return importlib.metadata.version("kvxfer")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


class Metrics(Collector):
    """The metrics of one registry, which any number of ends share."""

    def __init__(self) -> None:
        self._inner = CollectorRegistry()
        self.refreshers: set[Callable[[], None]] = set()
        """Each end's way to bring in what its native threads have counted."""
        self.tallies: dict[str, TransferStats] = {}

        def make(kind: Any, name: str, text: str, *labels: str) -> Any:
            return kind(f"kvxfer_{name}", text, labels, registry=self._inner)

        path = ("direction", "transport")
        self.bytes = make(Counter, "bytes", "Cache payload moved.", *path)
        self.fragments = make(Counter, "fragments", "Contiguous runs moved.", *path, "mode")
        self.writes = make(Counter, "writes", "RDMA writes or socket sends of data.", "transport")
        self.nic_bytes = make(Counter, "nic_bytes", "Cache payload by NIC.", "direction", "nic")
        self.nic_errors = make(Counter, "nic_errors", "Queue pairs that failed, by NIC.", "nic")
        self.reconnects = make(Counter, "reconnects", "Links and data paths built again.")
        self.refused = make(Counter, "refused_peers", "Peers turned away.", "reason")
        self.peers = make(Gauge, "peers", "Open links.", "direction")
        self.channels = make(
            Gauge, "channels", "Open data paths, and why each was chosen.", *path, "choice"
        )
        build = make(Gauge, "build_info", "This build.", "version", "protocol", "python")
        build.labels(version(), VERSION, platform.python_version()).set(1)

    @staticmethod
    def of(registry: CollectorRegistry | None) -> "Metrics":
        registry = REGISTRY if registry is None else registry
        with _lock:
            if registry not in _by_registry:
                metrics = Metrics()
                registry.register(metrics)
                _by_registry[registry] = metrics
            return _by_registry[registry]

    def describe(self) -> Iterator[Metric]:
        yield from self._inner.collect()
        yield from families({})

    def collect(self) -> Iterator[Metric]:
        for refresh in list(self.refreshers):
            refresh()
        for metric in self._inner.collect():
            metric.samples = [each for each in metric.samples if not each.name.endswith("_created")]
            yield metric
        yield from families(dict(self.tallies))


class Meter:
    """One end's use of the metrics. Called under the end's lock."""

    def __init__(self, metrics: Metrics, direction: str) -> None:
        self.metrics = metrics
        self._direction = direction
        self.tally = metrics.tallies.setdefault(direction, TransferStats())
        self.peers = metrics.peers.labels(direction)
        self._counted: dict[Channel, dict[object, int]] = {}

    def channel_opened(self, channel: Channel) -> None:
        self._counted[channel] = {}
        self._gauge(channel).inc()
        self._count(channel)

    def channel_closed(self, channel: Channel) -> None:
        if channel in self._counted:
            self._count(channel)
            self._gauge(channel).dec()
            del self._counted[channel]

    def refresh(self) -> None:
        for channel in self._counted:
            self._count(channel)

    def _gauge(self, channel: Channel) -> Any:
        return self.metrics.channels.labels(self._direction, channel.transport, channel.choice)

    def _count(self, channel: Channel) -> None:
        metrics, counted = self.metrics, self._counted[channel]
        path, lanes = (self._direction, channel.transport), channel.native.counters()

        def catch_up(key: object, total: int, counter: Any, *labels: str) -> None:
            counter.labels(*labels).inc(total - counted.get(key, 0))
            counted[key] = total

        if channel.pulled and channel.local.sending:
            catch_up("bytes", channel.pulled_bytes, metrics.bytes, *path)
            return
        nbytes, direct, packed, writes, _ = map(sum, zip([0] * 5, *lanes, strict=True))
        catch_up("bytes", nbytes, metrics.bytes, *path)
        catch_up("direct", direct, metrics.fragments, *path, "direct")
        catch_up("packed", packed, metrics.fragments, *path, "packed")
        if channel.local.sending:
            catch_up("writes", writes, metrics.writes, channel.transport)
        for index, (nic, lane) in enumerate(zip(channel.nics, lanes, strict=False)):
            catch_up((index, "bytes"), lane[0], metrics.nic_bytes, self._direction, nic)
            catch_up((index, "errors"), lane[4], metrics.nic_errors, nic)
