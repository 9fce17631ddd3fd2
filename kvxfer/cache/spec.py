"""What a cache means, in the model's coordinates: group, layer, part, head and token."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property, partial
from typing import Any, NamedTuple

from kvxfer.util import checks

ITEM_BYTES = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "uint8": 1,
}
_DTYPE_ALIASES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
PARTS = ("k", "v", "k_scale", "v_scale")
MAX_LAYERS = 4096
MAX_HEADS = 1024


def dtype_name(dtype: object) -> str:
    """Return the plain name of a dtype given by name, or as torch or numpy has it."""
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


@dataclass(frozen=True)
class CacheGroup:
    """Layers that share a block table, in a model whose layers do not all cache alike.

    List the groups in `CacheSpec.groups`. A field that is left as None takes the spec's value.
    """

    name: str
    """The group's key in the `blocks` of `send` and `expect`, of 1 to 128 characters."""
    layers: Sequence[int]
    """The model's layers that belong to the group."""
    _: KW_ONLY
    window: int | None = None
    """The length of a sliding window. Only a request's last `window` tokens are moved."""
    state: bool = False
    """Whether a block holds one state for the whole request, such as Mamba's, instead of tokens.

    `k[layer]` is then `[blocks, heads, head_dim]`, and there is a `v` only if the group gives
    `v_head_dim`. The state lies in the block that the request's last token falls into. Such a
    group can have no `window`, `scales` or `mla`, and does not take them from the spec.
    """
    num_kv_heads: int | None = None
    """The number of KV heads of these layers, over all ranks."""
    head_dim: int | None = None
    """The width of one head of K in these layers."""
    v_head_dim: int | None = None
    """The width of one head of V in these layers, or 0 if they have no V."""
    block_size: int | None = None
    """The number of tokens in one of the group's blocks."""
    dtype: Any = None
    """The type of K and V in these layers."""
    layout: str | None = None
    """The order of the axes in one of the group's blocks."""
    scales: bool | None = None
    """Whether these layers have a scale for each token and head."""
    mla: bool | None = None
    """Whether these layers cache one MLA latent instead of K and V."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checks.text("a group's name", self.name, 1, 128))
        object.__setattr__(self, "layers", _layer_list(self.layers, MAX_LAYERS))
        _check_fields(self)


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
        """The shape of one block of a part."""
        heads, tokens, width = len(self.heads), self.block_size, self.width(part)
        scale = part.endswith("_scale")
        if self.state:
            return (heads, width)
        if self.layout == "packed" and not scale:
            x = 16 // ITEM_BYTES[self.dtype]
            return (heads, width // x, tokens, x) if part == "k" else (heads, width, tokens)
        if self.opaque:
            return (heads, tokens * width)
        outer = (tokens, heads) if self.layout == "NHD" else (heads, tokens)
        return ((tokens,) if self.mla else outer) + (() if scale else (width,))

    def rows(self, part: str) -> tuple[int, int]:
        """A block's rows for each head, and the items in a row. A row is the least that moves."""
        if not self.opaque:
            return self.block_size, self.width(part)
        return 1, self.width(part) * (1 if self.state else self.block_size)

    def block_bytes(self, part: str) -> int:
        rows, items = self.rows(part)
        return len(self.heads) * rows * items * ITEM_BYTES[self.part_dtype(part)]


