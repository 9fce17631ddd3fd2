"""The static scales of an fp8 cache, of which each head may have its own."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kvxfer import StaticScales

Scales = dict[str, list[list[float]]]
"""For each layer, those of K and of V. The values of a list divide the heads evenly among them."""


def own_scales(modules: Mapping[str, Any], names: Iterable[str]) -> Scales:
    """Those of this rank's heads."""
    return {
        name: [
            [1.0] if scale is None else scale.flatten().tolist()
            for scale in (getattr(modules.get(name), f"_{part}_scale", None) for part in "kv")
        ]
        for name in names
    }


def whole_scales(ranks: Sequence[Scales]) -> Scales:
    """Join those of all tensor-parallel ranks, in a form that does not depend on their number."""
    return {
        name: [
            _shortest([value for rank in ranks for value in rank[name][part]]) for part in (0, 1)
        ]
        for name in ranks[0]
    }


def largest(scales: Scales) -> dict[str, list[float]]:
    """All that a peer of protocol version 1 compares."""
    return {name: list(map(max, parts)) for name, parts in scales.items()}


def static_scales(parts: list[list[float]], heads: int) -> StaticScales:
    k, v = ([part[head * len(part) // heads] for head in range(heads)] for part in parts)
    return StaticScales(k, v)


def _shortest(values: list[float]) -> list[float]:
    changes = (index for index in range(1, len(values)) if values[index] != values[index - 1])
    return values[:: math.gcd(len(values), *changes)]
