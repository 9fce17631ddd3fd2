"""A paged pool of KV blocks, as tensors."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kvxfer.cache.addresses import find_gpu
from kvxfer.cache.group import ITEM_BYTES, Group
from kvxfer.cache.hostmem import SharedMemory
from kvxfer.cache.memory import (
    Memory,
    Placement,
    View,
    dense_placement,
    dense_strides,
    view_strides,
)
from kvxfer.cache.overlap import groups_sharing_memory
from kvxfer.cache.spec import PARTS, CacheSpec, dtype_name
from kvxfer.gpu.memory import DeviceBytes, DeviceMemory
from kvxfer.util import checks


class KVCache:
    """A pool: the paged memory in which one rank keeps its KV cache.

    Make one with `allocate`, `wrap` or `from_addresses`. kvxfer does not track which blocks are
    free; the caller says which blocks hold each request.

    `k`, `v`, `k_scale` and `v_scale` each have a tensor for every layer that the rank holds, in the
    order of `spec.held_layers`. One that no layer has is empty, and one that only some layers have
    holds None for the others.
    """

    def __init__(self, memory: Memory, tensors: dict[str, tuple[Any, ...]] | None = None) -> None:
        self.memory: Memory = memory
        """The pool's addresses and strides, for kvxfer's own use. Treat it as opaque."""
        self.spec: CacheSpec = memory.placement.spec
        """What the pool holds."""
        self.num_blocks: int = memory.placement.num_blocks
        """The number of blocks. Block tables hold numbers from 0 to `num_blocks - 1`.

        If `from_addresses` was given a number for each group, this is the largest.
        """
        self.device: str = "cpu" if memory.gpu is None else f"cuda:{memory.gpu}"
        """Where the pool lies: `"cpu"` or `"cuda:N"`."""
        self.nbytes: int = sum(
            memory.placement.blocks_of(group) * group.entry_bytes
            for group in self.spec.group_of.values()
        )
        """The bytes of all blocks together, without any padding between them."""
        vars(self).update(tensors or {})

    @classmethod
    def allocate(cls, spec: CacheSpec, num_blocks: int, device: Any = "cpu") -> "KVCache":
        """Allocate a zeroed pool, which a peer on the same host can read in place.

        `device` is `"cpu"`, `"cuda"`, `"cuda:N"` or a `torch.device`. Raises SetupError if the
        device is missing or has too little memory.
        """
        checks.instance("spec", spec, CacheSpec)
        num_blocks, gpu = checks.integer("num_blocks", num_blocks, 1), _gpu_index(device)
        placement = dense_placement(spec, num_blocks, gpu is not None)
        (size,) = placement.region_sizes
        owner = SharedMemory("pool", size) if gpu is None else DeviceMemory(gpu, size)
        return cls(Memory(placement, (owner.address,), gpu, owner))

    @classmethod
    def wrap(
        cls,
        spec: CacheSpec,
        k: Sequence[Any],
        v: Sequence[Any] | None = None,
        k_scale: Sequence[Any] | None = None,
        v_scale: Sequence[Any] | None = None,
    ) -> "KVCache":
        """Make a pool of an engine's own torch tensors or numpy arrays, without copying them.

        Each argument has a tensor for every layer that the rank holds, shaped as `spec.layout`
        says. The tensors may have any positive strides, so K and V may be interleaved, and the
        layers may be views of one allocation. All must be on one device and have the same number
        of blocks. The pool keeps them alive, and they must not be resized or moved.

        No two tensors may overlap, except that groups may share memory block for block, as in
        vLLM's hybrid caches. Raises ValueError for any other overlap, and for a tensor that does
        not fit the spec.
        """
        given, found = _find(spec, (k, v, k_scale, v_scale), _inspect)
        first = next(iter(found.values()))
        for each in found.values():
            if each.num_blocks != first.num_blocks:
                counts = f"{each.num_blocks} blocks, and {first.name} {first.num_blocks}"
                raise ValueError(f"{each.name} has {counts}")
        return cls(_gather(spec, found, given), given)

    @classmethod
    def from_addresses(
        cls,
        spec: CacheSpec,
        num_blocks: int | Mapping[str, int],
        k: Sequence[Any],
        v: Sequence[Any] | None = None,
        k_scale: Sequence[Any] | None = None,
        v_scale: Sequence[Any] | None = None,
        *,
        owner: object = None,
    ) -> "KVCache":
        """Make a pool of host or CUDA memory that is known only by its addresses.

        The arguments are those of `wrap`, with the address of each tensor's first byte in its
        place. Each block is contiguous, and the next follows at once. Where blocks lie further
        apart, give `(address, stride)`, with the bytes from the start of one block to the next.
        `num_blocks` may be a dict with a number for each of the spec's groups.

        The memory must stay where it is for as long as the pool or any endpoint of it is in use.
        The pool keeps `owner` alive. Raises ValueError for an overlap that `wrap` would refuse,
        and for a range that is not this process's memory, or is on another device than the rest.
        """

        def inspect(name: str, place: Any, group: Group, part: str) -> _Found:
            count = num_blocks.get(group.name) if isinstance(num_blocks, Mapping) else num_blocks
            which = f"num_blocks[{group.name!r}]" if count is not num_blocks else "num_blocks"
            return _locate(name, place, group, part, checks.integer(which, count, 1))

        return cls(_gather(spec, _find(spec, (k, v, k_scale, v_scale), inspect)[1], owner))

    @cached_property
    def k(self) -> Sequence[Any]:
        """The keys of each layer, or its MLA latent or state."""
        return self._tensors("k")

    @cached_property
    def v(self) -> Sequence[Any]:
        """The values of each layer."""
        return self._tensors("v")

    @cached_property
    def k_scale(self) -> Sequence[Any]:
        """The scales of each layer's keys, if the spec has `scales`."""
        return self._tensors("k_scale")

    @cached_property
    def v_scale(self) -> Sequence[Any]:
        """The scales of each layer's values, if the spec has `scales`."""
        return self._tensors("v_scale")

    def __repr__(self) -> str:
        return f"<KVCache of {self.num_blocks} blocks, {self.nbytes} bytes, on {self.device}>"

    def _tensors(self, part: str) -> tuple[Any, ...]:
        """Make a part's tensors, in a pool whose blocks are contiguous. Only this needs torch."""
        import torch

        memory, groups = self.memory, self.spec.group_of
        if not any(part in group.parts for group in self.spec.held_groups):
            return ()

        def tensor(layer: int) -> Any:
            group = groups[layer]
            if part not in group.parts:
                return None
            view, count = memory.placement.views[layer, part], memory.placement.blocks_of(group)
            start = memory.addresses[view.region] + view.offset
            size = view.extent(group, part, count)
            if memory.gpu is None:
                raw = torch.from_numpy(memory.host_bytes(start, size))
            else:
                raw = torch.as_tensor(DeviceBytes(start, size, memory.owner), device=self.device)
            count *= group.split
            blocks = raw.as_strided((count, group.block_bytes(part)), (view.block, 1))
            typed = blocks.view(getattr(torch, group.part_dtype(part)))
            return typed.view(count, *group.shape(part))

        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            return tuple(map(tensor, self.spec.held_layers))


