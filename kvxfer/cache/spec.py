"""What a cache means, in the model's coordinates: group, layer, part, head and token."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, fields
from functools import cached_property, partial
from typing import Any

from kvxfer.cache.group import FP8, ITEM_BYTES, Context, Group, HeldPart, head_range
from kvxfer.util import checks
from kvxfer.util.limits import MAX_TOKENS

_DTYPE_ALIASES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
PARTS = ("k", "v", "k_scale", "v_scale")
MAX_LAYERS = 4096
MAX_HEADS = 1024
_MOST_DRAFT_LAYERS = 256  # as a peer's spec may have these beyond our own layers
_MOST_STATE_PARTS, _MOST_STATE_HEADS = 64, 8 * MAX_HEADS


def dtype_name(dtype: object) -> str:
    """Return the plain name of a dtype given by name, or as torch or numpy has it."""
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


@dataclass(frozen=True)
class StatePart:
    """A run of a state's items, which the tensor-parallel ranks divide in a way of its own.

    List the parts in `CacheGroup.state_parts`.
    """

    num_heads: int
    """The part's heads, over all ranks. They are divided as KV heads are.

    With more ranks than heads, ranks hold copies. So every rank has all of a part with one head.
    """
    head_dim: int
    """The items in one head."""
    _: KW_ONLY
    offset: int | None = None
    """The item of this rank's state at which the part starts. None means right after the last."""

    def __post_init__(self) -> None:
        _check_fields(self)


@dataclass(frozen=True)
class StaticScales:
    """The scales of one layer's fp8 cache, which holds each value divided by its scale.

    Each is a positive number, or a sequence with one for each KV head of the whole model.
    """

    k: float | Sequence[float] = 1.0
    """The scale of K, or of an MLA latent."""
    v: float | Sequence[float] = 1.0
    """The scale of V."""

    def __post_init__(self) -> None:
        for name, given in (("k", checks.plain(self.k)), ("v", checks.plain(self.v))):
            by_head = hasattr(given, "__len__") and not isinstance(given, str | bytes)
            scales = tuple(map(_scale, given)) if by_head else _scale(given)
            object.__setattr__(self, name, scales)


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
    cp_size: int | None = None
    """The number of ranks that divide these layers' tokens. A state is never divided so.

    If it differs from the spec's, every pipeline stage must list the group, with all its layers.
    """
    split: int = 1
    """The number of blocks into which the tensors cut each block of the table.

    Block `n` is then the tensors' blocks from `n * split` on, of `block_size / split` tokens each.
    It needs the layout `NHD` or `HND`.
    """
    state_parts: Sequence[StatePart] = ()
    """The parts that lie side by side in a state, such as those of a convolution's.

    `k[layer]` is then `[blocks, items]`, up to the end of the last part, and there is no `v`. The
    parts take the place of `num_kv_heads` and `head_dim`. There may be up to 64.
    """

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", checks.text("a group's name", self.name, 1, 128))
        object.__setattr__(self, "layers", _layer_list(self.layers, MAX_LAYERS))
        _check_fields(self)
        parts = _instances("state_parts", self.state_parts, StatePart)
        object.__setattr__(self, "state_parts", parts)
        heads = sum(part.num_heads for part in parts)
        if len(parts) > _MOST_STATE_PARTS or heads > _MOST_STATE_HEADS:
            most = f"{_MOST_STATE_PARTS} parts, with {_MOST_STATE_HEADS} heads in all"
            raise ValueError(f"a state may have {most}, not {len(parts)} with {heads}")
        if parts and (not self.state or self.num_kv_heads or self.head_dim or self.v_head_dim):
            raise ValueError("state_parts needs state=True, and no num_kv_heads or head_dim")


