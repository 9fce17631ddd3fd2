"""Each cell of the table of model families is what the vLLM connector makes of such a cache."""

from dataclasses import replace

import pytest
import torch

from kvxfer import StatePart, StaticScales, TransferError
from kvxfer.integrations.vllm.formats import Format
from kvxfer.integrations.vllm.layout import Layout
from kvxfer.plan.layout_map import LayoutMap
from tests.docs.pages import rows, section

HEADER, _, *TABLE = rows(section("shapes.md", "Model families"))
CHANGES = {
    "TP": [{"tp_size": 1}, {"tp_size": 8}],
    "PP": [{"stage": slice(1)}],
    "CP": [{"cp_size": 2}],
    "block size": [{"block": 32}],
    "into fp8": [{"fp8": "float8_e4m3fn"}, {"fp8": "float8_e5m2"}],
}


def attention(backend, heads, k=32, v=32, window=None, packing=""):
    def layer(tp_size, cp_size, block, fp8):
        dtype, own = torch.uint8 if fp8 else torch.bfloat16, max(heads // tp_size, 1)
        tensor = torch.zeros(4, own, block, k + v, dtype=dtype)
        form = Format(backend=backend, block_size=block, shape=(own, block, tensor[0, 0, 0].nbytes))
        form = replace(form, shards=min(heads, tp_size), packing=packing, window=window, fp8=fp8)
        return replace(form, k_width=k if v else 0, cp_size=1 if window else cp_size), tensor

    return layer


def state(in_parts):
    def layer(tp_size, cp_size, block, fp8):
        size = 1024 // tp_size
        parts = StatePart(8, 16), StatePart(1, 8), StatePart(8, 64, offset=128 // tp_size + 8)
        form = Format(backend="STATE", block_size=block, shape=(1, 1, size), shards=tp_size)
        form = replace(form, state=True, state_parts=parts if in_parts else ())
        return form, torch.zeros(4, 1, 1, size, dtype=torch.int8)

    return layer


FULL = attention("FLASH_ATTN", 2)
FAMILIES = {
    "full attention": [FULL, FULL],
    "sliding windows": [attention("TRITON_ATTN", 1, 64, 64), attention("TRITON_ATTN", 2, window=9)],
    "K and V of unequal": [attention(f"{name}_ATTN_DIFFKV", 2, 48) for name in ("FLASH", "TRITON")],
    "MLA": [attention("FLASHMLA", 1, 72, 0)] * 2,
    "Mamba-2": [FULL, state(in_parts=True)],
    "hybrids with other": [FULL, state(in_parts=False)],
    "sparse MLA": [attention("FLASHMLA_SPARSE", 1, 72, 0), attention("INDEXER", 1, 16, 0)],
    "packed caches": [attention("FLASHINFER", 2, packing="NVFP4")] * 2,
    "the CPU": [attention("CPU_ATTN", 2)] * 2,
}


def pool(layers, tp_size=4, cp_size=1, block=16, fp8="", stage=slice(None)):
    made = {f"layers.{n}": layer(tp_size, cp_size, block, fp8) for n, layer in enumerate(layers)}
    formats = {name: replace(form, table=n) for n, (name, (form, _)) in enumerate(made.items())}
    tensors = {name: made[name][1] for name in list(made)[stage]}
    quantize = dict.fromkeys(made, StaticScales()) if fp8 else None
    layout = Layout(formats, tensors, 4, model="m", tp_size=tp_size, quantize=quantize)
    return layout.cache.memory.placement


def converts(layers, changes):
    try:
        return all(LayoutMap(pool(layers), pool(layers, **change)).overlaps for change in changes)
    except TransferError:
        return False


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_row(family):
    (row,) = (row for row in TABLE if row[0].startswith(family))
    found = ["yes" if converts(FAMILIES[family], CHANGES[name]) else "no" for name in HEADER[2:]]
    said = ["yes" if cell == "not in vLLM" else cell for cell in row[2:]]  # kvxfer could
    assert said == found and converts(FAMILIES[family], [{}])


def test_no_row_or_column_is_left_out():
    assert len(TABLE) == len(FAMILIES) and HEADER[2:] == list(CHANGES)
