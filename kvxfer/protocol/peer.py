"""The decisions about one peer: whether to talk to it, and which channel to use."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvxfer.cache.memory import Placement
from kvxfer.cache.versions import as_version_1, needs_version_2
from kvxfer.errors import TransferError, printable
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol.actions import (
    Action,
    BuildChannel,
    ChannelChosen,
    CloseChannel,
    Disconnect,
    Send,
)
from kvxfer.protocol.choice import NoTransport
from kvxfer.protocol.messages import PREFIXES, Hangup, Hello, Open, own_hello
from kvxfer.protocol.state import ChannelState, PeerState

_MOST_CHANNELS = 4
_FIRST_REPROBE_SECONDS, _LAST_REPROBE_SECONDS = 2.0, 16.0
_TOO_OLD = (
    "one endpoint's spec has cp_size, split or state_parts, which need protocol version 2, and the "
    "other speaks only version 1: upgrade its kvxfer"
)


class Profile(NamedTuple):
    """An endpoint, as far as its peers must agree with it."""

    sending: bool
    pool: Placement
    checksum: bool = False
    by_content: bool = False
    """Towards a peer that says so too, each transfer's contents are compared, and not `model`."""
    layout_map: Callable[[Placement, Placement], LayoutMap] = LayoutMap

    def hello(self) -> Hello:
        hello = own_hello("sender" if self.sending else "receiver")
        hello.pool, hello.checksum = (self.pool.older or self.pool).to_dict(), self.checksum
        hello.pool_2 = self.pool.older and self.pool.to_dict()
        if needs_version_2(self.pool):
            hello.oldest = 2
        hello.contents = self.by_content or None
        return hello


