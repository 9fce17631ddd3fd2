"""The receiver's decisions: match offers to reservations, grant, check, and acknowledge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvxfer.cache.spec import CacheSpec
from kvxfer.errors import TransferError, printable
from kvxfer.plan.layout_map import LayoutMap, coverage
from kvxfer.plan.segments import Table
from kvxfer.plan.tables import tables_from_wire, tables_to_wire
from kvxfer.protocol.common import Attempt, Ended, Leg, Life, Peer
from kvxfer.protocol.contents import ContentTag, difference, tag_of
from kvxfer.protocol.wire import Message, Tag
from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS


@dataclass(slots=True, eq=False)
class Receive(Attempt):
    skip: int = 0
    reserved: list[Table] = field(default_factory=list)
    gated: bool = False
    """Earlier work on the caller's stream may still touch the blocks."""
    offered: int = 0
    """The (layer, head) pairs that some sender has offered, as bits."""
    filled: int = 0


class Receiving(Life[Receive]):
    def __init__(
        self,
        clock: Callable[[], float],
        on_end: Callable[[Receive], None],
        on_offer: Callable[[Receive], None],
        spec: CacheSpec,
    ) -> None:
        super().__init__(clock, on_end)
        self._on_first_offer = on_offer
        self._spec = spec
        self._all_cells = coverage(spec, spec.held_layers)
        self._handlers |= {
            "offer": self._on_offer,
            "extend": self._on_extend,
            "confirm": self._on_confirm,
            "stopped": self._on_stopped,
        }

    def prepare(self, transfer_id: str) -> Receive:
        """Return the attempt for the caller to fill in and `begin`."""
        self.check_id(transfer_id)
        return self.live.get(transfer_id) or Receive(transfer_id, 0.0)

    def begin(
        self, receive: Receive, transfer: Any, timeout: float, sources: Sequence[Peer]
    ) -> None:
        for peer in sources:
            self._leg(receive, peer)
        if not self._open(receive, transfer, timeout):
            return
        for peer in sources:
            peer.send({"type": "want", "id": receive.id, "seconds": timeout})
        for leg in list(receive.legs.values()):
            if leg.offer and (error := _mismatch(leg.offer, receive.num_tokens, receive.tag)):
                self.fail(receive, error)
                return
        if receive.skip >= receive.num_tokens:
            receive.filled = self._all_cells
            for leg in receive.legs.values():
                if leg.offer:
                    _acknowledge(leg.peer, receive.id)
            self._settle(receive)
        elif not receive.gated:
            self.ungate(receive)

    def claim(self, transfer_id: str, seconds: float, sources: Sequence[Peer]) -> None:
        """Ask for an id that has no blocks here yet. Repeated, this keeps its offer alive."""
        receive = self.live.get(transfer_id)
        if not receive:
            if transfer_id in self._ended or self._no_room():
                return
            receive = self.live[transfer_id] = Receive(transfer_id, self.clock() + seconds)
        elif receive.error:
            return
        elif receive.offered:  # until then, only a sender that knows of it gives it more time
            receive.deadline = self.clock() + seconds
        for peer in sources:
            if peer not in receive.legs:
                self._leg(receive, peer)
                peer.send({"type": "want", "id": transfer_id, "seconds": seconds})
            peer.send({"type": "renew", "id": transfer_id, "seconds": seconds})

    def postpone(self, receive: Receive) -> bool:
        """Turn a receive that nobody has offered into a claim. Its transfer ends as cancelled."""
        if receive.offered or receive.error:
            return False
        claim = self.live[receive.id] = Receive(receive.id, receive.deadline, receive.legs)
        for leg in claim.legs.values():
            leg.attempt = claim
        receive.legs = {}
        receive.error = TransferError("cancelled", f"{receive.id!r} was postponed")
        self._on_end(receive)
        return True

    def ungate(self, receive: Receive) -> None:
        receive.gated = False
        for leg in list(receive.legs.values()):
            self._advance(leg)

    def _on_offer(self, peer: Peer, offer: Message) -> None:
        layout, transfer_id = peer.layout, offer["id"]
        assert layout is not None
        count = checks.integer("tokens", offer["tokens"], 1, MAX_TOKENS)
        offered, tables = _cells_of(layout, offer["shares"]), None
        if layout.by_content:
            offer["tag"] = tag_of(offer)
        if "blocks" in offer:
            checks.integer("upto", offer["upto"], 1, count)
            checks.integer("slot", offer["slot"], 0)
            checks.integer("generation", offer["generation"], 0, 2**64 - 1)
            tables = tables_from_wire(layout.src, offer.pop("blocks"), count, 0, offer["upto"])

        if (ended := self._ended.get(transfer_id)) and ended.full_hit:
            if error := _mismatch(offer, *ended.full_hit):
                self._refuse(peer, transfer_id, error)
            else:
                _acknowledge(peer, transfer_id)
            return
        if not (receive := self._heard_of(peer, offer, Receive)):
            return
        leg = receive.legs.get(peer)
        if leg and leg.offer:  # again, after its channel broke
            if leg.done:
                return
            if leg.overlaps != offer["shares"] or offer["ticket"] <= leg.ticket:
                raise ValueError("the offer contradicts the one before it")
        elif receive.offered & offered:
            taken = TransferError("duplicate", f"another sender has offered {transfer_id!r}")
            self._refuse(peer, transfer_id, taken)
            return

        first = not receive.transfer and not receive.offered
        if first:
            receive.num_tokens, receive.tag = count, offer.get("tag")
        receive.offered |= offered
        leg = self._leg(receive, peer)
        leg.offer, leg.ticket, leg.overlaps = offer, offer["ticket"], offer["shares"]
        leg.tables, leg.confirm, leg.offered_at = tables, None, self.clock()
        if error := _mismatch(offer, receive.num_tokens, receive.tag):
            self.fail(receive, error)
        elif first:
            self._on_first_offer(receive)
        else:
            self._advance(leg)

    def _advance(self, leg: Leg) -> None:
        receive, offer = leg.attempt, leg.offer
        if not offer or not receive.transfer or receive.gated or receive.error:
            return
        if leg.done or leg.channel or not (channel := leg.peer.channel(offer["channel"])):
            return
        if channel.pulled and (not leg.tables or offer["slot"] >= channel.peer_slots):
            self.fail(receive, TransferError("protocol", "the offer names no blocks to read"))
            return
        if (channel.id, leg.ticket) in self._jobs:
            self.fail(receive, TransferError("protocol", "the offer's ticket is in use"))
            return
        leg.skip = receive.skip
        if channel.pulled:
            self._start_job(leg, channel, offer["slot"], offer["generation"])
            self._plan(leg, leg.tables, receive.tables, offer["upto"])
        else:
            self._start_job(leg, channel, 0, 0)
            self._plan(leg, None, receive.tables, receive.num_tokens)
        leg.waited = self.clock() - leg.offered_at
        if not channel.pulled or channel.checksum:
            grant = {"type": "grant", "id": receive.id, "ticket": leg.ticket, "skip": leg.skip}
            if channel.remote_writes:
                grant["blocks"], leg.exposed = tables_to_wire(receive.tables), True
            leg.peer.send(grant)

    def _on_extend(self, peer: Peer, message: Message) -> None:
        leg = self._current(peer, message)
        if not (leg and leg.offer and leg.tables and peer.layout):
            return
        receive, count = leg.attempt, leg.attempt.num_tokens
        upto = checks.integer("upto", message["upto"], leg.offer["upto"], count)
        leg.tables = tables_from_wire(peer.layout.src, message["blocks"], count, 0, upto)
        leg.offer["upto"] = upto
        # A closing channel may have unmapped the sender's board already.
        pulling = leg.channel and leg.channel.pulled and leg.channel.is_open
        if pulling and leg.running and leg.job_ticket == leg.ticket:
            self._plan(leg, leg.tables, receive.tables, upto)

    def _on_confirm(self, peer: Peer, message: Message) -> None:
        if leg := self._current(peer, message):
            leg.confirm = message
            if leg.moved:
                self._moved(leg)
                self._settle(leg.attempt)

    def _moved(self, leg: Leg) -> None:
        receive, channel, job = leg.attempt, leg.channel, leg.job
        assert channel and job and leg.offer and leg.overlaps
        if leg.job_ticket != leg.ticket:
            return  # of an offer that the sender has replaced
        if not leg.confirm and (leg.offer["confirms"] or channel.checksum or not channel.pulled):
            return
        confirm = leg.confirm or {}
        if channel.checksum:
            ours, theirs = job.checksums(), confirm.get("checksums")
            if ours != theirs:
                theirs = theirs if isinstance(theirs, list) else []
                index = next((i for i, a in enumerate(ours) if theirs[i : i + 1] != [a]), 0)
                what = f"layer {channel.layout.layers[index].number} of {receive.id!r} differs"
                self.fail(receive, TransferError("checksum", f"{what} from its source"))
                return
        leg.done = True
        receive.filled |= _cells_of(channel.layout, leg.overlaps)
        receive.nbytes += job.nbytes
        receive.wire_seconds = max(receive.wire_seconds, job.wire_seconds)
        if receive.payload is None:
            receive.payload = confirm.get("payload")
        _acknowledge(leg.peer, receive.id, job.nbytes, leg.waited, job.wire_seconds)

    def _on_stopped(self, peer: Peer, message: Message) -> None:
        leg = peer.legs.get(message["id"])
        if leg and leg.job_ticket == message["ticket"] and leg.attempt.error:
            leg.exposed = False
            self._settle(leg.attempt)

    def _whole(self, attempt: Receive) -> bool:
        return attempt.filled == self._all_cells

    def _memory_of(self, attempt: Receive) -> Ended:
        if not attempt.error and attempt.skip >= attempt.num_tokens:
            return Ended(None, True, (attempt.num_tokens, attempt.tag))
        return super()._memory_of(attempt)

    def _still_needs(self, attempt: Receive, peer: Peer) -> bool:
        assert peer.layout is not None
        return not attempt.offered & _cells_of(peer.layout, peer.layout.assigned(attempt.id))

    def _waiting_for(self, attempt: Receive) -> str:
        if not attempt.transfer and attempt.offered:
            return "before `expect` was called"
        if attempt.offered == self._all_cells:
            late = [leg.peer.address for leg in attempt.legs.values() if leg.offer and not leg.done]
            return f"waiting for layers from {', '.join(late)}"
        if silent := [peer.address for peer in attempt.legs if not peer.layout]:
            return f"as nobody answered at {', '.join(silent)}"
        spec = self._spec
        layer = next(n for n in spec.held_layers if coverage(spec, (n,)) & ~attempt.offered)
        what = f"all of layer {layer}" if attempt.offered else "it"
        return f"as no sender offered {what}{self.last_refused_peer}"


