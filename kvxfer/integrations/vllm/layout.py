"""vLLM's cache tensors and block tables, in kvxfer's terms."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from kvxfer import CacheGroup, CacheSpec, KVCache, StaticScales
from kvxfer.cache.versions import described_twice
from kvxfer.integrations.common.digests import digest
from kvxfer.integrations.vllm.drafts import by_drafts
from kvxfer.integrations.vllm.formats import Described, Format, describe, describe_at_first
from kvxfer.integrations.vllm.step import Tables
from kvxfer.plan.segments import moved_tokens

NULL_BLOCK = 0
# A state's table has one entry whatever the request's length, which suits any two engines.
_STATE_BLOCK = 2**30


class _Table(NamedTuple):
    group: str
    format: Format
    split: int


class Layout:
    """One worker's cache.

    `formats` has every pipeline stage's layers, and `tensors` at least this worker's own.
    `tp_size` counts context-parallel ranks too, as a CacheSpec's does.
    With `quantize`, which has the scales of the fp8 layers, those accept a 16-bit cache.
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
        cp_interleave: int = 1,
        quantize: Mapping[str, StaticScales] | None = None,
    ) -> None:
        in_order = sorted(formats, key=_natural)
        names = sorted(in_order, key=lambda name: formats[name].draft)
        drafts = sum(form.draft for form in formats.values())
        self.layers = {name: number for number, name in enumerate(names) if name in tensors}
        """The number of each layer that this worker holds."""
        # A back end may split vLLM's blocks into smaller ones. If all layers are split alike, our
        # block tables list the small ones.
        splits = {name: formats[name].shape[1] // tensors[name].shape[2] for name in self.layers}
        split = max(splits.values()) if len(set(splits.values())) == 1 else 1
        for name in self.layers:
            if formats[name].cp_size > 1 and (size := tensors[name].shape[2]) % cp_interleave:
                raise ValueError(f"--cp-kv-cache-interleave-size must divide {size}")
        distinct = dict.fromkeys(formats[name] for name in names)
        tables = {form: _Table(f"{form.table}.{n}", form, split) for n, form in enumerate(distinct)}
        held = {formats[name] for name in self.layers}
        self._tables = [table for form, table in tables.items() if form in held]

        names_digest = hashlib.sha256(" ".join(in_order).encode()).hexdigest()[:8]
        kinds = [(name, formats[name].state_kind) for name in names]
        self.contents = by_drafts(
            {"name and state": digest(kinds[: len(names) - drafts], 8)},
            {"name and state": digest(kinds, 8)} if drafts else None,
        ) | {"name": names_digest}
        """What the specs do not say of the layers."""

        def wrap(
            numbered: Sequence[str],
            how: Callable[[Format, torch.Tensor, int, int], Described],
            **fields: Any,
        ) -> KVCache:
            views = {
                name: how(
                    formats[name], tensors[name][: num_blocks * count], count // split, tp_size
                )
                for name, count in splits.items()
            }
            groups = []
            for form, table in tables.items():
                numbers = [number for number, name in enumerate(numbered) if formats[name] == form]
                group = CacheGroup(table.group, numbers, cp_size=form.cp_size)
                if own := [name for name in views if formats[name] == form]:
                    size = _STATE_BLOCK if form.state else form.block_size // split
                    group = replace(group, window=form.window, state=form.state, block_size=size)
                    group = replace(group, **views[own[0]].fields)
                groups.append(group)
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
                model=f"{model} layers={names_digest}",
                layers=list(map(numbered.index, views)),
                groups=groups,
                **fields,
            )
            return KVCache.wrap(spec, [v.k for v in views.values()], [v.v for v in views.values()])

        scales = quantize and [quantize.get(name, StaticScales()) for name in names]
        self.cache = wrap(
            names,
            describe,
            cp_interleave=cp_interleave,
            draft_layers=drafts,
            quantize=quantize is not None,
            static_scales=scales or None,
        )
        if all(form.cp_size == 1 for form in formats.values()):
            with suppress(ValueError):  # such a peer could not have started with this cache
                self.cache = described_twice(self.cache, wrap(in_order, describe_at_first))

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


def _natural(name: str) -> list[Any]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
