"""NIXL and Mooncake, given every advantage that their own users could give them.

Pools are registered beforehand. Working out addresses, merging adjacent blocks and preparing
descriptor lists are not timed, and nobody tells the destination that its data has arrived.
"""

import os
import socket
import time
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvxfer import CacheSpec, KVCache, SetupError
from kvxfer.bench.transfer.side import Place, Side, plain_memory, timed
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.control.address import format_address
from kvxfer.daemon.allocator import Table
from kvxfer.workload.pattern import Pattern

Runs = NDArray[np.uint64]
"""Rows of (source address, destination address, bytes)."""
_MOONCAKE_TCP_QUEUE = 1024  # a longer batch fails


def merge(source: Table, destination: Table) -> tuple[Table, Table, Table]:
    """Return the first blocks and the length of each run that is adjacent at both sides."""
    breaks = (np.diff(source) != 1) | (np.diff(destination) != 1)
    first = np.r_[0, np.flatnonzero(breaks) + 1]
    return source[first], destination[first], np.diff(np.r_[first, len(source)])


class Peer(Side):
    """A library that writes lists of byte ranges. One buffer serves as pool after pool."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.gpu = None if self.device == "cpu" else int(self.device.partition(":")[2])
        self.transport = place.settings.transport
        self._buffers: list[Any] = []  # none is freed, as the other side may have it mapped
        self._address = self._size = 0
        self._known: Any = None

    def allocate(self, spec: CacheSpec, num_blocks: int) -> KVCache:
        placement = dense_placement(spec, num_blocks, self.gpu is not None)
        if (size := placement.region_sizes[0]) > self._size:
            self._buffers.append(memory := plain_memory(spec, num_blocks, self.device))
            self._address, self._size = memory.addresses[0], size
            self.register(self._address, size)
        self._whole = KVCache(Memory(placement, (self._address,), self.gpu, self._buffers))
        return self._whole

    def start(self) -> Any:
        return {"address": self._address, "card": self.introduce()}

    def connect(self, destination: Any) -> dict[str, Any]:
        self._theirs = destination["address"]
        if self._known != self._theirs:
            self._known = self._theirs
            self.meet(destination["card"])
            self.write(self.describe([np.array([[self._address, self._theirs, 256]], np.uint64)]))
        return {"via": self.via(), "device": self.device, "modes": ["per layer", "one batch"]}

    def keep_layers(self, count: int) -> None:
        """Leave out all later layers, for a workload that would take too long."""
        whole = self._whole
        spec = replace(whole.spec, layers=range(count))
        placement = dense_placement(spec, whole.num_blocks, self.gpu is not None)
        self.cache = KVCache(replace(whole.memory, placement=placement))
        self.pattern = Pattern(self.cache)

    def aim(self, tables: list[bytes], mode: str) -> None:
        ours, theirs = list(self.tables.values()), [np.frombuffer(t, np.int64) for t in tables]
        if mode == "one by one":
            sends = [[np.concatenate(self._runs(*pair))] for pair in zip(ours, theirs, strict=True)]
        else:
            layers = self._runs(np.concatenate(ours), np.concatenate(theirs))
            sends = [layers if mode == "per layer" else [np.concatenate(layers)]]
        self._sends = [self.describe(batches) for batches in sends]

    def send(self) -> list[float]:
        return [timed(self.write, batches) for batches in self._sends]

    def check(self) -> str | None:
        if not super().check():
            return None
        time.sleep(0.5)  # a write may count as complete while it is in a socket's buffer
        return super().check()

    def close(self) -> None:
        os._exit(0)  # these libraries may take seconds to unwind

    def _runs(self, ours: Table, theirs: Table) -> list[Runs]:
        """Return each layer's. The two pools are laid out alike."""
        source, destination, lengths = merge(ours, theirs)
        layers: dict[int, list[Any]] = {}
        for (layer, _), view in self.cache.memory.placement.views.items():
            starts = [self._address + view.offset, self._theirs + view.offset, 0]
            runs = np.stack([source, destination, lengths], 1) * view.block + starts
            layers.setdefault(layer, []).append(runs)
        return [np.concatenate(parts).astype(np.uint64) for parts in layers.values()]

    def register(self, address: int, size: int) -> None:
        raise NotImplementedError

    def introduce(self) -> Any:
        """What the other side's `meet` needs."""
        raise NotImplementedError

    def meet(self, theirs: Any) -> None:
        raise NotImplementedError

    def via(self) -> str:
        raise NotImplementedError

    def describe(self, batches: list[Runs]) -> Any:
        """Put batches into the library's own terms, for `write`."""
        raise NotImplementedError

    def write(self, batches: Any) -> None:
        """Post every batch, and wait for all."""
        raise NotImplementedError


