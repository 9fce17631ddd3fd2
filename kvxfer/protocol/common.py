"""What both ends do alike: deadlines, failing, fencing, and remembering ids."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from kvxfer.errors import TransferError
from kvxfer.native import EventKind, _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.plan.segments import Tables, count_segments, moved_tokens, plan
from kvxfer.protocol import wire
from kvxfer.protocol.wire import Message, Tag
from kvxfer.transport.base import Channel
from kvxfer.util.limits import MAX_TRANSFERS, REMEMBERED

DRAIN_SECONDS = 1.0
"""How long a failed transfer waits for its legs to stop before it cuts their channels."""


class Peer(Protocol):
    """The other end of one link."""

    address: str
    layout: LayoutMap | None
    """None until the link is open."""
    legs: dict[str, "Leg"]

    def send(self, message: Message) -> None: ...

    def channel(self, number: int | None = None) -> Channel | None:
        """An open channel by its number; or a sender's current one, which is built if need be."""

    def cut(self, channel: Channel) -> None:
        """Close a channel without the peer's consent. `channel_closed` follows."""


@dataclass(slots=True, eq=False)
class Leg:
    """The part of a transfer between one sender and one receiver."""

    attempt: Any
    peer: Peer
    overlaps: Sequence[int] | None = None
    """Which of the layout map's shares it carries, once that is known."""
    done: bool = False
    ticket: int = 0
    """Names the current offer. A leg is offered again if its channel breaks."""
    channel: Channel | None = None
    job: _core.Job | None = None
    job_ticket: int = 0
    running: bool = False
    """Our own lanes may touch the blocks."""
    exposed: bool = False
    """The sender's NIC may write them."""
    moved: bool = False
    skip: int = 0
    planned: int = 0
    tables: Tables | None = None
    """The peer's."""
    offer: Message | None = None
    confirm: Message | None = None
    restarted: bool = False
    offered_at: float = 0.0
    waited: float = 0.0
    """From its offer to its grant."""


@dataclass(slots=True, eq=False)
class Attempt:
    """One id at one end. It exists from the first call or message that names it."""

    id: str
    deadline: float
    legs: dict[Peer, Leg] = field(default_factory=dict)
    transfer: Any = None
    """The caller's handle; None until `send` or `expect` is called."""
    called_at: float = 0.0
    num_tokens: int = 0
    tag: Tag = None
    tables: Tables = field(default_factory=dict)
    only_layer: int | None = None
    payload: bytes | None = None
    error: TransferError | None = None
    nbytes: int = 0
    waited: float | None = None
    """From the call until data could flow."""
    wire_seconds: float = 0.0
    transport: str = ""


class Ended(NamedTuple):
    """What is remembered of an id."""

    error: TransferError | None
    called: bool
    full_hit: tuple[int, Tag] | None = None


A = TypeVar("A", bound=Attempt)
_SUCCEEDED = Ended(None, True)


