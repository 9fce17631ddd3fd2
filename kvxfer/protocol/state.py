"""What the machine knows of channels, peers and transfers. The handshake has a part of each."""

from dataclasses import dataclass, field

from msgspec import Struct

from kvxfer.errors import TransferError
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


class Admission(Struct, eq=False):
    """A transfer that the machine has admitted."""

    id: str
    state: _core.TransferState
    deadline: float = 0.0
    """Only `Deadlines.set` may bring it forward."""
    called: bool = False
    """The caller has a handle on it. Until then, only a peer or a claim has named it."""
    error: TransferError | None = None
    retried: tuple[PeerState, ...] = ()
    """Each peer's part is offered again once."""
