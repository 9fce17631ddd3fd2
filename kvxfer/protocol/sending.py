"""The sender's machine: which receivers a send goes to."""

from collections.abc import Sequence

from kvxfer.errors import TransferError
from kvxfer.plan.layout_map import LayoutMap, sends_to
from kvxfer.protocol.choice import Mode
from kvxfer.protocol.handshake import notices
from kvxfer.protocol.handshake.sending import SendHandshake
from kvxfer.protocol.machine import Admission, Machine
from kvxfer.protocol.messages import Message, Stopped, Want
from kvxfer.protocol.peer import Peer, Profile, as_peer
from kvxfer.protocol.requests import SendRequest, Slot
from kvxfer.protocol.state import Phase, SendState


class SendMachine(Machine[SendState]):
    handshake: SendHandshake

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.handshake = SendHandshake(self._actions)

    def send(
        self, request: SendRequest, slot: Slot, to: Sequence[Peer], error: TransferError | None
    ) -> None:
        """Begin a send, or with an `error` fail it. Either way, a `Complete` ends it."""
        if state := self._begin(request.id, request.timeout, to, error):
            self.handshake.post_send(state, request, slot)

    def claimed(self, transfer_id: str) -> bool:
        """Whether a receiver wants it, or may: one that compares no contents asks only later."""
        admission = self.live.get(transfer_id)
        older = any(peer.layout and not peer.layout.by_content for peer in self.peers)
        return bool(admission and (admission.state.peers or older))

    def connected(self, peer: Peer) -> None:
        super().connected(peer)
        if self.on_news and peer.layout and not peer.layout.by_content:  # all are `claimed` now
            for transfer_id in self.live:
                self.on_news(transfer_id)

    def _received_other(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Want) and peer.layout:
            self._on_want(peer, peer.layout, message)

    def _on_want(self, peer: Peer, layout: LayoutMap, want: Want) -> None:
        layers = {n for index in layout.assigned(want.id) for n in layout.overlaps[index].layers}
        if not layers and want.id in self._ended:
            return
        admission = self._heard_of(peer, want.id, want.seconds)
        if not admission or peer in admission.state.peers:
            return
        if admission.missing is None:
            admission.missing = _owed(layout, want.id)
        missing = admission.missing.get(layout.dst.spec.tp_rank, set())
        if layers and (_addressed(admission) or not layers <= missing):
            taken = TransferError("duplicate", f"{want.id!r} goes to another receiver")
            return self._refuse(peer, want.id, taken)
        missing -= layers
        self.handshake.add_peer(admission.state, peer)
        if not any(admission.missing.values()):
            self.handshake.last_peer_added(admission.state)

    def _heed_other(self, notice: notices.Notice) -> None:
        if isinstance(notice, notices.NeedsChannel):
            as_peer(notice.peer).propose_channel()
        elif isinstance(notice, notices.Drained):
            part = notice.part
            writes = part.channel and part.channel.mode is Mode.WRITE
            if writes and part.attempt and part.phase is not Phase.DONE:
                self._send(part.peer, Stopped(notice.state.id, part.attempt.offer.epoch))

    def _has_all_peers(self, admission: Admission[SendState]) -> bool:
        return admission.state.all_known

    def _still_needs(self, admission: Admission[SendState], layout: LayoutMap) -> bool:
        missing = admission.missing
        owed = missing is None or bool(missing.get(layout.dst.spec.tp_rank))
        return owed and not _addressed(admission)

    def _waiting_for(self, admission: Admission[SendState]) -> str:
        if not admission.called:
            return "before `send` was called"
        for peer, part in admission.state.peers.items():
            if part.phase is Phase.DONE:
                continue
            if not peer.layout:
                return f"as nobody answered at {peer.address}{peer.setback}"
            if part.phase is Phase.WAITING:
                return f"while a transport to {peer.address} was being set up{peer.setback}"
            return f"waiting for its layers, or for {peer.address} to expect and take them"
        return f"waiting for a receiver to ask for it{self.last_refused_peer}"


def _addressed(admission: Admission[SendState]) -> bool:
    return bool(admission.state.request and admission.state.request.to)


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
