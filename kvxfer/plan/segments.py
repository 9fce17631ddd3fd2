"""Block tables, and which of a request's tokens move.

`native/protocol/segments.cc` turns two tables into segments. A segment is a run of tokens that lies
in one block on each side, and one array of them serves every layer, part and head of an overlap.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvxfer.cache.group import Group
from kvxfer.native import _core
from kvxfer.util.limits import MAX_TOKENS

Table: TypeAlias = NDArray[np.int32] | memoryview
"""Block ids, as int32."""
Tables = dict[str, Table]


def native_group(group: Group) -> _core.Group:
    window = min(group.window or 0, MAX_TOKENS)
    rest = group.state, group.opaque, group.split, _core.Context(*group.context)
    return _core.Group(group.name, group.block_size, window, *rest)


def moved_tokens(group: Group, num_tokens: int, skip_tokens: int, whole: bool = False) -> range:
    """The tokens of a request whose blocks move. With `whole`, a window's first block is filled."""
    return range(*native_group(group).moved(num_tokens, skip_tokens, whole))
