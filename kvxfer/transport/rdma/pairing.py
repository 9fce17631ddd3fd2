"""Pure: which pairs of NICs two endpoints try, and which they use. Both reach the same answers."""

from collections.abc import Collection, Sequence
from itertools import product
from math import inf

Pair = tuple[int, int]
"""A NIC of the sender's and one of the receiver's, by their places in the lists of NICs."""
Distances = tuple[Sequence[int], Sequence[int]]
"""Of the sender's NICs and of the receiver's. Each side's nearest have 0."""


def worth_trying(distances: Distances, in_use: Collection[Pair]) -> list[Pair]:
    """Return the pairs that are nearer than those in use, or as near and bring in another NIC."""
    best = min((_distance(distances, pair) for pair in in_use), default=inf)
    senders, receivers = {i for i, _ in in_use}, {j for _, j in in_use}
    return [
        (i, j)
        for i, j in product(*(range(len(side)) for side in distances))
        if (distance := _distance(distances, (i, j))) < best
        or (distance == best and not (i in senders and j in receivers))
    ]


def nearest(distances: Distances, working: Collection[Pair]) -> list[Pair]:
    best = min((_distance(distances, pair) for pair in working), default=0)
    return [pair for pair in working if _distance(distances, pair) == best]


def _distance(distances: Distances, pair: Pair) -> int:
    return distances[0][pair[0]] + distances[1][pair[1]]


def choose_pairs(working: Collection[Pair]) -> list[Pair]:
    """Use every NIC that reaches the peer, in few pairs. Equal places go first, as rails do."""
    chosen: list[Pair] = []
    for newcomers in (2, 1):
        left = set(working)
        while left:
            loads = {
                (i, j): (sum(i == a for a, _ in chosen), sum(j == b for _, b in chosen))
                for i, j in left
            }
            left = {pair for pair in left if loads[pair].count(0) >= newcomers}
            if left:
                chosen.append(min(left, key=lambda p: (sum(loads[p]), abs(p[0] - p[1]), p)))
    return sorted(chosen)