class Nixl(Peer):
    """On its UCX back end. On one host UCX chooses freely, unless a network is being measured."""

    def __init__(self, place: Place, threads: int = 0) -> None:
        super().__init__(place)
        if network := {"tcp": "tcp", "rdma": "ib"}.get(self.transport):
            os.environ.setdefault("UCX_TLS", f"{network},cuda_copy")  # NIXL insists, beside a GPU
            for way in ("TX", "RX"):  # twice as fast as with the default
                os.environ.setdefault(f"UCX_TCP_{way}_SEG_SIZE", "256k")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        from nixl._api import nixl_agent, nixl_agent_config

        config = nixl_agent_config(backends=["UCX"], num_threads=threads)
        self._agent = nixl_agent("source" if place.sending else "destination", config)
        self._kind = "DRAM" if self.gpu is None else "VRAM"
        self._peer = None

    def register(self, address: int, size: int) -> None:
        self._agent.register_memory([(address, size, self.gpu or 0, "")], self._kind)

    def introduce(self) -> Any:
        return [self._agent.get_agent_metadata(), self.gpu]

    def meet(self, theirs: Any) -> None:
        self._peer, self._their_gpu = self._agent.add_remote_agent(theirs[0]), theirs[1]

    def via(self) -> str:
        return f"UCX {os.environ.get('UCX_TLS', 'by its own choice')}"

    def describe(self, batches: list[Runs]) -> Any:
        def prepared(agent: Any, runs: Runs, column: int, gpu: int | None) -> Any:
            devices = np.full(len(runs), gpu or 0, np.uint64)
            rows = np.stack([runs[:, column], runs[:, 2], devices], 1)
            return self._agent.prep_xfer_dlist(agent, rows, "DRAM" if gpu is None else "VRAM")

        return [
            (
                prepared("NIXL_INIT_AGENT", runs, 0, self.gpu),
                prepared(self._peer, runs, 1, self._their_gpu),
                np.arange(len(runs), dtype=np.int32),
            )
            for runs in batches
        ]

    def write(self, batches: Any) -> None:
        agent, handles = self._agent, []
        for ours, theirs, indices in batches:
            handles.append(agent.make_prepped_xfer("WRITE", ours, indices, theirs, indices))
            agent.transfer(handles[-1])
        for handle in handles:
            while (state := agent.check_xfer_state(handle)) == "PROC":
                pass  # the parent ends this process at its deadline
            if state != "DONE":
                raise SetupError("a write failed")
            agent.release_xfer_handle(handle)


class Mooncake(Peer):
    """Its Python API offers nothing for host memory on one host, so there it uses TCP."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._protocol = {"cuda-ipc": "nvlink_intra", "rdma": "rdma"}.get(self.transport, "tcp")
        variables = {"MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "3"}
        if self._protocol == "nvlink_intra":
            variables["MC_INTRANODE_NVLINK"] = "1"
        elif self._protocol == "tcp":
            variables |= {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
        for name, value in variables.items():
            os.environ.setdefault(name, value)
        from mooncake.engine import TransferEngine

        self._host = _address_towards(place.host) if place.sending else place.host
        self._engine = TransferEngine()
        nics = ",".join(place.settings.nics)
        _succeed(
            "initialize", self._engine.initialize(self._host, "P2PHANDSHAKE", self._protocol, nics)
        )

    def register(self, address: int, size: int) -> None:
        _succeed("register_memory", self._engine.register_memory(address, size))

    def introduce(self) -> Any:
        return format_address(self._host, self._engine.get_rpc_port())

    def meet(self, theirs: Any) -> None:
        self._peer = theirs

    def via(self) -> str:
        return self._protocol

    def describe(self, batches: list[Runs]) -> Any:
        most = _MOONCAKE_TCP_QUEUE if self._protocol == "tcp" else 2**31
        return [
            runs[first : first + most].T.tolist()
            for runs in batches
            for first in range(0, len(runs), most)
        ]

    def write(self, batches: Any) -> None:
        for batch in batches:
            _succeed("a write", self._engine.batch_transfer_sync_write(self._peer, *batch))


def _succeed(what: str, status: int) -> None:
    if status:
        raise SetupError(f"{what} failed with status {status}")


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # only looks up the route
        return str(probe.getsockname()[0])
