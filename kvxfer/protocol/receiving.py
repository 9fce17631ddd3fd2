"""The receiver's machine: which offers are kept, and claims on those that have not come."""

from collections.abc import Sequence

from kvxfer.errors import TransferError
from kvxfer.plan.layout_map import LayoutMap, coverage
from kvxfer.protocol.actions import Complete, Offered
from kvxfer.protocol.contents import Identity
from kvxfer.protocol.handshake import notices
from kvxfer.protocol.handshake.receiving import ReceiveHandshake
from kvxfer.protocol.machine import Admission, Machine
from kvxfer.protocol.messages import Message, Offer, Renew, Stopped, Want
from kvxfer.protocol.peer import Peer, Profile
from kvxfer.protocol.requests import ExpectRequest
from kvxfer.protocol.state import PeerState, Phase, ReceiveState


class ReceiveMachine(Machine[ReceiveState]):
    handshake: ReceiveHandshake

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.handshake = ReceiveHandshake(self._actions, profile.pool.spec)

    def expect(
        self,
        request: ExpectRequest,
        gated: bool,
        source: Sequence[Peer],
        error: TransferError | None,
    ) -> None:
        """Begin a receive, or with an `error` fail it. Either way, a `Complete` ends it."""
        if state := self._begin(request.id, request.timeout, source, error):
            for peer in source:
                self._send(peer, Want(request.id, request.timeout))
            self.handshake.post_receive(state, request, gated)

    def claim(self, transfer_id: str, seconds: float, source: Sequence[Peer]) -> None:
        """Ask for an id that has no blocks here yet. Repeated, this keeps its offer alive."""
        if not (admission := self.live.get(transfer_id)):
            if transfer_id in self._ended or self._no_room():
                return
            admission = self._admit(transfer_id, seconds)
        if admission.error:
            return
        state = admission.state
        if state.offered:  # until then, only a sender that knows of it gives it more time
            self._deadlines.set(state, self._now + seconds)
        for peer in source:
            if peer not in state.peers:
                self.handshake.add_peer(state, peer)
                self._send(peer, Want(transfer_id, seconds))
            self._send(peer, Renew(transfer_id, seconds))

    def postpone(self, transfer_id: str) -> bool:
        """Turn a receive that nobody has offered into a claim, and complete it as cancelled."""
        admission = self.live[transfer_id]
        if not self.handshake.withdraw(admission.state):
            return False
        admission.called, self._uncalled[transfer_id] = False, admission
        error = TransferError("cancelled", f"{transfer_id!r} was postponed")
        self._actions.append(Complete(admission.state, error))
        return True

    def unexpected(self) -> dict[str, Identity]:
        """Return the offers that nobody expects yet, oldest first."""
        waiting = (each.state for each in self._uncalled.values() if not each.error)
        return {state.id: state.identity for state in waiting if state.identity}

    def _received_other(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Stopped) and (admission := self.live.get(message.id)):
            self.handshake.writer_stopped(admission.state, peer, message.epoch)

    def _heed_other(self, notice: notices.Notice) -> None:
        if isinstance(notice, notices.Unexpected):
            self._on_unexpected(notice.peer, notice.offer)
        elif isinstance(notice, notices.Unmatched):
            id = notice.state.id
            taken = TransferError("duplicate", f"another sender has offered {id!r}")
            self._refuse(notice.peer, id, self.failure(id) or taken)

    def _on_unexpected(self, peer: PeerState, offer: Offer) -> None:
        if self._heard_of(peer, offer.id, offer.seconds):
            return self._actions.append(Offered(peer, offer))
        self.handshake.abort(self.handshake.open(offer.id))

    def _has_all_peers(self, admission: Admission[ReceiveState]) -> bool:
        return admission.state.offered == self.handshake.everything

    def _still_needs(self, admission: Admission[ReceiveState], layout: LayoutMap) -> bool:
        state = admission.state
        return not state.offered & layout.coverage_of(layout.assigned(state.id))

    def _waiting_for(self, admission: Admission[ReceiveState]) -> str:
        state, spec = admission.state, self.profile.pool.spec
        if not admission.called and state.offered:
            return "before `expect` was called"
        if state.offered == self.handshake.everything:
            parts = state.peers.values()
            late = [p.peer.address for p in parts if p.attempt and p.phase is not Phase.DONE]
            skips_all = state.request and state.request.skip == state.request.num_tokens
            return f"waiting for {'the payload' if skips_all else 'layers'} from {', '.join(late)}"
        if silent := [peer.address + peer.setback for peer in state.peers if not peer.layout]:
            return f"as nobody answered at {', '.join(silent)}"
        layer = next(n for n in spec.held_layers if coverage(spec, (n,)) & ~state.offered)
        what = f"all of layer {layer}" if state.offered else "it"
        return f"as no sender offered {what}{self.last_refused_peer}"
