"""Which of a pool's tensors have bytes in common. Only their offsets and strides are looked at."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvxfer.cache.group import ITEM_BYTES
from kvxfer.cache.memory import Placement

_MOST_WORK = 1 << 20  # for numpy's solver, which needs a few steps for any regular layout
_ORIGIN = 4096  # numpy takes no null address


class _Tensor(NamedTuple):
    name: str
    group: str
    region: int
    start: int
    end: int
    array: NDArray[Any]
    """[blocks, split, rows, heads, items], at an address that must never be read."""


def groups_sharing_memory(pool: Placement) -> dict[str, set[str]]:
    """For each group, return the others whose block `n` has bytes in common with its block `n`.

    Their block tables keep such groups apart. Nothing could do that for any other overlap, which
    therefore raises ValueError.
    """
    sharing: dict[str, set[str]] = {group.name: set() for group in pool.spec.held_groups}
    earlier: list[_Tensor] = []
    for tensor in sorted(_tensors(pool), key=lambda each: (each.region, each.start)):
        if _overlaps_itself(tensor.array):
            raise ValueError(f"the strides of {tensor.name} put two of its items in one place")
        earlier = [e for e in earlier if e.region == tensor.region and e.end > tensor.start]
        for other in earlier:
            if not _overlap(other.array, tensor.array):
                continue
            both = f"{other.name} and {tensor.name}"
            if other.group == tensor.group:
                part = "" if other[3:5] == tensor[3:5] else "partly "
                raise ValueError(f"{both} are {part}the same memory")
            if not _block_for_block(other.array, tensor.array):
                raise ValueError(
                    f"{both} overlap in blocks of different numbers, but groups may share memory "
                    "only block for block"
                )
            sharing[other.group].add(tensor.group)
            sharing[tensor.group].add(other.group)
        earlier.append(tensor)
    return sharing


def _tensors(pool: Placement) -> list[_Tensor]:
    tensors = []
    for index, layer in enumerate(pool.spec.held_layers):
        group = pool.spec.group_of[layer]
        for part in group.parts:
            view, (rows, items) = pool.views[layer, part], group.rows(part)
            interface = {
                "version": 3,
                "data": (_ORIGIN + view.offset, True),
                "typestr": f"V{ITEM_BYTES[group.part_dtype(part)]}",
                "shape": (pool.blocks_of(group), group.split, rows, len(group.heads), items),
                "strides": (view.block * group.split, *view[2:]),
            }
            array = np.asarray(SimpleNamespace(__array_interface__=interface))
            end = view.offset + view.extent(group, part, pool.blocks_of(group))
            name = f"{part}[{index}]"
            tensors.append(_Tensor(name, group.name, view.region, view.offset, end, array))
    return tensors


def _overlap(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """True also for strides so irregular that the solver gives up."""
    return np.may_share_memory(a, b, _MOST_WORK)  # type: ignore[arg-type]


def _overlaps_itself(array: NDArray[Any]) -> bool:
    """If two items collide, they still do once the first index in which they differ starts at 0."""
    if _overlap(array[:1], array[1:]):
        return True
    return array.ndim > 1 and _overlaps_itself(array[0])


def _block_for_block(a: NDArray[Any], b: NDArray[Any]) -> bool:
    in_step = len(a) == 1 or a.strides[0] == b.strides[0]
    return in_step and not (_overlap(a[:1], b[1:]) or _overlap(a[1:], b[:1]))
