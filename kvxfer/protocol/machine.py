"""What both endpoints decide around the handshake: admission, deadlines, failure and fencing.

The handshake (`native/protocol/handshake.h`) goes on while Python does not run, so its notices come
late, and a transfer that is live here may have ended there. It then ignores what it is told.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvxfer.errors import TransferError
from kvxfer.native import _core
from kvxfer.plan.layout_map import LayoutMap, coverage
from kvxfer.protocol.actions import Action, CloseChannel, Complete, Disconnect, Offered, Send
from kvxfer.protocol.deadlines import Deadlines
from kvxfer.protocol.failures import handshake_error, too_many
from kvxfer.protocol.messages import (
    Fail,
    Hangup,
    Hello,
    Message,
    Open,
    Renew,
    Stopped,
    Want,
    peer_error,
)
from kvxfer.protocol.peer import Peer, Profile
from kvxfer.protocol.state import Admission, ChannelState, PeerState
from kvxfer.util import limits

NoticeKind = _core.NoticeKind
Phase = _core.Phase
DRAIN_SECONDS = 1.0
"""How long a failed transfer waits for access to end before it fences the channels."""


class Machine(ABC):
    """One endpoint's decisions. Call `set_time` and `carry_out`, any inputs, and `carry_out`."""

    _TAKEN: str
    """Says of an id that another peer has the part which one has named."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self._everything = coverage(profile.pool.spec, profile.pool.spec.held_layers)
        self.handshake = _core.Handshake(profile.sending, self._everything)
        self.peers: dict[int, Peer] = {}
        """By the handshake's key: those that are connected, or being dialed."""
        self.live: dict[str, Admission] = {}
        self.refusal: TransferError | None = None
        """Once set, no new transfer starts."""
        self.last_refused_peer = ""
        """A likely cause, for the message of a transfer that expires."""
        self.on_news: Callable[[str], object] | None = None
        """Hears of an id that a peer has asked for or offered unexpectedly, or that has ended."""
        self._now = 0.0
        self._deadlines = Deadlines()
        self._uncalled: dict[str, Admission] = {}  # of `live`
        self._actions: deque[Action] = deque()
        self._notices: deque[_core.Notice] = deque()
        self._heeding = False
        # Those that were not admitted, and are about to end.
        self._refused: dict[_core.TransferState, TransferError] = {}
        self._ended: OrderedDict[str, TransferError | None] = OrderedDict()

    def set_time(self, now: float) -> None:
        self._now = now

    def carry_out(self, handlers: Mapping[type, Callable[[Any], object]]) -> None:
        """Pass each action that is due to the handler of its class, which may give inputs.

        It takes notices only once, or a flood would keep it here. The control thread hears of
        later ones. A handler's own call leaves the notices alone, or each would nest one deeper.
        """
        actions, notices = self._actions, self._notices
        while actions:
            action = actions.popleft()
            handlers[type(action)](action)
        if self._heeding or not (notices or self.handshake.has_notices):
            return
        try:
            self._heeding = True
            notices += self.handshake.take_notices()
            while notices:
                self._heed(notices.popleft())
                while actions:
                    action = actions.popleft()
                    handlers[type(action)](action)
        finally:
            self._heeding = False

    # From the caller.

    def fail(self, transfer_id: str, error: TransferError, origin: PeerState | None = None) -> None:
        """Stop a transfer on all sides but its `origin`. It ends once its blocks are safe."""
        if (admission := self.live.get(transfer_id)) and self.handshake.abort(admission.state):
            self._failed(admission, error, origin)

    def renew(self, transfer_id: str, seconds: float) -> None:
        if (admission := self.live.get(transfer_id)) and not admission.error:
            self._set_deadline(admission, seconds)
            for peer, part in self._parts(admission):
                if part.phase is not Phase.DONE:
                    self._send(peer, Renew(transfer_id, seconds))

    def keep(self, transfer_id: str, seconds: float) -> None:
        """Like `renew`, but it never brings the deadline forward."""
        if admission := self.live.get(transfer_id):
            self.renew(transfer_id, max(seconds, admission.deadline - self._now))

    def reject(self, transfer_id: str, error: TransferError, tell: Sequence[Peer] = ()) -> None:
        """Fail an id, now or when it comes."""
        admission = self.live.get(transfer_id)
        for peer in tell:
            if not admission or self._phase(admission, peer) is None:
                self._refuse(peer, transfer_id, error)
        if admission:
            self.fail(transfer_id, error)
        elif transfer_id not in self._ended:
            self._remember(transfer_id, error)

    def refuse_new(self, error: TransferError) -> None:
        self.refusal = error
        for transfer_id in self._uncalled:
            self.fail(transfer_id, error)

    def failure(self, transfer_id: str) -> TransferError | None:
        """Why an id has failed, if it has and is still remembered."""
        admission = self.live.get(transfer_id)
        return admission.error if admission else self._ended.get(transfer_id)

    def describe(self, transfer_id: str) -> str:
        """A transfer's `state` in `status()`."""
        admission = self.live[transfer_id]
        if admission.error or not admission.called:
            return "stopping" if admission.error else "offered"
        parts = self.handshake.view(admission.state).parts
        return "moving" if any(p.offered and p.phase >= Phase.GRANTED for p in parts) else "waiting"

    # From the timer.

    def tick(self) -> float:
        """Act on the deadlines that have passed, and return a time no later than the next."""
        for peer in self.peers.values():
            peer.tick(self._now)
        for admission in self._deadlines.passed(self._now):
            if not admission.error:
                what = f"transfer {admission.id!r} ran out of time {self._waiting_for(admission)}"
                self.fail(admission.id, TransferError("expired", what))
                continue
            admission.deadline = self._now + DRAIN_SECONDS
            why = "the data path was cut, as a failed transfer did not stop in time"
            for peer, part in self._parts(admission):
                if part.accessed and part.channel is not None:
                    peer.close_channel(part.channel, why, fenced=True)
        return self._deadlines.next_alarm()

    # From connections and channels.

    def new_peer(self, address: str, *, dialed: bool) -> Peer:
        """Return the peer for a connection that is not open yet."""
        peer = Peer(address, self.profile, self.handshake, self._actions)
        if dialed:
            self.peers[peer.native.key] = peer
        return peer

    def greet(self, peer: Peer, hello: Hello) -> None:
        """Raises TransferError if the connection must not open.

        It opens though the specs differ, so that the listener learns which ids will never come.
        """
        try:
            peer.greet(hello)
        except TransferError as error:
            other_role = "receiver" if self.profile.sending else "sender"
            if error.reason != "mismatch" or hello.role != other_role:
                raise
            peer.refusal = TransferError("mismatch", f"{error.message} (with {peer.address})")

    def connected(self, peer: Peer) -> None:
        """The peer has passed `greet`."""
        dialed, peer.is_open = peer.native.key in self.peers, True
        self.peers[peer.native.key] = peer
        if peer.layout:
            self.handshake.connect(peer.native, peer.layout.native)
        if not peer.refusal:
            return
        self.last_refused_peer = f" (last refused: {peer.address}, {peer.refusal})"
        # One that compares contents goes on claiming ids, and has each refused in turn.
        if dialed and not self.profile.by_content:
            self._actions.extend(self._last_words(peer, peer.refusal))
            self._actions.append(Disconnect(peer, peer.refusal))

    def received(self, peer: Peer, message: Message) -> None:
        """Take a message that the handshake has left. Any exception ends the connection."""
        if peer.refusal:
            if isinstance(message, Want | Fail):
                self._on_misfit(peer, message, peer.refusal)
        elif isinstance(message, Renew):
            admission = self.live.get(message.id)
            if admission and not admission.error and self._phase(admission, peer) is not None:
                self._set_deadline(admission, max(admission.deadline - self._now, message.seconds))
        elif isinstance(message, Fail):
            self._on_fail(peer, message)
        elif isinstance(message, Hangup):
            peer.on_hangup(message)
        elif isinstance(message, Open) and not self.profile.sending:
            peer.on_open(message)

    def disconnected(self, peer: Peer, error: TransferError) -> None:
        peer.is_open = False
        self.peers.pop(peer.native.key, None)
        for state in self.handshake.transfers_of(peer.native):
            done = self.handshake.phase(state, peer.native) is Phase.DONE
            if not done and (not peer.layout or peer.layout.native.assigned(state.id)):
                self.fail(state.id, error, peer)
        for number in list(peer.channels):
            peer.close_channel(number, error.message, fenced=True, tell=False)

    def channel_built(self, peer: Peer, channel: ChannelState) -> None:
        peer.built(channel, self._now)

    def channel_not_built(self, peer: Peer, number: int, error: TransferError) -> None:
        fatal = peer.not_built(number, error)
        if not peer.channels:
            self.last_refused_peer = f" (no channel with {peer.address}: {error})"
        if fatal and self.profile.sending and not fatal.retryable:
            self._actions.extendleft(self._last_words(peer, fatal))  # before the `Disconnect`

    def channel_closed(self, closed: CloseChannel) -> None:
        """Neither side reaches our pool through the channel any more."""
        peer = closed.peer
        for state in self.handshake.channel_closed(peer.native, closed.channel.native):
            admission = self.live[state.id]
            if closed.fenced or peer in admission.retried:
                self.fail(state.id, TransferError("link_lost", closed.why))
            else:
                admission.retried += (peer,)
                self.handshake.add_peer(state, peer.native)

    # For the two directions.

    def _begin(
        self, transfer_id: str, timeout: float, error: TransferError | None
    ) -> tuple[_core.TransferState, TransferError | None]:
        """Admit a caller's transfer. Also returns the error with which it must fail at once."""
        earlier = self._ended.pop(transfer_id, None)
        error = error or earlier
        self._uncalled.pop(transfer_id, None)
        if not (admission := self.live.get(transfer_id)):
            error = error or self._no_room()
            state = self.handshake.open(transfer_id)
            self.live[transfer_id] = admission = Admission(transfer_id, state)
        admission.called = True
        self._set_deadline(admission, timeout)
        return admission.state, error

    def _admit(self, state: _core.TransferState, seconds: float) -> Admission:
        """Admit an id that the caller has no handle on."""
        admission = Admission(state.id, state)
        self.live[admission.id] = self._uncalled[admission.id] = admission
        self._set_deadline(admission, seconds)
        return admission

    def _set_deadline(self, admission: Admission, seconds: float) -> None:
        self._deadlines.set(admission, self._now + seconds)
        if self.profile.sending:
            self.handshake.set_deadline(admission.state, seconds)

    def _phase(self, admission: Admission, peer: Peer) -> Phase | None:
        """None if the peer has no part in the transfer."""
        return self.handshake.phase(admission.state, peer.native)

    def _parts(self, admission: Admission) -> list[tuple[Peer, _core.PartView]]:
        """Without those of the peers that are gone."""
        parts = self.handshake.view(admission.state).parts
        return [(self.peers[part.peer], part) for part in parts if part.peer in self.peers]

    def _tell_news(self, transfer_id: str) -> None:
        if self.on_news:
            self.on_news(transfer_id)

    def _no_room(self) -> TransferError | None:
        return too_many(len(self.live)) or self.refusal

    def _send(self, peer: PeerState, message: Message) -> None:
        self._actions.append(Send(peer, message))

    def _refuse(self, peer: PeerState, transfer_id: str, error: TransferError) -> None:
        self._send(peer, Fail(transfer_id, error.reason, error.message))

    def _failed(self, admission: Admission, error: TransferError, origin: PeerState | None) -> None:
        admission.error = error
        self._set_deadline(admission, DRAIN_SECONDS)
        for peer, part in self._parts(admission):
            if part.phase is not Phase.DONE and peer is not origin:
                self._refuse(peer, admission.id, error)

    def _last_words(self, peer: Peer, error: TransferError) -> list[Action]:
        """Name the ids that fail with a connection. The peer may not know that they were ours."""
        states = self.handshake.transfers_of(peer.native)
        return [Send(peer, Fail(state.id, error.reason, error.message)) for state in states]

    def _on_misfit(self, peer: Peer, message: Want | Fail, error: TransferError) -> None:
        """A peer whose spec differs names an id. That fails, unless other peers serve all of it."""
        admission, tell = self.live.get(message.id), [peer] if isinstance(message, Want) else []
        outside = admission and self._phase(admission, peer) is None
        if not (
            admission and outside and self._has_all_peers(self.handshake.view(admission.state))
        ):
            self.reject(message.id, error, tell)
        elif tell:
            self._refuse(peer, message.id, error)

    def _on_fail(self, peer: Peer, message: Fail) -> None:
        transfer_id, error = message.id, peer_error(message, peer.address)
        admission = self.live.get(transfer_id)
        layout = peer.layout
        assert layout is not None
        if not layout.native.assigned(transfer_id):
            return
        if not admission:
            return self.reject(transfer_id, error)
        view = self.handshake.view(admission.state)
        part = next((part for part in view.parts if part.peer == peer.native.key), None)
        if part.phase is not Phase.DONE if part else self._still_needs(transfer_id, view, layout):
            self.fail(transfer_id, error, peer)

    def _heed(self, notice: _core.Notice) -> None:
        kind, state = notice.kind, notice.state
        admission = self.live.get(transfer_id := state.id)
        if admission and admission.state is not state:
            admission = None
        if kind is NoticeKind.ENDED:
            return self._on_end(transfer_id, state, admission)
        peer = self.peers.get(notice.peer)
        if kind is NoticeKind.FAILED and admission:
            self._failed(admission, handshake_error(transfer_id, notice.failure), None)
        elif kind is NoticeKind.NAMED:
            self._on_named(notice, admission, peer)
        elif peer and kind is NoticeKind.UNMATCHED:
            taken = TransferError("duplicate", self._TAKEN.format(transfer_id))
            error = self._refused.get(state) or self.failure(transfer_id) or taken
            self._refuse(peer, transfer_id, error)
        elif peer and kind is NoticeKind.NEEDS_CHANNEL and not peer.current:
            peer.propose_channel()
        elif peer and kind is NoticeKind.DRAINED:
            self._send(peer, Stopped(transfer_id, notice.epoch))

    def _on_named(
        self, notice: _core.Notice, admission: Admission | None, peer: Peer | None
    ) -> None:
        """Admit an id that a peer has named, or tell the peer why not."""
        state, transfer_id = notice.state, notice.state.id
        self._tell_news(transfer_id)
        if not admission:
            error = self._refused.get(state) or self.failure(transfer_id)
            if not error and (transfer_id in self.live or transfer_id in self._ended):
                error = TransferError("duplicate", f"the id {transfer_id!r} was used")
            if error := error or self._no_room():
                self._refused[state] = error
                self.handshake.abort(state)
                return self._refuse(peer, transfer_id, error) if peer else None
            # The peer reports its own expiry; this bounds the wait should it not.
            admission = self._admit(state, notice.seconds + DRAIN_SECONDS)
        if peer and notice.offer and not (admission.called or admission.error):
            self._actions.append(Offered(peer, transfer_id, notice.seconds, notice.offer))

    def _on_end(
        self, transfer_id: str, state: _core.TransferState, admission: Admission | None
    ) -> None:
        if not admission:
            self._refused.pop(state, None)
            return
        if state.aborted and not admission.error:  # an exception has cut `_failed` short
            admission.error = TransferError("internal", "the reason for the failure was lost")
        del self.live[transfer_id]
        self._deadlines.remove(transfer_id)
        self._remember(transfer_id, admission.error)
        if admission.called:
            self._actions.append(Complete(state, state.result, admission.error))
        else:
            del self._uncalled[transfer_id]

    def _remember(self, transfer_id: str, error: TransferError | None) -> None:
        self._ended[transfer_id] = error
        self._tell_news(transfer_id)
        if len(self._ended) > limits.REMEMBERED:
            self._ended.popitem(last=False)

    @abstractmethod
    def _has_all_peers(self, view: _core.TransferView) -> bool: ...

    @abstractmethod
    def _still_needs(self, transfer_id: str, view: _core.TransferView, layout: LayoutMap) -> bool:
        """Whether a peer that has no part yet is one that the transfer cannot do without."""

    @abstractmethod
    def _waiting_for(self, admission: Admission) -> str: ...
