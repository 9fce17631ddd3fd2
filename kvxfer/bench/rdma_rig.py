"""The real RDMA lanes between two pools of this process, over queue pairs that have no NIC."""

import select
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

from kvxfer.cache.memory import Memory
from kvxfer.errors import TransferError
from kvxfer.gpu.device import open_device
from kvxfer.native import EventKind, _core
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.plan.segments import Table, count_segments, plan
from kvxfer.settings import Network
from kvxfer.transport.base import Channel, Resources
from kvxfer.transport.progress_table import ProgressTable
from kvxfer.transport.rdma import tuning
from kvxfer.transport.rdma.nic_info import Span, merge_overlaps

MAILBOX_KEY = 0


class Rig(ExitStack):
    """One lane at each end, for caches of one group.

    `write` is the address of a `StandInWrite` (native/rdma_queue.h) that plays the NIC; without
    one, direct writes are posted and dropped. `spans` are the two pools' registrations.
    """

    def __init__(
        self,
        src: Memory,
        dst: Memory,
        *,
        write: int = 0,
        spans: tuple[Sequence[Span], Sequence[Span]] | None = None,
        staged: bool = False,
        max_write: int = 1 << 30,
    ) -> None:
        super().__init__()
        self._route = LayoutMap(src.placement, dst.placement)
        self._layers = src.placement.spec.held_layers
        self._outbox, self._tickets = _core.EventQueue(), count()
        self._board = ProgressTable(len(self._layers))
        self.callback(self._board.close)
        watcher = _core.StreamWatcher(None, self._outbox)
        self._announcer = _core.Publisher(self._board.native, self._layers, watcher)
        self.sender, outgoing = self._end(src, None if staged else dst.addresses, staged, True)
        self.receiver, incoming = self._end(dst, None, staged, False)
        pools = spans or (_whole(src), _whole(dst))
        queues = _core.rdma_stand_ins(write)
        _core.add_rdma_receiving_lane(self.receiver.native, queues[1], incoming)
        _core.add_rdma_sending_lane(
            self.sender.native, queues[0], outgoing, incoming, *pools, max_write
        )
        self.callback(self.receiver.stop_lanes)
        self.callback(self.sender.stop_lanes)

    def move(self, requests: Sequence[tuple[Table, Table]], num_tokens: int) -> None:
        """Plan requests from their block tables, announce each layer, and wait for both ends."""
        (overlap,), leases = self._route.overlaps, []
        for slot, tables in enumerate(requests):
            ticket, lease = next(self._tickets), self._announcer.open(slot, num_tokens)
            self._board.native.subscribe(slot, self.sender.bell)
            leases.append(lease)
            segments = plan(overlap, range(num_tokens), *tables, 0, num_tokens)
            totals = [count_segments(overlap, range(num_tokens))]
            for end in (self.receiver.native, self.sender.native):
                end.append(end.start(ticket, totals, slot, lease.generation, -1), 0, segments)
        for layer in self._layers:
            self._announcer.announce(layer, leases, 0)
        waiting = 2 * len(requests)
        while waiting:
            if not select.select([self._outbox.fd], [], [], 60)[0]:
                raise TransferError("expired", "the lanes made no progress")
            for report, _, _, text in self._outbox.take():
                if report != EventKind.MOVED:
                    raise TransferError("link_lost", f"{EventKind(report).name}: {text}")
                waiting -= 1

    def _end(
        self, memory: Memory, peer_addresses: Sequence[int] | None, staged: bool, sending: bool
    ) -> tuple[Channel, Span]:
        device = None if memory.gpu is None else open_device(memory.gpu)
        local = Resources(
            memory=memory,
            network=Network(),
            outbox=self._outbox,
            device=device,
            board=self._board if sending else None,
            listen_host=None,
            copy_at_end=False,
        )
        channel = Channel(sending, local, self._route, checksum=False)
        native = tuning.build(channel, peer_addresses, staged=staged)
        buffer = _core.Buffer(device, _core.mailbox_bytes(native))
        self.callback(id, buffer)  # keeps it until the lanes have stopped
        return channel, Span(buffer.address, buffer.size, buffer.address, MAILBOX_KEY)


def _whole(memory: Memory) -> list[Span]:
    ranges = merge_overlaps(zip(memory.addresses, memory.placement.region_sizes, strict=True))
    return [Span(address, size, address, 1) for address, size in ranges]
