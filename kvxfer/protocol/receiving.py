"""The receiver's machine, with its claims on offers that have not come."""

from collections.abc import Sequence

from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap, coverage
from kvxfer.protocol.actions import Complete
from kvxfer.protocol.contents import identity
from kvxfer.protocol.machine import Machine
from kvxfer.protocol.messages import Message, Renew, Stopped, Want
from kvxfer.protocol.peer import Peer
from kvxfer.protocol.requests import ExpectRequest
from kvxfer.protocol.state import Admission


class ReceiveMachine(Machine):
    _TAKEN = "another sender has offered {!r}"

    def expect(
        self,
        request: ExpectRequest,
        ending: _core.Ending,
        gated: bool,
        source: Sequence[Peer],
        error: TransferError | None,
    ) -> _core.TransferState:
        """Begin a receive, or with an `error` fail it. Either way, a `Complete` ends it.

        If `gated`, nothing is written until the handshake hears that the gate has passed.
        """
        state, error = self._begin(request.id, request.timeout, error)
        for peer in source:
            if self.handshake.join(state, peer.native) and not error:
                self._send(peer, Want(request.id, request.timeout))
        if error:
            self.fail(request.id, error)
        else:
            wanted = identity(request.num_tokens, request.tag, request.contents)
            rest = request.priority, request.layer, request.skip, gated
            self.handshake.post_receive(state, ending, wanted, request.tables, *rest)
        return state

    def claim(self, transfer_id: str, seconds: float, source: Sequence[Peer]) -> None:
        """Ask for an id that has no blocks here yet. Repeated, this keeps its offer alive."""
        if not (admission := self.live.get(transfer_id)):
            if transfer_id in self._ended or self._no_room():
                return
            admission = self._admit(self.handshake.open(transfer_id), seconds)
        if admission.error:
            return
        state = admission.state
        if self.handshake.view(state).offered:  # until then, only a sender gives it more time
            self._set_deadline(admission, seconds)
        for peer in source:
            if self.handshake.join(state, peer.native):
                self._send(peer, Want(transfer_id, seconds))
            self._send(peer, Renew(transfer_id, seconds))

    def postpone(self, transfer_id: str) -> bool:
        """Turn a receive that nobody has offered into a claim, and complete it as cancelled."""
        admission = self.live[transfer_id]
        if not self.handshake.withdraw(admission.state):
            return False
        admission.called, self._uncalled[transfer_id] = False, admission
        error = TransferError("cancelled", f"{transfer_id!r} was postponed")
        self._actions.append(Complete(admission.state, _core.Result(), error))
        return True

    def unexpected(self) -> dict[str, _core.Identity]:
        """Return the offers that nobody expects yet, oldest first."""
        return {
            id: offered
            for id, admission in self._uncalled.items()
            if not admission.error and (offered := self.handshake.view(admission.state).identity)
        }

    def received(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Stopped) and (admission := self.live.get(message.id)):
            self.handshake.writer_stopped(admission.state, peer.native, message.epoch)
        else:
            super().received(peer, message)

    def _has_all_peers(self, view: _core.TransferView) -> bool:
        return view.covered == self._everything

    def _still_needs(self, transfer_id: str, view: _core.TransferView, layout: LayoutMap) -> bool:
        return not view.covered & layout.native.coverage(layout.native.assigned(transfer_id))

    def _waiting_for(self, admission: Admission) -> str:
        view, spec = self.handshake.view(admission.state), self.profile.pool.spec
        if not admission.called and view.offered:
            return "before `expect` was called"
        if self._has_all_peers(view):
            late = [p.address for p in view.parts if p.offered and p.phase is not _core.Phase.DONE]
            what = "the payload" if view.skips_all else "layers"
            return f"waiting for {what} from {', '.join(late)}"
        if silent := [p.address + p.setback for p, _ in self._parts(admission) if not p.layout]:
            return f"as nobody answered at {', '.join(silent)}"
        layer = next(n for n in spec.held_layers if coverage(spec, (n,)) & ~view.covered)
        what = f"all of layer {layer}" if view.offered else "it"
        return f"as no sender offered {what}{self.last_refused_peer}"
