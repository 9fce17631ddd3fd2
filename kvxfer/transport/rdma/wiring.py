"""Turning connected queue pairs into the native paths of a channel, with their bounce buffers."""

from collections.abc import Sequence
from typing import Any

from kvxfer.native import _core
from kvxfer.transport.base import Builder
from kvxfer.transport.rdma import gpu
from kvxfer.transport.rdma.nic_info import check_cover, span_from_wire, span_to_wire
from kvxfer.transport.rdma.probe import Candidate
from kvxfer.transport.rdma.rings import Rings


class Wiring:
    """The constructor does what may fail, so that both sides can then `add` the paths, or neither.

    What it allocates is freed as each path is closed.
    """

    def __init__(
        self, paths: Sequence[Candidate], native: _core.Channel, builder: Builder, rings: Rings
    ) -> None:
        self._native, self._builder, self._rings = native, builder, rings
        self._bounces = {path: self._bounce(path) for path in paths}
        device = builder.resources.memory.gpu
        for path in paths:
            if device is not None and path.registration.spans and not builder.sending:
                # What landed before a cut must not appear after the blocks' next owner has written.
                path.memory.callback(gpu.flush_writes, device)

    def targets(self) -> dict[str, Any]:
        """What a receiver tells the sender: where it may write."""
        if self._builder.sending:
            return {}
        lanes = [_lane(path, bounce) for path, bounce in self._bounces.items()]
        # The first release takes addresses as a promise that keys cover them.
        reachable = self._builder.peer_mends or lanes[0]["pool"]
        addresses = self._builder.resources.memory.addresses if reachable else ()
        return {"lanes": lanes, "addresses": addresses}

    def add(self, targets: dict[str, Any], peer_regions: Sequence[tuple[int, int]]) -> None:
        """Give the paths to the workers. Only a sender needs the arguments."""
        native = self._native
        if not self._builder.sending:
            for path, bounce in self._bounces.items():
                native.add(_core.rdma_receiving_path(native, path.queue, bounce))
            return
        for (path, bounce), lane in zip(self._bounces.items(), targets["lanes"], strict=True):
            if peer_pool := [*map(span_from_wire, lane["pool"])]:
                check_cover(peer_pool, peer_regions)
            peer_ring = span_from_wire(lane["ring"]) if "ring" in lane else None
            sending = _core.rdma_sending_path(
                native,
                path.queue,
                bounce=bounce,
                peer_bounce=_core.Bounce(span_from_wire(lane["mailbox"]), peer_ring),
                pool=path.registration.spans,
                peer_pool=peer_pool,
                max_write=min(path.ours.max_write, path.theirs.max_write),
            )
            native.add(sending)

    def _bounce(self, path: Candidate) -> _core.Bounce:
        builder, ring, size = self._builder, None, _core.bounce_ring_bytes(self._native)
        if path.registration.ring_spans and (builder.sending or builder.peer_mends):
            address = self._rings.take(path.memory, size)
            ring = path.registration.ring(address, size) if address else None
        path.has_ring = bool(ring)
        size = _core.bounce_host_bytes(self._native, path.has_ring)
        buffer = _core.Buffer(builder.resources.device, size)
        host = path.nic.register_buffer(path.memory, buffer, writable=not builder.sending)
        return _core.Bounce(host, ring)


def _lane(path: Candidate, bounce: _core.Bounce) -> dict[str, Any]:
    pool = [] if path.theirs.way == "staged" else path.registration.spans
    ring = {"ring": span_to_wire(bounce.ring)} if bounce.ring else {}
    return {"mailbox": span_to_wire(bounce.host), "pool": [*map(span_to_wire, pool)], **ring}
