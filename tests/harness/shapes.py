"""Draws a request and two deployments that it must cross between."""

import dataclasses
import math
import random
from typing import NamedTuple

import numpy as np

from kvxfer import CacheGroup, CacheSpec, KVCache, StatePart, StaticScales
from kvxfer.cache.spec import PARTS

SIZES = (1, 2, 3, 7, 8, 16, 24, 32, 64, 100, 256)
RUNS = (1, 1, 1, 2, 3, 16, 64)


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

    def arrival(self, rank, seed=0):
        """What a decode rank must get, as `pools.fill` takes it."""
        sent = self.prefill[0].spec
        layers = [layer for layer in rank.spec.held_layers if layer < sent.num_layers]
        return rank.blocks, self.num_tokens, seed, self.skip, None, layers, sent.dtype


def draw_case(seed, most_ranks=8):
    rng = random.Random(seed)
    layers, heads = rng.randint(1, 4), rng.choice([1, 2, 4, 8])
    mla, opaque = rng.random() < 0.15, rng.random() < 0.15
    narrows = not opaque and rng.random() < 0.2
    model = {
        "num_kv_heads": 1 if mla else heads,
        "head_dim": 16 if opaque else rng.choice([1, 3, 8, 16, 72]),
        "dtype": rng.choice(
            ["bfloat16", "float16"] if narrows else ["uint8", "float16", "float32"]
        ),
        "scales": not narrows and rng.random() < 0.3,
        "mla": mla,
        "v_head_dim": rng.choice([None, None, 5, 0]),
    }
    kinds = [rng.choice(["full", "full", "window", "state", "parts"]) for _ in range(layers + 1)]
    grouped, window = rng.random() < 0.5, rng.randint(1, 80)
    parts = [
        (rng.choice([1, 2, 4, 8, 16]), rng.choice([1, 3, 16])) for _ in range(rng.randint(1, 7))
    ]
    parts += parts[:-1] * rng.choice([0, 2])  # as a convolution repeats them
    fixed = {"layout": rng.choice(["packed", "opaque:x"]), "block_size": rng.choice(SIZES[:7])}
    fixed |= {
        "cp_size": rng.choice([1, 1, 2]),
        "cp_interleave": rng.choice([1, fixed["block_size"]]),
    }
    num_tokens = rng.choice([1, rng.randint(1, 40), rng.randint(1, 300), 256])
    skip = rng.choice([0, 0, rng.randint(0, num_tokens), rng.randint(0, num_tokens), num_tokens])
    if opaque and skip < num_tokens:
        skip -= skip % (fixed["block_size"] * fixed["cp_size"])

    def deployment(receives):
        drafts = int(rng.random() < 0.2)
        count, cut = layers + drafts, rng.randint(0, layers - 1)
        stages = [stage for stage in (range(cut), range(cut, count)) if stage]
        own = {"layout": rng.choice(["NHD", "HND"]), "block_size": rng.choice(SIZES)}
        own |= {"cp_size": rng.choice([1, 1, 1, 2, 2, 3, 4]), "cp_interleave": rng.choice(RUNS)}
        own = dict(fixed) if opaque else own
        # Three ranks cannot divide a state, and so only those who have none get them.
        if own["cp_size"] * len(stages) > most_ranks or (grouped and own["cp_size"] == 3):
            own["cp_size"] = 1
        room = most_ranks // len(stages) // own["cp_size"]
        tp = own["cp_size"] * rng.choice([size for size in (1, 1, 2, 4, 8) if size <= room])
        state = {"state": True, "block_size": rng.choice([64, 4096]), "dtype": model["dtype"]}
        extras = {
            "full": {"split": 1 if opaque else math.gcd(own["block_size"], rng.choice([1, 2, 4]))},
            "window": {"window": window}
            | (
                {}
                if opaque
                else {"block_size": rng.choice(SIZES), "cp_size": rng.choice([None, 1])}
            ),
            "state": state | {"head_dim": 40},
            "parts": state | {"state_parts": place_parts(rng, parts, tp)},
        }
        if not opaque:
            extras["window"]["split"] = math.gcd(extras["window"]["block_size"], rng.choice([1, 4]))
        groups = [
            CacheGroup(kind, [n for n in range(count) if kinds[n] == kind], **extras[kind])
            for kind in sorted(set(kinds[:count]))
        ]
        if narrows and receives:
            own |= narrowing(rng, count, model["num_kv_heads"])
        rest = {"tp_size": tp, "draft_layers": drafts, "groups": groups if grouped else ()}
        spec = CacheSpec(count, **model | own | rest)
        return [
            place(rng, spec, rank, rng.sample(stage, len(stage)), num_tokens)
            for stage in stages
            for rank in range(tp)
        ]

    ends = {rng.randint(1, num_tokens) for _ in range(rng.choice([0, 0, 1, 3]))}
    return Case(deployment(False), deployment(True), num_tokens, skip, sorted({*ends, num_tokens}))


