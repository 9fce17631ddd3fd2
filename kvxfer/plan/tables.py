"""Block tables: checking a caller's or a peer's, and their form in messages."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvxfer.cache.group import Group
from kvxfer.cache.memory import Placement
from kvxfer.native import _core
from kvxfer.plan.segments import Table, Tables, moved_tokens

_Ids = Sequence[int] | NDArray[np.integer[Any]]
Blocks = _Ids | Mapping[str, _Ids]


def used_entries(group: Group, num_tokens: int, skip_tokens: int, upto: int) -> slice:
    """The entries of a group's table that are read once `upto` tokens are computed."""
    if not (skip_tokens or group.window or group.state):
        return slice(0, group.entries(upto))
    tokens = moved_tokens(group, num_tokens, skip_tokens)
    first = group.context.held(tokens.start)
    if not tokens or group.context.held(upto) <= first:
        return slice(0, 0)
    return slice(first // group.block_size, group.entries(upto))


def read_tables(
    pool: Placement, blocks: Any, num_tokens: int, skip_tokens: int, upto: int
) -> Tables:
    """Return a private copy of each group's table, or raise ValueError about a used entry."""
    groups = pool.spec.held_groups
    if not hasattr(blocks, "keys"):
        if len(groups) > 1:
            names = [group.name for group in groups]
            raise ValueError(f"blocks must be a dict with a table for each of the groups {names}")
        blocks = {groups[0].name: blocks}
    elif unknown := blocks.keys() - pool.group_names:
        raise ValueError(f"blocks names the group {unknown.pop()!r}, which the spec lacks")
    tables: Tables = {}
    for group in groups:
        used = used_entries(group, num_tokens, skip_tokens, upto)
        found = _core.narrow(blocks.get(group.name), used.start, used.stop, pool.blocks_of(group))
        if found is None:
            found = _read_slowly(pool, group, blocks, used, upto)
        tables[group.name] = memoryview(found).cast("i")
    return tables


def _read_slowly(pool: Placement, group: Group, blocks: Any, used: slice, upto: int) -> bytes:
    """Read a table of any other type, or say what is wrong with it."""
    name = f"blocks[{group.name!r}]" if group.name else "blocks"
    if group.name not in blocks:
        raise ValueError(f"{name} is missing")
    table = _read_integers(name, blocks[group.name])
    if len(table) < used.stop:
        raise ValueError(
            f"{name} has {len(table)} entries, but {group.context.held(upto)} tokens in blocks "
            f"of {group.block_size} need {used.stop}"
        )
    _check_range(pool.blocks_of(group), name, table[used])
    return bytes(table[: used.stop].astype(np.int32))


def read_ids(pool: Placement, blocks: Any) -> Table:
    """Return a private copy of some of a pool's blocks, or raise ValueError."""
    is_row = type(blocks) is list or (type(blocks) is np.ndarray and blocks.ndim == 1)
    if (found := _core.narrow(blocks, 0, len(blocks), pool.num_blocks) if is_row else None) is None:
        _check_range(pool.num_blocks, "blocks", ids := _read_integers("blocks", blocks))
        found = bytes(ids.astype(np.int32))
    return memoryview(found).cast("i")


def _check_range(count: int, name: str, ids: NDArray[np.int64]) -> None:
    if len(wrong := ids[ids.view(np.uint64) >= count]):
        raise ValueError(f"{name} has block {wrong[0]}, but the pool has 0 to {count - 1}")


def _read_integers(name: str, values: Any) -> Any:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(())
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise ValueError(f"{name} must be a sequence of integers on the host, not {values!r:.80}")
    return array.astype(np.int64, copy=False)


def tables_to_wire(tables: Tables) -> dict[str, Any]:
    """No copy is made: a view is encoded as its bytes."""
    return {name: memoryview(table) for name, table in tables.items()}  # type: ignore[arg-type]


def tables_from_wire(
    pool: Placement, data: dict[str, bytes], num_tokens: int, skip_tokens: int, upto: int
) -> Tables:
    return read_tables(pool, arrays_from_wire(data), num_tokens, skip_tokens, upto)


def arrays_from_wire(data: dict[str, bytes]) -> dict[str, Any]:
    """Return tables that are not checked yet."""
    if any(len(raw) % 4 for raw in data.values()):
        raise ValueError("a block table is not of whole 32-bit numbers")
    return {name: memoryview(raw).cast("i") for name, raw in data.items()}
