"""What a spec comes to on one rank: its heads, its tokens, and the shapes of its tensors."""

from typing import NamedTuple

ITEM_BYTES = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "uint8": 1,
}
FP8 = ("float8_e4m3fn", "float8_e5m2")


class Context(NamedTuple):
    """A rank's tokens: one run of `interleave` in each round of `size` runs."""

    size: int = 1
    rank: int = 0
    interleave: int = 1

    def held(self, tokens: int) -> int:
        """How many of a request's first `tokens` the rank holds."""
        if self.size == 1:
            return tokens
        rounds, rest = divmod(tokens, self.size * self.interleave)
        begun = min(max(rest - self.rank * self.interleave, 0), self.interleave)
        return rounds * self.interleave + begun


class HeldPart(NamedTuple):
    """A rank's share of one part of a state."""

    num_heads: int
    head_dim: int
    heads: range
    offset: int

    @property
    def end(self) -> int:
        return self.offset + len(self.heads) * self.head_dim


class Group(NamedTuple):
    """A group with every field settled, as one rank holds it."""

    name: str
    layers: tuple[int, ...]
    heads: range
    window: int | None
    state: bool
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    block_size: int
    dtype: str
    layout: str
    scales: bool
    mla: bool
    context: Context
    split: int
    state_parts: tuple[HeldPart, ...]
    """If there are any, the state counts as one head that spans them all."""

    @property
    def opaque(self) -> bool:
        """Whether a head of a block can only move whole."""
        return self.state or self.layout not in ("NHD", "HND")

    @property
    def parts(self) -> tuple[str, ...]:
        data = ("k", "v") if self.v_head_dim else ("k",)
        return data + tuple(f"{part}_scale" for part in data if self.scales)

    def part_dtype(self, part: str) -> str:
        return "float32" if part.endswith("_scale") else self.dtype

    def width(self, part: str) -> int:
        """Items in one token of one head."""
        return {"k": self.head_dim, "v": self.v_head_dim}.get(part, 1)

    def shape(self, part: str) -> tuple[int, ...]:
        """The shape of one block of a part's tensor."""
        heads, tokens, width = len(self.heads), self.block_size // self.split, self.width(part)
        scale = part.endswith("_scale")
        if self.state:
            return (width,) if self.state_parts else (heads, width)
        if self.layout == "packed" and not scale:
            x = 16 // ITEM_BYTES[self.dtype]
            return (heads, width // x, tokens, x) if part == "k" else (heads, width, tokens)
        if self.opaque:
            return (heads, tokens * width)
        outer = (tokens, heads) if self.layout == "NHD" else (heads, tokens)
        return ((tokens,) if self.mla else outer) + (() if scale else (width,))

    def rows(self, part: str) -> tuple[int, int]:
        """A tensor block's rows for each head, and the items in one, the least that moves."""
        if not self.opaque:
            return self.block_size // self.split, self.width(part)
        return 1, self.width(part) * (1 if self.state else self.block_size)

    def block_bytes(self, part: str) -> int:
        """Of one block of the tensor."""
        rows, items = self.rows(part)
        return len(self.heads) * rows * items * ITEM_BYTES[self.part_dtype(part)]

    @property
    def entry_bytes(self) -> int:
        """What one entry of a block table stands for, in all parts of one layer."""
        return self.split * sum(map(self.block_bytes, self.parts))

    def entries(self, tokens: int) -> int:
        """The length of the block table for a request's first `tokens`."""
        return -(-self.context.held(tokens) // self.block_size)


def head_range(num_heads: int, tp_size: int, tp_rank: int) -> range:
    """The heads that a tensor-parallel rank holds. With more ranks than heads, ranks share one."""
    first = tp_rank * num_heads // tp_size
    return range(first, first + max(1, num_heads // tp_size))