class _Found(NamedTuple):
    name: str
    gpu: int | None
    storage: int
    address: int
    num_blocks: int
    view: View
    extent: int
    writable: bool


def _gpu_index(device: Any) -> int | None:
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if match[0] == "cpu":
        return None
    if match[1]:
        return int(match[1])
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


def _find(
    spec: CacheSpec,
    arguments: Sequence[Sequence[Any] | None],
    inspect: Callable[[str, Any, Group, str], _Found],
) -> tuple[dict[str, tuple[Any, ...]], dict[tuple[int, str], _Found]]:
    """Return the arguments by part, and what `inspect` says of each layer's parts."""
    checks.instance("spec", spec, CacheSpec)
    given = {
        part: () if tensors is None else checks.sequence(part, tensors)
        for part, tensors in zip(PARTS, arguments, strict=True)
    }
    layers, found = spec.held_layers, {}
    for part, tensors in given.items():
        needed = any(part in group.parts for group in spec.held_groups)
        if len(tensors) != len(layers) and (needed or tensors):
            count = len(layers) if needed else 0
            raise ValueError(f"{part} has {len(tensors)} tensors, but the spec needs {count}")
        for index, (layer, tensor) in enumerate(zip(layers, tensors, strict=False)):
            group, name = spec.group_of[layer], f"{part}[{index}]"
            if part in group.parts:
                found[layer, part] = inspect(name, tensor, group, part)
            elif tensor is not None:
                raise ValueError(f"{name} was given, but the spec has no such part")
    return given, found