class Peer(PeerState):
    """The sender starts each channel, and replaces one that is broken or could be better."""

    def __init__(
        self, address: str, ours: Profile, handshake: _core.Handshake, actions: deque[Action]
    ) -> None:
        super().__init__(address, handshake.new_peer(address))
        self.is_open = False
        self.refusal: TransferError | None = None
        """Why nothing can move between the two, though their connection is open."""
        self.checksum = ours.checksum
        self.needed_until = 0.0
        """Dialing goes on until then, even with no transfer left to wait for it."""
        self._ours, self._handshake = ours, handshake
        self._act = actions.append
        self._last_number = 0
        self._building: dict[int, bool] = {}  # by number: whether it has broken meanwhile
        self._best: tuple[int, int] | None = None
        self._reprobe_at, self._reprobe_gap = 0.0, _FIRST_REPROBE_SECONDS

    @property
    def has_transfers(self) -> bool:
        return self._handshake.in_use(self.native)

    def greet(self, hello: Hello) -> None:
        """Raises TransferError if the connection must not open."""
        ours = self._ours
        if hello.role == PREFIXES:
            raise TransferError("mismatch", "one port shares prefixes, the other moves caches")
        if hello.role != ("receiver" if ours.sending else "sender"):
            raise TransferError("mismatch", f"both endpoints are {printable(hello.role)}s")
        if hello.version < 2 and needs_version_2(ours.pool):
            raise TransferError("protocol", _TOO_OLD)
        pool = ours.pool if hello.version >= 2 else as_version_1(ours.pool)
        src, dst = (pool, read_pool(hello)) if ours.sending else (read_pool(hello), pool)
        self.checksum |= hello.checksum is True
        if not (ours.by_content and hello.contents is True):
            self.layout = ours.layout_map(src, dst)
            return
        try:
            self.layout = LayoutMap(src, dst, by_content=True)
        except TransferError as error:
            # The connection opens all the same, so that the sender learns which blocks it may free.
            self.refusal = error

    def propose_channel(self) -> None:
        """At a sender: have one built, unless one is being built."""
        if self.is_open and not self._building:
            self._act(Send(self, Open(self._last_number + 1)))
            self._build(self._last_number + 1)

    def on_open(self, message: Open) -> None:
        count = len(self.channels) + len(self._building)
        if message.channel <= self._last_number or count >= _MOST_CHANNELS:
            raise ValueError("the channel is one too many")
        self._build(message.channel)

    def on_hangup(self, message: Hangup) -> None:
        why = f"{self.address} says: {printable(message.message)}"
        self.close_channel(message.channel, why, fenced=message.fenced, tell=False)

    def close_channel(
        self, number: int, why: str, *, fenced: bool = False, tell: bool = True
    ) -> None:
        """What was moving through it is offered again, unless it is `fenced`."""
        if number in self._building:
            self._building[number] = True
        if not (channel := self.channels.pop(number, None)):
            return
        self._handshake.close_channel(self.native, channel.native)
        if self.current is channel:
            self.current = None
        if tell:
            self._act(Send(self, Hangup(number, fenced, why)))
        self._act(CloseChannel(self, channel, why, fenced, self.is_open and self._in_use(channel)))

    def built(self, channel: ChannelState, now: float) -> None:
        self.channels[channel.number], self.setback = channel, ""
        if self._building.pop(channel.number) or not self.is_open:
            self.close_channel(channel.number, "it broke while it was being built")
            if self._ours.sending and self.has_transfers and not self.current:
                self.propose_channel()  # those that wait for one have asked already
        elif self.current and channel.merit <= self.current.merit:
            self.current.degraded = channel.degraded
            self.close_channel(channel.number, "it is no better than the one in use")
        else:
            # A receiver also builds those that the sender will find no better.
            if all(c is channel or c.merit < channel.merit for c in self.channels.values()):
                self._act(ChannelChosen(self, channel, again=self._best is not None))
            self._best = max(self._best or channel.merit, channel.merit)
            self._reprobe_gap = _FIRST_REPROBE_SECONDS
            self._reprobe_at = now + _FIRST_REPROBE_SECONDS
            if self._ours.sending:
                self.current = channel
            self._handshake.add_channel(self.native, channel.native, self._ours.sending)

    def not_built(self, number: int, error: TransferError) -> TransferError | None:
        """Returns the error that ends the connection, if no other channel is left."""
        del self._building[number]
        awaited = self.has_transfers or not self._ours.sending
        if isinstance(error, NoTransport) and error.retryable and awaited and not self.current:
            self.setback = f" ({error.message})"
            if self._ours.sending:  # both sides have given this one up, and the sender starts each
                self.propose_channel()
            return None
        if self._best and error.reason != "limit":  # one has worked, so a retry may find one again
            error = TransferError("link_lost", error.message)
        # Both sides find that no transport works. The sender hangs up, once it has named its ids.
        if self.current if self._ours.sending else (self.channels or error.reason == "transport"):
            self._act(Send(self, Hangup(number, False, str(error))))  # its half may be built
            return None
        self._act(Disconnect(self, error))
        return error

    def tick(self, now: float) -> None:
        if not self.is_open and not self.has_transfers and now > self.needed_until:
            error = TransferError("expired", f"nobody answered at {self.address}{self.setback}")
            self._act(Disconnect(self, error))
        if not ((current := self.current) and self._best):
            return
        for old in list(self.channels.values()):
            if old is not current and not self._in_use(old):
                self.close_channel(old.number, "it was replaced")
        if (current.degraded or current.merit < self._best) and now > self._reprobe_at:
            self._reprobe_at = now + self._reprobe_gap
            self._reprobe_gap = min(2 * self._reprobe_gap, _LAST_REPROBE_SECONDS)
            if len(self.channels) == 1:
                self.propose_channel()

    def _build(self, number: int) -> None:
        self._last_number, self._building[number] = number, False
        self._act(BuildChannel(self, number))

    def _in_use(self, channel: ChannelState) -> bool:
        return self._handshake.in_use(self.native, channel.native)


def read_pool(hello: Hello) -> Placement:
    try:
        return Placement.from_dict(hello.pool_2 or hello.pool)
    except Exception as error:
        why = f"a pool's description is unusable: {error!r:.300}"
        raise TransferError("protocol", why) from None
