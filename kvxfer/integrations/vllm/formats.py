"""How one layer's cache is kept, and how finely kvxfer may cut it.

vLLM shows each layer as [blocks, heads, tokens, content]. The strides give the order of those axes,
but the attention back end decides what a block really holds. So a block is cut only as finely as
its back end is known to allow.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from kvxfer import StatePart
from kvxfer.cache.group import ITEM_BYTES
from kvxfer.cache.spec import dtype_name

# A row is one token of one head, as the shape says: K then V, or MLA's latent.
_BY_TOKEN_AT_FIRST = frozenset(
    {"FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"}
    | {"CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"}
)
BY_TOKEN = _BY_TOKEN_AT_FIRST | {"FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV"}
# Heads lie where the strides say, but not the tokens within one.
BY_HEAD = frozenset({"CPU_ATTN"})


@dataclass(frozen=True, kw_only=True)
class Format:
    backend: str
    block_size: int
    shape: tuple[int, int, int]
    """A block's heads, rows, and bytes in a row, on this rank."""
    padding: int = 0
    """Unused bytes after a block."""
    shards: int = 1
    """How many different parts the tensor-parallel ranks hold."""
    packing: str = ""
    """Names whatever makes a row other than one token's plain values: block scales, say."""
    table: int = 0
    """Which of a request's block tables it uses."""
    window: int | None = None
    state: bool = False
    state_parts: tuple[StatePart, ...] = ()
    """In bytes. A state that has none can only move whole."""
    state_kind: str = ""
    """What else two states must have in common, whatever the ranks."""
    k_width: int = 0
    """The items of a row that come before V. 0 if it has no V."""
    fp8: str = ""
    """The type of the numbers, if the tensor shows them as bytes."""
    cp_size: int = 1
    draft: bool = False
    shards_at_first: int | None = None
    """`shards` as a peer of protocol version 1 counts them, if that may differ."""

    @property
    def by_token(self) -> bool:
        return self.backend in BY_TOKEN and not (self.packing or self.state)


class Described(NamedTuple):
    """A layer as kvxfer takes it."""

    k: torch.Tensor
    v: torch.Tensor | None
    fields: dict[str, Any]
    """Those of its CacheGroup that depend on how it is cut."""


def describe(form: Format, tensor: torch.Tensor, joined: int, tp_size: int) -> Described:
    """Every `joined` blocks of the tensor are one in the block table."""
    if form.state_parts:
        last = form.state_parts[-1]
        assert last.offset is not None
        end = last.offset + max(last.num_heads // tp_size, 1) * last.head_dim
        states = tensor.view(torch.uint8)[:, 0, 0, :end]
        return Described(states, None, {"state_parts": form.state_parts})
    if not form.by_token or dtype_name(tensor.dtype) not in ITEM_BYTES:
        return _by_block(form, tensor, joined, tp_size)
    rows, _, fields = _by_token(form, tensor.view(getattr(torch, form.fp8)) if form.fp8 else tensor)
    fields |= {"split": joined}
    if not form.k_width:
        return Described(rows, None, fields)
    k, v = rows[..., : form.k_width], rows[..., form.k_width :]
    return Described(k, v, fields | {"head_dim": k.shape[3], "v_head_dim": v.shape[3]})


def describe_at_first(form: Format, tensor: torch.Tensor, joined: int, tp_size: int) -> Described:
    """As a peer of protocol version 1 describes the layer. This must never change."""
    form = replace(form, shards=form.shards_at_first or form.shards)
    known = form.by_token and form.backend in _BY_TOKEN_AT_FIRST and joined == 1
    if known and dtype_name(tensor.dtype) in ITEM_BYTES:
        return _by_token(form, tensor)
    return _by_block(form, tensor, joined, tp_size)


def _heads_outside(tensor: torch.Tensor) -> bool:
    return tensor.shape[1] == 1 or tensor.stride(1) > tensor.stride(2)


def _by_token(form: Format, tensor: torch.Tensor) -> Described:
    fields = {
        "layout": "HND" if _heads_outside(tensor) else "NHD",
        "num_kv_heads": form.shape[0] * form.shards,
        "head_dim": tensor.shape[3],
        "dtype": dtype_name(tensor.dtype),
    }
    return Described(tensor if _heads_outside(tensor) else tensor.transpose(1, 2), None, fields)


def _by_block(form: Format, tensor: torch.Tensor, joined: int, tp_size: int) -> Described:
    dtype, heads_outside = dtype_name(tensor.dtype), _heads_outside(tensor)
    known = not form.packing and not form.state and joined == 1
    raw = tensor.view(torch.uint8)
    tokens = 1 if form.state else form.block_size * joined * tensor.shape[2] // form.shape[1]
    kind = " ".join(filter(None, [f"opaque:{form.backend}", dtype, form.packing]))
    if known and form.backend in BY_HEAD and heads_outside:
        pieces = raw
    else:
        # Nothing may be assumed, not even that another tp_size would cut between heads.
        shape = "x".join(map(str, (joined, *raw.shape[1:])))
        kind += f" {shape} {'HN' if heads_outside else 'NH'} shards={form.shards}"
        pieces = torch.unflatten(raw if heads_outside else raw.transpose(1, 2), 0, (-1, joined))
        if pieces[0, 0].is_contiguous():
            # Padding moves too: between joined blocks, and to give each token whole bytes.
            width = (joined - 1) * pieces.stride(1) + pieces[0, 0].numel()
            width += min(-width % tokens, form.padding * tensor.shape[2] // form.shape[1])
            pieces = pieces.as_strided((len(pieces), 1, width), (pieces.stride(0), width, 1))
        elif joined == 1 and heads_outside and form.shards == tp_size:
            pieces = raw
        else:
            raise ValueError(
                f"the blocks of {form.backend}, with strides {tensor.stride()}, cannot move whole: "
                "set VLLM_KV_CACHE_LAYOUT=LBHNC"
            )
    pieces = pieces.view(*pieces.shape[:2], -1)
    if pieces.shape[2] % tokens:
        raise ValueError(
            f"a block of {form.backend} has {pieces.shape[2]} bytes, "
            f"which its {tokens} tokens do not divide"
        )
    fields = {
        "layout": kind,
        "num_kv_heads": pieces.shape[1] * form.shards,
        "head_dim": pieces.shape[2] // tokens,
        "dtype": "uint8",
    }
    return Described(pieces, None, fields)
