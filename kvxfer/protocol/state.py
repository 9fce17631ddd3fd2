"""What decisions need to know of a peer and its channels. The handshake has a part of each."""

from dataclasses import dataclass, field

from msgspec import Struct

from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap


class ChannelState(Struct, eq=False):
    """`transport.base.Channel` explains the fields."""

    number: int
    """Names it on its connection."""
    transport: str
    merit: tuple[int, int]
    degraded: bool
    native: _core.ChannelState


@dataclass(slots=True, eq=False)
class PeerState:
    """`Peer` keeps it up to date."""

    address: str
    native: _core.PeerState
    layout: LayoutMap | None = None
    """None until the peer has said hello."""
    channels: dict[int, ChannelState] = field(default_factory=dict)
    """The open ones, by number."""
    current: ChannelState | None = None
    """The one that a sender makes its offers on."""
    setback: str = ""
    """Why the last attempt to reach it failed, to end the message of a transfer that expires."""
