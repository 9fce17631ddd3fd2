"""Once for a transfer: two block tables and a token range become segments.

A segment is a run of tokens that lies in one block on each side. One array of them serves every
layer, part and head of an overlap; the layout map's strides turn it into copies.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvxfer.cache.spec import Group
from kvxfer.native import _core
from kvxfer.plan.layout_map import Overlap

Table: TypeAlias = NDArray[np.int32] | memoryview
"""Block ids, as int32."""
Tables = dict[str, Table]


def moved_tokens(group: Group, num_tokens: int, skip_tokens: int, whole: bool = False) -> range:
    """The tokens of a request whose blocks move. With `whole`, a window's first block is filled."""
    if not (skip_tokens or group.window or group.state):
        return range(num_tokens)
    if skip_tokens >= num_tokens:
        return range(0)
    if group.state:
        return range(num_tokens - 1, num_tokens)
    start = num_tokens - (group.window or num_tokens)
    first = max(skip_tokens, start - start % group.block_size if whole else start)
    return range(first - first % group.block_size if group.opaque else first, num_tokens)


def count_segments(overlap: Overlap, tokens: range) -> int:
    if not tokens:
        return 0
    a, b, first, last = overlap.src.block_size, overlap.dst.block_size, tokens[0], tokens[-1]
    if a == b:
        return 1 + last // a - first // a
    both = math.lcm(a, b)
    return 1 + (last // a - first // a) + (last // b - first // b) - (last // both - first // both)


def plan(
    overlap: Overlap,
    tokens: range,
    src_table: Table | None,
    dst_table: Table | None,
    after: int,
    upto: int,
) -> bytes:
    """Return the segments that are whole once `upto` tokens are computed, but not at `after`.

    Each is a `Segment` of native/strided_copy.h. A table is None on a side that this endpoint need
    not know.
    """
    a, b = overlap.src.block_size, overlap.dst.block_size
    low = max(tokens.start, after - min(after % a, after % b))
    high = tokens.stop if upto >= tokens.stop else upto - min(upto % a, upto % b)
    if low >= high or after >= tokens.stop:
        return b""

    count, opaque = count_segments(overlap, range(low, high)), overlap.src.opaque
    return _core.segments(src_table, dst_table, a, b, opaque, tokens.start, low, high, count)
