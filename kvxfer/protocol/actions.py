"""What the protocol asks its owner to do, in order. An answer comes back as a call of `Machine`."""

from collections.abc import Callable

from msgspec import Struct

from kvxfer.errors import TransferError
from kvxfer.protocol import messages
from kvxfer.protocol.state import ChannelState, PeerState, TransferState


class Action(Struct, gc=False):
    pass


class Send(Action):
    peer: PeerState
    message: messages.Message


class StartJob(Action):
    """Let the channel's workers move an attempt's segments. Answer: `job_ended`."""

    channel: ChannelState
    epoch: int
    totals: list[int]
    """How many segments each overlap will have."""
    slot: int
    generation: int
    layer: int
    """The index of the only layer that moves, or -1."""
    priority: int
    """The receiver's, or the sender's if that is 0. A higher one moves first."""


class AddSegments(Action):
    channel: ChannelState
    epoch: int
    overlap: int
    plan: Callable[[], bytes]
    """Returns the segments. It runs after `StartJob`, so that a worker wakes meanwhile."""


class StopJob(Action):
    """Answer: `job_ended`, unless the channel closes first."""

    channel: ChannelState
    epoch: int


class Subscribe(Action):
    """Let a slot's progress ring a doorbell: our own workers', or those of a peer that pulls."""

    channel: ChannelState
    slot: int
    own: bool


class Revoke(Action):
    """Change a slot's generation, so that no later read of the source counts."""

    slot: int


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
    offer: messages.Offer


class Complete(Action):
    """End the caller's transfer. Nothing can touch its blocks any more."""

    state: TransferState
    error: TransferError | None
