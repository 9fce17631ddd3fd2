"""The sender's machine."""

from collections.abc import Sequence

from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol.contents import identity
from kvxfer.protocol.machine import Machine
from kvxfer.protocol.peer import Peer
from kvxfer.protocol.requests import SendRequest, Slot
from kvxfer.protocol.state import Admission


class SendMachine(Machine):
    _TAKEN = "{!r} goes to another receiver"

    def send(
        self,
        request: SendRequest,
        ending: _core.Ending,
        slot: Slot,
        to: Sequence[Peer],
        error: TransferError | None,
    ) -> None:
        """Begin a send, or with an `error` fail it. Either way, a `Complete` ends it."""
        state, error = self._begin(request.id, request.timeout, error)
        for peer in to:
            self.handshake.join(state, peer.native)
        if error:
            return self.fail(request.id, error)
        self.handshake.post_send(
            state,
            ending,
            identity(request.num_tokens, request.tag, request.contents),
            request.tables,
            request.priority,
            request.layer,
            request.upto,
            bool(request.to),
            request.has_payload,
            slot.number,
            slot.generation,
            request.into,
        )

    def claimed(self, transfer_id: str) -> bool:
        """Whether a receiver wants it, or may: one that compares no contents asks only later."""
        admission = self.live.get(transfer_id)
        older = any(peer.layout and not peer.layout.by_content for peer in self.peers.values())
        return bool(admission and (older or self.handshake.view(admission.state).parts))

    def connected(self, peer: Peer) -> None:
        super().connected(peer)
        if self.on_news and peer.layout and not peer.layout.by_content:  # all are `claimed` now
            for transfer_id in self.live:
                self.on_news(transfer_id)

    def _has_all_peers(self, view: _core.TransferView) -> bool:
        return view.all_known

    def _still_needs(self, transfer_id: str, view: _core.TransferView, layout: LayoutMap) -> bool:
        ranks = view.owed_ranks
        return not view.addressed and (ranks is None or layout.dst.spec.tp_rank in ranks)

    def _waiting_for(self, admission: Admission) -> str:
        if not admission.called:
            return "before `send` was called"
        for peer, part in self._parts(admission):
            if part.phase is _core.Phase.DONE:
                continue
            if not peer.layout:
                return f"as nobody answered at {peer.address}{peer.setback}"
            if part.phase is _core.Phase.WAITING:
                return f"while a transport to {peer.address} was being set up{peer.setback}"
            return f"waiting for its layers, or for {peer.address} to expect and take them"
        return f"waiting for a receiver to ask for it{self.last_refused_peer}"
