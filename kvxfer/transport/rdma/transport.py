"""The RDMA transport: which NICs an endpoint has, and how two turn them into a channel."""

import logging
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from kvxfer.errors import SetupError, printable
from kvxfer.native import _core
from kvxfer.protocol.choice import Mode
from kvxfer.transport import tuning
from kvxfer.transport.base import Builder, Channel, Exchange, Resources, Transport, Unusable
from kvxfer.transport.rdma import gids, gpu
from kvxfer.transport.rdma.library import pyverbs
from kvxfer.transport.rdma.nic import Nic
from kvxfer.transport.rdma.nic_info import NicInfo, check_cover, span_from_wire, span_to_wire
from kvxfer.transport.rdma.pool import Pool
from kvxfer.transport.rdma.ports import MAX_NICS, Port, choose_ports
from kvxfer.transport.rdma.probe import Candidate, probe
from kvxfer.transport.threads import off_thread
from kvxfer.util import checks
from kvxfer.util.logs import Shielded

log = Shielded(logging.getLogger("kvxfer.rdma"))
GPU_MEMORY = "GPU memory: "
"""In a channel's `why`, a value of `Network.gpu_memory` follows this."""


class Rdma(Transport):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        memory, network = resources.memory, resources.network
        bus_id = None if memory.gpu is None else gpu.bus_id(memory.gpu)
        self._ports = choose_ports(network.nics, bus_id)
        pyverbs()  # its absence is one error, and not one for each port
        self._nics: dict[Port, Nic] = {}
        # A port that nobody named and that was never up, an unplugged one say, is not missed.
        self._expected = set(self._ports if network.nics else ())
        self._lock = threading.Lock()  # several channels may be opening
        with ExitStack() as undo:
            undo.callback(self._close_nics)
            usable, problems = self._survey(None)
            if not usable:
                raise SetupError(f"no RDMA port can be used: {'; '.join(problems)}")
            nics = [nic for nic, _ in usable]
            receives = resources.progress_table is None
            self._pool = Pool(memory, nics, network.gpu_memory, writable=receives)
            undo.pop_all()
        for nic in nics:
            log.info("%s uses %s", nic.port.name, nic.port.describe_gid(network.gid_index))
        for problem in problems:
            log.log(logging.WARNING if network.nics else logging.INFO, "%s", problem)
        if self._pool.way == "staged" and self._pool.refusals:
            log.warning("GPU memory is staged through the host: %s", ". ".join(self._pool.refusals))

    async def open(self, exchange: Exchange, builder: Builder) -> Channel:
        sending = builder.sending
        ours, problems = await off_thread(lambda: self._survey(self._pool))
        if not ours:
            raise Unusable(f"no RDMA port can be used: {'; '.join(problems)}")
        infos = [info.to_dict() for _, info in ours]
        expected = len(self._expected)
        peer = await exchange({"nics": infos, "expected": expected, "memory": self._pool.way})
        checks.integer("the number of NICs", len(peer["nics"]), 1, MAX_NICS)
        theirs = [NicInfo.from_peer(info) for info in peer["nics"]]
        paths = await probe(exchange, builder.undo, ours, theirs, sending)

        nics, ways = [path.ours.name for path in paths], [self._pool.way, peer["memory"]]
        in_use = len(set(nics)), len({path.theirs.name for path in paths})
        staged = "staged" in ways
        target = await exchange({}) if sending else {}
        addresses = [checks.integer("an address", a, 0, 2**63) for a in target.get("addresses", ())]
        channel = builder.build(
            Mode.WRITE,
            tuning.rdma(builder.layout, staged=staged),
            _describe(paths, ways if sending else ways[::-1]),
            peer_addresses=addresses if sending and not staged else None,
            nics=nics,
            num_nics=sum(in_use),
            degraded=in_use != (expected, peer["expected"]),
        )
        if sending:
            sizes = () if staged else builder.layout.dst.region_sizes
            regions = list(zip(addresses, sizes, strict=True))
            await off_thread(lambda: self._start_sending(channel, paths, regions, target["lanes"]))
        else:
            await exchange(await off_thread(lambda: self._start_receiving(channel, paths, staged)))
        return channel

    def close(self) -> None:
        with self._lock:
            self._pool.close()
            self._close_nics()

    def _close_nics(self) -> None:
        while self._nics:
            self._nics.popitem()[1].close()

    def _survey(self, pool: Pool | None) -> tuple[list[tuple[Nic, NicInfo]], list[str]]:
        """Return the NICs that can be used now, with `pool` registered, and why others cannot."""
        usable, problems = [], []
        with self._lock:
            for port in self._ports:
                try:
                    if port not in self._nics:
                        self._nics[port] = Nic(port, self.resources.network)
                    nic = self._nics[port]
                    info = nic.info()
                    if pool:
                        pool.spans(nic)
                except SetupError as error:
                    problems.append(str(error))
                else:
                    usable.append((nic, info))
                    self._expected.add(port)
        return usable, problems

    def _bounce_buffer(self, channel: Channel, path: Candidate) -> _core.Span:
        buffer = _core.Buffer(self.resources.device, _core.bounce_buffer_bytes(channel.native))
        return path.nic.register_buffer(path.memory, buffer, writable=not channel.sending)

    def _start_receiving(
        self, channel: Channel, paths: Sequence[Candidate], staged: bool
    ) -> dict[str, Any]:
        """Add the paths, and return where the sender may write."""
        native, targets = channel.native, []
        for path in paths:
            bounce = self._bounce_buffer(channel, path)
            native.add(_core.rdma_receiving_path(native, path.queue, bounce))
            spans = [] if staged else self._pool.spans(path.nic)
            targets.append({"mailbox": span_to_wire(bounce), "pool": [*map(span_to_wire, spans)]})
        return {"lanes": targets, "addresses": () if staged else self.resources.memory.addresses}

    def _start_sending(
        self,
        channel: Channel,
        paths: Sequence[Candidate],
        regions: Sequence[tuple[int, int]],
        targets: Sequence[dict[str, Any]],
    ) -> None:
        for path, target in zip(paths, targets, strict=True):
            peer_pool = [span_from_wire(span) for span in target["pool"]]
            check_cover(peer_pool, regions)
            sending = _core.rdma_sending_path(
                channel.native,
                path.queue,
                bounce=self._bounce_buffer(channel, path),
                peer_bounce=span_from_wire(target["mailbox"]),
                pool=self._pool.spans(path.nic),
                peer_pool=peer_pool,
                max_write=min(path.ours.max_write, path.theirs.max_write),
            )
            channel.native.add(sending)


def _describe(paths: Sequence[Candidate], ways: Sequence[object]) -> str:
    parts = []
    for path in paths:
        matched = gids.match(path.ours.gids, path.theirs.gids)
        assert matched, "a connected pair has GIDs"
        parts.append(f"{path} ({matched[0].kind}, MTU {min(path.ours.mtu, path.theirs.mtu)})")
    for side, way in zip(("sender", "receiver"), ways, strict=True):
        if way != "host":
            parts.append(f"the {side}'s {GPU_MEMORY}{printable(way, 20)}")
    return ", ".join(parts)
