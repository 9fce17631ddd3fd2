"""Whether one spec can feed another, and with which scales if it must be narrowed."""

from kvxfer.cache.group import FP8, Group
from kvxfer.cache.spec import CacheSpec
from kvxfer.errors import TransferError

_MUST_MATCH = ("state", "mla", "num_kv_heads", "head_dim", "v_head_dim", "scales", "window")
_WIDE = ("bfloat16", "float16")


def check_convertible(src: CacheSpec, dst: CacheSpec, by_content: bool = False) -> None:
    """Raise a `mismatch` that names the field and both values, unless `src` can feed `dst`."""
    if not by_content:
        _compare("model", src.model, dst.model)
    if src.draft_layers or dst.draft_layers:
        ours, theirs = (spec.num_layers - spec.draft_layers for spec in (src, dst))
        _compare("num_layers without draft_layers", ours, theirs)
        if src.draft_layers and dst.draft_layers:
            _compare("draft_layers", src.draft_layers, dst.draft_layers)
    else:
        _compare("num_layers", src.num_layers, dst.num_layers)
    if min(dst.held_layers) >= src.num_layers:  # it would wait for an offer that nobody makes
        _compare("draft_layers", 0, dst.draft_layers, ", which holds no other layers")
    for (a, b), layers in group_pairs(src, dst).items():
        where = f" of layer {layers[0]}" if a.name or b.name else ""
        _check_groups(a, b, where, dst.quantize)
        if a.dtype in FP8 and not by_content and (src.static_scales or dst.static_scales):
            _check_scales(src, dst, a, layers)


def group_pairs(src: CacheSpec, dst: CacheSpec) -> dict[tuple[Group, Group], list[int]]:
    """The layers that both ranks hold, by their groups."""
    pairs: dict[tuple[Group, Group], list[int]] = {}
    for layer in sorted(src.group_of.keys() & dst.group_of.keys()):
        pairs.setdefault((src.group_of[layer], dst.group_of[layer]), []).append(layer)
    return pairs


def static_scale(spec: CacheSpec, layer: int, part: str, head: int) -> float:
    scales = getattr(spec.static_scales[layer], part) if spec.static_scales else 1.0
    return float(scales[head] if isinstance(scales, tuple) else scales)


def _check_groups(a: Group, b: Group, where: str, quantize: bool) -> None:
    if a.state_parts or b.state_parts:
        ours, theirs = ([part[:2] for part in group.state_parts] for group in (a, b))
        _compare(f"state_parts{where}, as (num_heads, head_dim),", ours, theirs)
    else:
        for field in _MUST_MATCH:
            _compare(field + where, getattr(a, field), getattr(b, field))
    if not (a.dtype in _WIDE and b.dtype in FP8):
        _compare(f"dtype{where}", a.dtype, b.dtype)
    elif a.opaque or b.opaque or a.scales:
        hint = ", and nothing converts with `scales` or an opaque layout"
        _compare(f"dtype{where}", a.dtype, b.dtype, hint)
    elif not quantize:
        _compare(f"dtype{where}", a.dtype, b.dtype, ", which converts only with `quantize`")
    if (a.opaque or b.opaque) and not a.state:
        _compare(f"layout{where}", a.layout, b.layout)
        where += " of an opaque layout"
        _compare(f"block_size{where}", a.block_size, b.block_size)
        _compare(f"cp_size{where}", a.context.size, b.context.size)
        _compare(f"cp_interleave{where}", a.context.interleave, b.context.interleave)


def _check_scales(src: CacheSpec, dst: CacheSpec, group: Group, layers: list[int]) -> None:
    for layer in layers:
        for part in ("k", "v")[: 1 + bool(group.v_head_dim)]:
            for head in range(group.num_kv_heads):
                ours, theirs = (static_scale(spec, layer, part, head) for spec in (src, dst))
                _compare(f"static_scales[{layer}].{part} of head {head}", ours, theirs)


def _compare(field: str, ours: object, theirs: object, hint: str = "") -> None:
    if ours != theirs:
        message = f"{field} is {ours!r} at the sender and {theirs!r} at the receiver{hint}"
        raise TransferError("mismatch", message)
