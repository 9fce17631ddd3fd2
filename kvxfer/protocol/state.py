"""A transfer's state at one endpoint. Only the handshake changes it, but for the deadline."""

from dataclasses import dataclass, field
from enum import Flag, IntEnum, auto
from typing import Protocol

import msgspec
from msgspec import Struct

from kvxfer.plan.layout_map import LayoutMap
from kvxfer.plan.segments import Tables
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.contents import Identity
from kvxfer.protocol.messages import Confirm, Offer
from kvxfer.protocol.requests import ExpectRequest, SendRequest, Slot


class Phase(IntEnum):
    """How far a transfer has come with one peer. A retry goes back to before the grant."""

    WAITING = auto()
    OFFERED = auto()
    GRANTED = auto()
    MOVED = auto()
    """Our own workers have nothing left to do."""
    CONFIRMED = auto()
    """The sender has said that it held the source throughout. A receiver goes on to DONE."""
    DONE = auto()


class Access(Flag):
    """Who may touch the blocks through one peer's channel. A transfer ends only when nobody may."""

    NONE = 0
    LOCAL = auto()
    """Our own workers."""
    REMOTE = auto()
    """The sender's NIC."""
    BOTH = LOCAL | REMOTE


class ChannelState(Struct, eq=False):
    """What decisions need to know of a channel. `transport.base.Channel` explains the fields."""

    number: int
    """Names it on its connection."""
    mode: Mode
    transport: str
    checksum: bool
    merit: tuple[int, int]
    degraded: bool
    peer_slots: int
    is_open: bool = True
    """False from when it begins to close."""
    pulled_bytes: int = 0
    """What a receiver that pulls has acknowledged."""


@dataclass(slots=True, eq=False)
class PeerState:
    """What the handshake needs to know of a peer. `Peer` keeps it up to date."""

    address: str
    layout: LayoutMap | None = None
    """None until the peer has said hello."""
    channels: dict[int, ChannelState] = field(default_factory=dict)
    """The open ones, by number."""
    current: ChannelState | None = None
    """The one that a sender makes its offers on."""
    transfers: dict[str, "TransferState"] = field(default_factory=dict)
    """Those that it has a part in. The handshake keeps this one."""
    setback: str = ""
    """Why the last attempt to reach it failed, to end the message of a transfer that expires."""


class JobResult(Protocol):
    """What our workers did for one attempt."""

    @property
    def nbytes(self) -> int: ...

    @property
    def wire_seconds(self) -> float: ...

    def checksums(self) -> list[int]: ...

    def spans(self) -> list[tuple[float, float]]: ...


class Attempt(Struct, eq=False):
    """All that belongs to one offer. If its channel breaks, a new offer replaces it."""

    offer: Offer
    layout: LayoutMap
    offered_at: float
    covered: int = 0
    """At the receiver: the offer's coverage mask."""
    peer_tables: Tables | None = None
    """The peer's blocks, at the side whose workers address both pools."""
    skip: int = 0
    planned: int = 0
    """The tokens whose segments the job has."""
    waited: float = 0.0
    """From the offer to the grant."""
    confirm: Confirm | None = None
    """It may arrive before the bytes do."""
    job: JobResult | None = None


class PeerTransfer(Struct, eq=False):
    """The part of a transfer between one sender and one receiver."""

    peer: PeerState
    phase: Phase = Phase.WAITING
    access: Access = Access.NONE
    attempt: Attempt | None = None
    channel: ChannelState | None = None
    """No other attempt starts until this channel has closed."""
    job_epoch: int = 0
    """The offer that `access` stems from, which a later one may have replaced."""


class Result(Struct, eq=False):
    nbytes: int = 0
    transport: str = ""
    payload: bytes | None = None
    waited: float | None = None
    """From the call until data could flow."""
    wire_seconds: float = 0.0


class TransferState(Struct, eq=False):
    """One id at one endpoint. It exists from the first call or message that names the id."""

    id: str
    deadline: float = 0.0
    """Only `Deadlines.set` may bring it forward."""
    posted_at: float = 0.0
    peers: dict[PeerState, PeerTransfer] = msgspec.field(default_factory=dict)
    aborted: bool = False
    result: Result = msgspec.field(default_factory=Result)


class SendState(TransferState):
    request: SendRequest | None = None
    """None until `send` is called."""
    slot: Slot | None = None
    payload: bytes | None = None
    all_known: bool = False
    """No further receiver is awaited."""


class ReceiveState(TransferState):
    request: ExpectRequest | None = None
    """None until `expect` is called."""
    identity: Identity | None = None
    """The request's, and before that the first offer's."""
    gated: bool = False
    """Earlier work on the caller's stream may still touch the blocks."""
    offered: int = 0
    """A coverage mask: the (layer, head) pairs that some sender has offered."""
    filled: int = 0
