"""How two endpoints, in step, find the queue pairs that their channel lacks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from kvxfer.settings import MAX_QUEUE_PAIRS
from kvxfer.transport import tuning
from kvxfer.transport.base import Builder, Exchange, Unusable
from kvxfer.transport.rdma import pairing
from kvxfer.transport.rdma.nic_info import NicInfo
from kvxfer.transport.rdma.nics import Nics, Offered, Survey
from kvxfer.transport.rdma.pairing import Pair
from kvxfer.transport.rdma.ports import MAX_NICS
from kvxfer.transport.rdma.probe import Candidate, probe
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks

Names = tuple[str, str]
"""Of a NIC of the sender's, and of one of the receiver's."""


class Found(NamedTuple):
    new: list[Candidate]
    """Connected, and in the same order as at the peer."""
    chosen: set[Names]
    """A path on any other pair is to be given up."""
    complete: bool
    """With the new ones, no later search could find more."""
    packed_bytes: int


class Search:
    """For one channel. `close` closes every queue pair that it has made."""

    def __init__(self, nics: Nics, builder: Builder) -> None:
        self._nics, self._sending, self._mends = nics, builder.sending, builder.peer_mends
        self._queue_pairs = builder.resources.network.queue_pairs
        self._packed_bytes = tuning.rdma_packed_bytes(on_gpu=bool(nics.rings.ranges))
        self._earlier: list[Candidate] = []
        self._latest: list[Candidate] = []

    async def run(self, exchange: Exchange, live: Sequence[Names] = ()) -> Found:
        """`live` has the pair of each path that is left; the sender's counts. Raises Unusable."""
        for wide in (False, True):
            met = await self._meet(exchange, live, wide)
            tried = await self._probe(exchange, met, pairing.worth_trying(met.distances, met.live))
            working = [*met.live, *(each.pair for each in tried if not each.error)]
            if working or not met.has_more:
                break
            await off_thread(partial(_close, tried))
        if not working:
            errors = "; ".join(f"{each}: {each.error}" for each in tried)
            raise Unusable(f"no pair of NICs works (see nics, gid_index and mtu). Tried {errors}")
        chosen = pairing.choose_pairs(pairing.nearest(met.distances, working))
        have = met.live + Counter(each.pair for each in tried if not each.error)
        # Each is a flow of its own to the fabric, so each is probed.
        lacking = [pair for pair in chosen for _ in range(met.queue_pairs - have[pair])]
        further = await self._probe(exchange, met, lacking)
        new = [each for each in tried + further if not each.error and each.pair in chosen]
        await off_thread(partial(_close, [each for each in tried + further if each not in new]))
        complete = met.are_all(chosen) and not any(each.error for each in further)
        return Found(new, {met.names(pair) for pair in chosen}, complete, met.packed_bytes)

    def keep(self) -> None:
        """Put the queue pairs made so far out of the reach of `abandon`."""
        self._earlier = [each for each in self._earlier + self._latest if not each.closed]
        self._latest = []

    async def abandon(self) -> None:
        if self._latest:
            await off_thread(partial(_close, self._latest))
        self.keep()

    def close(self) -> None:
        _close(self._earlier + self._latest)

    async def _meet(self, exchange: Exchange, live: Sequence[Names], wide: bool) -> "_Meeting":
        in_use = {names[not self._sending] for names in live}
        survey = await off_thread(partial(self._nics.survey, wide=wide, in_use=in_use))
        if not survey.offered:
            raise Unusable(survey.complaint())
        if not self._mends:
            survey = _of_one_way(survey)
        ours = {
            "nics": [each.info.to_dict() for each in survey.offered],
            "expected": survey.expected,
            "memory": survey.offered[0].info.way,
        }
        if self._mends:
            ours |= {"more": survey.has_more, "live": live, "queue_pairs": self._queue_pairs}
            ours |= {"packed_bytes": self._packed_bytes}
        return _Meeting(survey.offered, ours, await exchange(ours), self._sending)

    async def _probe(
        self, exchange: Exchange, met: "_Meeting", pairs: Sequence[Pair]
    ) -> list[Candidate]:
        make = partial(Candidate, sending=self._sending, full_packets=self._mends)
        candidates = [make(pair, *met.ends(pair)) for pair in pairs]
        self._latest += candidates
        if candidates:
            await probe(exchange, candidates)
        return candidates


class _Meeting:
    """What the two sides have told each other. The first release says only what has no default."""

    def __init__(
        self, offered: Sequence[Offered], ours: dict[str, Any], peer: dict[str, Any], sending: bool
    ) -> None:
        self._offered, self._sending = offered, sending
        checks.integer("the number of NICs", len(peer["nics"]), 1, MAX_NICS)
        self._theirs = [NicInfo.from_peer({"way": peer["memory"]} | each) for each in peer["nics"]]
        order = slice(None, None, 1 if sending else -1)
        self._infos = senders, receivers = [[each.info for each in offered], self._theirs][order]
        sides = [ours, peer][order]
        self._expected = [side["expected"] for side in sides]
        self.distances = [n.distance for n in senders], [n.distance for n in receivers]
        self.has_more = any(side.get("more") for side in sides)

        def larger(key: str, least: int, most: int) -> int:
            return max(checks.integer(key, side.get(key, least), least, most) for side in sides)

        self.queue_pairs = larger("queue_pairs", 1, MAX_QUEUE_PAIRS)
        self.packed_bytes = larger("packed_bytes", *tuning.RDMA_PACKED_BOUNDS)
        places = {
            (a.name, b.name): (i, j) for i, a in enumerate(senders) for j, b in enumerate(receivers)
        }
        live = map(tuple, sides[0].get("live", ()))
        self.live = Counter(places[names] for names in live if names in places)

    def names(self, pair: Pair) -> Names:
        return self._infos[0][pair[0]].name, self._infos[1][pair[1]].name

    def ends(self, pair: Pair) -> tuple[Offered, NicInfo]:
        mine, other = pair if self._sending else pair[::-1]
        return self._offered[mine], self._theirs[other]

    def are_all(self, pairs: Sequence[Pair]) -> bool:
        """Whether the pairs use each side's nearest NICs, all of them."""
        used = [{pair[side] for pair in pairs} for side in (0, 1)]
        further = any(self.distances[side][i] for side in (0, 1) for i in used[side])
        return not further and [*map(len, used)] == self._expected


def _of_one_way(survey: Survey) -> Survey:
    """The first release stages on all of a peer's NICs, or on none."""
    direct = [each for each in survey.offered if each.info.way != "staged"] or survey.offered
    left_out = len(survey.offered) - len(direct)
    return survey._replace(offered=direct, expected=survey.expected - left_out)


def _close(candidates: Sequence[Candidate]) -> None:
    with ExitStack() as closing:  # so that one's failure leaves no other alive
        for each in candidates:
            closing.callback(each.close)
