import re

import numpy as np
import pytest
import torch

from kvxfer import kernels


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def index(*shape):
    return torch.zeros(shape, dtype=torch.int32)


ROWS = {"k": half(3, 2, 16), "v": half(3, 2, 16)}
SLOTS = {"k_cache": half(8, 2, 16), "v_cache": half(8, 2, 16), "indices": index(3) - 1}
PAGES = {"kv_indptr": index(2), "kv_last_page_len": index(1)}
PLACES = {"batch_indices": index(3) - 1, "positions": index(3), "kv_indices": index(1), **PAGES}
ROPE = {"q": half(3, 4, 16), "cos_sin_cache": torch.zeros(5, 8), "positions": index(3)}
GOOD = {
    kernels.store_cache: ROWS | SLOTS,
    kernels.append_paged_kv_cache: ROWS | PLACES | {"paged_kv_cache": half(4, 2, 8, 2, 16)},
    kernels.append_paged_mla_kv_cache: PLACES
    | {
        "ckv": half(3, 32),
        "kpe": half(3, 8),
        "ckv_cache": half(4, 8, 32),
        "kpe_cache": half(4, 8, 8),
    },
    kernels.get_seq_lens: PAGES | {"page_size": 8},
    kernels.get_batch_indices_positions: {
        "append_indptr": index(2),
        "seq_lens": index(1),
        "nnz": 3,
    },
    kernels.get_append_positions: PAGES | {"append_indptr": index(2), "page_size": 8, "nnz": 3},
    kernels.rope: ROPE | {"k": ROWS["k"]},
    kernels.rope_store: ROPE | ROWS | SLOTS,
    kernels.paged_attention: {
        "q": half(3, 4, 16),
        "k_cache": half(4, 8, 2, 16),
        "v_cache": half(4, 8, 2, 16),
        "cu_query_lens": index(2),
        "block_tables": index(1, 2),
        "context_lens": index(1),
    },
}
FP8 = {name: SLOTS[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}


def assert_refused(function, name, changes):
    function(**GOOD[function])  # a plan for the good call must not serve the bad one
    with pytest.raises(ValueError, match=rf"\b{re.escape(name)}\b"):
        function(**GOOD[function] | changes)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.view(1, 1, 1, 1, *x.shape),
        lambda x: x.double(),
        lambda x: x.to("meta"),
        lambda x: x.tolist(),
        pytest.param(lambda x: x.cuda(), marks=pytest.mark.gpu),
    ],
    ids=["shape", "dtype", "meta", "list", "device"],
)
@pytest.mark.parametrize("function", GOOD, ids=lambda f: f.__name__)
def test_each_wrong_tensor_is_named(function, spoil):
    for name, value in GOOD[function].items():
        if isinstance(value, torch.Tensor):
            assert_refused(function, name, {name: spoil(value)})


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (kernels.store_cache, "indices", index(4)),
        (kernels.store_cache, "v", half(2, 2, 16)),
        (kernels.store_cache, "k_cache", half(8, 4, 8)),
        (kernels.store_cache, "v_cache", half(9, 2, 16)),
        (kernels.store_cache, "k_cache", half(1, 2, 16).expand(8, 2, 16)),
        (kernels.append_paged_kv_cache, "kv_layout", "nhd"),
        (kernels.append_paged_kv_cache, "paged_kv_cache", half(4, 3, 8, 2, 16)),
        (kernels.append_paged_kv_cache, "paged_kv_cache", half(4, 2, 2, 8, 16)),
        (kernels.append_paged_kv_cache, "paged_kv_cache", half(4, 2, 0, 2, 16)),
        (kernels.append_paged_kv_cache, "paged_kv_cache", (half(4, 8, 2, 16), half(5, 8, 2, 16))),
        (kernels.append_paged_kv_cache, "kv_indptr", index(0)),
        (kernels.append_paged_kv_cache, "kv_last_page_len", index(2)),
        (kernels.append_paged_mla_kv_cache, "kpe_cache", half(4, 4, 8)),
        (kernels.get_seq_lens, "page_size", 0),
        (kernels.get_batch_indices_positions, "nnz", -1),
        (kernels.get_batch_indices_positions, "seq_lens", index(2)),
        (kernels.get_append_positions, "append_indptr", index(3)),
        (kernels.rope, "cos_sin_cache", torch.zeros(5, 7)),
        (kernels.rope, "cos_sin_cache", torch.zeros(5, 18)),
        (kernels.rope, "k", half(3, 2, 8)),
        (kernels.rope_store, "v_cache", FP8["v_cache"]),
        (kernels.rope_store, "k_scale", 2.0),
        (kernels.paged_attention, "q", half(3, 3, 16)),
        (kernels.paged_attention, "q", half(3, 4, 520)),
        (kernels.paged_attention, "v_cache", half(4, 8, 2, 520)),
        (kernels.paged_attention, "v_cache", half(4, 8, 1, 16)),
        (kernels.paged_attention, "v_cache", half(4, 8, 2, 16).to(torch.float8_e4m3fn)),
        (kernels.paged_attention, "k_scale", 2.0),
        (kernels.paged_attention, "v_scale", torch.ones(2)),
        (kernels.paged_attention, "window", 0),
        (kernels.paged_attention, "window", 2.5),
        (kernels.paged_attention, "window", True),
        (kernels.paged_attention, "block_tables", index(2, 2)),
        (kernels.paged_attention, "layout", "flat"),
        (kernels.paged_attention, "scale", 0.0),
        (kernels.paged_attention, "scale", float("nan")),
    ],
)
def test_arguments_that_do_not_fit_together(function, name, value):
    assert_refused(function, name, {name: value})


@pytest.mark.parametrize("scale", [0.0, -1.0, float("inf"), torch.ones(3), half(2)])
def test_bad_fp8_scales(scale):
    assert_refused(kernels.rope_store, "v_scale", FP8 | {"v_scale": scale})


@pytest.mark.parametrize(
    "scale",
    [0.0, float("nan"), [1.0, 2.0], torch.ones(3), half(2), torch.ones(4, 2, 8), torch.ones(4, 8)],
)
def test_bad_fp8_scales_in_attention(scale):
    caches = dict.fromkeys(FP8, half(4, 8, 2, 16).to(torch.float8_e4m3fn))
    assert_refused(kernels.paged_attention, "k_scale", caches | {"k_scale": scale})


@pytest.mark.parametrize("scale", [2, np.float32(2), np.array(2.0), torch.tensor(2.0)])
def test_a_scale_may_be_any_kind_of_number(scale):
    arguments = GOOD[kernels.paged_attention]
    result = kernels.paged_attention(**arguments, scale=scale)
    assert torch.equal(result, kernels.paged_attention(**arguments, scale=2.0))


def test_a_packed_cache_must_have_the_packed_shapes():
    assert_refused(kernels.paged_attention, "k_cache", {"layout": "packed"})