def _locate(name: str, place: Any, group: Group, part: str, count: int) -> _Found:
    size, item = group.block_bytes(part), ITEM_BYTES[group.part_dtype(part)]
    is_pair = isinstance(place, tuple | list) and len(place) == 2
    address, stride = place if is_pair else (place, size)
    address = checks.integer(name, address, 1, 2**63 - 1)
    stride = checks.integer(f"the stride of {name}", stride, size, 2**50)
    if address % item or stride % item:
        raise ValueError(f"the address and stride of {name} must be multiples of {item} bytes")
    strides = (stride, *dense_strides(group.shape(part), item))
    view = View(0, 0, *view_strides(group, part, strides))
    extent = view.extent(group, part, count)
    # Each counts as a storage of its own, as two that only touch may be separate allocations.
    return _Found(
        name, find_gpu(name, address, extent), address, address, count, view, extent, True
    )


def _inspect(name: str, tensor: Any, group: Group, part: str) -> _Found:
    if isinstance(tensor, np.ndarray):
        root = tensor.base if isinstance(tensor.base, np.ndarray) else tensor
        gpu, storage, address, strides = None, root.ctypes.data, tensor.ctypes.data, tensor.strides
        writable, limit = tensor.flags.writeable, None
    elif hasattr(tensor, "untyped_storage"):
        try:
            gpu, storage = _gpu_index(tensor.device), tensor.untyped_storage().data_ptr()
            address, limit = tensor.data_ptr(), storage + tensor.untyped_storage().nbytes()
            strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
        except RuntimeError as error:  # sparse, nested or traced
            raise ValueError(f"{name} is no plain strided tensor: {error}") from None
        writable = True
    else:
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")

    dtype, shape, wanted = group.part_dtype(part), tuple(tensor.shape), group.shape(part)
    if dtype_name(tensor.dtype) != dtype:
        raise ValueError(f"{name} has dtype {dtype_name(tensor.dtype)}, but the spec says {dtype}")
    head_axis = 2 if group.layout == "NHD" else 1
    if group.mla and not group.opaque and len(shape) == len(wanted) + 2 and shape[head_axis] == 1:
        shape, strides = (both[:head_axis] + both[head_axis + 1 :] for both in (shape, strides))
    if group.opaque and not group.state:
        fits = shape[1:2] == wanted[:1] and np.prod(shape[2:]) == np.prod(wanted[1:])
        dense = dense_strides(shape, ITEM_BYTES[dtype])
        if fits and any(
            n > 1 and a != b for n, a, b in list(zip(shape, strides, dense, strict=True))[2:]
        ):
            raise ValueError(f"{name} must be contiguous within a head of a block, being opaque")
    else:
        fits = shape[1:] == wanted
    if not fits or not shape[0] or shape[0] % group.split:
        blocks = "blocks" + f" * {group.split}" * (group.split > 1)
        raise ValueError(
            f"{name} has shape {list(shape)}, but the spec needs [{blocks}, *{list(wanted)}]"
        )
    count = shape[0] // group.split
    if any(size > 1 and stride <= 0 for size, stride in zip(shape, strides, strict=True)):
        raise ValueError(f"{name} has a stride that is not positive: {strides}")
    view = View(0, 0, *view_strides(group, part, tuple(max(stride, 0) for stride in strides)))
    extent = view.extent(group, part, count)
    if not storage or (limit is not None and address + extent > limit):
        raise ValueError(f"{name} reaches beyond its storage, which may have been freed")
    return _Found(name, gpu, storage, address, count, view, extent, writable)


def _gather(spec: CacheSpec, found: dict[tuple[int, str], _Found], owner: object) -> Memory:
    """Join views into regions where they overlap, or touch in one storage. Gaps may be unmapped."""
    first = next(iter(found.values()))
    starts: list[int] = []
    ends: list[int] = []
    views, storage = {}, None
    for key, each in sorted(found.items(), key=lambda item: item[1].address):
        if each.gpu != first.gpu:
            raise ValueError(f"{each.name} and {first.name} are on different devices")
        if not ends or each.address >= ends[-1] + (each.storage == storage):
            starts.append(each.address)
            ends.append(each.address)
        storage = each.storage
        ends[-1] = max(ends[-1], each.address + each.extent)
        views[key] = each.view._replace(region=len(starts) - 1, offset=each.address - starts[-1])
    sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
    counts = {spec.group_of[layer].name: each.num_blocks for (layer, _), each in found.items()}
    most = max(counts.values())
    fewer = {name: count for name, count in counts.items() if count < most}
    placement = Placement(spec, most, first.gpu is not None, sizes, views, fewer)
    groups_sharing_memory(placement)  # raises for an overlap that is not allowed
    writable = all(each.writable for each in found.values())
    return Memory(placement, tuple(starts), first.gpu, owner, writable)
