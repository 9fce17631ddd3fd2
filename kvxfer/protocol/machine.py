"""What both endpoints decide around the handshake: admission, deadlines, failure and fencing."""

from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

from msgspec import Struct

from kvxfer.errors import TransferError
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.protocol.actions import Action, CloseChannel, Complete, Disconnect, Send
from kvxfer.protocol.deadlines import Deadlines
from kvxfer.protocol.handshake import notices
from kvxfer.protocol.handshake.base import Handshake, S
from kvxfer.protocol.messages import (
    Fail,
    Hangup,
    Hello,
    Message,
    Open,
    Record,
    Renew,
    Unread,
    Want,
    peer_error,
)
from kvxfer.protocol.peer import Peer, Profile, as_peer
from kvxfer.protocol.state import Access, ChannelState, PeerState, Phase
from kvxfer.util import limits

DRAIN_SECONDS = 1.0
"""How long a failed transfer waits for access to end before it fences the channels."""


class Admission(Struct, Generic[S], eq=False):
    """What the machine adds to a transfer's state."""

    state: S
    called: bool = False
    """The caller has a handle on it. Until then, only a peer or a claim has named it."""
    error: TransferError | None = None
    retried: tuple[PeerState, ...] = ()
    """Each peer's part is offered again once."""
    missing: dict[int, set[int]] | None = None
    """At a sender, by decode rank: our layers that no receiver has asked for, once one has."""


