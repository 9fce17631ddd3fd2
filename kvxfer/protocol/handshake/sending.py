"""The sender's handshake: offer, move what is granted, confirm, and await the acknowledgement."""

import itertools
from collections import deque

from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import tables_from_wire, tables_to_wire
from kvxfer.protocol.actions import Action, Revoke, Send, Subscribe
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.handshake.base import Handshake
from kvxfer.protocol.handshake.notices import NeedsChannel
from kvxfer.protocol.messages import Ack, Confirm, Extend, Grant, Offer, Record
from kvxfer.protocol.requests import SendRequest, Slot
from kvxfer.protocol.state import Access, Attempt, PeerState, PeerTransfer, Phase, SendState


class SendHandshake(Handshake[SendState]):
    def __init__(self, actions: deque[Action]) -> None:
        super().__init__(SendState, actions)
        self._epochs = itertools.count(1)

    def post_send(self, state: SendState, request: SendRequest, slot: Slot) -> None:
        state.request, state.slot, state.posted_at = request, slot, self.now
        state.all_known |= bool(request.to)
        for part in list(state.peers.values()):
            self._advance(state, part)
        self._settle(state)

    def last_peer_added(self, state: SendState) -> None:
        """Every receiver of a send that has no `to` has asked for it."""
        state.all_known = True
        self._settle(state)

    def extend(self, state: SendState, tables: Tables, upto: int) -> None:
        if not state.request or state.aborted:
            return
        state.request = state.request._replace(tables=tables, upto=upto)
        for part in state.peers.values():
            if part.phase is Phase.DONE or not (part.channel and (attempt := part.attempt)):
                continue
            if part.channel.mode is Mode.PULL:
                record = Extend(state.id, attempt.offer.epoch, upto, tables_to_wire(tables))
                self._act(Send(part.peer, record))
            if part.access is Access.LOCAL:
                self._plan(part.channel, attempt, tables, attempt.peer_tables, upto)

    def set_payload(self, state: SendState, payload: bytes) -> None:
        state.payload = payload
        for part in state.peers.values():
            if part.phase is Phase.MOVED and part.attempt and not state.aborted:
                self._moved(state, part, part.attempt)

    def record(self, peer: PeerState, record: Record) -> None:
        if isinstance(record, Ack):
            self._on_ack(peer, record)
        elif isinstance(record, Grant) and (about := self._about(peer, record)):
            self._on_grant(*about, record)

    def abort(self, state: SendState) -> bool:
        if (aborted := super().abort(state)) and state.slot:
            self._act(Revoke(state.slot.number))
        return aborted

    def _advance(self, state: SendState, part: PeerTransfer) -> None:
        peer, layout, request, slot = part.peer, part.peer.layout, state.request, state.slot
        if part.phase is not Phase.WAITING or state.aborted or not layout:
            return
        if not (overlaps := layout.assigned(state.id)):
            part.phase = Phase.DONE
            return self._settle(state)
        if not (request and slot):
            return
        if not (channel := peer.current):
            return self.notices.append(NeedsChannel(state, peer))
        pulled, seconds = channel.mode is Mode.PULL, max(state.deadline - self.now, 0.0)
        # A receiver that pulls reads our confirmation from the slot, unless it must carry more.
        confirms = not pulled or channel.checksum or request.has_payload
        epoch, tokens = next(self._epochs), request.num_tokens
        offer = Offer(state.id, epoch, channel.number, tokens, seconds, overlaps, confirms)
        offer.tag, offer.contents = request.tag, request.contents if layout.by_content else None
        offer.has_payload, offer.priority = request.has_payload, request.priority
        if request.into:
            offer.layer, offer.into = request.layer, tables_to_wire(request.into)
        if pulled:
            self._act(Subscribe(channel, slot.number, own=False))
            offer.slot, offer.generation = slot.number, slot.generation
            offer.upto, offer.blocks = request.upto, tables_to_wire(request.tables)
        self._act(Send(peer, offer))
        part.phase, part.channel = Phase.OFFERED, channel
        part.attempt = Attempt(offer, layout, self.now)
        if pulled and not channel.checksum:  # our workers have nothing to read
            part.phase = Phase.MOVED
            self._moved(state, part, part.attempt)

    def _on_grant(
        self, state: SendState, part: PeerTransfer, attempt: Attempt, grant: Grant
    ) -> None:
        channel, request, slot = part.channel, state.request, state.slot
        if not (channel and channel.is_open and request and slot):
            return
        attempt.skip, count = grant.skip, request.num_tokens
        if part.phase is not Phase.OFFERED or grant.skip > count:
            raise ValueError("the grant is not called for")
        if grant.skip == count:  # the receiver has every token, and wants only the payload
            part.phase = Phase.MOVED
            return self._moved(state, part, attempt)
        if channel.mode is Mode.WRITE:
            pool, blocks = attempt.layout.dst, grant.blocks or {}
            attempt.peer_tables = tables_from_wire(pool, blocks, count, grant.skip, count)
        self._act(Subscribe(channel, slot.number, own=True))
        self._start_job(
            state, part, channel, slot, request.layer, grant.priority or request.priority
        )
        self._plan(channel, attempt, request.tables, attempt.peer_tables, request.upto)

    def _moved(self, state: SendState, part: PeerTransfer, attempt: Attempt) -> None:
        """Say that we held the source up to its last read."""
        assert state.request and part.channel
        if attempt.offer.confirms and not (state.request.has_payload and state.payload is None):
            sums = attempt.job.checksums() if part.channel.checksum and attempt.job else None
            part.phase = Phase.CONFIRMED
            self._act(Send(part.peer, Confirm(state.id, attempt.offer.epoch, state.payload, sums)))

    def _on_ack(self, peer: PeerState, ack: Ack) -> None:
        """It names no offer: the receiver may have finished just as the channel broke."""
        state = self.transfers.get(ack.id)
        part = state and not state.aborted and state.peers.get(peer)
        if not (state and part and (attempt := part.attempt)) or part.phase is Phase.DONE:
            return
        if part.access is not Access.NONE:
            raise ValueError("the acknowledgement came before the data had left")
        part.phase, channel, job, result = Phase.DONE, part.channel, attempt.job, state.result
        result.nbytes += job.nbytes if job else ack.nbytes
        if channel:
            result.transport = channel.transport
        if channel and channel.mode is Mode.PULL:  # only the receiver saw the copy
            channel.pulled_bytes += ack.nbytes
            result.waited = attempt.offered_at - state.posted_at + ack.waited
            result.wire_seconds = max(result.wire_seconds, ack.wire)
        elif job:
            result.wire_seconds = max(result.wire_seconds, job.wire_seconds)
        self._settle(state)

    def _rewind(self, part: PeerTransfer) -> None:
        part.phase = Phase.WAITING

    def _whole(self, state: SendState) -> bool:
        for part in state.peers.values():
            if part.phase is not Phase.DONE:
                return False
        return state.all_known and state.request is not None
