"""Block tables, and which of a request's tokens move.

`native/protocol/layout.cc` turns two tables into segments. A segment is a run of tokens that lies
in one block on each side, and one array of them serves every layer, part and head of an overlap.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvxfer.cache.spec import Group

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
