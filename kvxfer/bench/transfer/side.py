"""What every library's endpoint has in a benchmark: a pool, its block tables, and checked data."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kvxfer import CacheSpec, KVCache
from kvxfer.cache.memory import Memory, dense_placement
from kvxfer.cache.spec import spec_from_dict
from kvxfer.daemon.allocator import BlockAllocator, Table
from kvxfer.daemon.ranks import pick_device
from kvxfer.settings import EndpointSettings
from kvxfer.workload.pattern import Pattern


class Place(NamedTuple):
    """Where a side runs."""

    sending: bool
    settings: EndpointSettings
    bind: str = "127.0.0.1"
    """The address that the destination listens on."""
    host: str = "127.0.0.1"
    """The address at which the source reaches it."""


class Side:
    """One side. Its methods are called from another process, with data that msgpack can carry.

    The order is `open` at both sides, `connect` at the source, `prepare` at both, `aim` at the
    source, then any number of `expect` and `send`, and `check` at the destination.
    """

    cache: KVCache

    def __init__(self, place: Place) -> None:
        self.place = place
        self.device = pick_device(place.settings.device, place.settings.transport)
        self.tables: dict[str, Table] = {}
        self.num_tokens = 0
        self.set_aside = 0
        """The blocks at the end of the pool that `prepare` leaves alone."""

    def open(self, spec: dict[str, Any], num_blocks: int) -> Any:
        """Make a pool in place of the last, and return what the source's `connect` needs."""
        self.cache = self.allocate(spec_from_dict(spec), num_blocks)
        self.pattern = Pattern(self.cache)
        return self.start()

    def prepare(self, name: str, requests: int, blocks: int, pattern: str) -> list[bytes]:
        """Draw fresh tables, and fill them at the source or poison them at the destination."""
        allocator = BlockAllocator(self.cache.num_blocks - self.set_aside)
        tables = allocator.take([blocks] * requests, pattern) or []
        self.tables = {f"{name}.{number}": table for number, table in enumerate(tables)}
        self.num_tokens = blocks * self.cache.spec.block_size
        for id, table in self.tables.items():
            if self.place.sending:
                self.pattern.fill(id, table, self.num_tokens)
            else:
                self.pattern.poison(table)
        return [table.tobytes() for table in tables]

    def check(self) -> str | None:
        """Say what is wrong at the destination, if anything."""
        found = (self.pattern.check(*each, self.num_tokens) for each in self.tables.items())
        return next(filter(None, found), None)

    def allocate(self, spec: CacheSpec, num_blocks: int) -> KVCache:
        raise NotImplementedError

    def start(self) -> Any:
        raise NotImplementedError

    def connect(self, destination: Any) -> dict[str, Any]:
        """Return `via`, the path that the bytes take, the `device`, and the `modes` of `aim`."""
        raise NotImplementedError

    def aim(self, tables: list[bytes], mode: str) -> None:
        """Do, untimed, what can be done once the destination's tables are known."""

    def expect(self) -> None:
        """Get ready for one `send`."""

    def send(self) -> list[float]:
        """Move all requests, and return the seconds: each one's in the mode `one by one`."""
        raise NotImplementedError

    def nic_bytes(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        pass


def plain_memory(spec: CacheSpec, num_blocks: int, device: str) -> Memory:
    """A pool in ordinary memory, as an engine's is."""
    placement = dense_placement(spec, num_blocks, device != "cpu")
    (size,) = placement.region_sizes
    if device == "cpu":
        array = np.ones(size + 4096, np.uint8)
        return Memory(placement, (-(-array.ctypes.data // 4096) * 4096,), None, array)
    import torch

    tensor = torch.empty(size, dtype=torch.uint8, device=device)
    return Memory(placement, (tensor.data_ptr(),), tensor.device.index, tensor)


def timed(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start
