"""What the handshake tells the machine around it."""

from msgspec import Struct

from kvxfer.errors import TransferError
from kvxfer.protocol.messages import Offer
from kvxfer.protocol.state import PeerState, PeerTransfer, TransferState


class Notice(Struct, gc=False):
    state: TransferState


class Ended(Notice):
    """It has succeeded or was aborted, and nothing can touch its blocks."""


class Failed(Notice):
    """The handshake has aborted it by itself."""

    error: TransferError


class Unexpected(Notice):
    """A first offer came before `expect`. The handshake holds it until it is posted or aborted."""

    peer: PeerState
    offer: Offer


class Unmatched(Notice):
    """An offer was dropped: the transfer is aborted, or another sender has offered the same."""

    peer: PeerState


class NeedsChannel(Notice):
    peer: PeerState


class Drained(Notice):
    """Our workers have let go of one part of an aborted transfer."""

    part: PeerTransfer