def head_range(num_heads: int, tp_size: int, tp_rank: int) -> range:
    """The heads that a tensor-parallel rank holds. With more ranks than heads, ranks share one."""
    first = tp_rank * num_heads // tp_size
    return range(first, first + max(1, num_heads // tp_size))


@dataclass(frozen=True)
class CacheSpec:
    """What a model's KV cache looks like, and which part of it one rank holds.

    The specs of a sender and a receiver may differ in `block_size`, `layout`, `tp_size`, `tp_rank`
    and `layers`, and kvxfer converts between them. Any other difference in what a layer caches
    fails with the reason `mismatch`. A spec that contradicts itself raises ValueError.
    """

    num_layers: int
    """The number of layers of the whole model, over all pipeline stages."""
    num_kv_heads: int
    """The number of KV heads of the whole model, over all tensor-parallel ranks."""
    head_dim: int
    """The width of one head of K, and by default of V."""
    block_size: int
    """The number of tokens in one block."""
    dtype: Any
    """The type of K and V, as a name or a `torch.dtype`.

    It is `bfloat16`, `float16`, `float32`, `float8_e4m3fn` (or `fp8`), `float8_e5m2` or `uint8`.
    """
    layout: str = "NHD"
    """The order of the axes of each layer's tensors.

    `"NHD"` is `[blocks, tokens, heads, dim]` and `"HND"` is `[blocks, heads, tokens, dim]`, and
    kvxfer converts between the two. `"packed"` is the layout of that name in `paged_attention`.
    `"opaque:ANY-NAME"` is `[blocks, heads, ...]`, with contents that kvxfer does not interpret.
    These last two move a whole block of a head at a time, so the peer needs the same layout and
    block size.
    """
    scales: bool = False
    """Whether there are float32 `k_scale` and `v_scale`, shaped like `k` without its last axis."""
    tp_size: int = 1
    """The number of tensor-parallel ranks. It must divide `num_kv_heads`, or be a multiple of it.

    Each rank holds an equal run of consecutive heads. With more ranks than heads, consecutive
    ranks hold copies of the same head.
    """
    tp_rank: int = 0
    """This rank's index among the tensor-parallel ranks."""
    model: str = ""
    """A fingerprint of everything else that gives the bytes their meaning.

    Put the weights and any static fp8 scales into it. kvxfer only compares it with the peer's.
    """
    _: KW_ONLY
    v_head_dim: int | None = None
    """The width of one head of V where it differs from K's, or 0 if there is no V."""
    mla: bool = False
    """Whether a layer caches one MLA latent instead of K and V. It needs `num_kv_heads=1`.

    `k[layer]` is then `[blocks, tokens, head_dim]`, every rank holds all of it, and there is no V.
    """
    layers: Sequence[int] | None = None
    """The layers of this pipeline stage, in the order of the pool's tensors. None means all."""
    groups: Sequence[CacheGroup] = ()
    """Sets of layers that have block tables of their own. Each layer must be in exactly one.

    With groups, the `blocks` of `send` and `expect` is a dict from group name to block table.
    """

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        _check_fields(self)
        settle("tp_rank", checks.integer("tp_rank", self.tp_rank, 0, self.tp_size - 1))
        settle("groups", checks.sequence("groups", self.groups))
        for group in self.groups:
            checks.instance("each of groups", group, CacheGroup)
        if self.layers is not None:
            settle("layers", _layer_list(self.layers, self.num_layers))
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("two groups have one name")
        listed = sorted(layer for group in self.held_groups for layer in group.layers)
        if listed != sorted(self.held_layers):
            wrong = [layer for layer in self.held_layers if listed.count(layer) != 1]
            raise ValueError(f"each layer must be in exactly one group, unlike layer {wrong[0]}")

    @cached_property
    def held_layers(self) -> tuple[int, ...]:
        """The layers that this rank holds, in the order of its tensors."""
        return tuple(range(self.num_layers) if self.layers is None else self.layers)

    @cached_property
    def held_groups(self) -> tuple[Group, ...]:
        """The groups that this rank holds layers of, with every field filled in.

        A spec without `groups` has one, whose name is empty.
        """
        if not self.groups:
            return (self._settle(CacheGroup("all", self.held_layers))._replace(name=""),)
        return tuple(group for group in map(self._settle, self.groups) if group.layers)

    @cached_property
    def group_of(self) -> dict[int, Group]:
        """For each layer that this rank holds, its entry of `held_groups`."""
        return {layer: group for group in self.held_groups for layer in group.layers}

    @property
    def block_bytes(self) -> int:
        """The bytes of one block on this rank, summed over its layers, K, V and scales."""
        return sum(len(g.layers) * g.block_bytes(p) for g in self.held_groups for p in g.parts)

    def _settle(self, group: CacheGroup) -> Group:
        def pick(name: str, for_state: object = None) -> Any:
            value = getattr(group, name)
            if value is None:
                value = for_state if group.state and for_state is not None else getattr(self, name)
            return value

        heads = checks.integer("num_kv_heads", pick("num_kv_heads"), 1, MAX_HEADS)
        head_dim, block_size, window = pick("head_dim"), pick("block_size"), group.window
        dtype, layout = pick("dtype"), pick("layout", "HND")
        mla, scales = pick("mla", False), pick("scales", False)
        v_dim = 0 if mla else pick("v_head_dim", 0)
        v_dim = head_dim if v_dim is None else v_dim
        checks.choice("dtype", dtype, ITEM_BYTES)
        if not layout.startswith("opaque:"):
            checks.choice("layout", layout, ("NHD", "HND", "packed", "opaque:NAME"))
        if layout == "packed" and head_dim * ITEM_BYTES[dtype] % 16:
            raise ValueError(f"layout 'packed' needs heads of whole 16 bytes, not {head_dim} items")
        if mla and heads != 1:
            raise ValueError(f"mla needs num_kv_heads=1, not {heads}")
        if group.state and (scales or mla or window):
            raise ValueError(f"the state group {group.name!r} can have no scales, mla or window")
        if heads % self.tp_size and self.tp_size % heads:
            raise ValueError(f"tp_size={self.tp_size} cannot split num_kv_heads={heads} evenly")
        held = set(self.held_layers)
        return Group(
            name=group.name,
            layers=tuple(sorted(layer for layer in group.layers if layer in held)),
            heads=head_range(heads, self.tp_size, self.tp_rank),
            window=window,
            state=group.state,
            num_kv_heads=heads,
            head_dim=head_dim,
            v_head_dim=v_dim,
            block_size=block_size,
            dtype=dtype,
            layout=layout,
            scales=scales,
            mla=mla,
        )


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "num_layers": partial(checks.integer, low=1, high=MAX_LAYERS),
    "num_kv_heads": partial(checks.integer, low=1),
    "head_dim": partial(checks.integer, low=1),
    "v_head_dim": partial(checks.integer, low=0),
    "block_size": partial(checks.integer, low=1),
    "window": partial(checks.integer, low=1),
    "tp_size": partial(checks.integer, low=1, high=MAX_HEADS),
    "dtype": lambda name, dtype: checks.text(name, dtype_name(dtype)),
    "layout": checks.text,
    "model": checks.text,
    "scales": checks.flag,
    "mla": checks.flag,
    "state": checks.flag,
}


def _check_fields(made: CacheSpec | CacheGroup) -> None:
    """Give its fields built-in types. They all go to each peer, even those that no layer uses."""
    for field in fields(made):
        value = getattr(made, field.name)
        if field.name in _CHECKS and (value is not None or field.default is not None):
            object.__setattr__(made, field.name, _CHECKS[field.name](field.name, value))


def _layer_list(layers: Sequence[int], num_layers: int) -> tuple[int, ...]:
    given = checks.sequence("layers", layers)
    listed = tuple(checks.integer("a layer", layer, 0, num_layers - 1) for layer in given)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"layers must list at least one layer, and each once, not {listed}")
    return listed


def spec_to_dict(spec: CacheSpec) -> dict[str, Any]:
    """Return a spec as plain data, for msgpack or JSON."""
    data = {field.name: getattr(spec, field.name) for field in fields(spec)}
    return data | {"groups": [dict(vars(group)) for group in spec.groups]}


def spec_from_dict(data: dict[str, Any]) -> CacheSpec:
    """Undo `spec_to_dict`, passing over fields that a later release added."""

    def known(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
        return {field.name: values[field.name] for field in fields(kind) if field.name in values}

    groups = [CacheGroup(**known(CacheGroup, group)) for group in data.get("groups", ())]
    return CacheSpec(**known(CacheSpec, data | {"groups": groups}))
