"""Which rank of a sender's instance gives what to which rank of a receiver's.

Every head and token that a receiver holds has one giver in a transfer, and no rank asks another.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from kvxfer.cache.group import Context, Group, head_range
from kvxfer.cache.spec import CacheSpec
from kvxfer.native import _core
from kvxfer.util.limits import MAX_TOKENS


class Interleaving(NamedTuple):
    """How the tokens that two ranks have in common recur. `native/protocol/layout.h` explains."""

    step: int
    src_step: int
    dst_step: int
    period: int
    senders: int


def common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def share_tokens(a: Context, b: Context) -> bool:
    """Whether a long enough request has a token that both ranks hold."""
    distance = b.rank * b.interleave - a.rank * a.interleave
    shifts = math.gcd(a.size * a.interleave, b.size * b.interleave)
    return (distance + b.interleave - 1) % shifts < a.interleave + b.interleave - 1


def interleaving(src: Context, dst: Context) -> Interleaving:
    """Ranks that hold single tokens move them in strides, so that a segment still fills a block."""
    a, b = (side.size if side.interleave == 1 else 1 for side in (src, dst))
    step = math.lcm(a, b)
    period = math.lcm(src.size * src.interleave, dst.size * dst.interleave)
    senders = sum(share_tokens(src._replace(rank=rank), dst) for rank in range(src.size))
    return Interleaving(step, step // a, step // b, min(period, MAX_TOKENS), senders)


def turn(group: Group, src: CacheSpec, dst_rank: int) -> _core.Turn:
    """Ranks that hold the same head and tokens take turns, by receiver and by transfer."""
    cp_size = group.context.size
    replicas = 1 if group.state_parts else max(src.tp_size // cp_size // group.num_kv_heads, 1)
    return _core.Turn(replicas, (src.tp_rank // cp_size - dst_rank) % replicas)


def given_heads(group: Group, src: CacheSpec, dst_size: int, dst_rank: int) -> list[range]:
    """For each part of a state, the heads that the sender's rank gives to a receiver's.

    Of the ranks that hold copies of a head, the one nearest to the receiver's gives it. That is
    one which has other parts to give, and between equal sizes a state moves in one piece.
    """
    nearest, given = dst_rank * src.tp_size // dst_size, []
    for part in group.state_parts:
        heads = common(part.heads, head_range(part.num_heads, dst_size, dst_rank))
        copies = src.tp_size // part.num_heads
        gives = copies <= 1 or src.tp_rank == max(part.heads.start * copies, nearest)
        given.append(heads if gives else range(0))
    return given


def debts(src: CacheSpec, dst: CacheSpec) -> Iterator[tuple[int, list[int], _core.Turn]]:
    """Yield each rank of the receiver's instance, layers that the sender owes it, and when."""
    stated = {layer: group.cp_size for group in dst.groups for layer in group.layers}
    for group in src.held_groups:
        by_cp_size: dict[int, list[int]] = {}
        for layer in group.layers:
            if layer < dst.num_layers:
                cp_size = 1 if group.state else stated.get(layer) or dst.cp_size
                by_cp_size.setdefault(cp_size, []).append(layer)
        for cp_size, layers in by_cp_size.items():
            for rank in range(dst.tp_size):
                if _owes(group, src, dst, cp_size, rank):
                    yield rank, layers, turn(group, src, rank)


def _owes(group: Group, src: CacheSpec, dst: CacheSpec, cp_size: int, rank: int) -> bool:
    if group.state_parts:
        return any(given_heads(group, src, dst.tp_size, rank))
    heads = head_range(group.num_kv_heads, max(dst.tp_size // cp_size, 1), rank // cp_size)
    context = Context(cp_size, rank % cp_size, dst.cp_interleave)
    return bool(common(group.heads, heads)) and share_tokens(group.context, context)
