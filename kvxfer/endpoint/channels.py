"""An endpoint's open channels: their jobs, their workers' events, and closing them."""

import logging
from dataclasses import dataclass, field
from typing import Any

from kvxfer.control.reactor import Reactor
from kvxfer.endpoint.driver import Driver
from kvxfer.endpoint.meter import Meter
from kvxfer.native import _core
from kvxfer.protocol import actions
from kvxfer.protocol.machine import own_error
from kvxfer.protocol.peer import Peer
from kvxfer.protocol.state import ChannelState
from kvxfer.transport.base import Channel, Resources
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))


@dataclass(slots=True)
class _Open:
    channel: Channel
    state: ChannelState
    jobs: dict[int, _core.Job] = field(default_factory=dict)  # by epoch


class Channels:
    """Carries out the actions on channels and jobs. Used under the lock."""

    def __init__(
        self, reactor: Reactor, driver: Driver[Any], meter: Meter, resources: Resources
    ) -> None:
        self._reactor, self._driver, self._meter = reactor, driver, meter
        self._table, self._own_doorbell = resources.progress_table, resources.workers.doorbell
        self._open: dict[ChannelState, _Open] = {}
        self._by_id: dict[int, _Open] = {}
        driver.handlers |= {
            actions.StartJob: self._start_job,
            actions.AddSegments: self._add_segments,
            actions.StopJob: self._stop_job,
            actions.Subscribe: self._subscribe,
            actions.Revoke: self._revoke,
            actions.ChannelChosen: self._chosen,
        }

    def add(self, number: int, channel: Channel) -> ChannelState:
        facts = channel.mode, channel.transport, channel.checksum, channel.merit, channel.degraded
        state = ChannelState(number, *facts, channel.peer_slots)
        self._open[state] = self._by_id[channel.id] = _Open(channel, state)
        self._meter.channel_opened(channel, state)
        return state

    async def close(self, action: actions.CloseChannel) -> None:
        """Without the lock."""
        channel = self._open[action.channel].channel
        try:
            await channel.close()
        finally:
            with self._driver as machine:
                del self._open[action.channel], self._by_id[channel.id]
                self._meter.channel_closed(channel)
                machine.channel_closed(action)

    async def close_rest(self) -> None:
        """Without the lock: close those that a crash has made the machine lose track of."""
        for entry in list(self._open.values()):
            entry.state.is_open = False
            await entry.channel.close()
            with self._reactor:
                del self._open[entry.state], self._by_id[entry.channel.id]
                self._meter.channel_closed(entry.channel)

    def job_ended(self, channel_id: int, epoch: int, moved: bool) -> None:
        if (entry := self._by_id.get(channel_id)) and (job := entry.jobs.pop(epoch, None)):
            handshake = self._driver.machine.handshake
            self._driver.give(handshake.job_ended, entry.state, epoch, job, moved)

    def describe(self, peer: Peer) -> dict[str, Any]:
        """What `status()` says of the channel that a peer uses."""
        if not (state := peer.current or next(reversed(peer.channels.values()), None)):
            return {"transport": "", "why": "", "nics": {}}
        channel, nics = self._open[state].channel, dict[str, int]()
        for nic, path in zip(channel.nics, channel.native.counters(), strict=False):
            nics[nic] = nics.get(nic, 0) + path.nbytes
        return {"transport": channel.transport, "why": channel.why, "nics": nics}

    # A channel that has begun to close is left alone: its closing ends its jobs.

    def _start_job(self, job: actions.StartJob) -> None:
        if job.channel.is_open:
            entry = self._open[job.channel]
            try:
                entry.jobs[job.epoch] = entry.channel.native.start(
                    job.epoch, job.totals, job.slot, job.generation, job.layer, job.priority
                )
            except Exception as error:
                handshake = self._driver.machine.handshake
                handshake.job_failed(job.channel, job.epoch, own_error(error))
                handshake.job_ended(job.channel, job.epoch, None, moved=False)

    def _add_segments(self, more: actions.AddSegments) -> None:
        entry = self._open[more.channel]
        if more.channel.is_open and (job := entry.jobs.get(more.epoch)):
            try:
                entry.channel.native.append(job, more.overlap, more.plan())
            except Exception as error:
                handshake = self._driver.machine.handshake
                handshake.job_failed(more.channel, more.epoch, own_error(error))
                # Before a grant leaves, or the sender's frames would seem to lie outside it.
                if entry.channel.native.cancel(more.epoch):
                    handshake.job_ended(more.channel, more.epoch, entry.jobs.pop(more.epoch), False)

    def _stop_job(self, job: actions.StopJob) -> None:
        channel = self._open[job.channel].channel
        if job.channel.is_open and channel.native.cancel(job.epoch):  # or an event will follow
            self.job_ended(channel.id, job.epoch, moved=False)

    def _subscribe(self, action: actions.Subscribe) -> None:
        assert self._table is not None
        channel = self._open[action.channel].channel
        doorbell = self._own_doorbell if action.own else channel.peer_doorbell
        self._table.native.subscribe(action.slot, doorbell)

    def _revoke(self, action: actions.Revoke) -> None:
        assert self._table is not None
        self._table.native.revoke(action.slot)

    def _chosen(self, action: actions.ChannelChosen) -> None:
        channel, address = self._open[action.channel].channel, action.peer.address
        if action.again:
            self._meter.metrics.reconnects.inc()
        level = logging.WARNING if channel.fell_back else logging.INFO
        name = channel.transport + (", a slower transport," if channel.fell_back else "")
        log.log(level, "%s with %s: %s", name, address, channel.why, extra={"peer": address})