class Machine(ABC, Generic[S]):
    """One endpoint's decisions. Call `set_time`, then any inputs, then `carry_out`."""

    handshake: Handshake[S]

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.peers: set[Peer] = set()
        self.live: dict[str, Admission[S]] = {}
        self.refusal: TransferError | None = None
        """Once set, no new transfer starts."""
        self.last_refused_peer = ""
        """A likely cause, for the message of a transfer that expires."""
        self.on_news: Callable[[str], object] | None = None
        """Hears of an id that a peer has asked for or offered unexpectedly, or that has ended."""
        self._now = 0.0
        self._deadlines = Deadlines()
        self._uncalled: dict[str, Admission[S]] = {}  # of `live`
        self._actions: deque[Action] = deque()
        self._ended: OrderedDict[str, TransferError | None] = OrderedDict()

    def set_time(self, now: float) -> None:
        self._now = self.handshake.now = now

    def carry_out(self, handlers: Mapping[type, Callable[[Any], object]]) -> None:
        """Pass each action that is due to the handler of its class, which may give inputs."""
        actions, waiting = self._actions, self.handshake.notices
        while actions or waiting:
            if actions:
                action = actions.popleft()
                handlers[type(action)](action)
            else:
                self._heed(waiting.popleft())

    # From the caller.

    def fail(self, transfer_id: str, error: TransferError, origin: PeerState | None = None) -> None:
        """Stop a transfer on all sides but its `origin`. It ends once its blocks are safe."""
        if (admission := self.live.get(transfer_id)) and self.handshake.abort(admission.state):
            self._failed(admission, error, origin)

    def renew(self, transfer_id: str, seconds: float) -> None:
        if (admission := self.live.get(transfer_id)) and not admission.error:
            self._deadlines.set(admission.state, self._now + seconds)
            for peer, part in admission.state.peers.items():
                if part.phase is not Phase.DONE:
                    self._send(peer, Renew(transfer_id, seconds))

    def keep(self, transfer_id: str, seconds: float) -> None:
        """Like `renew`, but it never brings the deadline forward."""
        if admission := self.live.get(transfer_id):
            self.renew(transfer_id, max(seconds, admission.state.deadline - self._now))

    def reject(self, transfer_id: str, error: TransferError, tell: Sequence[Peer] = ()) -> None:
        """Fail an id, now or when it comes."""
        admission = self.live.get(transfer_id)
        for peer in tell:
            if not admission or peer not in admission.state.peers:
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
        parts = admission.state.peers.values()
        return "moving" if any(p.attempt and p.phase >= Phase.GRANTED for p in parts) else "waiting"

    # From the timer.

    def tick(self) -> float:
        """Act on the deadlines that have passed, and return a time no later than the next."""
        for peer in self.peers:
            peer.tick(self._now)
        for state in self._deadlines.passed(self._now):
            admission = self.live[state.id]
            if not admission.error:
                what = f"transfer {state.id!r} ran out of time {self._waiting_for(admission)}"
                self.fail(state.id, TransferError("expired", what))
                continue
            state.deadline = self._now + DRAIN_SECONDS
            why = "the data path was cut, as a failed transfer did not stop in time"
            for part in state.peers.values():
                if part.access is not Access.NONE and part.channel:
                    as_peer(part.peer).close_channel(part.channel.number, why, fenced=True)
        return self._deadlines.next_alarm()

    # From connections and channels.

    def new_peer(self, address: str) -> Peer:
        """Return the peer for a connection that is not open yet. Add it to `peers` if we dial."""
        return Peer(address, self.profile, self._actions)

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
        dialed, peer.is_open = peer in self.peers, True
        self.peers.add(peer)
        self.handshake.peer_changed(peer)
        if not peer.refusal:
            return
        self.last_refused_peer = f" (last refused: {peer.address}, {peer.refusal})"
        # One that compares contents goes on claiming ids, and has each refused in turn.
        if dialed and not self.profile.by_content:
            self._actions.extend(self._last_words(peer, peer.refusal))
            self._actions.append(Disconnect(peer, peer.refusal))

    def received(self, peer: Peer, message: Message) -> None:
        """Raises ValueError for a message that breaks the protocol. Any exception ends the link."""
        if peer.refusal:
            if isinstance(message, Want | Fail):
                self._on_misfit(peer, message, peer.refusal)
        elif isinstance(message, Record):
            try:
                self.handshake.record(peer, message)
            except MemoryError as error:
                self.reject(message.id, own_error(error), [peer])
        elif isinstance(message, Unread):
            if message.id is None:
                raise MemoryError
            self.reject(message.id, own_error(MemoryError()), [peer])
        elif isinstance(message, Renew):
            if (state := peer.transfers.get(message.id)) and not state.aborted:
                state.deadline = max(state.deadline, self._now + message.seconds)
        elif isinstance(message, Fail):
            self._on_fail(peer, message)
        elif isinstance(message, Hangup):
            peer.on_hangup(message)
        elif isinstance(message, Open) and not self.profile.sending:
            peer.on_open(message)
        else:
            self._received_other(peer, message)

    def disconnected(self, peer: Peer, error: TransferError) -> None:
        peer.is_open = False
        self.peers.discard(peer)
        for transfer_id, state in list(peer.transfers.items()):
            done = state.peers[peer].phase is Phase.DONE
            if not done and (not peer.layout or peer.layout.assigned(transfer_id)):
                self.fail(transfer_id, error, peer)
        for number in list(peer.channels):
            peer.close_channel(number, error.message, fenced=True, tell=False)

    def channel_built(self, peer: Peer, channel: ChannelState) -> None:
        peer.built(channel, self._now)
        self.handshake.peer_changed(peer)

    def channel_not_built(self, peer: Peer, number: int, error: TransferError) -> None:
        fatal = peer.not_built(number, error)
        if not peer.channels:
            self.last_refused_peer = f" (no channel with {peer.address}: {error})"
        if fatal and self.profile.sending and not fatal.retryable:
            self._actions.extendleft(self._last_words(peer, fatal))  # before the `Disconnect`

    def channel_closed(self, closed: CloseChannel) -> None:
        """Neither side reaches our pool through the channel any more."""
        peer = closed.peer
        for state in self.handshake.channel_closed(peer, closed.channel):
            admission = self.live[state.id]
            if closed.fenced or peer in admission.retried:
                self.fail(state.id, TransferError("link_lost", closed.why))
            else:
                admission.retried += (peer,)
                self.handshake.add_peer(state, peer)

    # For the two directions.

    def _begin(
        self, transfer_id: str, timeout: float, peers: Sequence[Peer], error: TransferError | None
    ) -> S | None:
        """Admit a caller's transfer. Returns None if it has failed at once."""
        earlier = self._ended.pop(transfer_id, None)
        error = error or earlier
        self._uncalled.pop(transfer_id, None)
        if not (admission := self.live.get(transfer_id)):
            error = error or self._no_room()
            self.live[transfer_id] = admission = Admission(self.handshake.open(transfer_id))
        admission.called = True
        self._deadlines.set(admission.state, self._now + timeout)
        for peer in peers:
            self.handshake.join(admission.state, peer)
        if error:
            self.fail(transfer_id, error)
        return None if error else admission.state

    def _heard_of(self, peer: PeerState, transfer_id: str, seconds: float) -> Admission[S] | None:
        """Admit an id that a peer names, or tell the peer why not."""
        self._tell_news(transfer_id)
        admission, error = self.live.get(transfer_id), None
        if transfer_id in self._ended:
            used = TransferError("duplicate", f"the id {transfer_id!r} was used")
            error = self._ended[transfer_id] or used
        if error := error or (admission.error if admission else self._no_room()):
            self._refuse(peer, transfer_id, error)
            return None
        # The peer reports its own expiry; this bounds the wait should it not.
        return admission or self._admit(transfer_id, seconds + DRAIN_SECONDS)

    def _admit(self, transfer_id: str, seconds: float) -> Admission[S]:
        """Admit an id that the caller has no handle on."""
        admission = Admission(self.handshake.open(transfer_id))
        self.live[transfer_id] = self._uncalled[transfer_id] = admission
        self._deadlines.set(admission.state, self._now + seconds)
        return admission

    def _tell_news(self, transfer_id: str) -> None:
        if self.on_news:
            self.on_news(transfer_id)

    def _no_room(self) -> TransferError | None:
        return too_many(len(self.live)) or self.refusal

    def _send(self, peer: PeerState, message: Message) -> None:
        self._actions.append(Send(peer, message))

    def _refuse(self, peer: PeerState, transfer_id: str, error: TransferError) -> None:
        self._send(peer, Fail(transfer_id, error.reason, error.message))

    def _failed(
        self, admission: Admission[S], error: TransferError, origin: PeerState | None
    ) -> None:
        state = admission.state
        admission.error = error
        self._deadlines.set(state, self._now + DRAIN_SECONDS)
        for peer, part in state.peers.items():
            if part.phase is not Phase.DONE and peer is not origin:
                self._refuse(peer, state.id, error)

    def _last_words(self, peer: Peer, error: TransferError) -> list[Action]:
        """Name the ids that fail with a connection. The peer may not know that they were ours."""
        return [Send(peer, Fail(id, error.reason, error.message)) for id in peer.transfers]

    def _on_misfit(self, peer: Peer, message: Want | Fail, error: TransferError) -> None:
        """A peer whose spec differs names an id. That fails, unless other peers serve all of it."""
        admission, tell = self.live.get(message.id), [peer] if isinstance(message, Want) else []
        if not admission or peer in admission.state.peers or not self._has_all_peers(admission):
            self.reject(message.id, error, tell)
        elif tell:
            self._refuse(peer, message.id, error)

    def _on_fail(self, peer: Peer, message: Fail) -> None:
        transfer_id, error = message.id, peer_error(message, peer.address)
        admission = self.live.get(transfer_id)
        part = admission and admission.state.peers.get(peer)
        assert peer.layout is not None
        if (part and part.phase is Phase.DONE) or not peer.layout.assigned(transfer_id):
            return
        if not admission:
            self.reject(transfer_id, error)
        elif part or self._still_needs(admission, peer.layout):
            self.fail(transfer_id, error, peer)

    def _heed(self, notice: notices.Notice) -> None:
        if not isinstance(notice, (notices.Ended, notices.Failed)):
            return self._heed_other(notice)
        state = notice.state
        if not (admission := self.live.get(state.id)) or admission.state is not state:
            return  # of an offer that was not admitted
        if isinstance(notice, notices.Failed):
            return self._failed(admission, notice.error, None)
        del self.live[state.id]
        self._deadlines.remove(state.id)
        self._remember(state.id, admission.error)
        if admission.called:
            self._actions.append(Complete(state, admission.error))
        else:
            del self._uncalled[state.id]

    def _remember(self, transfer_id: str, error: TransferError | None) -> None:
        self._ended[transfer_id] = error
        self._tell_news(transfer_id)
        if len(self._ended) > limits.REMEMBERED:
            self._ended.popitem(last=False)

    @abstractmethod
    def _received_other(self, peer: Peer, message: Message) -> None: ...

    @abstractmethod
    def _heed_other(self, notice: notices.Notice) -> None: ...

    @abstractmethod
    def _has_all_peers(self, admission: Admission[S]) -> bool: ...

    @abstractmethod
    def _still_needs(self, admission: Admission[S], layout: LayoutMap) -> bool:
        """Whether a peer that has no part yet is one that the transfer cannot do without."""

    @abstractmethod
    def _waiting_for(self, admission: Admission[S]) -> str: ...


def own_error(cause: Exception) -> TransferError:
    """What a transfer or a connection ends with when this endpoint is at fault, and not a peer."""
    what = "ran out of memory" if isinstance(cause, MemoryError) else f"failed with {cause!r:.300}"
    return TransferError("internal", f"the endpoint {what} while it served a transfer")


def too_many(in_flight: int) -> TransferError | None:
    if in_flight < limits.MAX_TRANSFERS:
        return None
    return TransferError(
        "limit", f"an endpoint has at most {limits.MAX_TRANSFERS} transfers at once"
    )