def place_parts(rng, parts, tp_size):
    """Some have a gap before them."""
    placed, end = [], 0
    for heads, width in parts:
        gap = rng.choice([0, 0, 0, 5])
        placed.append(StatePart(heads, width, offset=end + gap if gap else None))
        end += gap + max(heads // tp_size, 1) * width
    return placed


def narrowing(rng, layers, heads):
    by_head = rng.random() < 0.4

    def scale():
        each = [2 ** rng.uniform(-8, 8) for _ in range(heads)]
        return each if by_head and rng.random() < 0.7 else each[0]

    scales = rng.choice([None, *[[StaticScales(scale(), scale()) for _ in range(layers)]] * 3])
    return {"dtype": rng.choice(["fp8", "fp8_e5m2"]), "quantize": True, "static_scales": scales}


def place(rng, spec, tp_rank, layers, num_tokens):
    spec = dataclasses.replace(spec, tp_rank=tp_rank, layers=layers)
    needed = {}  # no entry more, so that a planner which reads one too many is found out
    for group in spec.held_groups:
        ranks, rank, interleave = group.context
        held = sum(token // interleave % ranks == rank for token in range(num_tokens))
        needed[group.name] = -(-held // group.block_size)
    num_blocks = max(needed.values()) + 3
    draw = rng.choice([rng.sample, lambda pool, count: list(pool[1 : count + 1])])
    tables = {name: draw(range(num_blocks), count) for name, count in needed.items()}
    return Rank(spec, num_blocks, tables if spec.groups else tables[""])


def zeros(shape, dtype):
    if dtype in np.sctypeDict:
        return np.zeros(shape, dtype)
    import torch  # which the other tests' processes are spared

    return torch.zeros(shape, dtype=getattr(torch, dtype))


def wrap_somehow(rng, spec, num_blocks):
    """Return a cache over arrays or tensors, arranged in one of the ways that engines have."""
    style = rng.choice(["apart", "side by side", "paired pages", "one allocation", "padded"])
    tensors = {part: [None] * len(spec.held_layers) for part in PARTS}
    for group in spec.held_groups:
        places = [spec.held_layers.index(layer) for layer in group.layers]
        count = num_blocks * group.split
        shapes = {part: (count, *group.shape(part)) for part in group.parts}
        for part, shape in shapes.items():
            dtype = group.part_dtype(part)
            whole = zeros((count, len(places), *shape[1:]), dtype)
            for index, at in enumerate(places):
                if style == "one allocation":
                    tensors[part][at] = whole[:, index]
                elif style == "padded" and not group.opaque and not part.endswith("_scale"):
                    tensors[part][at] = zeros((*shape[:-1], shape[-1] + 3), dtype)[..., 1:-2]
                else:
                    tensors[part][at] = zeros(shape, dtype)
        k, v = shapes["k"], shapes.get("v")
        for at in places if v else ():
            if style == "side by side" and not group.opaque:
                both = zeros((*k[:-1], k[-1] + v[-1]), group.dtype)
                tensors["k"][at], tensors["v"][at] = both[..., : k[-1]], both[..., k[-1] :]
            elif style == "paired pages" and k == v:
                both = zeros((count, 2, *k[1:]), group.dtype)
                tensors["k"][at], tensors["v"][at] = both[:, 0], both[:, 1]
    given = {part: each for part, each in tensors.items() if any(t is not None for t in each)}
    return KVCache.wrap(spec, **given)
