"""The two ends of unreserved writes.

A write is an ordinary transfer of one layer, whose offer also names the blocks at decode. Decode
expects it on arrival. Nothing checks who owns those blocks, so these classes are never public.
"""

import itertools
import secrets
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvxfer.api.receiver import Receiver
from kvxfer.api.sender import Sender
from kvxfer.cache.kvcache import KVCache
from kvxfer.endpoint.peer import Peer
from kvxfer.endpoint.transfer import Transfer
from kvxfer.errors import TransferError
from kvxfer.integrations.fastdeploy.pool import SliceMap
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import tables_from_wire, tables_to_wire
from kvxfer.protocol.common import Leg
from kvxfer.protocol.receiving import Receive
from kvxfer.protocol.sending import Send, Sending
from kvxfer.protocol.wire import Message
from kvxfer.transport.base import Resources
from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS


@dataclass(slots=True, eq=False)
class Write(Send):
    into: Tables = field(default_factory=dict)


class Writing(Sending):
    def _send_offer(self, leg: Leg, offer: Message) -> None:
        offer["layer"], offer["into"] = leg.attempt.only_layer, tables_to_wire(leg.attempt.into)
        super()._send_offer(leg, offer)


class Prefill(Sender):
    _route = SliceMap

    def __init__(self, cache: KVCache, **options: Any) -> None:
        prefix = secrets.token_hex(8)
        self._ids = map(f"{prefix}-{{}}".format, itertools.count())
        self._joined: dict[str, Peer] = {}
        super().__init__(cache, **options)
        self._finished = deque(maxlen=0)  # nobody fetches them

    def join(self, address: str, ranks: int, timeout: float) -> dict[str, Any]:
        """`connect`, to a decode whose block takes `ranks` of ours. Raises TransferError."""
        about = self.connect(address, timeout)
        with self._reactor:
            peer = self._dialed.get(address)
            if not (peer and isinstance(peer.layout, SliceMap)):
                raise TransferError("peer_lost", f"the connection to {address} ended")
            if peer.layout.ranks != ranks:
                raise TransferError(
                    "mismatch",
                    f"decode's block is {peer.layout.ranks} times ours, but prefill_tp_size and "
                    f"dst_tp_size make it {ranks} times",
                )
            self._joined = {at: each for at, each in self._joined.items() if not each.link.error}
            self._joined[address] = peer
        return about

    def joined(self, address: str) -> Peer | None:
        """A link is never dialed again unasked: a restarted decode has other owners of blocks."""
        peer = self._joined.get(address)
        return peer if peer and not peer.link.error else None

    def write(
        self, address: str, local: list[int], remote: list[int], layer: int, timeout: float
    ) -> None:
        """Return once decode has the blocks. Raises ValueError or TransferError."""
        layer = checks.integer("layer_idx", layer, 0, self.cache.spec.num_layers - 1)
        if len(local) != len(remote):
            raise ValueError(f"{len(local)} local_block_ids, but {len(remote)} remote_block_ids")
        if not checks.integer("the number of blocks", len(local), 0, MAX_TOKENS):
            return
        _check_range("local_block_ids", local, self.cache.num_blocks)
        if len(set(remote)) < len(remote):  # the last wins, as on one queue pair
            last = dict(zip(remote, local, strict=True))
            local, remote = list(last.values()), list(last)
        with self._reactor:
            if not (peer := self.joined(address)):
                raise TransferError("peer_lost", "it is not connected; call `connect`")
            assert peer.layout is not None
            _check_range("remote_block_ids", remote, peer.layout.dst.num_blocks)
            write = Write(next(self._ids), 0.0, only_layer=layer)
            write.num_tokens = write.upto = len(local)
            write.tables = {"": np.array(local, np.int32)}
            write.into = {"": np.array(remote, np.int32)}
            lease = self._announcing.open(write.upto)
            if lease.is_open:
                write.slot, write.generation = lease.slot, lease.generation
            transfer = Transfer(write.id, self, lease)
            self._begin(write, transfer, timeout, [address])
        try:
            transfer.ready(layer)
            transfer.wait()
        finally:
            if not transfer.done:  # interrupted; the caller may free the source once we return
                transfer.cancel()
                transfer.wait()

    def _make_life(self, local: Resources) -> Sending:
        super()._make_life(local)
        assert local.board is not None
        return Writing(time.monotonic, self._ended, local.board.native)


class Decode(Receiver):
    _route = SliceMap

    def __init__(self, cache: KVCache, **options: Any) -> None:
        super().__init__(cache, **options)
        self._finished = deque(maxlen=0)

    def _offered(self, receive: Receive) -> None:
        """An exception here ends the link, as the peer's breach of the protocol."""
        (leg,) = receive.legs.values()
        offer, pool, count = leg.offer, self.cache.memory.placement, receive.num_tokens
        assert offer is not None
        receive.only_layer = checks.integer("layer", offer["layer"], 0, pool.spec.num_layers - 1)
        receive.tables = tables_from_wire(pool, offer["into"], count, 0, count)
        self._begin(receive, Transfer(receive.id, self), offer["seconds"], [])


def _check_range(name: str, ids: list[int], num_blocks: int) -> None:
    for block in min(ids), max(ids):
        if not 0 <= block < num_blocks:
            raise ValueError(f"{name} has block {block}, but the pool has 0 to {num_blocks - 1}")
