"""The receiver's handshake: match offers to requests, grant, check, and acknowledge."""

from collections import deque

from kvxfer.cache.spec import CacheSpec
from kvxfer.errors import TransferError
from kvxfer.plan.layout_map import coverage
from kvxfer.plan.tables import tables_from_wire, tables_to_wire
from kvxfer.protocol.actions import Action, Send
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.contents import Identity, mismatch
from kvxfer.protocol.handshake.base import Handshake
from kvxfer.protocol.handshake.notices import Unexpected, Unmatched
from kvxfer.protocol.messages import Ack, Confirm, Extend, Grant, Offer, Record
from kvxfer.protocol.requests import ExpectRequest, Slot
from kvxfer.protocol.state import (
    Access,
    Attempt,
    ChannelState,
    PeerState,
    PeerTransfer,
    Phase,
    ReceiveState,
)
from kvxfer.util import checks

_NO_SLOT = Slot(0, 0)


class ReceiveHandshake(Handshake[ReceiveState]):
    def __init__(self, actions: deque[Action], spec: CacheSpec) -> None:
        super().__init__(ReceiveState, actions)
        self.everything = coverage(spec, spec.held_layers)

    def post_receive(self, state: ReceiveState, request: ExpectRequest, gated: bool) -> None:
        """If `gated`, nothing is written until `gate_passed`."""
        state.request, state.posted_at = request, self.now
        state.gated = gated and request.skip < request.num_tokens
        state.identity = identity = Identity(request.num_tokens, request.tag, request.contents)
        offered = [(part, part.attempt.offer) for part in state.peers.values() if part.attempt]
        for _, offer in offered:
            if error := mismatch(offer, identity):
                return self._fail(state, error)
        for part, _ in offered:
            self._advance(state, part)

    def withdraw(self, state: ReceiveState) -> bool:
        """Take `post_receive` back, unless an offer has come."""
        if state.offered or state.aborted:
            return False
        state.request = state.identity = None
        return True

    def gate_passed(self, state: ReceiveState) -> None:
        state.gated = False
        for part in list(state.peers.values()):
            self._advance(state, part)

    def writer_stopped(self, state: ReceiveState, peer: PeerState, epoch: int) -> None:
        """The sender of an aborted transfer says that its NIC writes no more."""
        if state.aborted and (part := state.peers.get(peer)) and part.job_epoch == epoch:
            part.access &= Access.LOCAL
            self._settle(state)

    def record(self, peer: PeerState, record: Record) -> None:
        if isinstance(record, Offer):
            self._on_offer(peer, record)
        elif isinstance(record, Confirm) and (about := self._about(peer, record)):
            state, part, attempt = about
            attempt.confirm = record
            if part.phase is Phase.MOVED:
                self._moved(state, part, attempt)
                self._settle(state)
        elif isinstance(record, Extend) and (about := self._about(peer, record)):
            self._on_extend(*about, record)

    def _on_offer(self, peer: PeerState, offer: Offer) -> None:
        attempt = self._read_offer(peer, offer)
        state = self.open(offer.id)
        part = state.peers.get(peer)
        before = part.attempt.offer if part and part.attempt else None
        if state.aborted or (not before and state.offered & attempt.covered):
            return self.notices.append(Unmatched(state, peer))
        part = self.join(state, peer)
        if part.phase is Phase.DONE:
            return
        if before and (before.overlaps != offer.overlaps or offer.epoch <= before.epoch):
            raise ValueError("the offer contradicts the one before it")
        part.phase, part.attempt = Phase.OFFERED, attempt
        state.offered |= attempt.covered
        if not state.identity:
            state.identity = Identity(offer.tokens, offer.tag, offer.contents)
            self.notices.append(Unexpected(state, peer, offer))
        elif error := mismatch(offer, state.identity):
            self._fail(state, error)
        else:
            self._advance(state, part)

    def _read_offer(self, peer: PeerState, offer: Offer) -> Attempt:
        assert peer.layout is not None
        attempt = Attempt(offer, peer.layout, self.now, peer.layout.coverage_of(offer.overlaps))
        if not peer.layout.by_content:
            offer.contents = None
        elif offer.contents is None or type(offer.tag) is not bytes:
            raise ValueError("the offer does not state its contents")
        if offer.blocks is not None:
            if offer.slot is None or offer.generation is None:
                raise ValueError("the offer names no slot")
            upto = checks.integer("upto", offer.upto, 1, offer.tokens)
            pool, blocks, offer.blocks = peer.layout.src, offer.blocks, None
            attempt.peer_tables = tables_from_wire(pool, blocks, offer.tokens, 0, upto)
        return attempt

    def _advance(self, state: ReceiveState, part: PeerTransfer) -> None:
        request, attempt = state.request, part.attempt
        if part.phase is not Phase.OFFERED or part.channel or state.gated or state.aborted:
            return
        if not (request and attempt and (channel := part.peer.channels.get(attempt.offer.channel))):
            return
        offer, pulled = attempt.offer, channel.mode is Mode.PULL
        attempt.skip, attempt.waited = request.skip, self.now - attempt.offered_at
        if request.skip == request.num_tokens:
            return self._skip_all(state, part, attempt, channel)
        slot = Slot(offer.slot or 0, offer.generation or 0) if pulled else _NO_SLOT
        if pulled and (not attempt.peer_tables or slot.number >= channel.peer_slots):
            return self._fail(state, TransferError("protocol", "the offer names no blocks to read"))
        if (channel, offer.epoch) in self._jobs:
            return self._fail(state, TransferError("protocol", "the offer's epoch is in use"))
        self._start_job(
            state, part, channel, slot, request.layer, request.priority or offer.priority
        )
        if pulled:
            self._plan(channel, attempt, attempt.peer_tables, request.tables, offer.upto or 0)
        else:
            self._plan(channel, attempt, None, request.tables, request.num_tokens)
        if not pulled or channel.checksum:
            grant = Grant(state.id, offer.epoch, request.skip, priority=request.priority)
            if channel.mode is Mode.WRITE:
                grant.blocks, part.access = tables_to_wire(request.tables), Access.BOTH
            self._act(Send(part.peer, grant))

    def _skip_all(
        self, state: ReceiveState, part: PeerTransfer, attempt: Attempt, channel: ChannelState
    ) -> None:
        """Our prefix cache has every token, so only a payload is left to wait for."""
        offer, needs_grant = attempt.offer, channel.mode is not Mode.PULL or channel.checksum
        # The first release does not say `has_payload`, but only that makes it confirm a plain pull.
        awaited = offer.has_payload if needs_grant else offer.confirms
        part.phase, part.channel = Phase.MOVED, channel
        if attempt.confirm or not awaited:
            self._acknowledge(state, part, attempt, 0, 0.0)
            self._settle(state)
        elif needs_grant:
            self._act(Send(part.peer, Grant(state.id, offer.epoch, offer.tokens)))

    def _on_extend(
        self, state: ReceiveState, part: PeerTransfer, attempt: Attempt, extend: Extend
    ) -> None:
        offer, channel = attempt.offer, part.channel
        if not (attempt.peer_tables and offer.upto):
            return
        upto = checks.integer("upto", extend.upto, offer.upto, offer.tokens)
        tables = tables_from_wire(attempt.layout.src, extend.blocks, offer.tokens, 0, upto)
        attempt.peer_tables, offer.upto = tables, upto
        running = part.phase is Phase.GRANTED and part.access is Access.LOCAL
        if running and channel and channel.mode is Mode.PULL and state.request:
            self._plan(channel, attempt, tables, state.request.tables, upto)

    def _moved(self, state: ReceiveState, part: PeerTransfer, attempt: Attempt) -> None:
        channel, job, confirm = part.channel, attempt.job, attempt.confirm
        if attempt.skip == attempt.offer.tokens:
            return self._acknowledge(state, part, attempt, 0, 0.0)
        assert channel and job
        if not confirm and (
            attempt.offer.confirms or channel.checksum or channel.mode is not Mode.PULL
        ):
            return
        if channel.checksum:
            ours, theirs = job.checksums(), (confirm and confirm.checksums) or []
            if ours != theirs:
                index = next((i for i, a in enumerate(ours) if theirs[i : i + 1] != [a]), 0)
                what = f"layer {attempt.layout.layers[index].number} of {state.id!r} differs"
                return self._fail(state, TransferError("checksum", f"{what} from its source"))
        self._acknowledge(state, part, attempt, job.nbytes, job.wire_seconds)

    def _acknowledge(
        self, state: ReceiveState, part: PeerTransfer, attempt: Attempt, nbytes: int, wire: float
    ) -> None:
        part.phase, result = Phase.DONE, state.result
        state.filled |= attempt.covered
        result.nbytes += nbytes
        result.wire_seconds = max(result.wire_seconds, wire)
        if result.payload is None and attempt.confirm:
            result.payload = attempt.confirm.payload
        self._act(Send(part.peer, Ack(state.id, nbytes, attempt.waited, wire)))

    def _rewind(self, part: PeerTransfer) -> None:
        part.phase = Phase.OFFERED  # only a new offer can name a channel that is open

    def _whole(self, state: ReceiveState) -> bool:
        return state.filled == self.everything
