"""Unreserved writes.

A write is an ordinary transfer of one layer, whose offer also names the blocks at decode. Decode
expects it on arrival. Nothing checks who owns those blocks, so none of this is public.
"""

import itertools
import secrets
from contextlib import ExitStack
from typing import Any

import numpy as np

from kvxfer.cache.kvcache import KVCache
from kvxfer.endpoint.local import Options
from kvxfer.endpoint.receiving import ReceivingEndpoint
from kvxfer.endpoint.sending import SendingEndpoint
from kvxfer.errors import TransferError
from kvxfer.integrations.fastdeploy.pool import SliceMap
from kvxfer.plan.segments import Tables
from kvxfer.plan.tables import tables_from_wire
from kvxfer.protocol.actions import Offered
from kvxfer.protocol.contents import tag_of
from kvxfer.protocol.peer import Peer
from kvxfer.protocol.requests import ExpectRequest, SendRequest
from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS


def open_decode(cache: KVCache, **options: Any) -> ReceivingEndpoint:
    """Return an endpoint that takes every write."""
    pool = cache.memory.placement

    def accept(offered: Offered) -> ExpectRequest:
        offer = offered.offer
        layer = checks.integer("layer", offer.layer, 0, pool.spec.num_layers - 1)
        count, tag = offer.identity.tokens, tag_of(offer.identity)
        tables = tables_from_wire(pool, dict(offer.into), count, 0, count)
        return ExpectRequest(offered.id, tables, count, 0, offered.seconds, tag, [], layer=layer)

    return ReceivingEndpoint(cache, _options(options), accept=accept)


class Writer:
    """Prefill's side."""

    def __init__(self, cache: KVCache, **options: Any) -> None:
        self._ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())
        self._joined: dict[str, Peer] = {}
        self.endpoint = SendingEndpoint(cache, _options(options))

    def join(self, address: str, ranks: int, timeout: float) -> dict[str, Any]:
        """`connect`, to a decode whose block takes `ranks` of ours. Raises TransferError."""
        about = self.endpoint.connect(address, timeout)
        with self.endpoint.reactor:
            peer = self.endpoint.dialed(address)
            if not (peer and isinstance(peer.layout, SliceMap)):
                raise TransferError("peer_lost", f"the connection to {address} ended")
            if peer.layout.ranks != ranks:
                raise TransferError(
                    "mismatch",
                    f"decode's block is {peer.layout.ranks} times ours, but prefill_tp_size and "
                    f"dst_tp_size make it {ranks} times",
                )
            self._joined = {at: each for at, each in self._joined.items() if each.is_open}
            self._joined[address] = peer
        return about

    def joined(self, address: str) -> Peer | None:
        """A peer is never dialed again unasked: a restarted decode has other owners of blocks."""
        peer = self._joined.get(address)
        return peer if peer and peer.is_open else None

    def write(
        self, address: str, local: list[int], remote: list[int], layer: int, timeout: float
    ) -> None:
        """Return once decode has the blocks. Raises ValueError or TransferError."""
        endpoint, pool = self.endpoint, self.endpoint.pool
        layer = checks.integer("layer_idx", layer, 0, pool.spec.num_layers - 1)
        if len(local) != len(remote):
            raise ValueError(f"{len(local)} local_block_ids, but {len(remote)} remote_block_ids")
        if not checks.integer("the number of blocks", len(local), 0, MAX_TOKENS):
            return
        _check_range("local_block_ids", local, pool.num_blocks)
        if len(set(remote)) < len(remote):  # the last wins, as on one queue pair
            last = dict(zip(remote, local, strict=True))
            local, remote = list(last.values()), list(last)
        with ExitStack() as safe:  # even if we are interrupted, the caller may then free the source
            with endpoint.reactor:
                if not (peer := self.joined(address)):
                    raise TransferError("peer_lost", "it is not connected; call `connect`")
                assert peer.layout is not None
                _check_range("remote_block_ids", remote, peer.layout.dst.num_blocks)
                count, tables, into = len(local), _table(local), _table(remote)
                write = SendRequest(next(self._ids), [address], tables, count, timeout, None, count)
                transfer = safe.enter_context(endpoint.send(write._replace(layer=layer, into=into)))
            transfer.ready(layer)
            transfer.wait()


def _options(given: dict[str, Any]) -> Options:
    return Options(**given, layout_map=SliceMap, keep_finished=False)


def _table(blocks: list[int]) -> Tables:
    return {"": np.array(blocks, np.int32)}


def _check_range(name: str, ids: list[int], num_blocks: int) -> None:
    for block in min(ids), max(ids):
        if not 0 <= block < num_blocks:
            raise ValueError(f"{name} has block {block}, but the pool has 0 to {num_blocks - 1}")
