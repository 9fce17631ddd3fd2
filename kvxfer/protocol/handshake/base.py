"""What the sender's handshake and the receiver's do alike: jobs, aborting and ending."""

from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from typing import Generic, TypeVar

from kvxfer.errors import TransferError
from kvxfer.plan.segments import Tables, count_segments, moved_tokens, plan
from kvxfer.protocol.actions import Action, AddSegments, StartJob, StopJob
from kvxfer.protocol.handshake.notices import Drained, Ended, Failed, Notice
from kvxfer.protocol.messages import Confirm, Extend, Grant, Record
from kvxfer.protocol.requests import Slot
from kvxfer.protocol.state import (
    Access,
    Attempt,
    ChannelState,
    JobResult,
    PeerState,
    PeerTransfer,
    Phase,
    TransferState,
)

S = TypeVar("S", bound=TransferState)


class Handshake(ABC, Generic[S]):
    """Each public call is one input. The outputs go to `actions` and `notices`."""

    def __init__(self, kind: type[S], actions: deque[Action]) -> None:
        self.now = 0.0
        self.transfers: dict[str, S] = {}
        self.notices: deque[Notice] = deque()
        self._kind = kind
        self._act = actions.append
        self._jobs: dict[tuple[ChannelState, int], tuple[S, PeerTransfer]] = {}

    def open(self, transfer_id: str) -> S:
        """Return an id's state, which is new unless the id is in flight."""
        if not (state := self.transfers.get(transfer_id)):
            state = self.transfers[transfer_id] = self._kind(transfer_id)
        return state

    def join(self, state: S, peer: PeerState) -> PeerTransfer:
        """Return a peer's part in the transfer, which is new unless it has one."""
        if not (part := state.peers.get(peer)):
            part = state.peers[peer] = PeerTransfer(peer)
            peer.transfers[state.id] = state
        return part

    def add_peer(self, state: S, peer: PeerState) -> None:
        """`join`, and take the part's first step if it can be taken."""
        self._advance(state, self.join(state, peer))

    def peer_changed(self, peer: PeerState) -> None:
        """Its connection or one of its channels has opened."""
        for transfer_id in list(peer.transfers):
            self.add_peer(self.transfers[transfer_id], peer)

    @abstractmethod
    def record(self, peer: PeerState, record: Record) -> None:
        """Take a peer's record. Raises if it breaks the protocol; the connection must then end."""

    def job_failed(self, channel: ChannelState, epoch: int, error: TransferError) -> None:
        """We could not start or plan a job. `job_ended` must follow, even if it never began."""
        if (found := self._jobs.get((channel, epoch))) and not found[0].aborted:
            self._fail(found[0], error)

    def job_ended(
        self, channel: ChannelState, epoch: int, job: JobResult | None, moved: bool
    ) -> None:
        """If not `moved`, it was stopped or its source revoked, and a `fail` says why."""
        if not (found := self._jobs.pop((channel, epoch), None)):
            return
        state, part = found
        part.access = Access.NONE if moved else part.access & Access.REMOTE
        attempt = part.attempt if part.attempt and part.attempt.offer.epoch == epoch else None
        if attempt:
            attempt.job = job
        if state.aborted:
            self.notices.append(Drained(state, part))
        elif moved and attempt:
            part.phase = Phase.MOVED
            self._moved(state, part, attempt)
        self._settle(state)

    def channel_closed(self, peer: PeerState, channel: ChannelState) -> list[S]:
        """Return the transfers that it has interrupted. Each awaits `add_peer` or `abort`."""
        interrupted = []
        for transfer_id in list(peer.transfers):
            state = self.transfers[transfer_id]
            if (part := state.peers[peer]).channel is not channel:
                continue
            self._jobs.pop((channel, part.job_epoch), None)
            part.access, part.channel = Access.NONE, None
            if part.phase is Phase.DONE or state.aborted:
                self._settle(state)
            else:
                self._rewind(part)
                interrupted.append(state)
        return interrupted

    def abort(self, state: S) -> bool:
        """Confirm and acknowledge nothing more. Returns False if it had ended or was aborted."""
        if state.aborted or self.transfers.get(state.id) is not state:
            return False
        state.aborted = True
        for part in state.peers.values():
            if part.access & Access.LOCAL and part.channel:
                self._act(StopJob(part.channel, part.job_epoch))
            else:
                self.notices.append(Drained(state, part))
        self._settle(state)
        return True

    def _fail(self, state: S, error: TransferError) -> None:
        self.notices.append(Failed(state, error))
        self.abort(state)

    def _about(
        self, peer: PeerState, record: Grant | Extend | Confirm
    ) -> tuple[S, PeerTransfer, Attempt] | None:
        """Find what a record is about, unless the record is stale."""
        state = self.transfers.get(record.id)
        part = state and not state.aborted and state.peers.get(peer)
        if not (state and part and part.attempt) or part.phase is Phase.DONE:
            return None
        return (state, part, part.attempt) if part.attempt.offer.epoch == record.epoch else None

    def _start_job(
        self,
        state: S,
        part: PeerTransfer,
        channel: ChannelState,
        slot: Slot,
        layer: int | None,
        priority: int,
    ) -> None:
        assert part.attempt is not None
        offer, layout, skip = part.attempt.offer, part.attempt.layout, part.attempt.skip
        totals = [0] * len(layout.overlaps)
        for index in offer.overlaps:
            overlap = layout.overlaps[index]
            tokens = moved_tokens(overlap.dst, offer.tokens, skip, overlap.whole_blocks)
            totals[index] = count_segments(overlap, tokens)
        only = -1 if layer is None else [each.number for each in layout.layers].index(layer)
        self._act(
            StartJob(channel, offer.epoch, totals, slot.number, slot.generation, only, priority)
        )
        part.phase, part.access = Phase.GRANTED, Access.LOCAL
        part.channel, part.job_epoch = channel, offer.epoch
        self._jobs[channel, offer.epoch] = state, part
        state.result.transport, state.result.waited = channel.transport, self.now - state.posted_at

    def _plan(
        self,
        channel: ChannelState,
        attempt: Attempt,
        src: Tables | None,
        dst: Tables | None,
        upto: int,
    ) -> None:
        """Give the job the segments up to a token. A side that it cannot reach has no tables."""
        offer = attempt.offer
        for index in offer.overlaps:
            overlap = attempt.layout.overlaps[index]
            tokens = moved_tokens(overlap.dst, offer.tokens, attempt.skip, overlap.whole_blocks)
            tables = src[overlap.src.name] if src else None, dst[overlap.dst.name] if dst else None
            segments = partial(plan, overlap, tokens, *tables, attempt.planned, upto)
            self._act(AddSegments(channel, offer.epoch, index, segments))
        attempt.planned = upto

    def _settle(self, state: S) -> None:
        if self.transfers.get(state.id) is not state or not (state.aborted or self._whole(state)):
            return
        for part in state.peers.values():
            if part.access is not Access.NONE:
                return
        del self.transfers[state.id]
        for peer in state.peers:
            del peer.transfers[state.id]
        self.notices.append(Ended(state))

    @abstractmethod
    def _advance(self, state: S, part: PeerTransfer) -> None:
        """Take the part's first step, if all that the step needs is there."""

    @abstractmethod
    def _moved(self, state: S, part: PeerTransfer, attempt: Attempt) -> None:
        """Take the step after MOVED, if all that it needs is there."""

    @abstractmethod
    def _rewind(self, part: PeerTransfer) -> None:
        """Go back to the phase from which a retry starts."""

    @abstractmethod
    def _whole(self, state: S) -> bool: ...
