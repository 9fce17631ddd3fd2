"""Brings what one endpoint's native workers have counted into the metrics."""

from collections.abc import Sized
from typing import Any

from kvxfer.metrics import Metrics, TransferStats
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.state import ChannelState
from kvxfer.transport.base import Channel


class Meter:
    """Used under the endpoint's lock."""

    def __init__(self, metrics: Metrics, sending: bool) -> None:
        self.metrics = metrics
        self._direction = direction = "sent" if sending else "received"
        self._total = metrics.stats.setdefault(direction, TransferStats())
        self.transfers = TransferStats()
        """Since the last `refresh`."""
        self.peers = metrics.peers.labels(direction)
        self._in_flight = 0  # as last reported
        self._counted: dict[Channel, tuple[ChannelState, dict[object, int]]] = {}

    def channel_opened(self, channel: Channel, state: ChannelState) -> None:
        self._counted[channel] = state, {}
        self._gauge(channel).inc()
        self._count(channel)

    def channel_closed(self, channel: Channel) -> None:
        self._count(channel)
        self._gauge(channel).dec()
        del self._counted[channel]

    def refresh(self, in_flight: Sized) -> None:
        self.transfers.in_flight, self._in_flight = len(in_flight) - self._in_flight, len(in_flight)
        self._total.absorb(self.transfers)
        self.transfers = TransferStats()
        for channel in self._counted:
            self._count(channel)

    def _gauge(self, channel: Channel) -> Any:
        return self.metrics.channels.labels(self._direction, channel.transport, channel.choice)

    def _count(self, channel: Channel) -> None:
        metrics, (state, counted) = self.metrics, self._counted[channel]
        path, workers = (self._direction, channel.transport), channel.native.counters()

        def catch_up(key: object, total: int, counter: Any, *labels: str) -> None:
            counter.labels(*labels).inc(total - counted.get(key, 0))
            counted[key] = total

        if channel.mode is Mode.PULL and channel.sending:
            return catch_up("bytes", state.native.pulled_bytes, metrics.bytes, *path)
        catch_up("bytes", sum(each.nbytes for each in workers), metrics.bytes, *path)
        catch_up("direct", sum(each.direct for each in workers), metrics.fragments, *path, "direct")
        catch_up("packed", sum(each.packed for each in workers), metrics.fragments, *path, "packed")
        if channel.sending:
            writes = sum(each.writes for each in workers)
            catch_up("writes", writes, metrics.writes, channel.transport)
        for index, (nic, worker) in enumerate(zip(channel.nics, workers, strict=False)):
            catch_up((index, "bytes"), worker.nbytes, metrics.nic_bytes, self._direction, nic)
            catch_up((index, "errors"), worker.errors, metrics.nic_errors, nic)
