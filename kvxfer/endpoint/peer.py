"""A link to a sender or a receiver, with its channels: building, replacing and closing them."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvxfer.cache.memory import Placement
from kvxfer.control.connection import Connection
from kvxfer.control.reactor import Reactor
from kvxfer.control.remote import read_pool
from kvxfer.errors import TransferError, printable
from kvxfer.metrics import Meter
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol.common import Leg, Life
from kvxfer.protocol.wire import Message
from kvxfer.transport.base import Channel, Resources, Unusable
from kvxfer.transport.negotiation import Negotiation, Transports, close_channel, preference

log = logging.getLogger("kvxfer")

_SETUP_SECONDS = 120
_MOST_CHANNELS = 4
_FIRST_REPROBE_SECONDS, _LAST_REPROBE_SECONDS = 2.0, 16.0
_UNCHECKED = (
    "%s runs an older kvxfer, so the contents of weights, adapters and media are unchecked: "
    "only their names are compared"
)
_channel_ids = itertools.count(1)


@dataclass
class Home:
    """What the peers of one end share."""

    reactor: Reactor
    local: Resources
    transports: Transports
    life: Life[Any]
    meter: Meter
    checksum: bool
    layout: Callable[[Placement, Placement], LayoutMap] = LayoutMap
    by_content: bool = False
    peers: set["Peer"] = field(default_factory=set)
    channels: dict[int, tuple["Peer", Channel]] = field(default_factory=dict)


class Peer:
    """The sender starts each channel. A broken one is replaced, and its legs are offered again."""

    def __init__(self, home: Home, link: Connection) -> None:
        self.link = link
        self.address = link.address
        self.send = link.send
        self.layout: LayoutMap | None = None
        self.legs: dict[str, Leg] = {}
        self.needed_until = 0.0
        """Dialing goes on until then, even with no transfer left to wait for it."""
        self.current: Channel | None = None
        self._home = home
        self._mismatch: TransferError | None = None
        self._checksum = bool(home.checksum)
        self._channels: dict[int, Channel] = {}
        self._last_number = 0
        self._negotiation: Negotiation | None = None
        self._building: dict[int, asyncio.Task[None]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._hung_up_early: set[int] = set()
        self._best = (-99, 0)
        self._reprobe_at, self._reprobe_gap = 0.0, _FIRST_REPROBE_SECONDS

    # For the life of transfers.

    def channel(self, number: int | None = None) -> Channel | None:
        if number is not None:
            return self._channels.get(number)
        if not self.current:
            self._propose()
        return self.current

    def cut(self, channel: Channel) -> None:
        why = "the data path was cut, as a failed transfer did not stop in time"
        self.hang_up(channel, why, cut=True)

    def hang_up(self, channel: Channel, why: str, *, cut: bool = False, tell: bool = True) -> None:
        """On the control thread. The legs hear of it once the channel is fenced."""
        if not channel.is_open:
            self._abandon(channel.number)
            return
        channel.is_open = False
        del self._channels[channel.number]
        if self.current is channel:
            self.current = None
        if tell:
            self.send({"type": "hangup", "channel": channel.number, "cut": cut, "message": why})
        if self.link.is_open and any(leg.channel is channel for leg in self.legs.values()):
            self._log(
                logging.WARNING, "lost the %s path to %s: %s", channel.transport, self.address, why
            )
        task = self._home.reactor.spawn(self._close(channel, TransferError("link_lost", why), cut))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def describe(self) -> dict[str, Any]:
        assert self.layout is not None
        spec = (self.layout.dst if self._home.local.sending else self.layout.src).spec
        channel = self.current or next(reversed(self._channels.values()), None)
        nics: dict[str, int] = {}
        if channel:
            for nic, lane in zip(channel.nics, channel.native.counters(), strict=False):
                nics[nic] = nics.get(nic, 0) + lane[0]
        return {
            "address": self.address,
            "transport": channel.transport if channel else "",
            "why": channel.why if channel else "",
            "nics": nics,
            "tp_rank": spec.tp_rank,
            "tp_size": spec.tp_size,
        }

    # For the link.

    def greeted(self, hello: Message) -> None:
        local = self._home.local
        if hello.get("role") != ("receiver" if local.sending else "sender"):
            raise TransferError("mismatch", f"both ends are {printable(hello.get('role'))}s")
        pools = (local.memory.placement, read_pool(hello))
        src, dst = pools if local.sending else pools[::-1]
        self._checksum |= hello.get("checksum") is True
        if not (self._home.by_content and hello.get("contents") is True):
            self.layout = self._home.layout(src, dst)
            return
        try:
            self.layout = LayoutMap(src, dst, by_content=True)
        except TransferError as error:
            # The link opens all the same, so that the sender learns which blocks it may free.
            self._mismatch = error

    def opened(self) -> None:
        if not self.layout:
            self._home.meter.metrics.refused.labels("mismatch").inc()
            self._log(logging.WARNING, "refused %s: %s", self.address, self._mismatch)
            return
        if self._home.by_content and not self.layout.by_content:
            self._log(logging.WARNING, _UNCHECKED, self.address)
        self._home.peers.add(self)
        self._home.meter.peers.inc()
        self._home.life.peer_changed(self)

    def received(self, message: Message) -> None:
        kind = message["type"]
        if self._mismatch:
            if kind in ("want", "fail"):
                tell = [self] if kind == "want" else []
                self._home.life.reject(message["id"], self._mismatch, tell)
        elif kind == "step":
            if self._negotiation and self._negotiation.number == message["channel"]:
                self._negotiation.inbox.put_nowait(message)
        elif kind == "hangup":
            number, why = message["channel"], printable(message["message"])
            if channel := self._channels.get(number):
                self.hang_up(channel, f"{self.address} says: {why}", cut=message["cut"], tell=False)
            else:
                self._abandon(number)
        elif kind == "open" and not self._home.local.sending:
            count = len(self._channels) + len(self._building)
            if message["channel"] <= self._last_number or count >= _MOST_CHANNELS:
                raise ValueError("the channel is one too many")
            self._last_number = message["channel"]
            self._negotiate()
        else:
            self._home.life.received(self, message)
            if kind == "offer":
                self._home.reactor.stay_awake()

    def lost(self, error: TransferError) -> None:
        if self in self._home.peers:
            self._home.peers.remove(self)
            self._home.meter.peers.dec()
            level = logging.DEBUG if error.reason == "closed" else logging.WARNING
            self._log(level, "the link to %s ended: %s", self.address, error)
        for task in self._building.values():
            task.cancel()
        self._home.life.peer_lost(self, error)
        for channel in list(self._channels.values()):
            self.hang_up(channel, error.message, cut=True, tell=False)

    def tick(self, now: float) -> None:
        if not self.link.is_open and not self.legs and now > self.needed_until:
            self.link.close(TransferError("expired", f"nobody answered at {self.address}"))
        if not (current := self.current):
            return
        for old in [each for each in self._channels.values() if each is not current]:
            if not any(leg.channel is old for leg in self.legs.values()):
                self.hang_up(old, "it was replaced")
        if (current.degraded or self._merit(current) < self._best) and now > self._reprobe_at:
            self._reprobe_at = now + self._reprobe_gap
            self._reprobe_gap = min(2 * self._reprobe_gap, _LAST_REPROBE_SECONDS)
            if len(self._channels) == 1:
                self._propose()

    # Building and closing.

    def _propose(self) -> None:
        if self.link.is_open and not self._negotiation:
            self._last_number += 1
            self.send({"type": "open", "channel": self._last_number})
            self._negotiate()

    def _negotiate(self) -> None:
        home = self._home
        self._negotiation = talk = Negotiation(
            self._last_number, home.transports, self.link.dialed_host, self._send_locked
        )

        def start() -> None:
            if self.link.is_open:
                earlier = {*self._closing, *self._building.values()}
                self._building[talk.number] = home.reactor.spawn(self._build(talk, earlier))

        if home.local.sending:  # perhaps on the caller's thread
            home.reactor.soon(start)
        else:
            start()

    def _abandon(self, number: int) -> None:
        """If the channel is still being built, close it as soon as it is."""
        if number in self._building:
            self._hung_up_early.add(number)

    def _send_locked(self, message: Message) -> None:
        with self._home.reactor:
            self.send(message)

    async def _build(self, talk: Negotiation, earlier: set[asyncio.Task[None]]) -> None:
        home, layout, made = self._home, self.layout, []
        assert layout is not None

        def new_channel() -> Channel:
            channel = Channel(next(_channel_ids), home.local, layout, self._checksum)
            channel.number = talk.number
            made.append(channel.id)
            home.channels[channel.id] = self, channel
            return channel

        try:
            async with asyncio.timeout(_SETUP_SECONDS):
                if earlier:
                    await asyncio.wait(earlier)
                channel = await talk.run(layout, new_channel)
            made.pop()
        except Exception as error:
            if not isinstance(error, TransferError):
                why = error if isinstance(error, Unusable) else repr(error)
                error = TransferError("link_lost", f"setting up a transport failed: {why}")
            elif self._best[0] > -99:  # one has worked before, so a retry may find one again
                error = TransferError("link_lost", error.message)
            home.reactor.guarded(self._not_built, talk, error)
        else:
            home.reactor.guarded(self._built, talk, channel)
        finally:
            self._building.pop(talk.number)
            self._hung_up_early.discard(talk.number)
            for channel_id in made:
                del home.channels[channel_id]

    def _not_built(self, talk: Negotiation, error: TransferError) -> None:
        if self._negotiation is talk:
            self._negotiation = None
        if self.current if self._home.local.sending else self._channels:
            # The peer's half may have been built.
            self.send(
                {"type": "hangup", "channel": talk.number, "cut": False, "message": str(error)}
            )
        else:
            self._home.life.last_refused_peer = f" (no link with {self.address}: {error})"
            self.link.close(error)

    def _built(self, talk: Negotiation, channel: Channel) -> None:
        home, merit = self._home, self._merit(channel)
        if self._negotiation is talk:
            self._negotiation = None
        channel.is_open = True
        self._channels[channel.number] = channel
        home.meter.channel_opened(channel)
        if channel.connection:
            self.link.take_shortcut(channel.connection)
        if channel.number in self._hung_up_early or not self.link.is_open:
            self.hang_up(channel, "it broke while it was being built")
        elif self.current and merit <= self._merit(self.current):
            self.current.degraded = channel.degraded
            self.hang_up(channel, "it is no better than the one in use")
        else:
            if self._best[0] > -99:
                home.meter.metrics.reconnects.inc()
            self._best = max(self._best, merit)
            self._reprobe_gap = _FIRST_REPROBE_SECONDS
            self._reprobe_at = home.life.clock() + _FIRST_REPROBE_SECONDS
            level = logging.WARNING if channel.fell_back else logging.INFO
            fell = ", a slower transport," if channel.fell_back else ""
            self._log(level, "%s%s with %s: %s", channel.transport, fell, self.address, channel.why)
            if home.local.sending:
                self.current = channel
        home.life.peer_changed(self)

    async def _close(self, channel: Channel, error: TransferError, cut: bool) -> None:
        home = self._home
        try:
            await close_channel(channel)
        finally:
            with home.reactor:
                del home.channels[channel.id]
                home.meter.channel_closed(channel)
                home.life.channel_closed(self, channel, error, cut)
                del channel.native  # its buffers go now, not when the last reference does

    def _merit(self, channel: Channel) -> tuple[int, int]:
        return -preference(channel.layout).index(channel.transport), channel.width

    def _log(self, level: int, text: str, *args: object) -> None:
        log.log(level, text, *args, extra={"peer": self.address})
