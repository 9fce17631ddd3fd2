"""Draws a request and two deployments that it must cross between."""

import dataclasses
import random
from typing import NamedTuple

import numpy as np

from kvxfer import CacheGroup, CacheSpec, KVCache
from kvxfer.cache.spec import PARTS

SIZES = (1, 2, 3, 7, 8, 16, 24, 32, 64, 100, 256)


class Rank(NamedTuple):
    spec: CacheSpec
    num_blocks: int
    blocks: dict | list


class Case(NamedTuple):
    prefill: list[Rank]
    decode: list[Rank]
    num_tokens: int
    skip: int
    chunks: list[int]
    """Where each ends."""


def draw_case(seed, most_ranks=8):
    rng = random.Random(seed)
    layers, heads = rng.randint(1, 4), rng.choice([1, 2, 4, 8])
    mla, opaque = rng.random() < 0.15, rng.random() < 0.15
    model = {
        "num_layers": layers,
        "num_kv_heads": 1 if mla else heads,
        "head_dim": 16 if opaque else rng.choice([1, 3, 8, 16, 72]),
        "dtype": rng.choice(["uint8", "float16", "float32"]),
        "scales": rng.random() < 0.3,
        "mla": mla,
        "v_head_dim": rng.choice([None, None, 5, 0]),
    }
    kinds = [rng.choice(["full", "full", "window", "state"]) for _ in range(layers)]
    grouped, window = rng.random() < 0.4, rng.randint(1, 80)
    fixed = {"layout": rng.choice(["packed", "opaque:x"]), "block_size": rng.choice(SIZES[:7])}
    num_tokens = rng.choice([1, rng.randint(1, 40), rng.randint(1, 300), 256])
    skip = rng.choice([0, 0, rng.randint(0, num_tokens), rng.randint(0, num_tokens), num_tokens])
    if opaque and skip < num_tokens:
        skip -= skip % fixed["block_size"]

    def deployment():
        own = {"layout": rng.choice(["NHD", "HND"]), "block_size": rng.choice(SIZES)}
        extras = {
            "full": {},
            "window": {"window": window, "block_size": None if opaque else rng.choice(SIZES)},
            "state": {"state": True, "head_dim": 40, "block_size": rng.choice([64, 4096])},
        }
        groups = [
            CacheGroup(kind, [n for n in range(layers) if kinds[n] == kind], **extras[kind])
            for kind in sorted(set(kinds))
        ]
        spec = CacheSpec(**model, **(fixed if opaque else own), groups=groups if grouped else ())
        cut = rng.randint(0, layers - 1)
        stages = [stage for stage in (range(cut), range(cut, layers)) if stage]
        tp = rng.choice([size for size in (1, 1, 2, 4, 8) if size * len(stages) <= most_ranks])
        return [
            place(rng, spec, tp, rank, rng.sample(stage, len(stage)), num_tokens)
            for stage in stages
            for rank in range(tp)
        ]

    ends = {rng.randint(1, num_tokens) for _ in range(rng.choice([0, 0, 1, 3]))}
    return Case(deployment(), deployment(), num_tokens, skip, sorted({*ends, num_tokens}))


def place(rng, spec, tp_size, tp_rank, layers, num_tokens):
    spec = dataclasses.replace(spec, tp_size=tp_size, tp_rank=tp_rank, layers=layers)
    needed = {group.name: -(-num_tokens // group.block_size) for group in spec.held_groups}
    num_blocks = max(needed.values()) + 3
    draw = rng.choice([rng.sample, lambda pool, count: list(pool[1 : count + 1])])
    tables = {name: draw(range(num_blocks), count) for name, count in needed.items()}
    return Rank(spec, num_blocks, tables if spec.groups else tables[""])


def wrap_somehow(rng, spec, num_blocks):
    """Return a cache over numpy arrays, arranged in one of the ways that engines have."""
    style = rng.choice(["apart", "side by side", "paired pages", "one allocation", "padded"])
    tensors = {part: [None] * len(spec.held_layers) for part in PARTS}
    for group in spec.held_groups:
        places = [spec.held_layers.index(layer) for layer in group.layers]
        shapes = {part: (num_blocks, *group.shape(part)) for part in group.parts}
        for part, shape in shapes.items():
            dtype = group.part_dtype(part)
            whole = np.zeros((num_blocks, len(places), *shape[1:]), dtype)
            for index, at in enumerate(places):
                if style == "one allocation":
                    tensors[part][at] = whole[:, index]
                elif style == "padded" and not group.opaque and not part.endswith("_scale"):
                    tensors[part][at] = np.zeros((*shape[:-1], shape[-1] + 3), dtype)[..., 1:-2]
                else:
                    tensors[part][at] = np.zeros(shape, dtype)
        k, v = shapes["k"], shapes.get("v")
        for at in places if v else ():
            if style == "side by side" and not group.opaque:
                both = np.zeros((*k[:-1], k[-1] + v[-1]), group.dtype)
                tensors["k"][at], tensors["v"][at] = both[..., : k[-1]], both[..., k[-1] :]
            elif style == "paired pages" and k == v:
                both = np.zeros((num_blocks, 2, *k[1:]), group.dtype)
                tensors["k"][at], tensors["v"][at] = both[:, 0], both[:, 1]
    given = {part: each for part, each in tensors.items() if any(t is not None for t in each)}
    return KVCache.wrap(spec, **given)
