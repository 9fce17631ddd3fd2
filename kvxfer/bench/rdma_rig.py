"""The real RDMA workers between two pools of this process, over queue pairs that have no NIC."""

import select
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count

from kvxfer.cache.memory import Memory
from kvxfer.errors import TransferError
from kvxfer.gpu.device import open_device
from kvxfer.gpu.memory import DeviceMemory
from kvxfer.native import _core, _fake_verbs
from kvxfer.plan.layout_map import LayoutMap
from kvxfer.plan.segments import Table
from kvxfer.protocol.choice import Mode
from kvxfer.settings import Network
from kvxfer.transport import tuning
from kvxfer.transport.base import Builder, Channel, Resources
from kvxfer.transport.progress_table import ProgressTable
from kvxfer.transport.rdma.nic_info import merge_overlaps
from kvxfer.transport.workers import Workers

BOUNCE_KEY, RING_KEY = 0, 2**32 - 1


class Rig(ExitStack):
    """A channel, for caches of one group.

    `write` is the address of a `Write` (native/rdma/fake_verbs.cc) that plays the NIC; without
    one, direct writes are posted and dropped. `spans` are the two pools' registrations.
    With `rings`, GPU pools pack in GPU memory.
    """

    def __init__(
        self,
        src: Memory,
        dst: Memory,
        *,
        write: int = 0,
        spans: tuple[Sequence[_core.Span], Sequence[_core.Span]] | None = None,
        staged: bool = False,
        rings: bool = False,
        max_write: int = 1 << 30,
        paths: int = 1,
    ) -> None:
        super().__init__()
        self._layout = LayoutMap(src.placement, dst.placement)
        self._layers = src.placement.spec.held_layers
        self._events, self._epochs = _core.EventQueue(), count()
        self._table = ProgressTable(len(self._layers))
        self.callback(self._table.close)
        watcher = _core.StreamWatcher(None, self._events)
        self._publisher = _core.Publisher(self._table.native, self._layers, watcher)
        self._kept: list[object] = []
        self._packed_bytes = tuning.rdma_packed_bytes(on_gpu=rings)
        self.receiver, incoming = self._side(dst, None, rings, paths)
        self.sender, outgoing = self._side(src, dst.addresses, rings, paths)
        pools = ([], []) if staged else spans or (_whole(src), _whole(dst))
        for ours, theirs in zip(outgoing, incoming, strict=True):
            self._kept.append(cable := _fake_verbs.Cable(write))
            queues = [_core.QueuePair(cable.ibv_qp(s), _fake_verbs.LIBRARY) for s in (False, True)]
            native = self.receiver.native
            native.add(_core.rdma_receiving_path(native, queues[0], theirs))
            native = self.sender.native
            native.add(_core.rdma_sending_path(native, queues[1], ours, theirs, *pools, max_write))

    def move(
        self, requests: Sequence[tuple[Table, Table]], num_tokens: int, *, received: bool = True
    ) -> None:
        """Plan requests from their block tables, publish each layer, and wait for both sides.

        Unless they are `received`, the receiver drops each slice, as it does after a cancel.
        """
        layout, slots = self._layout.native, []
        sides = [self.receiver.native] * received + [self.sender.native]
        for index, (src, dst) in enumerate(requests):
            epoch, slot = next(self._epochs), self._publisher.open(index, num_tokens)
            self._table.native.subscribe(index, self._doorbell)
            slots.append(slot)
            segments = layout.plan(0, {"": src}, {"": dst}, num_tokens)
            totals = [layout.count_segments(0, num_tokens)]
            for side in sides:
                side.start(epoch, totals, index, slot.generation)
                side.append(epoch, 0, segments)
        for layer in self._layers:
            self._publisher.publish(layer, slots, 0)
        waiting = len(sides) * len(requests)
        while waiting:
            if not select.select([self._events.fd], [], [], 60)[0]:
                raise TransferError("expired", "the workers made no progress")
            for event in self._events.take():
                if event.kind is not _core.EventKind.MOVED:
                    raise TransferError("link_lost", f"{event.kind.name}: {event.text}")
                waiting -= 1

    def _side(
        self, memory: Memory, peer_addresses: Sequence[int] | None, rings: bool, paths: int
    ) -> tuple[Channel, list[_core.Bounce]]:
        sending = peer_addresses is not None
        device = None if memory.gpu is None else open_device(memory.gpu)
        table = self._table if sending else None
        workers = self.enter_context(Workers(self._events, device, table))
        if sending:
            self._doorbell = workers.doorbell
        resources = Resources(memory, Network(), workers, device, table, None, False)
        builder = Builder(resources, self._layout, sending=sending)
        numbers = tuning.rdma(self._layout, self._packed_bytes)
        channel = builder.build(Mode.WRITE, numbers, peer_addresses=peer_addresses)
        self.enter_context(builder.cleanup)
        bounces, ring_bytes = [], _core.bounce_ring_bytes(channel.native)
        for _ in range(paths):
            ring = None
            if rings and memory.gpu is not None:
                ring = self._span(DeviceMemory(memory.gpu, ring_bytes), ring_bytes)
            size = _core.bounce_host_bytes(channel.native, bool(ring))
            bounces.append(_core.Bounce(self._span(_core.Buffer(device, size), size), ring))
        return channel, bounces

    def _span(self, memory: _core.Buffer | DeviceMemory, size: int) -> _core.Span:
        self._kept.append(memory)
        key = RING_KEY if isinstance(memory, DeviceMemory) else BOUNCE_KEY
        return _core.Span(memory.address, size, memory.address, key)


def _whole(memory: Memory) -> list[_core.Span]:
    ranges = merge_overlaps(zip(memory.addresses, memory.placement.region_sizes, strict=True))
    return [_core.Span(address, size, address, 1) for address, size in ranges]
