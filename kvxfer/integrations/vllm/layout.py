"""vLLM's cache tensors and block tables, in kvxfer's terms.

vLLM shows each layer as [blocks, heads, tokens, content]. The strides give the order of those axes,
but the attention back end decides what a block really holds. So a block is cut only as finely as
its back end is known to allow.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from kvxfer import CacheGroup, CacheSpec, KVCache
from kvxfer.cache.group import ITEM_BYTES
from kvxfer.cache.spec import dtype_name
from kvxfer.integrations.vllm.step import Tables
from kvxfer.plan.segments import moved_tokens

# A row is one token of one head, as the shape says: K then V, or MLA's latent.
BY_TOKEN = frozenset(
    {"FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"}
    | {"CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"}
)
# Heads lie where the strides say, but not the tokens within one.
BY_HEAD = frozenset({"CPU_ATTN"})
NULL_BLOCK = 0
# A state's table has one entry whatever the request's length, which suits any two engines.
_STATE_BLOCK = 2**30


@dataclass(frozen=True, kw_only=True)
class Format:
    """How one layer's cache is kept."""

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


class _Table(NamedTuple):
    group: str
    format: Format
    split: int


class Layout:
    """One worker's cache.

    `formats` has every pipeline stage's layers, and `tensors` at least this worker's own.
    """

    def __init__(
        self,
        formats: Mapping[str, Format],
        tensors: Mapping[str, torch.Tensor],
        num_blocks: int,
        *,
        model: str,
        tp_size: int = 1,
        tp_rank: int = 0,
    ) -> None:
        names = sorted(formats, key=_natural)
        self.layers = {name: number for number, name in enumerate(names) if name in tensors}
        """The number of each layer that this worker holds."""
        # A back end may split vLLM's blocks into smaller ones. A KVCache has one count of blocks,
        # so we can address the small ones only if all layers are split alike.
        splits = {name: formats[name].shape[1] // tensors[name].shape[2] for name in self.layers}
        split = max(splits.values()) if len(set(splits.values())) == 1 else 1

        groups, views = [], {}
        self._tables: list[_Table] = []
        for index, form in enumerate(dict.fromkeys(formats[name] for name in names)):
            numbers = [number for number, name in enumerate(names) if formats[name] == form]
            held = [name for name in self.layers if formats[name] == form]
            if not held:
                continue
            for name in held:
                blocks = tensors[name][: num_blocks * splits[name]]
                views[name], fields = _view(form, blocks, splits[name] // split, tp_size)
            group = CacheGroup(
                f"{form.table}.{index}",
                numbers,
                window=form.window,
                state=form.state,
                block_size=_STATE_BLOCK if form.state else form.block_size // split,
            )
            groups.append(replace(group, **fields))
            self._tables.append(_Table(group.name, form, split))

        self.names_digest = hashlib.sha256(" ".join(names).encode()).hexdigest()[:8]
        spec = CacheSpec(
            len(names),
            # The groups state their own geometry.
            num_kv_heads=1,
            head_dim=1,
            v_head_dim=0,
            block_size=1,
            dtype="uint8",
            tp_size=tp_size,
            tp_rank=tp_rank,
            model=f"{model} layers={self.names_digest}",
            layers=list(self.layers.values()),
            groups=groups,
        )
        self.cache = KVCache.wrap(spec, k=[views[name] for name in self.layers])

    def blocks(self, tables: Tables, num_tokens: int) -> dict[str, Any]:
        """Return the `blocks` of a send or an expect, as arrays.

        vLLM's null block becomes -1, so that a transfer which would touch it is refused.
        """
        blocks = {}
        for group, form, split in self._tables:
            ids = np.array(tables[form.table], dtype=np.int64)
            if form.state:
                # Mamba's table follows the tokens, and may end in scratch blocks. A ring has one.
                last = min((num_tokens - 1) // form.block_size, len(ids) - 1)
                ids = ids[last : last + 1]
            ids[ids == NULL_BLOCK] = -1
            if split > 1:
                ids = np.maximum(ids[:, None] * split + np.arange(split), -1).ravel()
            blocks[group] = ids
        return blocks

    def partial_blocks(self, num_tokens: int, skip: int, exact: bool) -> set[tuple[int, int]]:
        """Return the table and entry of each block whose first rows a load leaves out.

        exact: windows came without the rows before them. Otherwise they began with a block as
        kvxfer sees it, which is smaller than vLLM's if the back end splits that.
        """
        found = set()
        for group, (_, form, _) in zip(self.cache.spec.held_groups, self._tables, strict=True):
            first = moved_tokens(group, num_tokens, skip, whole=not exact).start
            if form.window and first % form.block_size:
                found.add((form.table, first // form.block_size))
        return found


def _view(
    form: Format, tensor: torch.Tensor, joined: int, tp_size: int
) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return a layer's tensor as kvxfer takes it, and the fields of its group.

    Every `joined` blocks of the tensor become one.
    """
    dtype, heads = dtype_name(tensor.dtype), form.shape[0]
    heads_outside = heads == 1 or tensor.stride(1) > tensor.stride(2)
    known = not form.packing and not form.state and joined == 1
    if known and form.backend in BY_TOKEN and dtype in ITEM_BYTES:
        # K and V stay side by side, as one part: half as many pieces, each twice as long.
        return tensor if heads_outside else tensor.transpose(1, 2), {
            "layout": "HND" if heads_outside else "NHD",
            "num_kv_heads": heads * form.shards,
            "head_dim": tensor.shape[3],
            "dtype": dtype,
        }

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
    return pieces, {
        "layout": kind,
        "num_kv_heads": pieces.shape[1] * form.shards,
        "head_dim": pieces.shape[2] // tokens,
        "dtype": "uint8",
    }


def _natural(name: str) -> list[Any]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
