"""The RDMA transport: which NICs an end has, and how two ends turn them into lanes."""

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from kvxfer.errors import SetupError, printable
from kvxfer.native import _core
from kvxfer.transport.base import Channel, Resources, Talk, Transport, Unusable
from kvxfer.transport.rdma import gids, gpu, tuning
from kvxfer.transport.rdma.library import pyverbs
from kvxfer.transport.rdma.nic import Nic
from kvxfer.transport.rdma.nic_info import Card, Span, check_cover
from kvxfer.transport.rdma.pool import Pool
from kvxfer.transport.rdma.ports import MAX_NICS, Port, choose_ports
from kvxfer.transport.rdma.probe import Candidate, probe
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks

log = logging.getLogger("kvxfer.rdma")


class Rdma(Transport):
    name = "rdma"

    def __init__(self, local: Resources) -> None:
        super().__init__(local)
        memory, network = local.memory, local.network
        bus_id = None if memory.gpu is None else gpu.bus_id(memory.gpu)
        self._ports = choose_ports(network.nics, bus_id)
        pyverbs()  # its absence is one error, and not one for each port
        self._nics: dict[Port, Nic] = {}
        # A port that nobody named and that was never up, an unplugged one say, is not missed.
        self._expected = set(self._ports if network.nics else ())
        self._lock = threading.Lock()  # several links may be opening
        with ExitStack() as undo:
            undo.callback(self._close_nics)
            usable, problems = self._survey(None)
            if not usable:
                raise SetupError(f"no RDMA port can be used: {'; '.join(problems)}")
            nics = [nic for nic, _ in usable]
            self._pool = Pool(memory, nics, network.gpu_memory, writable=not local.sending)
            undo.pop_all()
        for nic in nics:
            log.info("%s uses %s", nic.port.name, nic.port.describe_gid(network.gid_index))
        for problem in problems:
            log.log(logging.WARNING if network.nics else logging.INFO, "%s", problem)
        if self._pool.way == "staged" and self._pool.refusals:
            log.warning("GPU memory is staged through the host: %s", ". ".join(self._pool.refusals))

    async def open(self, talk: Talk, channel: Channel) -> None:
        sending = self.local.sending
        ours, problems = await off_thread(lambda: self._survey(self._pool))
        if not ours:
            raise Unusable(f"no RDMA port can be used: {'; '.join(problems)}")
        cards = [card.to_dict() for _, card in ours]
        expected = len(self._expected)
        peer = await talk.swap({"nics": cards, "expected": expected, "memory": self._pool.way})
        checks.integer("the number of NICs", len(peer["nics"]), 1, MAX_NICS)
        theirs = [Card.from_peer(card) for card in peer["nics"]]
        lanes = await probe(talk, channel.resources, ours, theirs, sending)

        staged = "staged" in (self._pool.way, peer["memory"])
        if sending:
            target = await talk.swap({})
            await off_thread(lambda: self._start_sending(channel, lanes, staged, target))
        else:
            await talk.swap(await off_thread(lambda: self._start_receiving(channel, lanes, staged)))

        channel.nics = [lane.ours.name for lane in lanes]
        in_use = len(set(channel.nics)), len({lane.theirs.name for lane in lanes})
        channel.width = sum(in_use)
        channel.degraded = in_use != (expected, peer["expected"])
        ways = [self._pool.way, printable(peer["memory"], 20)]
        channel.detail = _describe(lanes, ways if sending else ways[::-1])

    def close(self) -> None:
        with self._lock:
            self._pool.close()
            self._close_nics()

    def _close_nics(self) -> None:
        while self._nics:
            self._nics.popitem()[1].close()

    def _survey(self, pool: Pool | None) -> tuple[list[tuple[Nic, Card]], list[str]]:
        """Return the NICs that can be used now, with `pool` registered, and why others cannot."""
        usable, problems = [], []
        with self._lock:
            for port in self._ports:
                try:
                    if port not in self._nics:
                        self._nics[port] = Nic(port, self.local.network)
                    nic = self._nics[port]
                    card = nic.card()
                    if pool:
                        pool.spans(nic)
                except SetupError as error:
                    problems.append(str(error))
                else:
                    usable.append((nic, card))
                    self._expected.add(port)
        return usable, problems

    def _mailbox(self, channel: Channel, lane: Candidate) -> Span:
        buffer = _core.Buffer(self.local.device, _core.mailbox_bytes(channel.native))
        return lane.nic.register_buffer(lane.memory, buffer, writable=not self.local.sending)

    def _start_receiving(
        self, channel: Channel, lanes: Sequence[Candidate], staged: bool
    ) -> dict[str, Any]:
        """Start the lanes, and return where the sender may write."""
        native, targets = tuning.build(channel, None, staged=staged), []
        for lane in lanes:
            mailbox = self._mailbox(channel, lane)
            _core.add_rdma_receiving_lane(native, lane.queue, mailbox)
            spans = [] if staged else self._pool.spans(lane.nic)
            targets.append({"mailbox": mailbox, "pool": spans})
        return {"lanes": targets, "addresses": () if staged else self.local.memory.addresses}

    def _start_sending(
        self, channel: Channel, lanes: Sequence[Candidate], staged: bool, peer: dict[str, Any]
    ) -> None:
        addresses = [checks.integer("an address", each, 0, 2**63) for each in peer["addresses"]]
        sizes = () if staged else channel.layout.dst.region_sizes
        regions = list(zip(addresses, sizes, strict=True))
        native = tuning.build(channel, None if staged else addresses, staged=staged)
        for lane, target in zip(lanes, peer["lanes"], strict=True):
            peer_pool = [Span.from_peer(span) for span in target["pool"]]
            check_cover(peer_pool, regions)
            _core.add_rdma_sending_lane(
                native,
                lane.queue,
                self._mailbox(channel, lane),
                Span.from_peer(target["mailbox"]),
                self._pool.spans(lane.nic),
                peer_pool,
                min(lane.ours.max_write, lane.theirs.max_write),
            )


def _describe(lanes: Sequence[Candidate], ways: Sequence[str]) -> str:
    parts = []
    for lane in lanes:
        matched = gids.match(lane.ours.gids, lane.theirs.gids)
        assert matched, "a connected pair has GIDs"
        parts.append(f"{lane} ({matched[0].kind}, MTU {min(lane.ours.mtu, lane.theirs.mtu)})")
    for side, way in zip(("sender", "receiver"), ways, strict=True):
        if way != "host":
            parts.append(f"the {side}'s GPU memory: {way}")
    return ", ".join(parts)
