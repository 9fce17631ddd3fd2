"""An endpoint's open channels, and closing them."""

import logging
from typing import Any

from kvxfer.control.reactor import Reactor
from kvxfer.endpoint.driver import Driver
from kvxfer.endpoint.meter import Meter
from kvxfer.native import _core
from kvxfer.protocol import actions
from kvxfer.protocol.peer import Peer
from kvxfer.protocol.state import ChannelState
from kvxfer.transport.base import Channel
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer"))


class Channels:
    """Used under the lock. It keeps each alive for as long as the handshake may use it."""

    def __init__(self, reactor: Reactor, driver: Driver[Any], meter: Meter) -> None:
        self._reactor, self._driver, self._meter = reactor, driver, meter
        self._open: dict[ChannelState, tuple[Peer, Channel]] = {}
        driver.handlers[actions.ChannelChosen] = self._chosen

    def add(self, peer: Peer, number: int, channel: Channel) -> ChannelState:
        facts = channel.mode, channel.transport, channel.checksum, channel.peer_slots
        native = _core.ChannelState(number, *facts, channel.native, channel.peer_doorbell)
        state = ChannelState(number, channel.transport, channel.merit, channel.degraded, native)
        self._open[state] = peer, channel
        self._meter.channel_opened(channel, state)
        return state

    async def close(self, action: actions.CloseChannel) -> None:
        """Without the lock."""
        _, channel = self._open[action.channel]
        try:
            await channel.close()
        finally:
            with self._driver as machine:
                del self._open[action.channel]
                self._meter.channel_closed(channel)
                machine.channel_closed(action)

    async def close_rest(self) -> None:
        """Without the lock: close those that a crash has made the machine lose track of."""
        for state, (peer, channel) in list(self._open.items()):
            self._driver.machine.handshake.close_channel(peer.native, state.native)
            await channel.close()
            with self._reactor:
                del self._open[state]
                self._meter.channel_closed(channel)

    def current(self, peer: Peer) -> Channel:
        assert peer.current
        return self._open[peer.current][1]

    def describe(self, peer: Peer) -> dict[str, Any]:
        """What `status()` says of the channel that a peer uses."""
        if not (state := peer.current or next(reversed(peer.channels.values()), None)):
            return {"transport": "", "why": "", "nics": {}}
        channel, nics = self._open[state][1], dict[str, int]()
        for nic, path in zip(channel.nics, channel.native.counters(), strict=False):
            nics[nic] = nics.get(nic, 0) + path.nbytes
        return {"transport": channel.transport, "why": channel.why, "nics": nics}

    def _chosen(self, action: actions.ChannelChosen) -> None:
        channel, address = self._open[action.channel][1], action.peer.address
        if action.again:
            self._meter.metrics.reconnects.inc()
        level = logging.WARNING if channel.fell_back else logging.INFO
        name = channel.transport + (", a slower transport," if channel.fell_back else "")
        log.log(level, "%s with %s: %s", name, address, channel.why, extra={"peer": address})
