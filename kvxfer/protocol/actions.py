"""What the machine asks its owner to do, in order. An answer comes back as a call of `Machine`."""

from msgspec import Struct

from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.protocol import messages
from kvxfer.protocol.state import ChannelState, PeerState


class Action(Struct, gc=False):
    pass


class Send(Action):
    peer: PeerState
    message: messages.Message


class BuildChannel(Action):
    """Negotiate one with the peer. Answer: `channel_built` or `channel_not_built`."""

    peer: PeerState
    number: int


class ChannelChosen(Action):
    """For the log and the metrics."""

    peer: PeerState
    channel: ChannelState
    again: bool


class CloseChannel(Action):
    """Answer: `channel_closed`, once neither side can reach our pool through it."""

    peer: PeerState
    channel: ChannelState
    why: str
    fenced: bool
    in_use: bool


class Disconnect(Action):
    """Answer: `disconnected`."""

    peer: PeerState
    error: TransferError


class Offered(Action):
    """Tell the caller of a send that it does not expect yet."""

    peer: PeerState
    id: str
    seconds: float
    offer: _core.Offer


class Complete(Action):
    """End the caller's transfer. Nothing can touch its blocks any more."""

    state: _core.TransferState
    result: _core.Result
    error: TransferError | None
