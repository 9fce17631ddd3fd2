"""Where a cache's bytes lie: regions, offsets and strides, with no tensor in sight."""

import ctypes
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvxfer.cache.group import ITEM_BYTES, Group
from kvxfer.cache.hostmem import SharedMemory
from kvxfer.cache.spec import CacheSpec, spec_from_dict, spec_to_dict
from kvxfer.util import checks
from kvxfer.util.limits import MAX_BLOCK_BYTES


class View(NamedTuple):
    """One part of one layer. The offset and the four strides are in bytes."""

    region: int
    offset: int
    block: int
    row: int
    head: int
    item: int

    def extent(self, group: Group, part: str, num_blocks: int) -> int:
        """Bytes from its first to the end of its last."""
        rows, items = group.rows(part)
        counts = (num_blocks * group.split, rows, len(group.heads), items)
        last = sum((count - 1) * stride for count, stride in zip(counts, self[2:], strict=True))
        return last + ITEM_BYTES[group.part_dtype(part)]


@dataclass(frozen=True)
class Placement:
    """A pool as its peers know it. Constructing one proves that each view lies in its region."""

    spec: CacheSpec
    num_blocks: int
    on_gpu: bool
    region_sizes: tuple[int, ...]
    views: dict[tuple[int, str], View]
    fewer_blocks: dict[str, int] = field(default_factory=dict)
    """The counts of the groups that have fewer than `num_blocks`."""
    older: "Placement | None" = field(default=None, compare=False)
    """The same regions as `described_twice` has put them for peers of protocol version 1."""
    stands_for: CacheSpec | None = field(default=None, compare=False)
    """In an `older` one: the pool's own spec, whose held layers are in the same order."""

    def __post_init__(self) -> None:
        checks.integer("num_blocks", self.num_blocks, 1)
        for count in self.fewer_blocks.values():
            checks.integer("a group's num_blocks", count, 1, self.num_blocks)
        for size in self.region_sizes:
            checks.integer("a region's size", size, 1, 2**50)
        for layer, group in self.spec.group_of.items():
            if (size := group.entry_bytes) > MAX_BLOCK_BYTES:
                raise ValueError(f"a block of layer {layer} has {size} bytes, which is over 1 GiB")
            checks.integer("num_blocks times split", self.blocks_of(group) * group.split, 1)
            for part in group.parts:
                view = self.views[layer, part]
                if not all(type(number) is int and 0 <= number < 2**50 for number in view):
                    raise ValueError(f"{part}[{layer}] has a negative or impossible stride")
                if (
                    group.state_parts
                    and group.head_dim > 1
                    and view.item != ITEM_BYTES[group.dtype]
                ):
                    raise ValueError(f"{part}[{layer}] must be contiguous within a state in parts")
                end = view.offset + view.extent(group, part, self.blocks_of(group))
                if end > self.region_sizes[view.region]:
                    raise ValueError(f"{part}[{layer}] reaches beyond its memory")

    def blocks_of(self, group: Group) -> int:
        return self.fewer_blocks.get(group.name, self.num_blocks)

    @cached_property
    def group_names(self) -> frozenset[str]:
        """Those of other pipeline stages too."""
        spec = self.spec
        return frozenset(g.name for g in spec.held_groups) | {g.name for g in spec.groups}

    def to_dict(self) -> dict[str, Any]:
        return {
            "spec": spec_to_dict(self.spec),
            "num_blocks": self.num_blocks,
            "on_gpu": self.on_gpu,
            "regions": self.region_sizes,
            "views": [[layer, part, *view] for (layer, part), view in self.views.items()],
        } | ({"fewer_blocks": self.fewer_blocks} if self.fewer_blocks else {})

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Placement":
        views = {(layer, part): View(*numbers[:6]) for layer, part, *numbers in data["views"]}
        spec = spec_from_dict(data["spec"])
        regions, fewer = tuple(data["regions"]), dict(data.get("fewer_blocks", {}))
        return cls(spec, data["num_blocks"], bool(data["on_gpu"]), regions, views, fewer)


@dataclass(frozen=True)
class Memory:
    """A pool in this process."""

    placement: Placement
    addresses: tuple[int, ...]
    """Where each region starts."""
    gpu: int | None
    """The CUDA device's index, or None for the host."""
    owner: object
    """Keeps the memory alive."""
    writable: bool = True
    """False for read-only arrays, which can only be sent from."""

    @property
    def shared(self) -> SharedMemory | None:
        """The memfd that holds the only region, if kvxfer allocated a host pool."""
        return self.owner if isinstance(self.owner, SharedMemory) else None

    def host_bytes(self, address: int, size: int) -> NDArray[np.uint8]:
        """Return an array over some of a host pool's bytes, which keeps the pool alive."""
        raw: Any = (ctypes.c_uint8 * size).from_address(address)
        raw.owner = self.owner
        return np.frombuffer(raw, np.uint8)

    def array(self, layer: int, part: str) -> NDArray[np.uint8]:
        """Return a host pool's bytes as [blocks, rows, heads, bytes], whatever its layout."""
        placement = self.placement
        group, view = placement.spec.group_of[layer], placement.views[layer, part]
        (rows, items), item = group.rows(part), ITEM_BYTES[group.part_dtype(part)]
        if self.gpu is not None or (items > 1 and view.item != item):
            raise ValueError("only a host pool whose rows are contiguous has such an array")
        region = self.host_bytes(self.addresses[view.region], placement.region_sizes[view.region])
        shape = (placement.blocks_of(group) * group.split, rows, len(group.heads), items * item)
        return np.ndarray(shape, np.uint8, region, view.offset, (*view[2:5], 1))


def view_strides(group: Group, part: str, strides: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Turn the byte strides of a [blocks, *group.shape(part)] tensor into a View's."""
    item = ITEM_BYTES[group.part_dtype(part)]
    if group.state_parts:
        return strides[0], 0, 0, strides[1]
    if group.state:
        return strides[0], 0, strides[1], strides[2]
    if group.opaque:
        return strides[0], 0, strides[1], item
    inner = item if part.endswith("_scale") else strides[-1]
    if group.mla:
        return strides[0], strides[1], 0, inner
    row, head = strides[1:3] if group.layout == "NHD" else strides[2:0:-1]
    return strides[0], row, head, inner


def dense_strides(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    strides = [item_bytes]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return tuple(strides)


def dense_placement(spec: CacheSpec, num_blocks: int, on_gpu: bool) -> Placement:
    """Lay a pool out in one region: contiguous tensors, each on pages of its own."""
    views, offset = {}, 0
    for layer in spec.held_layers:
        group = spec.group_of[layer]
        for part in group.parts:
            item = ITEM_BYTES[group.part_dtype(part)]
            strides = dense_strides((num_blocks, *group.shape(part)), item)
            views[layer, part] = View(0, offset, *view_strides(group, part, strides))
            offset += -(-num_blocks * group.split * strides[0] // 4096) * 4096
    return Placement(spec, num_blocks, on_gpu, (offset,), views)
