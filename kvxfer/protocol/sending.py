"""The sender's decisions: offer, move what is granted, confirm, and await the acknowledgement."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from kvxfer.errors import TransferError
from kvxfer.plan.layout_map import LayoutMap, sends_to
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import tables_from_wire, tables_to_wire
from kvxfer.protocol.common import Attempt, Leg, Life, Peer
from kvxfer.protocol.contents import ContentTag
from kvxfer.protocol.wire import Message


class Slots(Protocol):
    """The board, as far as decisions need it."""

    def revoke(self, slot: int, /) -> None: ...

    def subscribe(self, slot: int, bell: int, /) -> None: ...


@dataclass(slots=True, eq=False)
class Send(Attempt):
    upto: int = 0
    slot: int = -1
    generation: int = 0
    has_payload: bool = False
    addressed: bool = False
    """`to` was given. Otherwise receivers ask for it."""
    missing: dict[int, set[int]] | None = None
    """By decode rank, our layers that no receiver has asked for. Known once one has."""


class Sending(Life[Send]):
    def __init__(
        self, clock: Callable[[], float], on_end: Callable[[Send], None], slots: Slots
    ) -> None:
        super().__init__(clock, on_end)
        self._slots = slots
        self._tickets = itertools.count(1)
        self._handlers |= {"want": self._on_want, "grant": self._on_grant, "ack": self._on_ack}

    def prepare(self, transfer_id: str) -> Send:
        """Return the attempt for the caller to fill in and `begin`."""
        self.check_id(transfer_id)
        return self.live.get(transfer_id) or Send(transfer_id, 0.0)

    def begin(self, send: Send, transfer: Any, timeout: float, to: Sequence[Peer]) -> None:
        send.addressed = bool(to)
        for peer in to:
            self._leg(send, peer)
        if self._open(send, transfer, timeout):
            for leg in list(send.legs.values()):
                self._advance(leg)
            self._settle(send)

    def extend(self, send: Send, tables: Tables, upto: int) -> None:
        send.tables, send.upto = tables, upto
        for leg in send.legs.values():
            if leg.done or not leg.channel or send.error:
                continue
            if leg.channel.pulled:
                blocks = tables_to_wire(tables)
                leg.peer.send(self._about(leg, "extend") | {"upto": upto, "blocks": blocks})
            if leg.running:
                self._plan(leg, tables, leg.tables, upto)

    def set_payload(self, send: Send, payload: bytes) -> None:
        send.payload = payload
        for leg in send.legs.values():
            self._confirm(leg)

    def _advance(self, leg: Leg) -> None:
        send, layout = leg.attempt, leg.peer.layout
        if not layout or not send.transfer or send.error or leg.done or leg.channel:
            return
        leg.overlaps = layout.assigned(send.id)
        if not leg.overlaps:
            leg.done = True
            self._settle(send)
            return
        if not (channel := leg.peer.channel()):
            return
        leg.channel, leg.ticket, leg.confirm = channel, next(self._tickets), None
        leg.offered_at = self.clock()
        leg.offer = offer = self._about(leg, "offer")
        offer["channel"], offer["shares"] = channel.number, leg.overlaps
        offer["tokens"], offer["tag"] = send.num_tokens, send.tag
        if layout.by_content and isinstance(send.tag, ContentTag):
            offer["contents"] = send.tag.contents
        offer["seconds"] = max(send.deadline - leg.offered_at, 0.0)
        # A pulling receiver reads our confirmation from the board, unless it must carry more.
        offer["confirms"] = not channel.pulled or channel.checksum or send.has_payload
        if channel.peer_bell is not None:
            self._slots.subscribe(send.slot, channel.peer_bell)
            offer["slot"], offer["generation"] = send.slot, send.generation
            offer["upto"], offer["blocks"] = send.upto, tables_to_wire(send.tables)
        self._send_offer(leg, offer)
        if channel.pulled and not channel.checksum:
            self._moved(leg)

    def _send_offer(self, leg: Leg, offer: Message) -> None:
        leg.peer.send(offer)

    def _on_want(self, peer: Peer, message: Message) -> None:
        layout, transfer_id = peer.layout, message["id"]
        assert layout is not None
        layers = {
            n for index in layout.assigned(transfer_id) for n in layout.overlaps[index].layers
        }
        if not layers and transfer_id in self._ended:
            return
        send = self._heard_of(peer, message, Send)
        if not send or peer in send.legs:
            return
        if send.missing is None:
            send.missing = _owed(layout, transfer_id)
        missing = send.missing.get(layout.dst.spec.tp_rank, set())
        if layers and (send.addressed or not layers <= missing):
            taken = TransferError("duplicate", f"{transfer_id!r} goes to another receiver")
            self._refuse(peer, transfer_id, taken)
            return
        missing -= layers
        leg = self._leg(send, peer)
        leg.done = not layers
        self._advance(leg)
        self._settle(send)

    def _on_grant(self, peer: Peer, message: Message) -> None:
        leg = self._current(peer, message)
        if not leg or not leg.channel or not leg.channel.is_open:
            return
        send, channel, skip = leg.attempt, leg.channel, message["skip"]
        if leg.job or leg.moved or skip >= send.num_tokens:
            raise ValueError("the grant is not called for")
        leg.skip, leg.tables = skip, None
        if channel.remote_writes:
            count = send.num_tokens
            leg.tables = tables_from_wire(channel.layout.dst, message["blocks"], count, skip, count)
        self._slots.subscribe(send.slot, channel.bell)
        self._start_job(leg, channel, send.slot, send.generation)
        self._plan(leg, send.tables, leg.tables, send.upto)

    def _moved(self, leg: Leg) -> None:
        leg.moved = True
        self._confirm(leg)

    def _confirm(self, leg: Leg) -> None:
        """Say that we held the source up to its last read. A failed attempt never does."""
        send = leg.attempt
        if send.error or leg.done or leg.confirm or not (leg.moved and leg.offer and leg.channel):
            return
        if not leg.offer["confirms"] or (send.has_payload and send.payload is None):
            return
        leg.confirm = self._about(leg, "confirm") | {"payload": send.payload}
        if leg.channel.checksum and leg.job:
            leg.confirm["checksums"] = leg.job.checksums()
        leg.peer.send(leg.confirm)

    def _on_ack(self, peer: Peer, message: Message) -> None:
        leg = peer.legs.get(message["id"])
        if not leg or not leg.offer or leg.done or leg.attempt.error:
            return
        send = leg.attempt
        if leg.running:
            raise ValueError("the acknowledgement came before the data had left")
        leg.done = True
        send.nbytes += leg.job.nbytes if leg.job else message["bytes"]
        if leg.channel:
            send.transport = leg.channel.transport
        if leg.channel and leg.channel.pulled:  # only the receiver saw the copy
            leg.channel.pulled_bytes += message["bytes"]
            send.waited = leg.offered_at - send.called_at + message["waited"]
            send.wire_seconds = max(send.wire_seconds, message["wire"])
        elif leg.job:
            send.wire_seconds = max(send.wire_seconds, leg.job.wire_seconds)
        self._settle(send)

    def _failing(self, attempt: Send) -> None:
        if attempt.slot >= 0:
            self._slots.revoke(attempt.slot)

    def _stopped(self, leg: Leg) -> None:
        if leg.channel and leg.channel.remote_writes and not leg.done:
            leg.peer.send(self._about(leg, "stopped"))

    def _whole(self, attempt: Send) -> bool:
        asked_for = attempt.missing is not None and not any(attempt.missing.values())
        if not attempt.transfer or not (attempt.addressed or asked_for):
            return False
        return all(leg.done for leg in attempt.legs.values())

    def _still_needs(self, attempt: Send, peer: Peer) -> bool:
        assert peer.layout is not None
        rank = peer.layout.dst.spec.tp_rank
        return not attempt.addressed and (
            attempt.missing is None or bool(attempt.missing.get(rank))
        )

    def _waiting_for(self, attempt: Send) -> str:
        if not attempt.transfer:
            return "before `send` was called"
        for leg in attempt.legs.values():
            if leg.done:
                continue
            if not leg.peer.layout:
                return f"as nobody answered at {leg.peer.address}"
            if not leg.channel:
                return f"while a transport to {leg.peer.address} was being set up"
            return f"waiting for its layers, or for {leg.peer.address} to expect and take them"
        return f"waiting for a receiver to ask for it{self.last_refused_peer}"

    @staticmethod
    def _about(leg: Leg, kind: str) -> Message:
        return {"type": kind, "id": leg.attempt.id, "ticket": leg.ticket}


def _owed(layout: LayoutMap, transfer_id: str) -> dict[int, set[int]]:
    """For each rank of a decode instance, the layers that it gets from this sender."""
    ours, size = layout.src.spec, layout.dst.spec.tp_size
    return {
        rank: {
            layer
            for group in ours.held_groups
            if sends_to(group, ours, size, rank, transfer_id)
            for layer in group.layers
        }
        for rank in range(size)
    }