def _cells_of(layout: LayoutMap, overlaps: Sequence[int]) -> int:
    bits = 0
    for index in overlaps:
        if type(index) is not int or index < 0 or bits & layout.overlaps[index].coverage:
            raise ValueError("the offer lists a wrong share")
        bits |= layout.overlaps[index].coverage
    if not bits:
        raise ValueError("the offer is empty")
    return bits


def _mismatch(offer: Message, num_tokens: int, tag: Tag) -> TransferError | None:
    compared: list[tuple[str, object, object]] = [("num_tokens", offer["tokens"], num_tokens)]
    if not (isinstance(sent := offer.get("tag"), ContentTag) and isinstance(tag, ContentTag)):
        compared.append(("tag", sent, tag))
    elif what := difference(sent.contents, tag.contents):
        return TransferError("mismatch", f"{offer['id']!r} was made from something else: {what}")
    for name, theirs, ours in compared:
        if theirs != ours:
            values = (
                f"{printable(repr(theirs))} at a sender and {printable(repr(ours))} at the receiver"
            )
            return TransferError("mismatch", f"{name} of {offer['id']!r} is {values}")
    return None


def _acknowledge(
    peer: Peer, transfer_id: str, nbytes: int = 0, waited: float = 0.0, wire: float = 0.0
) -> None:
    peer.send({"type": "ack", "id": transfer_id, "bytes": nbytes, "waited": waited, "wire": wire})