@dataclass(frozen=True)
class CacheSpec:
    """What a model's KV cache looks like, and which part of it one rank holds.

    The specs of a sender and a receiver may differ in `block_size`, `layout`, `tp_size`, `tp_rank`,
    `cp_size`, `cp_interleave` and `layers`, and kvxfer converts between them. `draft_layers` and
    `quantize` allow two more differences. Any other difference in what a layer caches fails with
    the reason `mismatch`. A spec that contradicts itself raises ValueError.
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
    ranks hold copies of the same head. With `cp_size`, all this holds for `tp_size / cp_size`.
    """
    tp_rank: int = 0
    """This rank's index among the tensor-parallel ranks."""
    model: str = ""
    """A fingerprint of everything else that gives the bytes their meaning.

    Put the weights into it, and any fp8 scales that are not in `static_scales`.
    kvxfer only compares it with the peer's.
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
    cp_size: int = 1
    """The number of context-parallel ranks, which hold the same heads but different tokens.

    They are consecutive ranks of `tp_size`, which it must divide. A rank holds token `t` if
    `t // cp_interleave % cp_size` is `tp_rank % cp_size`. It keeps its tokens in order, with no
    gap, so its block table is shorter. All counts of tokens remain those of the whole request.
    """
    cp_interleave: int = 1
    """How many consecutive tokens a context-parallel rank holds, before the next rank's begin."""
    draft_layers: int = 0
    """How many of the last of `num_layers` belong to a draft model, for speculative decoding.

    There may be 256. If only one side has any, they are passed over, but each rank of a receiver
    must then hold some other layer.
    """
    static_scales: Sequence[StaticScales] | None = None
    """The scales of each of the model's layers, of which only those in fp8 count. None means 1.

    Two fp8 caches must have the same scales.
    """
    quantize: bool = False
    """Whether a receiver's fp8 layers accept `bfloat16` and `float16`.

    Those layers need the layout `NHD` or `HND`, and no `scales`. Each value is divided by its
    static scale in float32, and rounded to the nearest fp8 number, or at a tie to the even one.
    What is too large becomes the largest finite number.
    """

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        _check_fields(self)
        settle("tp_rank", checks.integer("tp_rank", self.tp_rank, 0, self.tp_size - 1))
        settle("groups", _instances("groups", self.groups, CacheGroup))
        most = min(self.num_layers - 1, _MOST_DRAFT_LAYERS)
        settle("draft_layers", checks.integer("draft_layers", self.draft_layers, 0, most))
        if self.layers is not None:
            settle("layers", _layer_list(self.layers, self.num_layers))
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("two groups have one name")
        listed = sorted(layer for group in self.held_groups for layer in group.layers)
        if listed != sorted(self.held_layers):
            wrong = [layer for layer in self.held_layers if listed.count(layer) != 1]
            raise ValueError(f"each layer must be in exactly one group, unlike layer {wrong[0]}")
        if self.static_scales is not None:
            settle("static_scales", _instances("static_scales", self.static_scales, StaticScales))
            self._check_scales(self.static_scales)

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
        return sum(len(group.layers) * group.entry_bytes for group in self.held_groups)

    def _check_scales(self, listed: Sequence[StaticScales]) -> None:
        if len(listed) != self.num_layers:
            raise ValueError(f"static_scales has {len(listed)} layers, not {self.num_layers}")
        for layer, group in self.group_of.items():
            for scales in (listed[layer].k, listed[layer].v) if group.dtype in FP8 else ():
                if isinstance(scales, tuple) and len(scales) != group.num_kv_heads:
                    counts = f"{len(scales)} heads, not {group.num_kv_heads}"
                    raise ValueError(f"static_scales[{layer}] has {counts}")

    def _settle(self, group: CacheGroup) -> Group:
        def pick(name: str, for_state: object = None) -> Any:
            value = getattr(group, name)
            if value is None:
                value = for_state if group.state and for_state is not None else getattr(self, name)
            return value

        parts = self._hold(group.state_parts)
        heads = 1 if parts else checks.integer("num_kv_heads", pick("num_kv_heads"), 1, MAX_HEADS)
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
        if group.state and (group.cp_size or 1) > 1:
            raise ValueError(f"the state group {group.name!r} can have no cp_size")
        cp_size = pick("cp_size", 1)
        if self.tp_size % cp_size:
            raise ValueError(f"cp_size={cp_size} must divide tp_size={self.tp_size}")
        self._check_even("num_kv_heads", heads, cp_size)
        if group.split > 1 and (group.state or layout not in ("NHD", "HND")):
            raise ValueError(
                f"the group {group.name!r} can have no split, as its blocks move whole"
            )
        if block_size % group.split:
            raise ValueError(f"split={group.split} must divide block_size={block_size}")
        rank, cp_rank = divmod(self.tp_rank, cp_size)
        held = set(self.held_layers)
        return Group(
            name=group.name,
            layers=tuple(sorted(layer for layer in group.layers if layer in held)),
            heads=head_range(heads, self.tp_size // cp_size, rank),
            window=window,
            state=group.state,
            num_kv_heads=heads,
            head_dim=parts[-1].end if parts else head_dim,
            v_head_dim=v_dim,
            block_size=block_size,
            dtype=dtype,
            layout=layout,
            scales=scales,
            mla=mla,
            context=Context(cp_size, cp_rank, self.cp_interleave) if cp_size > 1 else Context(),
            split=group.split,
            state_parts=parts,
        )

    def _hold(self, parts: Sequence[StatePart]) -> tuple[HeldPart, ...]:
        held: list[HeldPart] = []
        for part in parts:
            self._check_even("a state part's num_heads", part.num_heads)
            end = held[-1].end if held else 0
            if (offset := end if part.offset is None else part.offset) < end:
                raise ValueError(f"a state part starts at {offset}, but the last ends at {end}")
            heads = head_range(part.num_heads, self.tp_size, self.tp_rank)
            held.append(HeldPart(part.num_heads, part.head_dim, heads, offset))
        return tuple(held)

    def _check_even(self, name: str, heads: int, cp_size: int = 1) -> None:
        if heads % (ranks := self.tp_size // cp_size) and ranks % heads:
            ranks_are = f"tp_size={self.tp_size}" + f" with cp_size={cp_size}" * (cp_size > 1)
            raise ValueError(f"{ranks_are} cannot split {name}={heads} evenly")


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
    "quantize": checks.flag,
    "cp_size": partial(checks.integer, low=1, high=MAX_HEADS),
    "cp_interleave": partial(checks.integer, low=1, high=MAX_TOKENS),
    "split": partial(checks.integer, low=1),
    "num_heads": partial(checks.integer, low=1, high=MAX_HEADS),
    "offset": partial(checks.integer, low=0),
}


def _check_fields(made: CacheSpec | CacheGroup | StatePart) -> None:
    """Give its fields built-in types. They all go to each peer, even those that no layer uses."""
    for field in fields(made):
        value = getattr(made, field.name)
        if field.name in _CHECKS and (value is not None or field.default is not None):
            object.__setattr__(made, field.name, _CHECKS[field.name](field.name, value))


def _instances(name: str, values: Any, kind: type) -> tuple[Any, ...]:
    listed = checks.sequence(name, values)
    for value in listed:
        checks.instance(f"each of {name}", value, kind)
    return listed


def _scale(value: Any) -> float:
    """As a float32, which is what engines divide by."""
    value = checks.plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ValueError(f"a static scale must be a number from 1e-30 to 1e30, not {value!r:.80}")
    return float(struct.unpack("f", struct.pack("f", value))[0])


def _layer_list(layers: Sequence[int], num_layers: int) -> tuple[int, ...]:
    given = checks.sequence("layers", layers)
    listed = tuple(checks.integer("a layer", layer, 0, num_layers - 1) for layer in given)
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"layers must list at least one layer, and each once, not {listed}")
    return listed


def spec_to_dict(spec: CacheSpec) -> dict[str, Any]:
    """Return a spec as plain data, for msgpack or JSON."""
    return asdict(spec)


def spec_from_dict(data: dict[str, Any]) -> CacheSpec:
    """Undo `spec_to_dict`, passing over fields that a later release added."""
    nested = {"groups": CacheGroup, "state_parts": StatePart, "static_scales": StaticScales}

    def make(kind: Any, values: dict[str, Any]) -> Any:
        known = {field.name: values[field.name] for field in fields(kind) if field.name in values}
        for name in known.keys() & nested:
            if known[name] is not None:
                known[name] = [make(nested[name], each) for each in known[name]]
        return kind(**known)

    spec: CacheSpec = make(CacheSpec, data)
    return spec