class Life(ABC, Generic[A]):
    def __init__(self, clock: Callable[[], float], on_end: Callable[[A], None]) -> None:
        """`on_end` is called once for each attempt with a transfer, when its blocks are safe."""
        self.clock = clock
        self.live: dict[str, A] = {}
        self.refusal: TransferError | None = None
        """Once set, no new transfer starts."""
        self.last_refused_peer = ""
        self._on_end = on_end
        self._ended: OrderedDict[str, Ended] = OrderedDict()
        self._jobs: dict[tuple[int, int], Leg] = {}
        self._handlers: dict[str, Callable[[Peer, Message], None]] = {
            "renew": self._on_renew,
            "fail": self._on_fail,
        }

    # What the caller does.

    def check_id(self, transfer_id: str) -> None:
        attempt, ended = self.live.get(transfer_id), self._ended.get(transfer_id)
        if attempt and attempt.transfer:
            raise ValueError(f"the transfer id {transfer_id!r} is in use")
        if ended and ended.called:
            raise ValueError(f"the transfer id {transfer_id!r} was used; a retry takes a new one")

    @abstractmethod
    def begin(self, attempt: A, transfer: Any, timeout: float, peers: Sequence[Peer], /) -> None:
        """Start an attempt that `prepare` returned and the caller has filled in."""

    def refuse_at_call(self, attempt: A, error: TransferError) -> None:
        """Make the `begin` that follows fail."""
        self._remember(attempt.id, Ended(error, False))

    def renew(self, attempt: A, seconds: float) -> None:
        if not attempt.error:
            attempt.deadline = self.clock() + seconds
            for leg in attempt.legs.values():
                if not leg.done:
                    leg.peer.send({"type": "renew", "id": attempt.id, "seconds": seconds})

    def keep(self, transfer_id: str, seconds: float) -> None:
        """Let an id live for at least so long, even one that only a peer has named so far."""
        if attempt := self.live.get(transfer_id):
            self.renew(attempt, max(seconds, attempt.deadline - self.clock()))

    def failure(self, transfer_id: str) -> TransferError | None:
        """Why an id has failed, if it has and is still remembered."""
        known = self.live.get(transfer_id) or self._ended.get(transfer_id)
        return known.error if known else None

    def reject(self, transfer_id: str, error: TransferError, tell: Sequence[Peer] = ()) -> None:
        attempt = self.live.get(transfer_id)
        for peer in tell:
            if not attempt or peer not in attempt.legs:
                self._refuse(peer, transfer_id, error)
        if attempt:
            self.fail(attempt, error)
        elif transfer_id not in self._ended:
            self._remember(transfer_id, Ended(error, False))

    def refuse_new(self, error: TransferError) -> None:
        self.refusal = error
        for attempt in list(self.live.values()):
            if not attempt.transfer:
                self.fail(attempt, error)

    def fail(self, attempt: A, error: TransferError, origin: Peer | None = None) -> None:
        """Stop all legs. The attempt ends when none can touch its blocks any more."""
        if attempt.error or self.live.get(attempt.id) is not attempt:
            return
        attempt.error, attempt.deadline = error, self.clock() + DRAIN_SECONDS
        self._failing(attempt)
        for leg in attempt.legs.values():
            if not leg.done and leg.peer is not origin:
                self._refuse(leg.peer, attempt.id, error)
            if leg.running and leg.channel and leg.channel.native.cancel(leg.job_ticket):
                leg.running = False
            if not leg.running:
                self._stopped(leg)
        self._settle(attempt)

    # What happens to it.

    def tick(self) -> float:
        """Act on deadlines, and return the next one."""
        now = self.clock()
        for attempt in [each for each in self.live.values() if each.deadline <= now]:
            if not attempt.error:
                what = f"transfer {attempt.id!r} ran out of time {self._waiting_for(attempt)}"
                self.fail(attempt, TransferError("expired", what))
                continue
            attempt.deadline = now + DRAIN_SECONDS
            for leg in list(attempt.legs.values()):
                if (leg.running or leg.exposed) and leg.channel:
                    leg.peer.cut(leg.channel)
        return min((attempt.deadline for attempt in self.live.values()), default=float("inf"))

    def received(self, peer: Peer, message: Message) -> None:
        """Raises for a message that breaks the protocol; the link must then be ended."""
        if handler := self._handlers.get(message["type"]):
            handler(peer, message)

    def peer_changed(self, peer: Peer) -> None:
        """Its link or one of its channels has opened."""
        for leg in list(peer.legs.values()):
            self._advance(leg)

    def peer_lost(self, peer: Peer, error: TransferError) -> None:
        """The link has ended. Its channels close after this."""
        for leg in list(peer.legs.values()):
            if not leg.done and (not peer.layout or peer.layout.assigned(leg.attempt.id)):
                self.fail(leg.attempt, error, peer)

    def channel_closed(self, peer: Peer, channel: Channel, error: TransferError, cut: bool) -> None:
        """Neither end reaches our pool through the channel any more."""
        for leg in [each for each in peer.legs.values() if each.channel is channel]:
            self._jobs.pop((channel.id, leg.job_ticket), None)
            leg.running = leg.exposed = False
            leg.channel = None
            if leg.done or leg.attempt.error:
                self._settle(leg.attempt)
            elif cut or leg.restarted:
                self.fail(leg.attempt, error)
            else:
                leg.restarted, leg.job, leg.moved, leg.planned = True, None, False, 0
                self._advance(leg)

    def job_ended(self, channel_id: int, ticket: int, report: int) -> None:
        if leg := self._jobs.pop((channel_id, ticket), None):
            leg.running = False
            # After REVOKED the sender's `fail` is on its way, with the reason.
            leg.moved = report == EventKind.MOVED
            leg.exposed &= not leg.moved
            if leg.attempt.error:
                self._stopped(leg)
            elif leg.moved:
                self._moved(leg)
            self._settle(leg.attempt)

    # For the two ends.

    def _open(self, attempt: A, transfer: Any, timeout: float) -> bool:
        """Take a caller's attempt in. Returns False if that has failed it already."""
        attempt.transfer, attempt.called_at = transfer, self.clock()
        if attempt.error:
            return False
        attempt.deadline = attempt.called_at + timeout
        ended = self._ended.pop(attempt.id, None)
        error = ended.error if ended else None if attempt.id in self.live else self._no_room()
        self.live[attempt.id] = attempt
        if error:
            self.fail(attempt, error)
        return not error

    def _heard_of(self, peer: Peer, message: Message, make: Callable[[str, float], A]) -> A | None:
        """Return the live attempt that a peer names, or tell the peer why there is none."""
        transfer_id = message["id"]
        attempt, ended = self.live.get(transfer_id), self._ended.get(transfer_id)
        if ended:
            error = ended.error or TransferError("duplicate", f"the id {transfer_id!r} was used")
        else:
            error = attempt.error if attempt else self._no_room()  # type: ignore[assignment]
        if error:
            self._refuse(peer, transfer_id, error)
            return None
        if not attempt:
            # The peer reports its own expiry; this bounds the wait should it not.
            deadline = self.clock() + message["seconds"] + DRAIN_SECONDS
            self.live[transfer_id] = attempt = make(transfer_id, deadline)
        return attempt

    def _no_room(self) -> TransferError | None:
        if len(self.live) >= MAX_TRANSFERS:
            return TransferError("limit", f"an end has at most {MAX_TRANSFERS} transfers at once")
        return self.refusal

    def _leg(self, attempt: A, peer: Peer) -> Leg:
        if not (leg := attempt.legs.get(peer)):
            leg = attempt.legs[peer] = peer.legs[attempt.id] = Leg(attempt, peer)
        return leg

    def _current(self, peer: Peer, message: Message) -> Leg | None:
        """The leg that a message is about, unless the message is stale."""
        leg = peer.legs.get(message["id"])
        fresh = leg and leg.ticket == message["ticket"] and not (leg.done or leg.attempt.error)
        return leg if fresh else None

    def _start_job(self, leg: Leg, channel: Channel, slot: int, generation: int) -> None:
        attempt, layout, layer = leg.attempt, channel.layout, -1
        totals = [0] * len(layout.overlaps)
        for index in leg.overlaps or ():
            overlap = layout.overlaps[index]
            tokens = moved_tokens(overlap.dst, attempt.num_tokens, leg.skip, overlap.whole_blocks)
            totals[index] = count_segments(overlap, tokens)
        if attempt.only_layer is not None:
            layer = [each.number for each in layout.layers].index(attempt.only_layer)
        leg.job = channel.native.start(leg.ticket, totals, slot, generation, layer)
        leg.channel, leg.job_ticket, leg.running = channel, leg.ticket, True
        self._jobs[channel.id, leg.ticket] = leg
        attempt.transport = channel.transport
        attempt.waited = self.clock() - attempt.called_at

    def _plan(self, leg: Leg, src: Tables | None, dst: Tables | None, upto: int) -> None:
        assert leg.channel is not None and leg.job is not None
        for index in leg.overlaps or ():
            overlap = leg.channel.layout.overlaps[index]
            tokens = moved_tokens(
                overlap.dst, leg.attempt.num_tokens, leg.skip, overlap.whole_blocks
            )
            tables = src[overlap.src.name] if src else None, dst[overlap.dst.name] if dst else None
            leg.channel.native.append(
                leg.job, index, plan(overlap, tokens, *tables, leg.planned, upto)
            )
        leg.planned = upto

    def _refuse(self, peer: Peer, transfer_id: str, error: TransferError) -> None:
        peer.send({"type": "fail", "id": transfer_id, **wire.error_fields(error)})

    def _settle(self, attempt: A) -> None:
        if self.live.get(attempt.id) is not attempt or not (attempt.error or self._whole(attempt)):
            return
        for leg in attempt.legs.values():
            if leg.running or leg.exposed:
                return
        del self.live[attempt.id]
        for peer, leg in attempt.legs.items():
            del peer.legs[attempt.id]
            if leg.channel:
                self._jobs.pop((leg.channel.id, leg.job_ticket), None)
        self._remember(attempt.id, self._memory_of(attempt))
        if attempt.transfer:
            self._on_end(attempt)
        attempt.legs.clear()  # they point back at it; no work for the cycle collector

    def _memory_of(self, attempt: A) -> Ended:
        return Ended(attempt.error, bool(attempt.transfer)) if attempt.error else _SUCCEEDED

    def _remember(self, transfer_id: str, ended: Ended) -> None:
        self._ended[transfer_id] = ended
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)

    def _on_renew(self, peer: Peer, message: Message) -> None:
        if (leg := peer.legs.get(message["id"])) and not leg.attempt.error:
            leg.attempt.deadline = max(leg.attempt.deadline, self.clock() + message["seconds"])

    def _on_fail(self, peer: Peer, message: Message) -> None:
        transfer_id, error = message["id"], wire.peer_error(message, peer.address)
        attempt, leg = self.live.get(transfer_id), peer.legs.get(transfer_id)
        if (leg and leg.done) or not (peer.layout and peer.layout.assigned(transfer_id)):
            return
        if not attempt:
            self.reject(transfer_id, error)
        elif leg or self._still_needs(attempt, peer):
            self.fail(attempt, error, peer)

    def _stopped(self, leg: Leg) -> None:
        """Our lanes have let go of a failed leg."""

    def _failing(self, attempt: A) -> None:
        """The attempt has just got its error."""

    @abstractmethod
    def _advance(self, leg: Leg) -> None:
        """Take the leg's next step, if all that the step needs is there."""

    @abstractmethod
    def _moved(self, leg: Leg) -> None:
        """Our lanes have moved all of the leg's bytes."""

    @abstractmethod
    def _whole(self, attempt: A) -> bool: ...

    @abstractmethod
    def _still_needs(self, attempt: A, peer: Peer) -> bool:
        """Whether a peer that has no leg is one that the attempt cannot do without."""

    @abstractmethod
    def _waiting_for(self, attempt: A) -> str: ...
